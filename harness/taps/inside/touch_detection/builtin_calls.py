"""Wraps the standard library's C functions that read and write, for as long as a tool is being observed.

A profile function would see most of these calls too, but it makes all Python code several times slower, and
it is shown neither the arguments nor the calls that C code makes. Every read and write of a file object ends
in a method of `io.FileIO`, so whatever I/O these wrappers do not account for is a C library's own.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple

from ..compat import builtin_types
from ..patches import Patches
from ..scope import OUTSIDE, entered
from . import calls, profiling, sql_files
from .events import READ_IN_C, TRANSLATORS, USED_SQLITE
from .origins import Access, active_monitor, report

_Judge = Callable[[Any, "tuple[Any, ...]"], None]
"""Takes the monitor and the positional arguments, which for a method begin with its object."""


class _Calls(NamedTuple):
    """Some functions of a module, or some methods of one of its classes."""

    holder: str
    """The name of the class, or "" for the module itself."""
    names: str
    """The names, separated by spaces. Those that this version of Python lacks are passed over."""
    judge: _Judge | None = None
    does_io: bool = True


def install(patches: Patches) -> None:
    """Wrap the functions of each module, as soon as it has been imported."""
    for module, groups in _MODULES.items():
        patches.when_imported(module, functools.partial(_wrap_module, patches, groups))


def _wrap_module(patches: Patches, groups: Sequence[_Calls], module: Any) -> None:
    for group in groups:
        holder = getattr(module, group.holder, None) if group.holder else module
        for name in group.names.split():
            if (real := getattr(holder, name, None)) is None:
                continue
            if not isinstance(holder, type):
                patches.set(holder, name, _function_wrapper(real, group))
            elif not isinstance(real, MethodDescriptorType):
                patches.set(holder, name, _wrapper(real, group, 0))
            elif name in vars(holder):
                with entered(OUTSIDE):
                    builtin_types.set_attribute(patches, holder, name, _method_wrapper(real, group))


@functools.cache
def _method_wrapper(real: Callable[..., Any], group: _Calls) -> Callable[..., Any]:
    """Return the same wrapper each time, since `builtin_types` keeps each one for good."""
    return _wrapper(real, group, 0)


def _function_wrapper(real: Callable[..., Any], group: _Calls) -> Callable[..., Any]:
    """Return a bound method, which like a C function stays as it is if a class takes it as an attribute."""
    return MethodType(_wrapper(real, group, 1), real)


def _wrapper(real: Callable[..., Any], group: _Calls, skipped: int) -> Callable[..., Any]:
    judge, does_io, is_sql = group.judge, group.does_io, group.judge in (_on_sql, _on_sql_use)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        args = args[skipped:]
        profiler = profiling.current_profiler()
        if profiler is None or profiler.is_muted:
            return real(*args, **kwargs)
        monitor = active_monitor()
        profiler.is_muted = True
        try:
            if does_io:
                profiler.settle(monitor)
            if judge is not None and monitor is not None and args:
                judge(monitor, args)
        finally:
            profiler.is_muted = False
        if not does_io:
            return real(*args, **kwargs)
        profiler.explained_depth += 1
        try:
            return real(*args, **kwargs)
        finally:
            if profiler.end_explained_call() and is_sql and monitor and monitor.observation:
                monitor.observation.databases.note_logs()

    profiling.WRAPPER_CODE.add(wrapper.__code__)
    return functools.wraps(real)(wrapper)


def _on_file(access: Access) -> _Judge:
    return lambda monitor, args: calls.judge_file(monitor, args[0], access)


def _on_descriptor(access: Access, position: int = 0) -> _Judge:
    def judge(monitor: Any, args: tuple[Any, ...]) -> None:
        if len(args) > position and isinstance(args[position], int):
            calls.judge_descriptor(monitor, args[position], access)
        report(monitor, "wrote to an open file" if access == "write" else "read from an open file", access)

    return judge


def _on_copy(source: int, target: int) -> _Judge:
    judges = _on_descriptor("write", target), _on_descriptor("read", source)

    def judge(monitor: Any, args: tuple[Any, ...]) -> None:
        for part in judges:
            part(monitor, args)

    return judge


def _on_file_writer(monitor: Any, args: tuple[Any, ...]) -> None:
    """A writer that is older than the wrappers holds its file's real `write`."""
    if any(type(part) is BuiltinFunctionType for part in gc.get_referents(args[0])):
        calls.judge_file_writer(monitor, args[0])


