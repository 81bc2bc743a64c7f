"""Judges the calls that C libraries make during one call of a tool."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from contextlib import suppress

from ..file_events import WRITE_FLAGS
from . import native_calls, system_files
from .native_calls import NativeCall

_NETWORK_SETTINGS = ("/etc/hosts", "/etc/services", "/etc/protocols")
_HARDWARE = ("/sys/devices/", "/sys/bus/", "/sys/class/")
_ACTIONS = {
    "list": "listed a folder",
    "change": "changed a file",
    "descriptor": "used a descriptor that it had not opened",
    "network": "used the network or a Unix socket",
    "process": "started a process",
    "load": "loaded another library, which may have used a file,",
    "other": "may have used a file",
}


class NativeActivity:
    """What one call's C libraries do. `older_descriptors` were open when the call began."""

    def __init__(self, older_descriptors: Collection[int]) -> None:
        native_calls.refresh()
        self.reader = native_calls.Reader()
        self.reader.note_python_threads()
        self._older_descriptors = {key: status for key in older_descriptors if (status := _status(key))}
        self._has_opened = False
        self._older_threads: set[int] = set()
        with suppress(OSError):
            self._older_threads = set(map(int, os.listdir("/proc/self/task")))
        self._thread_starter: str | None = None

    def gap(self, call: NativeCall, *, may_have_removed: bool) -> str | None:
        """Return what a call did, unless it reached nothing that matters.

        If the tool `may_have_removed` files, one that is missing now may have been there for the call.
        """
        if call.kind is None:
            return "C libraries made more calls than the harness could follow"
        if call.kind == "thread":
            self._thread_starter = call.library
            return None
        if call.is_import and call.kind in ("load", "list"):
            return None
        if call.kind == "descriptor" and not self._is_older(call.value):
            return None  # It was judged when it was opened.
        self._has_opened |= call.kind in ("open", "fopen")
        is_write = _opens_for_writing(call)
        if call.kind != "load" and os.path.isabs(call.path) and _is_routine(call, is_write, may_have_removed):
            return None
        action = _ACTIONS.get(call.kind, "wrote a file" if is_write else "read a file")
        return f"it {action} from a C library (`{call.function}` in {call.library})"

    def gap_at_end(self) -> str | None:
        """Return a gap if a library has started a thread that may yet reach something."""
        if self._thread_starter is None or self.reader.running_native_threads() <= self._older_threads:
            return None
        return f"the C library {self._thread_starter} started a thread of its own, which has not ended"

    def _is_older(self, descriptor: int) -> bool:
        """Another thread may have closed a socket since, so that a library's own file got its number."""
        before = self._older_descriptors.get(descriptor)
        if before is not None and self._has_opened and stat.S_ISSOCK(before.st_mode):
            return (now := _status(descriptor)) is not None and os.path.samestat(before, now)
        return before is not None


def is_touch(call: NativeCall) -> bool:
    """Return whether a call that leaves a gap also shows that the tool must not run in a replay.

    What a library reads or loads to set itself up does not, since only its first user happens to cause that.
    """
    if call.kind == "load":
        return os.sep in call.path and not system_files.is_installed(os.path.realpath(call.path))
    return not (call.is_import and call.kind in ("open", "fopen") and not _opens_for_writing(call))


def _status(descriptor: int) -> os.stat_result | None:
    with suppress(OSError):
        return os.fstat(descriptor)
    return None


def _opens_for_writing(call: NativeCall) -> bool:
    if call.kind == "fopen":
        mode = call.value.to_bytes(2, "little", signed=True)
        return not mode.startswith(b"r") or mode == b"r+"
    return call.kind == "open" and bool(call.value & WRITE_FLAGS)


def _is_routine(call: NativeCall, is_write: bool, may_have_removed: bool) -> bool:
    path = system_files.as_self(os.path.realpath(call.path))
    if system_files.is_harmless(path):
        return True
    if is_write:
        return False
    if system_files.is_installed(path) or path in _NETWORK_SETTINGS or path.startswith(_HARDWARE):
        return True
    if call.is_import and path.endswith("/openssl.cnf"):  # Each copy of OpenSSL has its own place for it.
        return True
    if may_have_removed:
        return False
    return not os.path.exists(path) or (call.kind == "open" and os.path.isdir(path))
