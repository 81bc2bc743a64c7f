"""Tells from its stack what a sleeping thread that is not the run's own is waiting for."""

from __future__ import annotations

import sys
import threading
from collections.abc import Hashable
from itertools import takewhile
from types import FrameType
from typing import Any, NamedTuple

from .stacks import is_clocks, is_in, locals_of, module_of, no_collection, outwards
from .times import Sleep

_POOLS = "concurrent.futures.thread"


class Posture(NamedTuple):
    places: frozenset[Hashable]
    """Where it is: its stack or, for an event loop, where each task is."""
    on_call: bool = False
    """Whether nothing but another thread or a client will make it go on."""
    at_queue: bool = False
    """Whether it is a worker that is waiting for its next piece of work."""
    nap: float | None = None
    """The length of the sleep that it is in."""
    may_nap: bool = False
    """Whether it could be in a sleep that began before the hooks were there."""
    loop: Any = None
    doze: FrameType | None = None
    """The frame of a nap that nobody has cut short. Each nap has a new one."""
    listens_to: Any = None
    """The selector of a server that is waiting for a client."""
    moved: bool = False
    """Whether it went on while it was being read, so that nothing is known."""


def posture_of(top: FrameType) -> Posture:
    try:
        return _read(top)
    except (AttributeError, LookupError, RuntimeError):  # A frame, a task or a variable has gone.
        return Posture(frozenset(), moved=True)


def _read(top: FrameType) -> Posture:
    # A wait must look the same whether or not it goes through a hook, which may replace `Condition.wait`.
    frames = [frame for frame in outwards(top) if not is_clocks(frame)]
    if len(frames) > 1 and all(is_in(frame, "threading", "wait") for frame in frames[:2]):
        del frames[0]
    here: frozenset[Hashable] = frozenset([tuple((frame.f_code, frame.f_lineno) for frame in frames)])
    if not frames:
        return Posture(here, on_call=True)
    if top.f_code is Sleep.__call__.__code__:
        return Posture(here, nap=_seconds(top, "seconds"), doze=top)
    module = module_of(frames[0])
    if is_in(frames[0], _POOLS, "_worker") or any(is_in(frame, "queue", "get") for frame in frames[:2]):
        return Posture(here, on_call=True, at_queue=True)
    if module == "threading":
        return _in_threading(frames, here)
    running = next((f for f in frames[:4] if is_in(f, "asyncio.base_events", "run_forever")), None)
    if running is not None and module in ("selectors", "asyncio.base_events"):
        loop = locals_of(running)["self"]
        with no_collection():
            return Posture(frozenset(map(_place_of_task, sys.modules["asyncio"].all_tasks(loop))), loop=loop)
    serving = module in ("selectors", "socket", "ssl") and "socketserver" in map(module_of, frames)
    if serving and module == "selectors" and is_in(frames[1], "socketserver", "serve_forever"):
        return Posture(here, on_call=True, listens_to=locals_of(frames[1]).get("selector"))
    on_call = serving or module.startswith(("execnet.", "concurrent.futures._base"))
    return Posture(here, on_call=on_call, may_nap="sleep" in frames[0].f_code.co_names)


def _in_threading(frames: list[FrameType], here: frozenset[Hashable]) -> Posture:
    inside = list(takewhile(lambda frame: module_of(frame) == "threading", frames))
    for_a_future = any(module_of(f).startswith("concurrent.") for f in frames[len(inside) : len(inside) + 1])
    nap = _seconds(frames[0], "timeout") if frames[0].f_code.co_name == "wait" and not for_a_future else None
    event = None if nap is None else locals_of(frames[0]).get("self")
    unset = type(event) is threading.Event and not event.is_set() and vars(event)["_cond"]._waiters
    return Posture(here, on_call=nap is None, nap=nap, doze=frames[0] if unset else None)


def _seconds(frame: FrameType, name: str) -> float | None:
    value = locals_of(frame).get(name)
    return value if isinstance(value, (int, float)) else None


def _place_of_task(task: Any) -> Hashable:
    place = []
    coroutine = task.get_coro()
    while getattr(coroutine, "cr_frame", None) is not None:
        place.append((coroutine.cr_code, coroutine.cr_frame.f_lineno))
        coroutine = coroutine.cr_await
    return tuple(place)
