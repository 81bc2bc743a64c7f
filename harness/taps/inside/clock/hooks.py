"""Patches `threading`, asyncio and sockets so that their waits are registered with the run's clock."""

from __future__ import annotations

import functools
import select
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from ..compat import cpython
from ..patches import Patches
from ..scope import RunEnded, current_job
from . import real, time_functions
from .event_loops import LoopWait, timers_of
from .run_clock import Clock, clock_for_replies, clock_for_thread, clock_for_waits, guest_clock
from .stacks import is_in, is_test_tool, module_of
from .waits import ConditionWait, JoinWait, SocketWait, any_readable, is_disconnected, leads_to_proxy


def install(patches: Patches) -> None:
    """Install all of the clock's hooks. They affect only threads whose run has a `Clock`."""
    cpython.probe_for_clock(patches)
    time_functions.install(patches)
    _hook_conditions(patches)
    _hook_joins(patches)
    patches.when_imported("asyncio.base_events", lambda module: _hook_loop_time(patches, module))
    if hasattr(select, "poll"):
        patches.when_imported("selectors", lambda module: _hook_selectors(patches, module))
        patches.when_imported("socket", lambda module: _hook_sockets(patches, module))
        patches.when_imported("ssl", lambda module: _hook_tls_sockets(patches, module))


# threading


def _hook_conditions(patches: Patches) -> None:
    real_wait = threading.Condition.wait

    @functools.wraps(real_wait)
    def wait(self: Any, timeout: float | None = None) -> bool:
        clock = clock_for_replies()
        if clock is None or not (timeout is None or timeout > 0) or not cpython.holds_condition(self):
            return real_wait(self, timeout)
        caller = sys._getframe(1).f_back or sys._getframe(1)
        if is_in(caller, *cpython.THREAD_START):
            # The new thread is about to report in, and raising here would make a pool lose its worker.
            if not clock.is_clean:
                clock.start()
            return real_wait(self, timeout)
        # When the harness's own code waits on an event, that is a sleep rather than a timeout.
        is_own = is_test_tool(module_of(caller))
        if not is_own and clock_for_thread() is None:
            return real_wait(self, timeout)
        waiter = ConditionWait("another thread", is_timeout=not is_own)
        cpython.waiters_of(self).append(waiter)
        saved = cpython.release_condition(self)
        try:
            return clock.wait(waiter, timeout)
        finally:
            cpython.restore_condition(self, saved)
            if not waiter.notified:
                with suppress(ValueError):
                    cpython.waiters_of(self).remove(waiter)

    patches.set(threading.Condition, "wait", wait)


def _hook_joins(patches: Patches) -> None:
    real_join = threading.Thread.join

    @functools.wraps(real_join)
    def join(self: threading.Thread, timeout: float | None = None) -> None:
        clock = clock_for_waits()
        if clock is None or not (timeout is None or timeout > 0) or (clock.ended and _is_closing_a_loop()):
            return real_join(self, timeout)
        real_join(self, 0)  # This raises the usual errors, such as for a thread that has not started.
        if self.is_alive():
            clock.wait(JoinWait(self, real_join), timeout)

    patches.set(threading.Thread, "join", join)


def _is_closing_a_loop() -> bool:
    """`asyncio.run` joins its pool on a separate thread, and would wait for ever if that were unwound."""
    return cpython.is_shutting_down_executor(threading.current_thread())


# Event loops


def _hook_loop_time(patches: Patches, module: Any) -> None:
    real_time = module.BaseEventLoop.time

    @functools.wraps(real_time)
    def time(self: Any) -> Any:
        # All of a loop's tasks must agree on the time, including the harness's own.
        clock = clock_for_thread()
        return real_time(self) if clock is None else real.monotonic() + clock.offset

    patches.set(module.BaseEventLoop, "time", time)


def _override_class_time(loop: Any) -> None:
    """Keep a loop on the clock although freezegun's `real_asyncio` has given its class another `time`."""
    cls = type(loop)
    if "time" in vars(cls) and cls is sys.modules["asyncio"].SelectorEventLoop and "time" not in vars(loop):
        same_loop = weakref.proxy(loop)

        def time() -> Any:
            clock = clock_for_thread()
            return cls.time(same_loop) if clock is None else clock.now()

        loop.time = time


