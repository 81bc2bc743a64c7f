"""Reads where other threads are."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_PACKAGE = __name__.rpartition(".")[0] + "."
_TEST_TOOLS = {"harness", __name__.partition(".")[0], "pytest", "_pytest", "pytest_timeout", "pluggy"}
_TEST_TOOLS |= {"xdist", "execnet"}
_collector_lock = threading.RLock()


def is_test_tool(module: str) -> bool:
    """Whether a module belongs to what runs the test, as opposed to what is tested."""
    return module.partition(".")[0] in _TEST_TOOLS or module.endswith(".clock.real")


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_clocks(frame: FrameType) -> bool:
    return module_of(frame).startswith(_PACKAGE)


def is_in(frame: FrameType, module: str, function: str) -> bool:
    return frame.f_code.co_name == function and module_of(frame) == module


def tops() -> dict[int, FrameType]:
    """Each thread's innermost frame, by its ident."""
    with no_collection():
        return sys._current_frames()


def outwards(frame: FrameType | None) -> list[FrameType]:
    frames = []
    with no_collection():
        while frame is not None:
            frames.append(frame)
            frame = frame.f_back
    return frames


def locals_of(frame: FrameType) -> dict[str, Any]:
    with no_collection():
        return dict(frame.f_locals)


@contextmanager
def no_collection() -> Iterator[None]:
    """Before Python 3.12, making a frame object can start a collection, whose finalisers let other
    threads run. The interpreter then deadlocks on its list of threads, or reads a frame that has gone.
    """
    with _collector_lock:
        paused = sys.version_info < (3, 12) and gc.isenabled()
        try:
            if paused:
                gc.disable()
            yield
        finally:
            if paused:
                gc.enable()


def _renew_lock() -> None:
    global _collector_lock
    _collector_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    # A fork waits for the lock, so that the copy never starts with its collector paused.
    os.register_at_fork(
        before=lambda: _collector_lock.acquire(),
        after_in_parent=lambda: _collector_lock.release(),
        after_in_child=_renew_lock,
    )
