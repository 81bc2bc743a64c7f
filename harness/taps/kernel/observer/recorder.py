"""Works out which tool call a paused system call belongs to, and notes what it reaches in that call's log."""

import ctypes
import json
import os
import socket
import stat
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core.lazy import lazy_regex
from harness.taps.inside import process_marks
from harness.taps.inside.hosts import canonical, is_system_socket
from harness.taps.inside.process_marks import Mark
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.inside.touch_detection import listings, system_files
from harness.taps.inside.touch_detection.access_log import PERMISSION_DENIED, AccessLog
from harness.taps.kernel import dns, seccomp, syscalls
from harness.taps.kernel.caller import Caller, Peer, is_localhost
from harness.taps.kernel.observer import landlock, paths, programs
from harness.taps.kernel.observer.python_listings import PythonListings
from harness.taps.kernel.observer.refusals import refusal
from harness.taps.kernel.syscalls import PathArgument

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW, _AT_SYMLINK_FOLLOW = -100, 0x100, 0x400
_RESOLVE_IN_ROOT = 0x10
_PROCESS_FOLDER = lazy_regex(r"/proc/(\d+)(?=/|$)")
_OWN_SOCKETS = lazy_regex(r"/pymp-[^/]+/(listener|sock)-")
_TERMINAL = lazy_regex(r"/dev/pts/\d+")
_ACTIONS = {"read": "read", "list": "list", "announce": "list", "open folder": "list", "run": "run"}
_HIDDEN = "it does not exist inside the sandbox"
_UNKNOWN_RULES = "the process is under Landlock rules that were made elsewhere"
_FOREIGN = "it is on a file system that only the sandbox has"
_MAYBE_IMPORT = "this Python runs without the harness's hooks, so an import may have done that"


