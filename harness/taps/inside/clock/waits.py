"""The kinds of wait that the clock can see and skip."""

from __future__ import annotations

import math
import os
import select
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from ..compat import cpython
from ..scope import Owner
from . import real

# Some code uses a huge timeout to mean "for ever", and skipping that far would overflow dates.
FOR_EVER = 10 * 365 * 86400.0


class Timer(NamedTuple):
    """One of the deadlines behind a wait."""

    due: float
    is_flag_poll: bool


def is_flag_poll(frame: FrameType | None) -> bool:
    """Return whether the sleep that a frame has begun is part of a loop that only checks a flag."""
    return frame is not None and cpython.is_in_flag_poll(frame.f_code, frame.f_lasti)


class Wait:
    """One thread's wait. This base class ends only at its deadline."""

    def __init__(self, what: str, *, is_timeout: bool = True) -> None:
        self.what = what
        """What the thread is waiting for, in words."""
        self.is_timeout = is_timeout
        """Whether reaching the deadline is a timeout, rather than the normal end of a sleep."""
        self.deadline = math.inf
        self.must_unwind = False
        """Whether the wait must raise `RunEnded`, although the clock has not ended."""
        self.must_run = False
        """Whether `Clock.wake` has asked the thread to run, and it has not yet come back to this wait."""
        self.thread = threading.current_thread()
        self._wakeup = cpython.allocate_lock()
        self._wakeup.acquire()

    def block(self, seconds: float | None) -> bool:
        """Block in real time, until interrupted at the latest. Return whether the awaited event happened."""
        self._wakeup.acquire(True, -1 if seconds is None else seconds)
        return self.is_woken()

    def interrupt(self) -> None:
        """Make `block` return. Any thread may call this at any time."""
        with suppress(RuntimeError):
            self._wakeup.release()

    def is_woken(self) -> bool:
        """Return whether the thread may be about to continue. Any thread may ask, and nothing is consumed."""
        return False

    def timers(self) -> list[Timer]:
        """Return the deadlines behind this wait. Only an event loop has more than one."""
        return [Timer(self.deadline, is_flag_poll=False)]

    def joined(self) -> threading.Thread | None:
        """Return the thread whose end is being waited for, if any."""
        return None


class Sleep(Wait):
    """A call of `time.sleep`."""

    def __init__(self, caller: FrameType) -> None:
        super().__init__("the end of a sleep", is_timeout=False)
        self._caller = caller

    def timers(self) -> list[Timer]:
        return [Timer(self.deadline, is_flag_poll(self._caller))]


class ConditionWait(Wait):
    """A wait on a `threading.Condition`. It takes the place of a lock in the condition's list of waiters."""

    notified = False

    def release(self) -> None:
        """Wake the thread. `Condition.notify` calls this."""
        self.notified = True
        self.interrupt()

    def is_woken(self) -> bool:
        return self.notified


class JoinWait(Wait):
    """A wait for a thread to end. A real join cannot be interrupted, so this makes many short ones."""

    def __init__(self, target: threading.Thread, join: Callable[[threading.Thread, float], None]) -> None:
        super().__init__(f"the end of thread {target.name!r}")
        self._target = target
        self._join = join
        self._slice = 0.001

    def block(self, seconds: float | None) -> bool:
        self._slice = min(self._slice * 1.5, 0.05)
        self._join(self._target, self._slice if seconds is None else min(seconds, self._slice))
        return not self._target.is_alive()

    def is_woken(self) -> bool:
        return cpython.has_finished(self._target)

    def joined(self) -> threading.Thread | None:
        return self._target


class SocketWait(Wait):
    """A wait for bytes on a socket. It must be closed afterwards."""

    def __init__(self, sock: Any) -> None:
        super().__init__("a reply")
        self._socket = sock
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self._pipe_lock = threading.RLock()
        self._pipe: tuple[int, ...] = os.pipe()
        os.set_blocking(self._pipe[1], False)
        self._poll.register(self._pipe[0], select.POLLIN)

    def block(self, seconds: float | None) -> bool:
        ready = {fd for fd, _ in self._poll.poll(None if seconds is None else min(seconds, 86400) * 1000)}
        if self._pipe[0] in ready:
            os.read(self._pipe[0], 4096)
        return bool(ready - {self._pipe[0]})

    def interrupt(self) -> None:
        with self._pipe_lock, suppress(BlockingIOError):
            if self._pipe:
                os.write(self._pipe[1], b"!")

    def is_woken(self) -> bool:
        fd = self._socket.fileno()
        return fd >= 0 and any_readable([fd])  # Closing a socket does not wake its reader.

    def close(self) -> None:
        """Close the pipe that `interrupt` uses."""
        with self._pipe_lock:
            pipe, self._pipe = self._pipe, ()
        for fd in pipe:
            os.close(fd)


def leads_to_proxy(sock: Any, owner: Owner) -> bool:
    """Return whether a socket is connected to the run's proxy."""
    try:
        peer = cpython.raw_socket.getpeername(sock)
    except OSError:
        return False
    return isinstance(peer, tuple) and peer[0] == "127.0.0.1" and owner.is_proxy(peer[1])


def is_disconnected(sock: Any) -> bool:
    """Return whether a stream socket has lost its peer."""
    try:
        cpython.raw_socket.getpeername(sock)
    except OSError:
        return True
    return False


def sleep_in_real_time(seconds: float) -> None:
    """Sleep without the clock. `thread_state` recognises this function's frame and reads `seconds`."""
    real.sleep(seconds)


def any_readable(descriptors: Iterable[int]) -> bool:
    """Return whether any of these descriptors can be read without blocking."""
    poll = select.poll()
    for fd in descriptors:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))
