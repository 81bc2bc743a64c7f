"""Notes the files and hosts that a really running tool's own code reaches, from what the other sources find.

What the tool's processes reach is left to the kernel's observer. The run puts the two logs together.
"""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

from .. import file_events, guard, process_marks
from ..clock import real
from ..hosts import authority, is_path, is_system_socket
from ..patches import Patches, acquire
from ..scope import OUTSIDE, Owner, current, entered
from . import builtin_calls, housekeeping, native_calls, origins, system_files, wrappers
from .access_log import PERMISSION_DENIED, READ_ONLY, AccessLog
from .events import CALLED_C, READ_IN_C, STARTED_PROCESS, Action
from .native_activity import NativeActivity, is_touch
from .sql_files import UNKNOWN_FILE, Databases

_CREATING = ("created a folder", "created a link")
_CHANGING_FOLDER = (*_CREATING, "removed a folder", "removed a file", "renamed a file")
_HIDING = (CALLED_C, READ_IN_C, UNKNOWN_FILE)
_STILL_RUNNING = "a thread that it started was still running"
_OLDER_CHANNEL = "it used a pipe or a descriptor that it had not opened"
_INHERITED = "its process inherited an open descriptor"
_COMMAND_NAME = re.compile(r"(?:^|[;&|(`\n])\s*([\w/.-]+)")
_local = threading.local()


