"""The waits that the clock knows."""

from __future__ import annotations

import _thread
import math
import os
import select
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

# Some code spells "for ever" as a huge number, and a jump that far would overflow dates.
FOR_EVER = 10 * 365 * 86400.0


class Wait:
    """One thread's wait. This kind is ended only by its deadline."""

    def __init__(self, what: str, *, is_timeout: bool = True) -> None:
        self.what = what
        self.is_timeout = is_timeout
        """Whether reaching the deadline means giving up on something, which a sleep does not."""
        self.deadline = math.inf
        self.thread = threading.current_thread()
        self._bell = _thread.allocate_lock()
        self._bell.acquire()

    def block(self, seconds: float | None) -> bool:
        """Wait for real, until poked at the latest. True if what was waited for has come."""
        self._bell.acquire(True, -1 if seconds is None else seconds)
        return self.is_woken()

    def poke(self) -> None:
        """From any thread, at any time: make `block` return."""
        with suppress(RuntimeError):
            self._bell.release()

    def is_woken(self) -> bool:
        """From any thread, consuming nothing: whether the thread may be about to go on."""
        return False

    def last_deadline(self) -> float:
        """The latest deadline behind this wait. Only an event loop has more than one."""
        return self.deadline

    def joined(self) -> threading.Thread | None:
        return None


class Notification(Wait):
    """Stands in a condition's list of waiters, where `notify` takes it for a lock."""

    notified = False

    def release(self) -> None:
        self.notified = True
        self.poke()

    def is_woken(self) -> bool:
        return self.notified


class Join(Wait):
    """Nothing can interrupt a real join, so it is made in slices. The thread's end is seen at once."""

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
        if self._target is threading.main_thread():
            return bool(vars(threading).get("_SHUTTING_DOWN"))
        return vars(threading)["_active"].get(self._target.ident) is not self._target

    def joined(self) -> threading.Thread | None:
        return self._target


class Readable(Wait):
    """A wait for bytes on a socket. Close it afterwards."""

    def __init__(self, sock: Any) -> None:
        super().__init__("a reply")
        self._socket = sock
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        self._closing = threading.RLock()
        self._pipe: tuple[int, ...] = os.pipe()
        os.set_blocking(self._pipe[1], False)
        self._poll.register(self._pipe[0], select.POLLIN)

    def block(self, seconds: float | None) -> bool:
        ready = {fd for fd, _ in self._poll.poll(None if seconds is None else min(seconds, 86400) * 1000)}
        if self._pipe[0] in ready:
            os.read(self._pipe[0], 4096)
        return bool(ready - {self._pipe[0]})

    def poke(self) -> None:
        with self._closing, suppress(BlockingIOError):
            if self._pipe:
                os.write(self._pipe[1], b"!")

    def is_woken(self) -> bool:
        fd = self._socket.fileno()
        return fd >= 0 and any_readable([fd])  # Closing a socket does not wake its reader.

    def close(self) -> None:
        with self._closing:
            pipe, self._pipe = self._pipe, ()
        for fd in pipe:
            os.close(fd)


def any_readable(descriptors: Iterable[int]) -> bool:
    poll = select.poll()
    for fd in descriptors:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(0))