class Recorder:
    """The logs of one run's tool calls. `search_path` is the agent's `sys.path`."""

    def __init__(self, search_path: Sequence[str]) -> None:
        self._logs: dict[int, AccessLog] = defaultdict(lambda: AccessLog(time.monotonic))
        self._started: Counter[int] = Counter()
        """How many processes each step has started directly."""
        self._proxy_users: set[int] = set()
        """The steps in which a program that has no hooks has connected to the proxy."""
        self._looked_up: dict[int, set[str]] = defaultdict(set)
        self._privileged: dict[int, str] = {}
        """For each step, a program that it ran, and that could not gain its privileges."""
        self._run = 0
        """The run's number in the marks of its processes, which is its proxy's port. 0 until one is seen."""
        self._proxy_files: set[str] = set()
        self._landlock = landlock.Landlock()
        self._programs = programs.Programs()
        self._listings = PythonListings(search_path)

    def note(self, call: seccomp.PausedCall) -> None:
        """Note what a call is about to reach, if a tool's process is making it."""
        caller, mark = Caller(call), Mark()
        try:
            mark = process_marks.read(call.thread)
            if mark.step is None and call.name.startswith("execve"):
                mark = self._adopt(caller, mark)
            if call.name in syscalls.LANDLOCK_CALLS:
                domain = self._landlock.follow(caller, mark.landlock)
                if domain != mark.landlock:
                    process_marks.write(call.thread, mark._replace(landlock=domain))
            elif mark.step is not None:
                self._run = mark.run
                self._note_call(caller, mark, self._logs[mark.step])
        except Exception as error:  # The caller would otherwise wait for ever.
            if mark.step is not None and call.is_waiting() and not _fails_anyway(error):
                self._logs[mark.step].add_gap(
                    f"the harness could not inspect a `{call.name}` call of `{caller.program()}` "
                    f"({type(error).__name__})"
                )

    def report(self, step: int) -> dict[str, Any]:
        """Return a step's log, with the number of processes that it started and those that still run."""
        for folder, name in self._listings.unproven(step):
            self._logs[step].add_file("list", folder, process=name, doubt=_MAYBE_IMPORT)
        report = self._logs[step].report()
        for access in report["accesses"]:
            if access["action"] == "connect" and "names" not in access:
                access["names"] = _names_of(access["target"], self._looked_up[step])
        return report | {
            "started": self._started[step],
            "running": self._running(step),
            "privileged": self._privileged.get(step),
            "used_proxy": step in self._proxy_users,
        }

    def _adopt(self, caller: Caller, mark: Mark) -> Mark:
        """Mark a process that is about to run a program, if its environment says that a tool started it."""
        pointer = caller.call.arguments[2 if caller.call.name == "execve" else 3]
        prefix = f"{RUN_VARIABLE}="
        variables = caller.texts(pointer)
        settings: dict[str, Any] = next(
            (json.loads(text[len(prefix) :]) for text in variables if text.startswith(prefix)), {}
        )
        if settings.get("parent") is None:
            return mark
        mark = mark._replace(run=settings["port"], step=settings["parent"])
        process_marks.write(caller.call.thread, mark)
        self._started[settings["parent"]] += 1
        self._proxy_files.update(
            os.path.realpath(text.partition("=")[2])
            for text in variables
            if text.startswith(("SSL_CERT_FILE=", "NODE_EXTRA_CA_CERTS="))
        )
        return mark

    def _running(self, step: int) -> list[str]:
        if not self._run:
            return []
        names = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                if process_marks.read(int(pid))[:2] == (self._run, step):
                    name, _, rest = Path(f"/proc/{pid}/stat").read_text("latin-1").rpartition(") ")
                    if rest[0] not in "ZX":
                        names.append(name.partition("(")[2])
        return names

    def _note_call(self, caller: Caller, mark: Mark, log: AccessLog) -> None:
        name, thread = caller.call.name, caller.call.thread
        if name.startswith("execve"):
            self._listings.note_start(thread)
        if name in syscalls.FILE_CALLS:
            for argument in syscalls.FILE_CALLS[name].paths:
                if not self._note_path(caller, mark, log, argument):
                    break
        elif name in (seccomp.FOREIGN_CALL, seccomp.FOREIGN_EXIT):
            log.add_gap(f"`{programs.name_of(caller)}` is a 32-bit program")
        elif name in syscalls.OPAQUE_CALLS:
            log.add_gap(f"`{programs.name_of(caller)}` opened a file with `{name}`")
        elif name in syscalls.SIGNAL_CALLS:
            log.has_changed |= _signals_another(caller, mark)
        elif name in syscalls.PROCESS_CHANGES:
            log.has_changed |= _changes_another(caller, mark)
        elif name in syscalls.MOUNT_CALLS:
            log.has_changed |= paths.shares_namespace(thread, "mnt")
        elif name in syscalls.SYSTEM_CHANGES or name == "listen":  # Whoever connects may be sent anything.
            log.has_changed = True
        elif name == "connect":
            self._note_peer(caller, mark, log, caller.peer())
        elif name == "bind" and (path := caller.socket_file()):
            self._note_file(caller, mark, log, "create", path, paths.find(thread, None, path, follow=False))
        elif name.startswith("send") and not caller.sends_on_connected_stream():
            for message in caller.messages(with_payload=caller.protocol().startswith("UDP")):
                if mark.step is not None and (query := dns.parse_query(message.payload)):
                    self._looked_up[mark.step].update(query.names())
                if message.peer is not None:
                    self._note_peer(caller, mark, log, message.peer)

    def _note_path(self, caller: Caller, mark: Mark, log: AccessLog, argument: PathArgument) -> bool:
        """Note one path of a call. Return False if the call fails on it, and so does not reach the next."""
        call = caller.call
        pointer = 0 if argument.path is None else call.arguments[argument.path]
        given = caller.text(pointer) if pointer else ""
        folder = None if argument.folder is None else ctypes.c_int(call.arguments[argument.folder]).value
        flags = 0 if argument.flags is None else call.arguments[argument.flags]
        follow, resolve = argument.follows, 0
        if argument.operation == "open":
            if call.name == "openat2":
                flags, _, resolve = struct.unpack("=QQQ", caller.read(flags, 24))
            elif call.name == "creat":
                flags = os.O_WRONLY | os.O_CREAT
            if flags & os.O_PATH or flags & os.O_TMPFILE == os.O_TMPFILE or not given:
                return False
            self._programs.note_open(given)
            self._listings.note_open(caller, given)
            follow = not flags & os.O_NOFOLLOW and not (flags & os.O_CREAT and flags & os.O_EXCL)
        elif flags & (_AT_SYMLINK_NOFOLLOW | _AT_SYMLINK_FOLLOW):
            follow = bool(flags & _AT_SYMLINK_FOLLOW)
        found = paths.find(
            call.thread,
            None if folder == _AT_FDCWD else folder,
            given,
            follow=follow,
            is_root=bool(resolve & _RESOLVE_IN_ROOT),
        )
        operation = _open_operation(flags, found) if argument.operation == "open" else argument.operation
        return self._note_file(caller, mark, log, operation, given, found, pointer)

    def _note_file(
        self,
        caller: Caller,
        mark: Mark,
        log: AccessLog,
        operation: str,
        given: str,
        found: paths.Found,
        pointer: int = 0,
    ) -> bool:
        """Note an operation on a file. Return False if it is certain to fail."""
        thread, exists = caller.call.thread, found.status is not None
        action = _ACTIONS.get(operation, "write")
        may_create = operation in ("create", "replace")
        if operation == "none" or (operation == "create" and exists):
            return False
        if not exists and not found.is_unsearchable and not (may_create and found.has_folder):
            hidden = _hidden_path(given, may_create) if paths.is_sandboxed(thread) else None
            if hidden and (action == "write" or not self._is_routine(caller, action, given, hidden, pointer)):
                log.add_file(action, hidden, process=programs.name_of(caller), refused=_HIDDEN)
            return False
        if found.path is None:
            log.has_changed |= action == "write" and _is_anothers_descriptor(thread, given, mark)
            return True
        if operation == "run" and found.status and _is_denied_privileges(thread, found.status):
            self._privileged.setdefault(mark.step or 0, os.path.basename(given or found.path))
        path = _with_own_process_as_self(found.path, mark)
        if action == "write":
            if programs.refreshes_git_index(caller, path):
                action = "read"
            log.has_changed |= _TERMINAL.fullmatch(path) is not None
        elif operation != "announce" and self._is_routine(caller, action, given, path, pointer):
            return True
        wanted = {"read": os.R_OK, "run": os.X_OK, "write": os.W_OK}.get(operation, 0)
        if operation in ("open folder", "announce"):
            wanted = os.R_OK
        changes_folder = may_create or operation == "remove"
        refused = refusal(thread, found, wanted, changes_folder=changes_folder, is_write=action == "write")
        domain = self._landlock.domains[mark.landlock]
        rights = landlock.rights_for(caller.call.name, operation, found)
        if refused is None and domain.refuses(thread, found.path, rights):
            refused = "Landlock"
        # Only listing a folder counts, since programs also open one to use the files in it.
        if refused is None and (found.is_unsearchable or operation == "open folder"):
            return False
        doubt = None
        if operation == "list" and self._listings.may_be_importing(caller, path):
            if self._listings.excuses(caller, path, mark.step or 0, programs.name_of(caller)):
                return True
            doubt = _MAYBE_IMPORT
        elif found.is_foreign:
            doubt = _FOREIGN
        elif domain.is_partly_unknown:
            doubt = _UNKNOWN_RULES
        details = {"refused": refused} if refused else {"doubt": doubt}
        log.add_file(action, path, exists=exists, process=programs.name_of(caller), **details)
        if operation == "remove" and refused is None:
            log.removed.add(path)
        return refused is None

    def _is_routine(self, caller: Caller, action: str, given: str, path: str, pointer: int) -> bool:
        if system_files.is_installed(path) or path in self._proxy_files:
            return True
        if action == "list":  # Python's opening of a folder on its import path. The listing comes next.
            return bool(given) and self._listings.may_be_importing(caller, path)
        return self._programs.is_routine(caller, action, given, path, pointer)

    def _note_peer(self, caller: Caller, mark: Mark, log: AccessLog, peer: Peer) -> None:
        thread = caller.call.thread
        details: dict[str, str] = {}
        if peer.family == socket.AF_UNSPEC or peer.port == 0:
            return
        if peer.family == socket.AF_UNIX and (given := caller.socket_file()):
            found = paths.find(thread, None, given, follow=True)
            path = found.path if found.status else None
            if found.status is None and paths.is_sandboxed(thread):
                path, details = _hidden_path(given, False), {"refused": _HIDDEN}
            elif refusal(thread, found, os.W_OK, changes_folder=False, is_write=False):
                details = {"refused": PERMISSION_DENIED}
            if path is None or _OWN_SOCKETS.search(path):
                return
            if is_system_socket(path):
                log.has_changed |= path.endswith("log") or "/journal/" in path
                return
            peer = peer._replace(host=path)
        elif peer.family == seccomp.AF_NETLINK:
            log.has_changed |= paths.shares_namespace(thread, "net")
            return
        elif is_localhost(peer) and peer.port == mark.run:
            if mark.step is not None and not programs.executable_name(caller).startswith(("python", "node")):
                self._proxy_users.add(mark.step)
            return
        elif peer.port == dns.PORT and dns.is_name_server(peer.host):
            log.has_changed = True
            return
        elif not paths.shares_namespace(thread, "net"):
            if len(Path(caller.folder, "net/route").read_text().splitlines()) <= 1:
                details = {"refused": "the sandbox has no network"}
            elif not peer.is_ip or is_localhost(peer):
                details = {"doubt": "the sandbox has a network of its own"}
        elif mark.landlock and peer.port and caller.protocol().startswith("TCP"):
            domain = self._landlock.domains[mark.landlock]
            if domain.refuses_port(thread, peer.port):
                details = {"refused": "Landlock"}
            elif domain.is_partly_unknown:
                details = {"doubt": _UNKNOWN_RULES}
        log.add_peer(str(peer), process=programs.name_of(caller), **details)