class Observation:
    """The log of one call. `send` gets its report when the call ends, and again if more happens later."""

    def __init__(self, owner: Owner, step: int, send: Callable[[dict[str, Any]], None]) -> None:
        self.log = AccessLog(real.monotonic)
        self.processes = 0
        """How many processes the call has started."""
        self.needs_privileges = False
        """Whether it runs a program such as `sudo`, which would fail under the kernel's observer."""
        self.databases = Databases()
        self.files: WeakValueDictionary[tuple[int, str], Any] = WeakValueDictionary()
        """The file objects that have been judged, by their id and their use."""
        self._owner, self._step, self._send = owner, step, send
        self._commands: list[list[str]] = []
        self._has_forked = self._has_ended = False
        self._threads: set[object] = set()
        with entered(OUTSIDE):
            older = {descriptor: _channel(descriptor) for descriptor in _descriptors()}
            self._older_channels = set(older.values()) - {None}
            self._native = NativeActivity({key for key, channel in older.items() if channel or _is_file(key)})
        self._arguments: Any = None
        self._sent: dict[str, Any] | None = None
        self._pid = os.getpid()

    def hold_wrappers(self) -> Callable[[], None]:
        """Put the wrappers in place, and return the function that lets them go."""
        with entered(OUTSIDE):
            return acquire(_install_wrappers)

    def follow_thread(self) -> tuple[native_calls.Reader, Callable[[], None]]:
        """Log the calls that C libraries make on this thread. Return a reader, and a function that stops."""
        return native_calls.follow_thread()

    def on_native_calls(self, calls: Sequence[native_calls.NativeCall] | None = None) -> bool:
        """Note these calls, or else those of C libraries' own threads. Return whether any reached outside."""
        has_touched = False
        with self._noting():
            may_have_removed = bool(self.log.removed or self.processes)
            for call in dict.fromkeys(self._native.reader.of_native_threads() if calls is None else calls):
                if gap := self._native.gap(call, may_have_removed=may_have_removed):
                    self.log.add_gap(gap)
                    has_touched |= is_touch(call)
        return has_touched

    def on_action(
        self, event: str, arguments: tuple[Any, ...], action: Action, callers: Collection[FrameType] = ()
    ) -> None:
        """Note what an audit event announces."""
        if event in ("os.fork", "os.forkpty"):
            with self._noting():
                self._has_forked = True
                _local.mark = process_marks.Mark(self._owner.proxy_address()[0], self._step)
            return
        origin = origins.origin_of_action(callers)
        if origin == "harness" or (action.paths and housekeeping.is_applications_log()):
            return
        with self._noting():
            if event == "open":
                self._on_open(arguments[0], arguments[1], arguments[2], origin)
            elif event == "sqlite3.connect":
                self._on_database(action.paths[0][0])
            elif action.what == STARTED_PROCESS.what:
                self.log.add_gap("it started a process in a way that the harness cannot follow")
            elif action.access == "process":
                self.log.has_changed = True
            elif event == "os.link":
                self._on_file("write", arguments[0], arguments[2], follow=True)
                self._on_paths(event, action, origin)
            else:
                self._on_paths(event, action, origin)

    def on_touch(self, what: str) -> None:
        """Note a touch that names no file. Those that may hide one are gaps."""
        if what in _HIDING or what.startswith(("handed", "used a dbm", "used shared")):
            self.add_gap(f"it {what}")
        elif what in ("wrote to a mapped file", "signalled a process"):
            self.log.has_changed = True

    def on_unexplained_io(self, bytes_read: int, *, has_written: bool) -> None:
        """Note that a C library has read or written."""
        with self._noting():
            if not self.databases.explain(bytes_read, has_written=has_written):
                self.log.add_gap(f"it {'wrote' if has_written else 'read'} a file from a C library")

    def on_descriptor(self, descriptor: int, action: str) -> None:
        """Note a read or a write of an open file, which may have been opened before the call."""
        if housekeeping.is_library_finalizer():
            return
        with self._noting():
            status = os.fstat(descriptor)
            if (channel := _channel(descriptor)) is not None:
                if channel in self._older_channels:
                    self.log.add_gap(housekeeping.FINALIZER if _doubt() else _OLDER_CHANNEL)
            elif status.st_nlink and stat.S_IFMT(status.st_mode):
                path = file_events.resolved(descriptor)
                if not any((other, path, False) in self.log.accesses for other in (action, "write")):
                    self._add_file(action, path)

    def on_database(self, path: str) -> None:
        """Note a SQLite file that a connection has open."""
        with self._noting():
            self._on_database(path)

    def on_socket(self, sock: Any, address: Any = None) -> None:
        """Note the peer of a `connect` or a send."""
        with suppress(OSError):
            if (peer := guard.peer_of(sock, address or sock.getpeername())) is not None:
                self.on_peer(*peer)

    def on_peer(self, host: str, port: int | None) -> None:
        """Note a connection, or something sent on one."""
        if guard.is_exempt_caller():
            return
        with self._noting():
            if is_path(host):
                if is_system_socket(host) or "/pymp-" in host:
                    return
                host = host if host.startswith("@") else os.path.realpath(host)
            elif host in ("localhost", "::1"):
                host = "127.0.0.1"
            if port != 0 and not (host == "127.0.0.1" and port and self._owner.is_proxy(port)):
                names = sorted(guard.names_of(host) - {"localhost"})
                self.log.add_peer(authority(host, port), names=names, doubt=_doubt())

    def on_native_peer(self, peer: str) -> None:
        """Note a "host:port" or a Unix socket that native code has used."""
        host, _, port = peer.rpartition(":")
        if is_path(peer) or not port.isdigit():
            self.on_peer(peer, None)
        else:
            self.on_peer(host.strip("[]"), int(port))

    def on_process(self, command: Any, streams: Collection[tuple[Any, str]] = ()) -> None:
        """Note a process that is about to start. `streams` are the files that it gets, with their use."""
        self.processes += 1
        with suppress(TypeError):
            words = command if isinstance(command, (list, tuple)) else [command]
            self._commands.append(list(map(os.fsdecode, words)))
            with self._noting():
                if program := _privileged_program(self._commands[-1]):
                    self.needs_privileges = True
                    self.log.add_gap(f"it ran `{program}`, which gains privileges and so cannot be observed")
        for stream, action in streams:
            with suppress(AttributeError, OSError, ValueError):
                descriptor = stream if isinstance(stream, int) else stream.fileno()
                if descriptor > 2:
                    self.on_descriptor(descriptor, action)

    def on_inheritance(self) -> None:
        """Note that a process is about to get every descriptor that is inheritable."""
        with self._noting():
            command = " ".join(self._commands[-1]) if self._commands else ""
            for descriptor in _descriptors():
                with suppress(OSError):
                    if descriptor <= 2 or not os.get_inheritable(descriptor):
                        continue
                    if re.search(rf"(&|/fd/){descriptor}\b", command) or not _is_background(descriptor):
                        self.log.add_gap(_INHERITED)

    def add_gap(self, what: str) -> None:
        """Note something that the call did, and whose reach cannot be seen."""
        with self._noting():
            self.log.add_gap(what)

    @contextmanager
    def working_thread(self) -> Iterator[None]:
        """Note that another thread works for the call for the length of the block."""
        token = object()
        self._threads.add(token)
        try:
            yield
        finally:
            with self._noting():
                self._threads.discard(token)

    def end(self, arguments: Any) -> None:
        """Send the report, because the call has ended. `arguments` are the call's, as JSON."""
        with self._noting():
            self._has_ended, self._arguments = True, arguments
            if gap := self._native.gap_at_end():
                self.log.add_gap(gap)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Hide the block from the hooks. An action that cannot be resolved fails by itself."""
        with entered(OUTSIDE):
            with suppress(OSError, TypeError, ValueError):
                yield
            if self._has_ended and os.getpid() == self._pid and (report := self._report()) != self._sent:
                self._sent = report
                self._send(report)

    def _report(self) -> dict[str, Any]:
        for path in self.databases.changed():
            self.log.add_file("write", path)
            if read := self.log.accesses.pop(("read", path, False), None):
                self.log.accesses["write", path, False]["at"] = read["at"]
        report = self.log.report()
        if _is_under_landlock():
            doubt = "the agent's process is under Landlock rules"
            report["accesses"] = [{**access, "doubt": doubt} for access in report["accesses"]]
        report["blind_spot"] = native_calls.blind_spot()
        report["view"] = view_of_files()
        if self._threads:
            report["gaps"].append(_STILL_RUNNING)
        is_shell = bool(self._commands) and any(
            _is_command_of(words, command) for words in _texts(self._arguments) for command in self._commands
        )
        return {**report, "started": self.processes, "forked": self._has_forked, "is_shell": is_shell}

    def _on_open(self, path: Any, mode: object, flags: int, origin: str) -> None:
        folder = getattr(_local, "folder", None) if mode is None else None
        if folder is not None and getattr(_local, "opened", (None,))[0] == path:
            # `open` announces a name before it gives that to its `opener`, which has now put it elsewhere.
            self.log.accesses.pop(_local.opened[1], None)
        if flags & (getattr(os, "O_PATH", 0) | getattr(os, "O_DIRECTORY", 0)):
            return
        is_write = bool(flags & file_events.WRITE_FLAGS)
        resolved = file_events.resolved(path, folder, follow=not flags & getattr(os, "O_NOFOLLOW", 0))
        if os.path.isdir(resolved) or os.path.islink(resolved) or origins.is_stream(path):
            return
        if origin == "import" and ((is_write and system_files.is_bytecode(resolved)) or _is_code(resolved)):
            return
        if flags & os.O_CREAT and flags & os.O_EXCL and os.path.lexists(resolved):
            return
        key = "write" if is_write else "read", resolved, False
        _local.opened = (None,) if key in self.log.accesses else (path, key)
        self._on_file(key[0], resolved, None, may_create=bool(flags & os.O_CREAT), is_open=True)

    def _on_paths(self, event: str, action: Action, origin: str) -> None:
        if origin == "import" and (action.access == "read" or _is_bytecode(action.paths[0][0])):
            return
        changes_folder = action.what in _CHANGING_FOLDER
        verb = "list" if action.what == "listed a folder" else action.access
        for position, (path, folder) in enumerate(action.paths):
            path = file_events.resolved("." if path is None else path, folder, follow=not changes_folder)
            if action.what in _CREATING and os.path.lexists(path):
                return
            may_create = action.what in _CREATING or position > 0
            if not self._on_file(verb, path, None, may_create=may_create, changes_folder=changes_folder):
                return
            if changes_folder and not may_create:
                self.log.removed.add(os.path.normpath(path))

    def _on_file(
        self,
        action: str,
        path: Any,
        folder: int | None,
        *,
        follow: bool = False,
        may_create: bool = False,
        changes_folder: bool = False,
        is_open: bool = False,
    ) -> bool:
        """Note an access that is about to be tried. Return False if it is certain to fail."""
        path = os.path.normpath(file_events.resolved(path, folder, follow=follow))
        exists = os.path.lexists(path)
        checked = os.path.dirname(path) if changes_folder or not exists else path
        if not exists and not (may_create and os.path.isdir(checked)):
            return False
        refused = None
        if (is_open or checked != path or action == "list") and not _may_access(checked, action):
            is_read_only = action == "write" and os.statvfs(checked).f_flag & os.ST_RDONLY
            refused = READ_ONLY if is_read_only else PERMISSION_DENIED
        self._add_file(action, path, exists=exists, refused=refused)
        return refused is None

    def _add_file(self, action: str, path: str, **details: Any) -> None:
        doubt = _doubt()
        if doubt and (path + os.sep).startswith(tuple(made + os.sep for made in self.log.created)):
            doubt = None
        elif doubt and housekeeping.is_library_finalizer("tempfile"):
            return  # The call did not make this temporary file.
        self.log.add_file(action, system_files.as_self(path), doubt=doubt, **details)

    def _on_database(self, path: Any) -> None:
        path = file_events.resolved(path, follow=True)
        if self.databases.add(path):
            self._on_file("read", path, None)


def view_of_files() -> list[Any]:
    """Return a value that is equal in two processes only if a path means the same in both."""
    root = os.stat(os.sep)
    view: list[Any] = [root.st_dev, root.st_ino]
    with suppress(OSError):
        view.append(os.readlink("/proc/self/ns/mnt"))
    return view


def _doubt() -> str | None:
    return housekeeping.FINALIZER if housekeeping.is_collecting() else None


def _is_under_landlock() -> bool:
    return sys.platform == "linux" and bool(process_marks.read(0).landlock)


def _install_wrappers(patches: Patches) -> None:
    """Wrap the functions that have no audit event, or whose event leaves out a path's folder."""
    native_calls.install(patches)
    builtin_calls.install(patches)
    housekeeping.install(patches)
    wrappers.follow_new_prototypes(patches)
    real_open = os.open

    @functools.wraps(real_open)
    def open_in_folder(*args: Any, dir_fd: int | None = None, **kwargs: Any) -> int:
        _local.folder = dir_fd
        try:
            return real_open(*args, dir_fd=dir_fd, **kwargs)
        finally:
            _local.folder = None

    def noting_creation(create: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(create)
        def noted(path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
            if (observation := origins.observation_of(current())) is not None:
                observation.on_action("", (), Action(_CREATING[0], "write", ((path, dir_fd),)))
            create(path, *args, dir_fd=dir_fd, **kwargs)

        return noted

    patched = {name: noting_creation(getattr(os, name)) for name in ("mkfifo", "mknod") if hasattr(os, name)}
    patched["open"] = open_in_folder  # type: ignore[assignment]
    supported = {wrapper for name, wrapper in patched.items() if getattr(os, name) in os.supports_dir_fd}
    patches.set(os, "supports_dir_fd", os.supports_dir_fd | supported)
    for name, wrapper in patched.items():
        patches.set(os, name, wrapper)


def _may_access(path: str, action: str) -> bool:
    wanted = os.W_OK if action == "write" else os.R_OK
    return os.access(path, wanted, effective_ids=os.access in os.supports_effective_ids)


def _is_code(path: str) -> bool:
    return path.endswith((".py", ".pyc", ".zip", ".egg", ".whl"))


def _is_bytecode(path: Any) -> bool:
    return system_files.is_bytecode(origins.path_text(path) or "")


def _descriptors() -> list[int]:
    try:
        return list(map(int, os.listdir("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")))
    except OSError:
        return []


def _is_background(descriptor: int) -> bool:
    """Return whether a descriptor is a standard stream's copy, or has leaked from the program above this."""
    status = os.fstat(descriptor)
    for other in (os.devnull, 0, 1, 2, f"/proc/{os.getppid()}/fd/{descriptor}"):
        with suppress(OSError):
            if os.path.samestat(status, os.stat(other)):
                return True
    return False


def _is_file(descriptor: int) -> bool:
    """Return whether a descriptor is open on a file or a folder that has a name."""
    with suppress(OSError):
        status = os.fstat(descriptor)
        return stat.S_IFMT(status.st_mode) in (stat.S_IFREG, stat.S_IFDIR) and status.st_nlink > 0
    return False


def _channel(descriptor: int) -> tuple[int, int] | None:
    """Return what identifies a pipe, a socket or a terminal, or None for any other file."""
    with suppress(OSError):
        status = os.fstat(descriptor)
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            return status.st_dev, status.st_ino
        if stat.S_ISCHR(status.st_mode) and os.isatty(descriptor):
            return -1, descriptor  # The controlling ends of all terminals share one inode.
    return None


def _privileged_program(command: list[str]) -> str | None:
    """Return the first program in a command or in its shell script that would run as another user."""
    if sys.platform != "linux" or os.geteuid() == 0:
        return None
    scripts = [word for before, word in zip(command, command[1:]) if re.fullmatch(r"-\w*c", before)]
    for name in dict.fromkeys(_COMMAND_NAME.findall("\n".join([*command[:1], *scripts]))):
        if (path := shutil.which(name)) and system_files.gains_privileges(os.stat(path)):
            return str(os.path.basename(path))
    return None


def _texts(value: Any) -> Iterator[list[str]]:
    """Yield each text in a JSON value as a list of one, and each list of texts as it is."""
    if isinstance(value, str) and value.strip():
        yield [value]
    elif isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        yield value
    elif isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _is_command_of(argument: list[str], command: list[str]) -> bool:
    """Return whether a call's argument is the command that it ran, and not just a value in one."""
    text = argument[0].strip() if len(argument) == 1 else " ".join(argument)
    for position, word in enumerate(command):
        if position == 0 or (command[position - 1].startswith("-") and command[position - 1].endswith("c")):
            before, found, _ = word.partition(text)
            if found and before.rstrip(" '\"")[-1:] in ("", "&", ";", "\n", "(", "{"):
                return True
    with suppress(ValueError):
        words = shlex.split(text) if len(argument) == 1 else argument
        start = len(command) - len(words)
        return bool(words) and command[start:] == words and (start == 0 or command[start - 1] == "--")
    return False


def _forget_fork() -> None:
    _local.mark = None


def _mark_forked_copy() -> None:
    mark, _local.mark = getattr(_local, "mark", None), None
    if mark is not None and sys.platform == "linux":
        with suppress(OSError, ValueError):
            process_marks.write(0, mark)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_forget_fork, after_in_child=_mark_forked_copy)
