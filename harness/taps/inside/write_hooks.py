"""Logs the run's writes to watched files and SQLite rows, to tell them from other programs' writes.

An audit hook sees file operations just before they happen. Rows are seen by temporary triggers, which exist
only on the run's own connections. Each write becomes a line in one log file, so any process of the run can
append to it, and killing a process loses nothing.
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

from . import audit
from .patches import Patches
from .scope import OUTSIDE, Owner, Scope, entered, inherited

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
"""The flags with which opening a file can change it."""

intent: ContextVar[int | None] = ContextVar("harness_intent", default=None)
"""The number that the run gave to the intent that this thread or task last declared."""


def install(patches: Patches) -> None:
    """Start logging the writes of runs that watch files or databases."""
    audit.listen(_EVENTS, _on_audit_event)
    patches.when_imported("sqlite3", functools.partial(_patch_sqlite, patches))


def signature(status: os.stat_result) -> list[int]:
    """Return the parts of a file's status that change when the file is written or replaced."""
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def watching() -> Scope | None:
    """Return this code's scope if its run watches state. Threads that the run did not start get None."""
    scope = inherited()
    return scope if scope is not None and scope.owner is not None and scope.owner.watch else None


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if (event != "open" or arguments[2] & WRITE_FLAGS) and (scope := watching()):
        # A write that is not logged is only left unattributed, so an error here must not fail the write.
        with suppress(Exception), entered(OUTSIDE):
            _EVENTS[event](scope, *arguments)


def _log(scope: Scope, entry: dict[str, Any]) -> None:
    assert scope.owner is not None
    line = json.dumps({**entry, "step": scope.parent, "intent": intent.get(), "pid": os.getpid()})
    with entered(OUTSIDE):
        descriptor = os.open(scope.owner.watch["write_log"], os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, line.encode() + b"\n")
        finally:
            os.close(descriptor)


# Files


def _path_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).partition(b"\0")[0])
    return os.readlink(f"/proc/self/fd/{descriptor}")


def resolved(path: Any, dir_fd: int | None = None, *, follow: bool = False) -> str:
    """Return the real path behind an audit event's path or descriptor. `follow` resolves a final link."""
    if isinstance(path, int):
        return _path_of(path)
    text = os.fsdecode(path)
    if dir_fd is not None and dir_fd >= 0:
        text = os.path.join(resolved(dir_fd), text)
    folder, name = os.path.split(text.rstrip(os.sep))
    return os.path.realpath(text) if follow else os.path.join(os.path.realpath(folder), name)


def _is_watched(owner: Owner | None, path: str) -> bool:
    folders = owner.watch["folders"] if owner else ()
    return any((path + os.sep).startswith(folder.rstrip(os.sep) + os.sep) for folder in folders)


def _log_file(scope: Scope, path: str, origin: str | None = None) -> None:
    if _is_watched(scope.owner, path):
        found: list[int] | None = None
        with suppress(OSError):
            status = os.lstat(path)
            found = signature(status) if stat.S_ISREG(status.st_mode) else []
        _log(scope, {"path": path, "found": found, "origin": origin})


def _on_open(scope: Scope, path: Any, *_: Any) -> None:
    if not isinstance(path, int) and not os.path.isdir(path):
        _log_file(scope, resolved(path, follow=True))


def _on_create(scope: Scope, path: Any, dir_fd: int | None) -> None:
    if not os.path.lexists(
        path := resolved(path, dir_fd)
    ):  # If it exists, the call fails and changes nothing.
        _log_file(scope, path)


def _on_rename(
    scope: Scope, source: Any, target: Any, source_dir: int | None, target_dir: int | None
) -> None:
    source, target = resolved(source, source_dir), resolved(target, target_dir)
    if _is_watched(scope.owner, source) or _is_watched(scope.owner, target):
        paths = [source] if os.path.lexists(source) else []
        if not os.path.islink(source):
            for folder, folders, files in os.walk(source):
                paths += [os.path.join(folder, name) for name in folders + files]
        for path in paths:
            _log_file(scope, path)
            _log_file(scope, target + path[len(source) :], path)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "os.rename": _on_rename,
    "os.remove": lambda scope, path, dir_fd: _log_file(scope, resolved(path, dir_fd)),
    "os.rmdir": lambda scope, path, dir_fd: _log_file(scope, resolved(path, dir_fd)),
    "os.mkdir": lambda scope, path, mode, dir_fd: _on_create(scope, path, dir_fd),
    "os.symlink": lambda scope, source, path, dir_fd: _on_create(scope, path, dir_fd),
    "os.link": lambda scope, source, path, source_dir, dir_fd: _on_create(scope, path, dir_fd),
    "os.truncate": lambda scope, path, size: _log_file(scope, resolved(path, follow=True)),
    "os.chmod": lambda scope, path, mode, dir_fd: _log_file(scope, resolved(path, dir_fd, follow=True)),
}


