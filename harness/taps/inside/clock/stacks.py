"""Reads other threads' stacks safely."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ..compat.libraries import TEST_RUNNER_PACKAGES

_PACKAGE = __name__.rpartition(".")[0] + "."
_TEST_TOOLS = TEST_RUNNER_PACKAGES | {"harness", __name__.partition(".")[0]}
_gc_lock = threading.RLock()


def is_test_tool(module: str) -> bool:
    """Return whether a module belongs to the harness or the test runner, rather than to the agent."""
    return module.partition(".")[0] in _TEST_TOOLS or module.endswith(".clock.real")


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame is running."""
    return str(frame.f_globals.get("__name__"))


def is_clock_frame(frame: FrameType) -> bool:
    """Return whether a frame is running this package's code."""
    return module_of(frame).startswith(_PACKAGE)


def is_in(frame: FrameType, module: str, function: str) -> bool:
    """Return whether a frame is running this function of this module."""
    return frame.f_code.co_name == function and module_of(frame) == module


def top_frames() -> dict[int, FrameType]:
    """Return each thread's innermost frame, by its ident."""
    with gc_paused():
        return sys._current_frames()


def stack_from(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and its callers, innermost first."""
    frames = []
    with gc_paused():
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames


def locals_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of a frame's local variables."""
    with gc_paused():
        return dict(frame.f_locals)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Pause garbage collection while frames are being read.

    Before Python 3.12, creating a frame object can start a collection, whose finalisers let other threads
    run. The interpreter then deadlocks on its list of threads, or reads a frame that has gone.
    """
    with _gc_lock:
        paused = sys.version_info < (3, 12) and gc.isenabled()
        try:
            if paused:
                gc.disable()
            yield
        finally:
            if paused:
                gc.enable()


def _renew_lock() -> None:
    global _gc_lock
    _gc_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A fork waits for the lock, so that the child never starts with garbage collection paused.
    os.register_at_fork(
        before=lambda: _gc_lock.acquire(),
        after_in_parent=lambda: _gc_lock.release(),
        after_in_child=_renew_lock,
    )