def _on_sql(monitor: Any, args: tuple[Any, ...]) -> None:
    _on_sql_use(monitor, args[:1])
    if len(args) < 2 or not isinstance(args[1], str):
        return
    for name in sql_files.named_in(args[1], args[2] if len(args) > 2 else ()):
        if name is None:
            report(monitor, sql_files.UNKNOWN_FILE, "write")
        elif action := TRANSLATORS["sqlite3.connect"](name):
            if monitor.observation is not None:
                monitor.observation.on_database(action.paths[0][0])
            report(monitor, USED_SQLITE, "write", action.paths[0][0])


def _on_sql_use(monitor: Any, args: tuple[Any, ...]) -> None:
    sqlite = sys.modules["sqlite3"]
    seen = monitor.observation.databases.connections if monitor.observation else set()
    for holder in args:
        connection = holder.connection if isinstance(holder, sqlite.Cursor) else holder
        if isinstance(connection, sqlite.Connection) and id(connection) not in seen:
            calls.judge_sql(monitor, connection)
            seen.add(id(connection))


def _on_simple_queue(monitor: Any, _: object) -> None:
    calls.judge_simple_queue(monitor, sys._getframe(2))


def _always(what: str) -> _Judge:
    return lambda monitor, _: report(monitor, what, "write")


_STATEMENTS = "execute executemany executescript"
_MODULES: dict[str, tuple[_Calls, ...]] = {
    "io": (
        _Calls("FileIO", "read readall readinto", _on_file("read")),
        _Calls("FileIO", "write truncate", _on_file("write")),
        # What is written to a buffer may reach its file only after the call.
        *(
            _Calls(name, "write", _on_file("write"), does_io=False)
            for name in ("TextIOWrapper", "BufferedWriter", "BufferedRandom")
        ),
    ),
    "os": (
        _Calls("", "read readv readinto pread preadv", _on_descriptor("read")),
        _Calls("", "write writev pwrite pwritev posix_fallocate", _on_descriptor("write")),
        _Calls("", "sendfile", _on_copy(1, 0)),
        _Calls("", "splice copy_file_range", _on_copy(0, 1)),
        _Calls("", "eventfd_read eventfd_write cpu_count"),
    ),
    "_imp": (_Calls("", "create_dynamic exec_dynamic"),),
    "_csv": (_Calls("Writer", "writerow writerows", _on_file_writer, does_io=False),),
    "_pickle": (_Calls("Pickler", "dump", _on_file_writer, does_io=False),),
    "mmap": (_Calls("mmap", "write write_byte move resize flush", _always("wrote to a mapped file"), False),),
    "sqlite3": (
        _Calls("Connection", _STATEMENTS, _on_sql),
        _Calls("Cursor", _STATEMENTS, _on_sql),
        _Calls("Connection", "commit rollback backup blobopen serialize close __exit__", _on_sql_use),
        _Calls("Cursor", "fetchone fetchmany fetchall", _on_sql_use),
        _Calls("Blob", "read write close __exit__", _on_sql_use),
    ),
    "queue": (_Calls("SimpleQueue", "put put_nowait", _on_simple_queue, does_io=False),),
    "multiprocessing.connection": (
        _Calls("Connection", "recv recv_bytes recv_bytes_into", _on_file("read")),
        _Calls("Connection", "send send_bytes", _on_file("write")),
    ),
    "_ssl": (
        _Calls("_SSLSocket", "read write do_handshake shutdown"),
        _Calls("_SSLContext", "load_verify_locations set_default_verify_paths"),
        _Calls("_SSLContext", "load_cert_chain load_dh_params", _always(READ_IN_C)),
    ),
    "socket": (
        _Calls("", "getaddrinfo gethostbyname gethostbyname_ex gethostbyaddr getnameinfo"),
        _Calls("", "getservbyname getservbyport getprotobyname"),
    ),
    "pwd": (_Calls("", "getpwuid getpwnam"),),
    "grp": (_Calls("", "getgrgid getgrnam"),),
    "time": (_Calls("", "tzset"),),
    "syslog": (_Calls("", "syslog"),),
    "dbm.gnu": (_Calls("", "open", _always("used a dbm file")),),
    "dbm.ndbm": (_Calls("", "open", _always("used a dbm file")),),
    "_posixshmem": (_Calls("", "shm_open shm_unlink", _always("used shared memory")),),
}
