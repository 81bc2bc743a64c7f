"""Works out from its stack what a sleeping foreign thread is waiting for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable
from types import FrameType
from typing import Any, NamedTuple

from ..compat import cpython
from .stacks import gc_paused, is_clock_frame, is_in, locals_of, module_of, stack_from
from .waits import sleep_in_real_time


class ThreadState(NamedTuple):
    """What a thread's stack says about its current wait."""

    places: frozenset[Hashable]
    """Where the thread is: its stack or, for an event loop, the stack of each task."""
    needs_waking: bool = False
    """Whether only another thread or a client can make it continue."""
    at_queue: bool = False
    """Whether it is a worker that is waiting for its next task."""
    sleep_seconds: float | None = None
    """The length of the sleep or timed wait that it is in."""
    may_be_sleeping: bool = False
    """Whether it could be in a sleep that began before the hooks were installed."""
    loop: Any = None
    """The event loop that it is running."""
    sleep_frame: FrameType | None = None
    """The frame of a sleep that nobody has interrupted. Each sleep has a new frame."""
    server_selector: Any = None
    """The selector of a server that is waiting for a client."""
    moved: bool = False
    """Whether it moved on while its stack was being read, so that nothing is known."""


def state_of(top: FrameType) -> ThreadState:
    """Return the state of the thread whose innermost frame is `top`."""
    try:
        return _read_state(top)
    except (AttributeError, LookupError, RuntimeError):  # A frame, a task or a variable has gone.
        return ThreadState(frozenset(), moved=True)


def _read_state(top: FrameType) -> ThreadState:
    # A wait must look the same whether or not it goes through a hook, which may replace `Condition.wait`.
    frames = [frame for frame in stack_from(top) if not is_clock_frame(frame)]
    if len(frames) > 1 and all(is_in(frame, *cpython.CONDITION_OR_EVENT_WAIT) for frame in frames[:2]):
        del frames[0]
    places: frozenset[Hashable] = frozenset([tuple((frame.f_code, frame.f_lineno) for frame in frames)])
    if not frames:
        return ThreadState(places, needs_waking=True)
    if top.f_code is sleep_in_real_time.__code__:
        return ThreadState(places, sleep_seconds=_number_in(top, "seconds"), sleep_frame=top)
    if is_in(frames[0], *cpython.POOL_WORKER) or any(
        is_in(frame, *cpython.QUEUE_GET) for frame in frames[:2]
    ):
        return ThreadState(places, needs_waking=True, at_queue=True)

    module = module_of(frames[0])
    if module == "threading":
        return _state_in_threading(frames, places)
    loop_frame = next((frame for frame in frames[:4] if is_in(frame, *cpython.LOOP_RUN_FOREVER)), None)
    if loop_frame is not None and module in ("selectors", "asyncio.base_events"):
        loop = locals_of(loop_frame)["self"]
        with gc_paused():
            tasks = sys.modules["asyncio"].all_tasks(loop)
            return ThreadState(frozenset(map(_place_of_task, tasks)), loop=loop)

    is_serving = module in ("selectors", "socket", "ssl") and "socketserver" in map(module_of, frames)
    if is_serving and module == "selectors" and is_in(frames[1], *cpython.SERVE_FOREVER):
        selector = locals_of(frames[1]).get(cpython.SERVER_SELECTOR_VARIABLE)
        return ThreadState(places, needs_waking=True, server_selector=selector)
    needs_waking = is_serving or module.startswith(("execnet.", cpython.FUTURES_MODULE))
    return ThreadState(places, needs_waking, may_be_sleeping="sleep" in frames[0].f_code.co_names)


def _state_in_threading(frames: list[FrameType], places: frozenset[Hashable]) -> ThreadState:
    """Return the state of a thread that is in `threading`. Only a timed wait can be a poller's sleep."""
    top = frames[0]
    caller = next((module for module in map(module_of, frames) if module != "threading"), "")
    waits_for_future = caller.startswith("concurrent.")
    timeout = None
    if is_in(top, *cpython.CONDITION_OR_EVENT_WAIT) and not waits_for_future:
        timeout = _number_in(top, cpython.WAIT_TIMEOUT_VARIABLE)
    if timeout is None:
        return ThreadState(places, needs_waking=True)
    event = locals_of(top).get("self")
    if type(event) is threading.Event and not event.is_set() and cpython.event_has_waiters(event):
        return ThreadState(places, sleep_seconds=timeout, sleep_frame=top)
    return ThreadState(places, sleep_seconds=timeout)


def _number_in(frame: FrameType, variable: str) -> float | None:
    value = locals_of(frame).get(variable)
    return value if isinstance(value, (int, float)) else None


def _place_of_task(task: Any) -> Hashable:
    place = []
    coroutine = task.get_coro()
    while getattr(coroutine, "cr_frame", None) is not None:
        place.append((coroutine.cr_code, coroutine.cr_frame.f_lineno))
        coroutine = coroutine.cr_await
    return tuple(place)
