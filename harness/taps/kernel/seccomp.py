"""Installs a seccomp filter that pauses network calls, and lets a supervisor answer them.

See seccomp(2) and seccomp_unotify(2). The kernel is called through ctypes, because the Python bindings either
need the system's libseccomp or insist on starting the process themselves.

Landlock is no substitute: it can block a connection but not report it, and the run must fail even if the
agent swallows the error. sandlock is a large native library that needs Linux 6.7. The filter is written for
x86-64 and aarch64, and only x86-64 is tested.
"""

import ctypes
import errno
import functools
import os
import socket
import struct
from contextlib import suppress
from typing import NamedTuple

HANDOVER_FLAGS = 0x4 | 0x80 | 0x800 | 0x4000
"""The flags of a `sendmsg` that the filter does not pause, so that a process can pass on its own listener.

They are MSG_DONTROUTE, MSG_EOR, MSG_CONFIRM and MSG_NOSIGNAL, a combination that has no other use.
"""
AF_NETLINK = 16
FOREIGN_CALL = "a 32-bit socket call"
FOREIGN_EXIT = "the exit of a 32-bit program"


class _Architecture(NamedTuple):
    audit_id: int
    seccomp: int
    numbers: tuple[int, ...]
    """The number of each of `_CALLS`."""
    socket_calls_32_bit: tuple[int, ...]
    exit_32_bit: int


_CALLS = ("socket", "connect", "bind", "listen", "sendto", "sendmsg", "sendmmsg")
_ARCHITECTURES = {
    "x86_64": _Architecture(0xC000003E, 317, (41, 42, 49, 50, 44, 46, 307), (102, 359), 252),
    "aarch64": _Architecture(0xC00000B7, 277, (198, 203, 200, 201, 206, 211, 269), (281,), 248),
}
_IO_URING_SETUP = 425
_X32_BIT = 0x40000000

_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 4, 8, 32
_RETURNS = {"allow": 0x7FFF0000, "pause": 0x7FC00000, "missing": 0x00050000 | errno.ENOSYS}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET, _ARGUMENTS_OFFSET = 0, 4, 16

_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_CONTINUE = 1
_SET_DESCRIPTOR = 1


class PausedCall(NamedTuple):
    """A system call that waits for the supervisor's answer."""

    listener: int
    id: int
    thread: int
    name: str
    arguments: tuple[int, ...]

    @property
    def is_for_guard(self) -> bool:
        """Whether this is a network call, and not one that is paused only to be observed."""
        return self.name in _CALLS or self.name == FOREIGN_CALL

    def proceed(self) -> None:
        """Let the kernel carry out the call."""
        self._answer(0, _CONTINUE)

    def finish(self, error: int) -> None:
        """Make the call return without being carried out. It succeeds if `error` is 0."""
        self._answer(-error, 0)

    def is_waiting(self) -> bool:
        """Return False if the caller has been killed or interrupted."""
        try:
            _ioctl(self.listener, _IS_VALID, struct.pack("=Q", self.id))
        except OSError:
            return False
        return True

    def replace_descriptor(self, theirs: int, ours: int, flags: int) -> None:
        """Make one of the caller's file descriptors refer to one of our files."""
        request = struct.pack("=QIIII", self.id, _SET_DESCRIPTOR, ours, theirs, flags)
        _ioctl(self.listener, _ADD_DESCRIPTOR, request)

    def _answer(self, error: int, flags: int) -> None:
        with suppress(FileNotFoundError):  # The caller is no longer waiting.
            _ioctl(self.listener, _SEND, struct.pack("=QqiI", self.id, 0, error, flags))


def is_known_architecture() -> bool:
    """Return whether there is a filter for this machine and this build of Python."""
    return os.uname().machine in _ARCHITECTURES and struct.calcsize("P") == 8


def install(*, every_send: bool, observed: bool = False) -> int:
    """Put the calling thread and its future children under the filter, for good. Return the listener.

    With `every_send`, even a `send` that names no peer is paused. If it is `observed`, so are the calls
    in `syscalls`. Raises `OSError` if the kernel refuses.
    """
    instructions = ctypes.create_string_buffer(_program(every_send, observed))
    program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(instructions))
    _check(_libc().prctl(*map(ctypes.c_ulong, (_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))))

    def set_filter(flags: int) -> int:
        arguments = map(ctypes.c_long, (_architecture().seccomp, _SET_MODE_FILTER, flags))
        return _check(_libc().syscall(*arguments, program))

    try:
        return set_filter(_NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE_RECV)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    return set_filter(_NEW_LISTENER | _SPEC_ALLOW)  # Before Linux 5.19, a signal can interrupt a paused call.


