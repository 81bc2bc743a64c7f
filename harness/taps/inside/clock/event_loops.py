"""Represents an idle asyncio loop as a wait, and keeps loops' timers consistent with the clock."""

from __future__ import annotations

import heapq
import math
import sys
import threading
import weakref
from typing import Any

from ..compat import cpython, libraries
from ..scope import Owner, RunEnded
from .waits import Timer, Wait, any_readable, is_flag_poll, leads_to_proxy


def timers_of(loop: Any) -> list[Any]:
    """Return a loop's timers that have not been cancelled."""
    return [timer for timer in list(cpython.timer_heap(loop)) if not timer.cancelled()]


class EventLoops:
    """What a clock knows about the event loops that use its time."""

    def __init__(self) -> None:
        self.test_loop = cpython.running_loop()
        """The loop of an async test. It is older than the run and must outlive it."""
        self.test_timeouts = {
            id(timer): timer
            for timer in timers_of(self.test_loop)
            if cpython.is_timeout_timer(timer) or libraries.is_cancel_scope_timer(timer)
        }
        """The timers of the timeouts that the test has put around the run. They stay on real time."""
        self._postponed_by = 0.0
        self._thread_idents: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._last_unwound: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.guests: dict[Any, set[Any]] = {}
        """The loops of foreign threads that use this clock, each with its tasks that a call keeps waiting."""
        if self.test_loop is not None:
            self.register(self.test_loop)

    def register(self, loop: Any) -> None:
        """Record that this thread is running a loop."""
        self._thread_idents[loop] = threading.get_ident()

    def unwind_once(self, loop: Any, end_count: int) -> None:
        """Raise `RunEnded` in an agent's loop, but only once for each time that the clock has been ended."""
        is_agents_own = loop is not self.test_loop and loop not in self.guests
        if is_agents_own and self._last_unwound.get(loop, 0) < end_count:
            self._last_unwound[loop] = end_count
            raise RunEnded

    def postpone_test_timeouts(self, offset: float) -> None:
        """Delay the test's timeouts by the time that has been skipped, so that a skip cannot trigger them."""
        if self.test_timeouts and offset != self._postponed_by:
            for timer in self.test_timeouts.values():
                cpython.shift_timer(timer, offset - self._postponed_by)
            self._postponed_by = offset
            heapq.heapify(cpython.timer_heap(self.test_loop))

    def return_to_real_time(self, offset: float) -> None:
        """Move back the timers on this thread's loops, because the thread is returning to real time."""
        self.postpone_test_timeouts(offset)
        for reference in self._thread_idents.keyrefs():
            loop = reference()
            if loop is not None and self._thread_idents[loop] == threading.get_ident():
                for timer in cpython.timer_heap(loop):
                    cpython.shift_timer(timer, -offset)


class LoopWait(Wait):
    """The wait of an event loop that has nothing to run until a timer is due or a socket is readable."""

    def __init__(self, loop: Any, timers: list[Any], owner: Owner) -> None:
        first = min(timers, key=lambda timer: timer.when(), default=None)
        is_sleeping = first is not None and cpython.is_sleep_timer(first)
        keys = list(cpython.selector_of(loop).get_map().values())
        self._has_real_connections = not all(
            key.fd == cpython.wakeup_descriptor(loop) or _waits_for_the_run(key, owner) for key in keys
        )
        what = "its event loop"
        if self._has_real_connections:
            what += ", which has real connections"
        super().__init__(what, is_timeout=not is_sleeping)
        self.first_timer_due = math.inf if first is None else first.when()
        self._loop = loop
        self._timers = timers
        self._descriptors = [key.fd for key in keys]

    def interrupt(self) -> None:
        cpython.wake_loop(self._loop)

    def is_woken(self) -> bool:
        return (
            self._has_real_connections
            or cpython.has_ready_callbacks(self._loop)
            or any_readable(self._descriptors)
        )

    def timers(self) -> list[Timer]:
        return [
            Timer(timer.when(), cpython.is_sleep_timer(timer) and is_flag_poll(cpython.sleeping_frame(timer)))
            for timer in self._timers
        ]


def _waits_for_the_run(key: Any, owner: Owner) -> bool:
    """Return whether a socket waits for the proxy, or for the test that is talking to this app."""
    if key.events != sys.modules["selectors"].EVENT_READ:
        return False
    try:
        borrowed = cpython.raw_socket(fileno=key.fd)
    except OSError:
        return False
    try:
        return leads_to_proxy(borrowed, owner) or _is_served_by_app(borrowed, owner)
    finally:
        borrowed.detach()


def _is_served_by_app(sock: Any, owner: Owner) -> bool:
    address = sock.getsockname() if owner.app_port is not None else None
    return isinstance(address, tuple) and address[1] == owner.app_port