def _hook_selectors(patches: Patches, module: Any) -> None:
    for name in ("EpollSelector", "KqueueSelector", "PollSelector", "SelectSelector"):
        if hasattr(module, name):
            patches.set(getattr(module, name), "select", _wrap_select(getattr(module, name).select))


def _wrap_select(real_select: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real_select)
    def select(self: Any, timeout: float | None = None) -> Any:
        clock = clock_for_waits() or guest_clock()
        loop = clock and cpython.running_loop()
        if clock is None or not clock.takes_waits() or cpython.selector_of(loop) is not self:
            return real_select(self, timeout)
        clock.loops.register(loop)
        _override_class_time(loop)
        try:
            if timeout is not None and timeout <= 0:
                return real_select(self, timeout)
            return _wait_in_loop(clock, loop, functools.partial(real_select, self, timeout))
        finally:
            if loop is clock.loops.test_loop:
                clock.loops.postpone_test_timeouts(clock.offset)

    return select


def _wait_in_loop(clock: Clock, loop: Any, block: Callable[[], Any]) -> Any:
    timers = [timer for timer in timers_of(loop) if id(timer) not in clock.loops.test_timeouts]
    wait = LoopWait(loop, timers, clock.owner)
    with clock.waiting_in(wait, wait.first_timer_due):
        clock.loops.unwind_once(loop, clock.end_count)
        events = block()
    clock.loops.unwind_once(loop, clock.end_count)
    if wait.must_unwind and loop is not clock.loops.test_loop:
        raise RunEnded
    return events


# Blocking reads from the run's proxy. The socket's timeout is the deadline.


def _clock_for_socket(sock: Any) -> Clock | None:
    clock = clock_for_replies()
    if clock is None or sock.gettimeout() == 0:
        return None
    is_to_proxy = leads_to_proxy(sock, clock.owner)
    # The proxy may have reset the connection already.
    if clock.refuses_replies and current_job() and (is_to_proxy or is_disconnected(sock)):
        raise RunEnded
    return clock if is_to_proxy else None


def _wait_for_bytes(clock: Clock, sock: Any, seconds: float | None, message: str) -> None:
    with closing(SocketWait(sock)) as wait:
        if not clock.wait(wait, seconds):
            raise cpython.SocketTimeout(message)
    if clock.refuses_replies and current_job():
        raise RunEnded


def _hook_sockets(patches: Patches, module: Any) -> None:
    real_recv, real_recv_into = module.socket.recv, module.socket.recv_into

    def before_read(sock: Any, flags: int) -> None:
        if flags & ~(module.MSG_PEEK | module.MSG_WAITALL):
            return
        clock = _clock_for_socket(sock)
        if clock is not None and not any_readable([sock.fileno()]):
            _wait_for_bytes(clock, sock, sock.gettimeout(), "timed out")

    @functools.wraps(real_recv)
    def recv(self: Any, size: int, flags: int = 0, /) -> Any:
        if size > 0:
            before_read(self, flags)
        return real_recv(self, size, flags)

    @functools.wraps(real_recv_into)
    def recv_into(self: Any, buffer: Any, nbytes: int = 0, flags: int = 0) -> Any:
        if 0 <= nbytes <= memoryview(buffer).nbytes > 0:
            before_read(self, flags)
        return real_recv_into(self, buffer, nbytes, flags)

    patches.set(module.socket, "recv", recv)
    patches.set(module.socket, "recv_into", recv_into)


def _hook_tls_sockets(patches: Patches, module: Any) -> None:
    real_read = module.SSLSocket.read

    @functools.wraps(real_read)
    def read(self: Any, len: int = 1024, buffer: Any = None) -> Any:
        clock = _clock_for_socket(self)
        if clock is None:
            return real_read(self, len, buffer)
        timeout = self.gettimeout()
        began = clock.now()
        # A readable descriptor may hold only a session ticket or half a record, so try the read itself.
        while True:
            self.settimeout(0)
            try:
                return real_read(self, len, buffer)
            except module.SSLWantReadError:
                pass
            except module.SSLWantWriteError:
                break
            finally:
                if self.fileno() >= 0:
                    self.settimeout(timeout)
            left = None if timeout is None else timeout - (clock.now() - began)
            _wait_for_bytes(clock, self, left, "The read operation timed out")
        return real_read(self, len, buffer)

    patches.set(module.SSLSocket, "read", read)
