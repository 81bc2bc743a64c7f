"""Says which watched files the run's own code is about to write, so that a bystander's can be told apart.

Each sighting is a line in one file, which any process of the run can append to and no kill can lose.
"""

from __future__ import annotations

import functools
import json
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from . import witness_rows
from .patches import Patches
from .scope import OUTSIDE, Owner, Scope, entered, inherited

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_hooked: list[bool] = []

intent: ContextVar[int | None] = ContextVar("harness_intent", default=None)
"""The number that the run gave to the intent that this thread or task last declared."""


def install(patches: Patches) -> None:
    if not _hooked:
        _hooked.append(True)
        sys.addaudithook(_hook)
    patches.when_imported("sqlite3", functools.partial(witness_rows.install, patches, watching, _say))


def signature(status: os.stat_result) -> list[int]:
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def watching() -> Scope | None:
    """Only code that the run started counts: any other thread of this process is a bystander."""
    scope = inherited()
    return scope if scope is not None and scope.owner is not None and scope.owner.watch else None


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and (event != "open" or arguments[2] & _WRITING) and (scope := watching()):
        # A write that goes unseen is merely not attributed. It must never fail because of us.
        with suppress(Exception), entered(OUTSIDE):
            _EVENTS[event](scope, *arguments)


def _say(scope: Scope, sighting: dict[str, Any]) -> None:
    assert scope.owner is not None
    line = json.dumps({**sighting, "step": scope.parent, "intent": intent.get(), "pid": os.getpid()})
    with entered(OUTSIDE):
        descriptor = os.open(scope.owner.watch["sightings"], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line.encode() + b"\n")
        finally:
            os.close(descriptor)


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def _resolved(path: Any, at: int | None = None, *, follow: bool = False) -> str:
    if isinstance(path, int):
        return _path_of(path)
    text = os.fsdecode(path)
    if at is not None and at >= 0:
        text = os.path.join(_resolved(at), text)
    folder, name = os.path.split(text.rstrip(os.sep))
    return os.path.realpath(text) if follow else os.path.join(os.path.realpath(folder), name)


def _is_watched(owner: Owner | None, path: str) -> bool:
    folders = owner.watch["folders"] if owner else ()
    return any((path + os.sep).startswith(folder.rstrip(os.sep) + os.sep) for folder in folders)


def _touch(scope: Scope, path: str, origin: str | None = None) -> None:
    if _is_watched(scope.owner, path):
        found: list[int] | None = None
        with suppress(OSError):
            status = os.lstat(path)
            found = signature(status) if stat.S_ISREG(status.st_mode) else []
        _say(scope, {"path": path, "found": found, "origin": origin})


def _on_open(scope: Scope, path: Any, *_: Any) -> None:
    if not isinstance(path, int) and not os.path.isdir(path):
        _touch(scope, _resolved(path, follow=True))


def _on_make(scope: Scope, path: Any, at: int | None) -> None:
    if not os.path.lexists(path := _resolved(path, at)):  # Or else the call fails, and changes nothing.
        _touch(scope, path)


def _on_rename(scope: Scope, source: Any, target: Any, source_at: int | None, target_at: int | None) -> None:
    source, target = _resolved(source, source_at), _resolved(target, target_at)
    if _is_watched(scope.owner, source) or _is_watched(scope.owner, target):
        paths = [source] if os.path.lexists(source) else []
        for folder, folders, files in () if os.path.islink(source) else os.walk(source):
            paths += [os.path.join(folder, name) for name in folders + files]
        for path in paths:
            _touch(scope, path)
            _touch(scope, target + path[len(source) :], path)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.rename": _on_rename,
    "os.remove": lambda scope, path, at: _touch(scope, _resolved(path, at)),
    "os.rmdir": lambda scope, path, at: _touch(scope, _resolved(path, at)),
    "os.mkdir": lambda scope, path, mode, at: _on_make(scope, path, at),
    "os.symlink": lambda scope, source, path, at: _on_make(scope, path, at),
    "os.link": lambda scope, source, path, source_at, at: _on_make(scope, path, at),
    "os.truncate": lambda scope, path, size: _touch(scope, _resolved(path, follow=True)),
    "os.chmod": lambda scope, path, mode, at: _touch(scope, _resolved(path, at, follow=True)),
}