# SQLite rows

_LIST_TABLES = r"""
SELECT name FROM main.sqlite_master
WHERE type = 'table' AND name NOT LIKE 'sqlite\_%' ESCAPE '\' AND sql NOT LIKE 'CREATE VIRTUAL%'
"""
_LIST_VIRTUAL_TABLES = "SELECT name FROM main.sqlite_master WHERE sql LIKE 'CREATE VIRTUAL%'"
_ROW_VERSIONS = {"INSERT": ("new",), "UPDATE": ("old", "new"), "DELETE": ("old",)}


def quoted(name: str) -> str:
    """Return a name quoted as an SQL identifier."""
    return '"' + name.replace('"', '""') + '"'


def sqlite_tables(connection: Any) -> dict[str, tuple[list[str], list[str]]]:
    """Return the columns and the key columns of each table, by table name."""
    tables = {}
    for (name,) in connection.execute(_LIST_TABLES).fetchall():
        info = connection.execute(f"PRAGMA main.table_info({quoted(name)})").fetchall()
        columns = [column[1] for column in info]
        key = [column[1] for column in info if column[5]]
        if key:
            tables[name] = (columns, key)
        else:
            tables[name] = (["_rowid_", *columns], ["_rowid_"])
    return tables


def _log_row(file: str, table: str, *key: Any) -> None:
    with suppress(Exception):
        if scope := watching():
            values = [{"bytes": value.hex()} if isinstance(value, bytes) else value for value in key]
            _log(scope, {"database": file, "table": table, "key": values})


def _patch_sqlite(patches: Patches, module: Any) -> None:
    real = module.connect

    @functools.wraps(real)
    def connect(*args: Any, **kwargs: Any) -> Any:
        connection, scope = real(*args, **kwargs), watching()
        if scope is not None and scope.owner is not None and scope.owner.watch["databases"]:
            with suppress(Exception):  # On an error, its rows are only left unattributed.
                _add_triggers(connection, scope.owner.watch["databases"])
        return connection

    patches.set(module, "connect", connect)
    patches.set(module.dbapi2, "connect", connect)


def _add_triggers(connection: Any, watched: list[str]) -> None:
    """Make a connection log each row that it writes, if its database is watched."""
    file = os.path.realpath(connection.execute("PRAGMA database_list").fetchall()[0][2])
    if file not in watched or not os.path.getsize(file):
        return
    [(busy_timeout,)] = connection.execute("PRAGMA busy_timeout").fetchall()
    connection.execute("PRAGMA busy_timeout = 0")  # Opening a locked database must not start to block.
    connection.create_function("harness_wrote", -1, functools.partial(_log_row, file))
    try:
        shadow_prefixes = tuple(f"{name}_" for (name,) in connection.execute(_LIST_VIRTUAL_TABLES).fetchall())
        for name, (_, key) in sqlite_tables(connection).items():
            if name.startswith(shadow_prefixes):
                continue  # These are a virtual table's shadow tables, which only its own code may change.
            literal = "'" + name.replace("'", "''") + "'"
            for action, versions in _ROW_VERSIONS.items():
                keys = (", ".join(f"{version}.{quoted(column)}" for column in key) for version in versions)
                body = "".join(f"SELECT harness_wrote({literal}, {values}); " for values in keys)
                connection.execute(
                    f"CREATE TEMP TRIGGER {quoted(f'harness {action} {name}')} "
                    f"AFTER {action} ON main.{quoted(name)} BEGIN {body}END"
                )
    finally:
        connection.execute(f"PRAGMA busy_timeout = {busy_timeout}")
        connection.commit()  # With autocommit=False, reading the schema has taken a lock.
