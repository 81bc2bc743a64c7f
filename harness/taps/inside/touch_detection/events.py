"""Translates audit events into the actions that they announce."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from ..file_events import WRITE_FLAGS
from .origins import Access, path_text


class Action(NamedTuple):
    """Something that is about to happen outside the process."""

    what: str
    access: Access
    paths: tuple[tuple[Any, int | None], ...] = ()
    """Each path, with the descriptor of the folder to which it is relative."""


STARTED_PROCESS = Action("started a process", "process")
CALLED_C = "called a C library through ctypes"
READ_IN_C = "read a file from a C library"
USED_SQLITE = "used a SQLite file"


def _on_path(what: str, access: Access, dir_fd_at: int | None = None, at: int = 0) -> Callable[..., Action]:
    def translate(*arguments: Any) -> Action:
        return Action(what, access, ((arguments[at], None if dir_fd_at is None else arguments[dir_fd_at]),))

    return translate


def _on_open(path: Any, _mode: object, flags: int) -> Action | None:
    if isinstance(path, int):
        return None  # The descriptor is open already. What is done with it is judged instead.
    if flags & WRITE_FLAGS:
        return Action("wrote a file", "write", ((path, None),))
    return Action("read a file", "read", ((path, None),))


def _on_rename(source: Any, target: Any, source_dir: int | None, target_dir: int | None) -> Action:
    return Action("renamed a file", "write", ((source, source_dir), (target, target_dir)))


def _on_sqlite(database: Any) -> Action | None:
    path, query = path_text(database) or "", ""
    if path.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        parts = urlsplit(path)
        path, query = unquote(parts.path), parts.query
    if path in ("", ":memory:") or "mode=memory" in query or "vfs=memdb" in query:
        return None
    return Action(USED_SQLITE, "read" if "mode=ro" in query else "write", ((path, None),))


def _on_signal(pid: int, _signal: int) -> Action | None:
    return None if pid == os.getpid() else Action("signalled a process", "process")


def _always(action: Action) -> Callable[..., Action]:
    return lambda *_: action


_CHANGED = "changed a file's attributes"
_PROCESS_EVENTS = (
    *("subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn"),
    *("os.startfile", "webbrowser.open", "_winapi.CreateProcess"),
)
_REGISTRY_EVENTS = ("winreg.CreateKey", "winreg.DeleteKey", "winreg.DeleteValue", "winreg.SetValue")

TRANSLATORS: dict[str, Callable[..., Action | None]] = {
    "open": _on_open,
    "os.listdir": _on_path("listed a folder", "read"),
    "os.scandir": _on_path("listed a folder", "read"),
    "os.getxattr": _on_path("read a file", "read"),
    "os.listxattr": _on_path("read a file", "read"),
    "os.mkdir": _on_path("created a folder", "write", 2),
    "os.rmdir": _on_path("removed a folder", "write", 1),
    "os.remove": _on_path("removed a file", "write", 1),
    "os.rename": _on_rename,
    "os.link": _on_path("created a link", "write", 3, at=1),
    "os.symlink": _on_path("created a link", "write", 2, at=1),
    "os.truncate": _on_path("wrote a file", "write"),
    "os.chmod": _on_path(_CHANGED, "write", 2),
    "os.chown": _on_path(_CHANGED, "write", 3),
    "os.utime": _on_path(_CHANGED, "write", 3),
    "os.chflags": _on_path(_CHANGED, "write"),
    "os.setxattr": _on_path(_CHANGED, "write"),
    "os.removexattr": _on_path(_CHANGED, "write"),
    "mmap.__new__": lambda descriptor, *_: None if descriptor == -1 else Action("mapped a file", "read"),
    "sqlite3.connect": _on_sqlite,
    "os.kill": _on_signal,
    "os.killpg": _always(Action("signalled a process", "process")),
    "ctypes.dlopen": _always(Action(CALLED_C, "read")),
    "builtins.input": _always(Action("read standard input", "read")),
    **dict.fromkeys(_PROCESS_EVENTS, _always(STARTED_PROCESS)),
    **dict.fromkeys(_REGISTRY_EVENTS, _always(Action("changed the registry", "write"))),
}
"""For each audit event, a function from its arguments to its action, or to None if it stays inside."""
