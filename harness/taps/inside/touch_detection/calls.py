"""Judges the calls of C functions that raise no audit event, such as a write to a file that is open."""

from __future__ import annotations

import gc
import io
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinFunctionType, FrameType, ModuleType
from typing import Any

from .. import guard
from ..compat import cpython
from ..scope import current
from .events import STARTED_PROCESS, USED_SQLITE
from .origins import Access, is_exempt_caller, is_logging, is_own_code, origin_of_action, report

Judge = Callable[[Any, FrameType, Any], None]
"""Takes the monitor, the calling frame, and the object whose method is called."""

HANDED_OVER = "handed work to another thread"

_SYSTEM = os.stat.__module__
_WRITES = ("write", "writelines", "truncate")
_READS = ("read", "read1", "readall", "readinto", "readinto1", "readline", "readlines")
_SQL = ("execute", "executemany", "executescript", "commit", "backup", "blobopen")
_CLOCKS = ("time", "monotonic", "perf_counter", "clock_gettime")


def kind_of(holder: object) -> str:
    """Return the module that a C function belongs to, or for a method, the standard module of its class."""
    if type(holder) is ModuleType:
        return holder.__name__
    cls = holder if issubclass(type(holder), type) else type(holder)
    for base in cls.__mro__:  # type: ignore[attr-defined]
        if base.__module__ in _MODULES:
            return str(base.__module__)
    return ""


def judge_file(monitor: Any, file: Any, access: Access) -> None:
    """Report a read or a write of an open file, unless it is a standard stream or is held in memory."""
    observation, key = monitor.observation, (id(file), access)
    if observation is not None and key in observation.files:
        return
    descriptor = _descriptor_of(file)
    mode = None if descriptor is None else judge_descriptor(monitor, descriptor, access)
    if mode is None or stat.S_ISSOCK(mode):  # Its `send` is judged instead.
        return
    verb = "wrote to" if access == "write" else "read from"
    noun = "a pipe" if stat.S_ISFIFO(mode) else "an open file"
    report(monitor, f"{verb} {noun}", access, getattr(file, "name", None))
    if observation is not None and monitor.has_touched and _is_tools_own(monitor):
        with suppress(TypeError):
            observation.files[key] = file


def judge_descriptor(monitor: Any, descriptor: int, access: Access) -> int | None:
    """Tell an observation of a read or a write. Return the file's mode, or None for a standard stream."""
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    if descriptor in (1, 2) or descriptor in map(_descriptor_of, streams):
        return None
    try:
        mode = os.fstat(descriptor).st_mode
    except OSError:
        return None
    if monitor.observation is not None and _is_tools_own(monitor):
        monitor.observation.on_descriptor(descriptor, access)
    return mode


def _is_tools_own(monitor: Any) -> bool:
    return origin_of_action(monitor.callers) == "tool" and not is_logging(monitor.callers)


def _descriptor_of(file: Any) -> int | None:
    try:
        return int(file.fileno())
    except Exception:
        return None


def _on_file(access: Access) -> Judge:
    return lambda monitor, _, file: judge_file(monitor, file, access)


def _on_descriptor(what: str, access: Access) -> Judge:
    """`builtin_calls` wraps these, so an observed tool can have got the function only before its call."""

    def judge(monitor: Any, *_: object) -> None:
        if monitor.observation is not None and _is_tools_own(monitor):
            monitor.observation.add_gap(f"it {what} with a function that it took from `os` before the call")
        report(monitor, what, access)

    return judge


def _on_file_writer(monitor: Any, _: FrameType, writer: Any) -> None:
    judge_file_writer(monitor, writer)


def judge_file_writer(monitor: Any, writer: Any) -> None:
    """A CSV writer or a pickler calls its file's `write` from C, where a profile function cannot see it."""
    for part in gc.get_referents(writer):
        if type(part) is BuiltinFunctionType and isinstance(part.__self__, io.IOBase):
            judge_file(monitor, part.__self__, "write")


def _on_status(monitor: Any, frame: FrameType, _: object) -> None:
    """Libraries look for optional files of their own all the time, so only the tool's own check counts."""
    if not is_own_code(monitor.callers):
        return
    # A profile function is not shown the arguments, but these callers take the path as their first.
    path = None
    if _package_of(frame) in ("genericpath", "posixpath", "pathlib") and frame.f_code.co_argcount:
        path = frame.f_locals.get(frame.f_code.co_varnames[0])
    report(monitor, "looked for a file", "read", path)


def _on_sql(monitor: Any, _: FrameType, holder: Any) -> None:
    judge_sql(monitor, holder)


def judge_sql(monitor: Any, holder: Any) -> None:
    """Report the use of a SQLite connection, cursor or blob, if it has a file."""
    sqlite = sys.modules[cpython.SQLITE_MODULE]
    if isinstance(holder, sqlite.Cursor):
        holder = holder.connection
    if not isinstance(holder, sqlite.Connection):
        report(monitor, USED_SQLITE, "write")  # It is a blob, which does not tell its connection.
        return
    try:
        cursor = sqlite.Cursor(holder)  # A cursor that is made this way has no row factory.
        files = [file for _, _, file in cursor.execute("PRAGMA database_list").fetchall() if file]
    except sqlite.ProgrammingError:
        return  # The connection is closed or belongs to another thread, so the tool's call fails too.
    except sqlite.Error:
        files = [None]
    if monitor.observation is not None:
        for file in filter(None, files):
            monitor.observation.on_database(file)
    if files:
        report(monitor, USED_SQLITE, "write", files[0])


