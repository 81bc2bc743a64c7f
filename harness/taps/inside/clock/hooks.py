"""Installs the clock's hooks, and holds those for `threading`."""

from __future__ import annotations

import functools
import select
import sys
import threading
from contextlib import suppress
from typing import Any

from ..patches import Patches
from . import event_loops, time_functions, sockets
from .lookup import waiting_clock
from .stacks import is_in, is_test_tool, module_of
from .waits import Join, Notification


def install(patches: Patches) -> None:
    time_functions.swap(patches)
    _hook_conditions(patches)
    _hook_joins(patches)
    event_loops.install(patches)
    if hasattr(select, "poll"):
        sockets.install(patches)


def _hook_conditions(patches: Patches) -> None:
    real_wait = threading.Condition.wait

    @functools.wraps(real_wait)
    def wait(self: Any, timeout: float | None = None) -> bool:
        clock = waiting_clock()
        if clock is None or not (timeout is None or timeout > 0) or not self._is_owned():
            return real_wait(self, timeout)
        caller = sys._getframe(1).f_back or sys._getframe(1)
        if is_in(caller, "threading", "start"):
            # The new thread is about to answer, and an error here would make a pool lose its worker.
            clock.start()
            return real_wait(self, timeout)
        # A tap that waits on an event is only passing the time.
        waiter = Notification("another thread", is_timeout=not is_test_tool(module_of(caller)))
        self._waiters.append(waiter)
        saved = self._release_save()
        try:
            return clock.wait(waiter, timeout)
        finally:
            self._acquire_restore(saved)
            if not waiter.notified:
                with suppress(ValueError):
                    self._waiters.remove(waiter)

    patches.set(threading.Condition, "wait", wait)


def _hook_joins(patches: Patches) -> None:
    real_join = threading.Thread.join

    @functools.wraps(real_join)
    def join(self: threading.Thread, timeout: float | None = None) -> None:
        clock = waiting_clock()
        if clock is None or not (timeout is None or timeout > 0) or (clock.ended and _is_closing_a_loop()):
            return real_join(self, timeout)
        real_join(self, 0)  # For its errors.
        if self.is_alive():
            clock.wait(Join(self, real_join), timeout)

    patches.set(threading.Thread, "join", join)


def _is_closing_a_loop() -> bool:
    """`asyncio.run` joins its pool on a thread of its own, and would wait for ever if that were unwound."""
    target = getattr(threading.current_thread(), "_target", None)
    return getattr(target, "__qualname__", None) == "BaseEventLoop._do_shutdown"
