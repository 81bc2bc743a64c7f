"""The interpreter's original time functions, unaffected by the clock or by a test's mocks."""

from __future__ import annotations

import importlib.util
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


monotonic: Callable[[], float] = builtin("monotonic")
sleep: Callable[[float], None] = builtin("sleep")