def _open_operation(flags: int, found: paths.Found) -> str:
    if found.status is None and flags & os.O_CREAT:
        return "create"
    if flags & listings.FLAGS == listings.FLAGS and found.status and stat.S_ISDIR(found.status.st_mode):
        return "announce"
    if flags & os.O_DIRECTORY:
        return "open folder" if found.status is None or stat.S_ISDIR(found.status.st_mode) else "none"
    is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    if found.status and (is_exclusive or stat.S_IFMT(found.status.st_mode) in (stat.S_IFDIR, stat.S_IFLNK)):
        return "none"
    return "write" if flags & (os.O_ACCMODE | os.O_TRUNC) else "read"


def _hidden_path(given: str, may_create: bool) -> str | None:
    """Return the file that a path would have reached outside the sandbox, if there is one."""
    if os.path.isabs(given) and os.path.exists(os.path.dirname(given) if may_create else given):
        return os.path.realpath(given)
    return None


def _with_own_process_as_self(path: str, mark: Mark) -> str:
    if found := _PROCESS_FOLDER.match(path):
        with suppress(OSError):
            if process_marks.read(int(found[1]))[:2] == mark[:2]:
                return "/proc/self" + path[found.end() :]
    return path


def _signals_another(caller: Caller, mark: Mark) -> bool:
    target, signal = (ctypes.c_int(argument).value for argument in caller.call.arguments[:2])
    if signal == 0 or not paths.shares_namespace(caller.call.thread, "pid"):
        return False
    try:
        leader = abs(target) or os.getpgid(caller.call.thread)
        return process_marks.read(leader)[:2] != mark[:2]
    except OSError:
        return target < 0  # A group can outlive its leader.


