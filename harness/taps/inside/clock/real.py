"""The interpreter's own time functions, whoever has replaced them."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any


def builtin(name: str) -> Any:
    function = getattr(time, name)
    if type(function) is BuiltinFunctionType or time.__spec__ is None or time.__spec__.loader is None:
        return function
    # We are being imported under a test's mock, which must not be kept for good.
    fresh = importlib.util.module_from_spec(time.__spec__)
    time.__spec__.loader.exec_module(fresh)
    return getattr(fresh, name)


monotonic: Callable[[], float] = builtin("monotonic")
sleep: Callable[[float], None] = builtin("sleep")