def receive(listener: int) -> PausedCall | None:
    """Return the next call of a listener that is readable, or None if its caller has gone."""
    try:
        data = _ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
    except (FileNotFoundError, InterruptedError):
        return None
    call_id, thread, _, number, audit_id, _, *arguments = _NOTIFICATION.unpack(data)
    name = FOREIGN_EXIT if number == _architecture().exit_32_bit else FOREIGN_CALL
    if audit_id == _architecture().audit_id:
        numbers = _architecture().numbers
        name = _CALLS[numbers.index(number)] if number in numbers else _observed_names()[number]
    return PausedCall(listener, call_id, thread, name, tuple(arguments))


@functools.cache
def _program(every_send: bool, observed: bool) -> bytes:
    """Return the filter as classic BPF. A string in the listing is a label, and None means "go on"."""
    architecture = _architecture()
    calls = dict(zip(_CALLS, architecture.numbers, strict=True))
    always_paused = ["connect", "bind", "listen", "sendmmsg"]
    if every_send:
        always_paused.append("sendto")
    observed_calls = _observed_names() if observed else {}
    calls_32_bit = [*architecture.socket_calls_32_bit, *([architecture.exit_32_bit] if observed else [])]
    listing: list[str | tuple[int, int, str | None, str | None]] = [
        (_LOAD, _NUMBER_OFFSET, None, None),
        # A ring connects and sends with no system call. Programs fall back when the kernel has none.
        (_IF_EQUAL, _IO_URING_SETUP, "missing", None),
        (_LOAD, _ARCHITECTURE_OFFSET, None, None),
        (_IF_EQUAL, architecture.audit_id, None, "32-bit"),
        (_LOAD, _NUMBER_OFFSET, None, None),
        (_IF_AT_LEAST, _X32_BIT, "missing", None),
        *((_IF_EQUAL, calls[name], "pause", None) for name in always_paused),
        *((_IF_EQUAL, number, "pause", None) for number in observed_calls),
        (_IF_EQUAL, calls["socket"], "socket", None),
        (_IF_EQUAL, calls["sendmsg"], "sendmsg", None),
        (_IF_EQUAL, calls["sendto"], None, "allow"),
        (_LOAD, _ARGUMENTS_OFFSET + 8 * 5, None, None),  # The length of the address.
        (_IF_EQUAL, 0, "allow", "pause"),
        "sendmsg",
        (_LOAD, _ARGUMENTS_OFFSET + 8 * 2, None, None),
        (_IF_EQUAL, HANDOVER_FLAGS, "allow", "pause"),
        "socket",
        (_LOAD, _ARGUMENTS_OFFSET, None, None),
        (_IF_EQUAL, socket.AF_UNIX, "allow", None),
        (_IF_EQUAL, AF_NETLINK, "allow", None),
        (_LOAD, _ARGUMENTS_OFFSET + 8, None, None),
        (_IF_ANY_BIT, socket.SOCK_DGRAM, "pause", "allow"),  # SOCK_RAW has this bit too.
        "32-bit",
        (_LOAD, _NUMBER_OFFSET, None, None),
        *((_IF_EQUAL, number, "pause", None) for number in calls_32_bit),
    ]
    for label, action in _RETURNS.items():
        listing += [label, (_RETURN, action, None, None)]

    instructions: list[tuple[int, int, str | None, str | None]] = []
    positions: dict[str, int] = {}
    for line in listing:
        if isinstance(line, str):
            positions[line] = len(instructions)
        else:
            instructions.append(line)
    program = b""
    for position, (code, value, *labels) in enumerate(instructions):
        jumps = [positions[label] - position - 1 if label else 0 for label in labels]
        program += struct.pack("=HBBI", code, *jumps, value)
    return program


@functools.cache
def _observed_names() -> dict[int, str]:
    from harness.taps.kernel import syscalls

    return syscalls.names_by_number(os.uname().machine)


@functools.cache
def _architecture() -> _Architecture:
    return _ARCHITECTURES[os.uname().machine]


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _ioctl(listener: int, request: int, data: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(data, len(data))
    _check(_libc().ioctl(listener, ctypes.c_ulong(request), buffer))
    return buffer.raw


def _check(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