def _changes_another(caller: Caller, mark: Mark) -> bool:
    target = ctypes.c_int(caller.call.arguments[0]).value
    is_query = caller.call.name == "prlimit64" and not caller.call.arguments[2]
    if target <= 0 or is_query or not paths.shares_namespace(caller.call.thread, "pid"):
        return False
    try:
        return process_marks.read(target)[:2] != mark[:2]
    except OSError:
        return False


def _is_anothers_descriptor(thread: int, given: str, mark: Mark) -> bool:
    """Return whether a path that leads to no named file, such as a pipe, may be another program's."""
    is_own = _with_own_process_as_self(given, mark).startswith(("/dev/", "/proc/self/"))
    return not is_own and (given.startswith("/proc/") or not paths.is_sandboxed(thread))


def _is_denied_privileges(thread: int, status: os.stat_result) -> bool:
    """Return whether it is only the observer's filter that keeps a program from gaining privileges."""
    if not system_files.gains_privileges(status) or paths.is_sandboxed(thread):
        return False
    return "NoNewPrivs:\t0" in Path("/proc/self/status").read_text("latin-1")


def _fails_anyway(error: Exception) -> bool:
    """Return whether the error comes from a bad descriptor, which the kernel will refuse too."""
    return isinstance(error, FileNotFoundError) and "/fd/" in str(error.filename)


def _names_of(target: str, looked_up: set[str]) -> list[str]:
    """Return the names that /etc/hosts gives an address, and those that the tool has looked up for it."""
    address, names = canonical(target.rpartition(":")[0]), []
    if address in ("", "localhost"):
        return []
    with suppress(OSError):
        for line in Path("/etc/hosts").read_text("latin-1").splitlines():
            words = line.partition("#")[0].split()
            if words and canonical(words[0]) == address:
                names += words[1:]
    for name in sorted(looked_up):
        with suppress(OSError, UnicodeError):
            if any(canonical(str(entry[4][0])) == address for entry in socket.getaddrinfo(name, None)):
                names.append(name)
    return names
