"""Logs what the run does to watched files.

An audit hook sees operations on paths just before they happen, so such an entry may be of one that failed.
Writes have no audit event. They are logged just after they happen, by wrappers on the files that `open`
returns and on the functions of `os` that write to a descriptor.

Each entry has the `path`, the operation in `op`, and in `found` the signature that the path had before it.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .. import audit
from ..file_events import WRITE_FLAGS, path_of, resolved
from ..patches import Patches
from ..scope import OUTSIDE, Scope, entered
from .log import append, short_hash, watching

_first_paths: dict[str, str | None] = {}
"""The original path of each file that a run has moved, by its new path. None if a run created it."""
_copied_to: dict[str, str] = {}
"""The watched copy of each path that a run has copied. Removing the original then completes a move."""


def install(patches: Patches) -> None:
    """Start logging what runs do to the files that they watch."""
    audit.listen(_EVENTS, _on_audit_event)
    logged_open = _Wrapper(io.open, _open)
    for module in (builtins, io):
        if module.open is logged_open.real:  # A library that has replaced one of them keeps its own.
            patches.set(module, "open", logged_open)
    for name, call in (("write", _write), ("sendfile", _send_file), ("copy_file_range", _copy_range)):
        if hasattr(os, name):
            patches.set(os, name, _Wrapper(getattr(os, name), call))
    patches.on_undo(_first_paths.clear)
    patches.on_undo(_copied_to.clear)


def signature(status: os.stat_result) -> list[int]:
    """Return the parts of a status that change when the file is written or replaced.

    Anything but a regular file has only its inode, since a folder's times change with its contents.
    """
    if not stat.S_ISREG(status.st_mode):
        return [status.st_ino]
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _is_watched(scope: Scope, path: str) -> bool:
    folders = scope.owner.watch["folders"] if scope.owner else ()
    return any((path + os.sep).startswith(folder.rstrip(os.sep) + os.sep) for folder in folders)


@contextmanager
def _quietly() -> Iterator[None]:
    """A write that is not logged is only left unattributed, so an error here must not fail the write."""
    with suppress(Exception), entered(OUTSIDE):
        yield


# Operations on paths


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (event != "open" or arguments[2] & WRITE_FLAGS) and (scope := watching()):
        with _quietly():
            _EVENTS[event](scope, *arguments)


def _found(path: str) -> list[int] | None:
    try:
        return signature(os.lstat(path))
    except OSError:
        return None


def _log(scope: Scope, op: str, path: str, **details: Any) -> None:
    if _is_watched(scope, path):
        append(scope, {"path": path, "op": op, "found": _found(path), **details})


def _on_open(scope: Scope, path: Any, _mode: object, flags: int) -> None:
    if isinstance(path, int):
        return
    path = resolved(path, follow=True)
    is_new = flags & os.O_CREAT and not os.path.lexists(path)
    if is_new:
        _first_paths[path] = None
    if is_new or (flags & os.O_TRUNC and os.path.isfile(path)):
        _log(scope, "truncate", path, size=0)


def _on_create(scope: Scope, path: Any, dir_fd: int | None, **details: Any) -> None:
    path = resolved(path, dir_fd)
    if not os.path.lexists(path):  # If it exists, the call fails and changes nothing.
        _first_paths[path] = None
        _log(scope, "create", path, **details)


def _on_link(scope: Scope, source: Any, path: Any, source_dir: int | None, dir_fd: int | None) -> None:
    source = resolved(source, source_dir)
    _on_create(scope, path, dir_fd, like=_found(source))
    _on_copy(scope, source, resolved(path, dir_fd))


def _on_rename(
    scope: Scope, source: Any, target: Any, source_dir: int | None, target_dir: int | None
) -> None:
    source, target = resolved(source, source_dir), resolved(target, target_dir)
    paths = [source] if os.path.lexists(source) and source != target else []
    if not os.path.islink(source) and (_is_watched(scope, source) or _is_watched(scope, target)):
        for folder, folders, files in os.walk(source):
            paths += [os.path.join(folder, name) for name in folders + files]
    for path in paths:
        new_path = target + path[len(source) :]
        home = _first_paths[new_path] = _first_paths.get(path, path)
        _log(scope, "move", new_path, origin=path, like=_found(path), home=home)
        _log(scope, "remove", path)


def _on_copy(scope: Scope, source: Any, target: Any) -> None:
    if _is_watched(scope, target := resolved(target, follow=True)):
        _copied_to[resolved(source)] = target


def _on_remove(scope: Scope, path: Any, dir_fd: int | None) -> None:
    path = resolved(path, dir_fd)
    _log(scope, "remove", path)
    if (copy := _copied_to.pop(path, None)) is not None:
        home = _first_paths[copy] = _first_paths.get(path, path)
        _log(scope, "original removed", copy, home=home)


def _on_chmod(scope: Scope, path: Any, mode: int, dir_fd: int | None) -> None:
    _log(scope, "chmod", resolved(path, dir_fd, follow=True), mode=stat.S_IMODE(mode))


def _on_chown(scope: Scope, path: Any, _user: int, _group: int, dir_fd: int | None) -> None:
    _log(scope, "chown", resolved(path, dir_fd, follow=True))


def _on_utime(scope: Scope, path: Any, _times: object, _nanoseconds: object, dir_fd: int | None) -> None:
    _log(scope, "utime", resolved(path, dir_fd, follow=True))


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.rename": _on_rename,
    "os.remove": _on_remove,
    "os.rmdir": _on_remove,
    "os.mkdir": lambda scope, path, mode, dir_fd: _on_create(scope, path, dir_fd, kind="folder"),
    "os.symlink": lambda scope, to, path, dir_fd: _on_create(scope, path, dir_fd, to=os.fsdecode(to)),
    "os.link": _on_link,
    "os.truncate": lambda scope, path, size: _log(scope, "truncate", resolved(path, follow=True), size=size),
    "os.chmod": _on_chmod,
    "os.chown": _on_chown,
    "os.utime": _on_utime,
    "shutil.copyfile": _on_copy,
}


# Writes to open files


class _Wrapper:
    """Replaces a built-in function. Unlike a Python function, it does not turn into a method in a class."""

    def __init__(self, real: Callable[..., Any], call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, real)
        self.real, self._call = real, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (scope := watching()) is None:
            return self.real(*args, **kwargs)
        return self._call(scope, functools.partial(self.real, *args, **kwargs))

    def __reduce__(self) -> str:
        return self.real.__name__


def _open(scope: Scope, call: functools.partial[Any]) -> Any:
    file = call()
    with _quietly():
        buffered = getattr(file, "buffer", file)
        raw = getattr(buffered, "raw", buffered)
        if raw.writable() and _watched_status(scope, raw.fileno()):
            _follow(scope, raw)
    return file


def _follow(opener: Scope, raw: Any) -> None:
    """Log the writes to an unbuffered file. The buffers above it look these methods up on the object."""
    write, truncate, close = raw.write, raw.truncate, raw.close

    def logged_write(data: Any) -> Any:
        return _logged(watching() or opener, raw.fileno(), functools.partial(write, data), data)

    def logged_truncate(size: int | None = None) -> Any:
        with _quietly():
            _log(
                watching() or opener,
                "truncate",
                path_of(raw.fileno()),
                size=raw.tell() if size is None else size,
            )
        return truncate(size)

    def close_and_forget() -> None:
        for name in ("write", "truncate", "close"):
            vars(raw).pop(name, None)
        close()

    vars(raw).update(write=logged_write, truncate=logged_truncate, close=close_and_forget)


def _write(scope: Scope, call: functools.partial[Any]) -> Any:
    return _logged(scope, call.args[0], call, call.args[1]) if len(call.args) == 2 else call()


def _send_file(scope: Scope, call: functools.partial[Any]) -> Any:
    return _logged(scope, call.args[0], call) if call.args else call()


def _copy_range(scope: Scope, call: functools.partial[Any]) -> Any:
    return _logged(scope, call.args[1], call) if len(call.args) > 1 else call()


def _watched_status(scope: Scope, descriptor: int) -> os.stat_result | None:
    status = os.fstat(descriptor)
    return status if stat.S_ISREG(status.st_mode) and _is_watched(scope, path_of(descriptor)) else None


def _logged(scope: Scope, descriptor: int, write: Callable[[], Any], data: Any = None) -> Any:
    """Make a write, and log which bytes it covered. `data` is None if they come from another file."""
    before = None
    with _quietly():
        before = _watched_status(scope, descriptor)
    length = write()
    if before is not None and length:
        with _quietly():
            end = os.lseek(descriptor, 0, os.SEEK_CUR)
            entry = {
                "path": path_of(descriptor),
                "op": "write",
                "found": signature(before),
                "left": signature(os.fstat(descriptor)),
                "range": [end - length, end],
                "hash": None if data is None else short_hash(memoryview(data).cast("B")[:length]),
            }
            append(scope, entry)
    return length