def _on_send(monitor: Any, _: FrameType, sock: Any) -> None:
    """Cover the sends that bypass the network guard's patches, as a method that was bound earlier does."""
    try:
        peer = guard.peer_of(sock, sock.getpeername())
    except (AttributeError, OSError):
        return  # A send with an address raises an audit event, which the network guard judges.
    if peer is not None and not is_exempt_caller("write", monitor.callers):
        guard.admit(current(), "send to", *peer)


def judge_simple_queue(monitor: Any, frame: FrameType, _: object = None) -> None:
    """Nothing shows which thread takes an item from a `SimpleQueue`, so it cannot be followed there."""
    package = _package_of(frame)
    if package == "aiosqlite" or (
        package not in ("concurrent", "multiprocessing") and is_own_code(monitor.callers)
    ):
        report(monitor, HANDED_OVER, "write")


def _on_clock_or_random(monitor: Any, _frame: FrameType, _holder: object) -> None:
    if (
        monitor.wants_clock_or_random
        and is_own_code(monitor.callers, for_clock_or_random=True)
        and not is_exempt_caller("read", monitor.callers)
    ):
        monitor.use_clock_or_random()


def _always(what: str, access: Access) -> Judge:
    return lambda monitor, *_: report(monitor, what, access)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


_RULES: list[tuple[str, tuple[str, ...], Judge]] = [
    ("_io", _WRITES, _on_file("write")),
    ("_io", _READS, _on_file("read")),
    ("_csv", ("writerow", "writerows"), _on_file_writer),
    ("_pickle", ("dump",), _on_file_writer),
    ("mmap", ("write", "write_byte", "move", "resize", "flush"), _always("wrote to a mapped file", "write")),
    ("sqlite3", (*_SQL, "write"), _on_sql),
    ("_socket", ("send", "sendall", "sendmsg"), _on_send),
    ("_ssl", ("write",), lambda monitor, frame, tls: _on_send(monitor, frame, getattr(tls, "owner", None))),
    ("_queue", ("put", "put_nowait"), judge_simple_queue),
    (_SYSTEM, ("stat", "lstat", "access", "readlink", "statvfs"), _on_status),
    (_SYSTEM, ("read", "readv", "pread", "preadv"), _on_descriptor("read from an open file", "read")),
    (
        _SYSTEM,
        ("write", "writev", "pwrite", "pwritev", "sendfile", "splice", "copy_file_range", "posix_fallocate"),
        _on_descriptor("wrote to an open file", "write"),
    ),
    (_SYSTEM, ("mkfifo", "mknod"), _always("wrote a file", "write")),
    ("_dbm", ("open",), _always("used a dbm file", "write")),
    ("_gdbm", ("open",), _always("used a dbm file", "write")),
    ("_posixshmem", ("shm_open", "shm_unlink"), _always("used shared memory", "write")),
    ("_posixsubprocess", ("fork_exec",), _always(STARTED_PROCESS.what, "process")),
    ("_signal", ("pidfd_send_signal",), _always("signalled a process", "process")),
    ("time", (*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS)), _on_clock_or_random),
    ("time", ("localtime", "gmtime", "ctime", "asctime", "strftime"), _on_clock_or_random),
    ("datetime", ("now", "utcnow", "today"), _on_clock_or_random),
    ("_random", ("random", "getrandbits"), _on_clock_or_random),
    (_SYSTEM, ("urandom", "getrandom"), _on_clock_or_random),
    ("_uuid", ("generate_time_safe",), _on_clock_or_random),
    ("uuid_utils._uuid_utils", ("uuid1", "uuid4", "uuid6", "uuid7"), _on_clock_or_random),
]

JUDGES = {(module, name): judge for module, names, judge in _RULES for name in names}
"""By the result of `kind_of` and the function's name."""

_EXPLAINED: dict[str, tuple[str, ...]] = {
    "_io": (*_WRITES, *_READS, "flush", "close", "seek", "tell", "peek", "__exit__"),
    "_ssl": (
        "write",
        "read",
        "do_handshake",
        "shutdown",
        "load_verify_locations",
        "set_default_verify_paths",
    ),
    "_socket": ("getaddrinfo", "gethostbyname", "gethostbyname_ex", "gethostbyaddr", "getnameinfo"),
    "_csv": ("writerow", "writerows"),
    "_imp": ("create_dynamic", "exec_dynamic"),
    "builtins": ("print",),
    "sqlite3": (*_SQL, "fetchone", "fetchmany", "fetchall", "close"),
    "syslog": ("syslog",),
    "time": ("localtime", "gmtime", "mktime", "strftime", "tzset"),
    "datetime": ("now", "today", "fromtimestamp", "timestamp", "astimezone", "strftime"),
    _SYSTEM: ("read", "readv", "write", "writev", "eventfd_read", "eventfd_write", "cpu_count"),
}

EXPLAINED = frozenset((module, name) for module, names in _EXPLAINED.items() for name in names)
"""The functions whose reads and writes are judged above or are harmless, and so are not a C library's."""

NAMES = frozenset(name for _, name in (*JUDGES, *EXPLAINED))
_MODULES = frozenset(module for module, _ in (*JUDGES, *EXPLAINED)) - {"builtins"}
