"""The interpreter's original time functions, unaffected by the clock or by a test's mocks.

The harness measures all its own waits, deadlines and durations with these, so a test may freeze time.
"""

from __future__ import annotations

import functools
import importlib.util
import sys
import time
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any


def builtin(name: str) -> Any:
    """Return the original function of the `time` module that has this name."""
    function = getattr(time, name)
    if type(function) is BuiltinFunctionType or time.__spec__ is None or time.__spec__.loader is None:
        return function
    # A test has mocked the function. Load a fresh copy of `time`, so that the mock is not kept for ever.
    fresh = importlib.util.module_from_spec(time.__spec__)
    time.__spec__.loader.exec_module(fresh)
    return getattr(fresh, name)


# freezegun replaces every module attribute that is one of the originals, so those are kept inside wrappers.
monotonic: Callable[[], float] = functools.partial(builtin("monotonic"))
_time: Callable[[], float] = functools.partial(builtin("time"))
sleep: Callable[[float], None] = builtin("sleep")


def is_travelling() -> bool:
    """Return whether time-machine is at work. It changes the original `time.time` itself."""
    escape_hatch = getattr(sys.modules.get("time_machine"), "escape_hatch", None)
    return escape_hatch is not None and escape_hatch.is_travelling()


def timestamp() -> float:
    """Return the real seconds since the epoch."""
    seconds: float = sys.modules["time_machine"].escape_hatch.time.time() if is_travelling() else _time()
    return seconds
