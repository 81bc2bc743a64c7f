"""Makes an idle asyncio loop a known wait."""

from __future__ import annotations

import _socket
import functools
import heapq
import math
import select
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..patches import Patches
from ..scope import Owner, RunEnded
from . import real
from .lookup import threads_clock, waiting_clock
from .sockets import leads_to_proxy
from .waits import Wait, any_readable

if TYPE_CHECKING:
    from .run_clock import Clock

# The callbacks behind `asyncio.timeout`, `asyncio.wait_for` and anyio's cancel scopes.
_TIME_LIMITS = ("_on_timeout", "_release_waiter", "_timeout")


def install(patches: Patches) -> None:
    patches.when_imported("asyncio.base_events", lambda module: _hook_time(patches, module))
    if hasattr(select, "poll"):
        patches.when_imported("selectors", lambda module: _hook_selectors(patches, module))


def running_loop() -> Any:
    find = getattr(sys.modules.get("asyncio.events"), "_get_running_loop", None)
    return find and find()


def timers_of(loop: Any) -> list[Any]:
    return [timer for timer in list(getattr(loop, "_scheduled", ())) if not timer.cancelled()]


def _callback_name(timer: Any) -> str:
    return getattr(timer._callback, "__name__", "")


class Loops:
    """What a clock keeps about the loops that live by it."""

    def __init__(self) -> None:
        self.host = running_loop()
        """The loop of an async test. It is older than the run and must outlive it."""
        self.limits = {id(t): t for t in timers_of(self.host) if _callback_name(t) in _TIME_LIMITS}
        """The time limits that the test has put round the run, which keep to real time."""
        self._postponed = 0.0
        self._threads: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._unwound: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        if self.host is not None:
            self.note(self.host)

    def note(self, loop: Any) -> None:
        self._threads[loop] = threading.get_ident()

    def unwind_once(self, loop: Any, endings: int) -> None:
        if loop is not self.host and self._unwound.get(loop, 0) < endings:
            self._unwound[loop] = endings
            raise RunEnded

    def postpone_limits(self, offset: float) -> None:
        if self.limits and offset != self._postponed:
            for timer in self.limits.values():
                timer._when += offset - self._postponed
            self._postponed = offset
            heapq.heapify(self.host._scheduled)

    def return_to_real_time(self, offset: float) -> None:
        """This thread's time is going back, so the timers that are left on its loops must go with it."""
        self.postpone_limits(offset)
        for reference in self._threads.keyrefs():
            loop = reference()
            if loop is not None and self._threads[loop] == threading.get_ident():
                for timer in getattr(loop, "_scheduled", ()):
                    timer._when -= offset


class _Idle(Wait):
    def __init__(self, loop: Any, timers: list[Any], owner: Owner) -> None:
        first = min(timers, key=lambda timer: timer.when(), default=None)
        sleeping = first is not None and _callback_name(first) == "_set_result_unless_cancelled"
        keys = list(loop._selector.get_map().values())
        self._known = all(key.fd == loop._ssock.fileno() or _reads_proxy(key, owner) for key in keys)
        what = "its event loop" if self._known else "its event loop, which has real connections"
        super().__init__(what, is_timeout=not sleeping)
        self.due = math.inf if first is None else first.when()
        self._loop = loop
        self._timers = timers
        self._descriptors = [key.fd for key in keys]

    def poke(self) -> None:
        self._loop._write_to_self()

    def is_woken(self) -> bool:
        return not self._known or bool(self._loop._ready) or any_readable(self._descriptors)

    def last_deadline(self) -> float:
        return max((timer.when() for timer in self._timers if timer.when() < math.inf), default=math.inf)


def _reads_proxy(key: Any, owner: Owner) -> bool:
    if key.events != sys.modules["selectors"].EVENT_READ:
        return False
    try:
        borrowed = _socket.socket(fileno=key.fd)
    except OSError:
        return False
    try:
        return leads_to_proxy(borrowed, owner)
    finally:
        borrowed.detach()


def _hook_time(patches: Patches, module: Any) -> None:
    real_time = module.BaseEventLoop.time

    @functools.wraps(real_time)
    def time(self: Any) -> Any:
        # All of a loop's tasks must agree on the time, the harness's own among them.
        clock = threads_clock()
        return real_time(self) if clock is None else real.monotonic() + clock.offset

    patches.set(module.BaseEventLoop, "time", time)


def _hook_selectors(patches: Patches, module: Any) -> None:
    for name in ("EpollSelector", "KqueueSelector", "PollSelector", "SelectSelector"):
        if hasattr(module, name):
            patches.set(getattr(module, name), "select", _hooked(getattr(module, name).select))


def _hooked(real_select: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real_select)
    def select(self: Any, timeout: float | None = None) -> Any:
        clock = waiting_clock()
        loop = clock and running_loop()
        if clock is None or getattr(loop, "_selector", None) is not self:
            return real_select(self, timeout)
        clock.loops.note(loop)
        try:
            if timeout is not None and timeout <= 0:
                return real_select(self, timeout)
            return _idle(clock, loop, functools.partial(real_select, self, timeout))
        finally:
            if loop is clock.loops.host:
                clock.loops.postpone_limits(clock.offset)

    return select


def _idle(clock: Clock, loop: Any, block: Callable[[], Any]) -> Any:
    timers = [timer for timer in timers_of(loop) if id(timer) not in clock.loops.limits]
    wait = _Idle(loop, timers, clock.owner)
    with clock.waiting_in(wait, wait.due):
        clock.loops.unwind_once(loop, clock.endings)
        events = block()
    clock.loops.unwind_once(loop, clock.endings)
    return events
