"""Stand-ins for the functions of the `time` module. They work for good, inside a run or not."""

from __future__ import annotations

import functools
from typing import Any

from . import real
from .lookup import codes_clock, waiting_clock
from .waits import FOR_EVER, Wait


class _Replacement:
    """An object and not a function: like the builtin, it must not bind when it is stored on a class."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._real = real.builtin(name)
        functools.update_wrapper(self, self._real)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (f"time:{self._name}",)

    def __repr__(self) -> str:
        return repr(self._real)


class _Seconds(_Replacement):
    def __call__(self) -> Any:
        clock = codes_clock()
        return self._real() if clock is None else self._real() + clock.offset


class _Nanoseconds(_Replacement):
    def __call__(self) -> Any:
        clock = codes_clock()
        return self._real() if clock is None else self._real() + round(clock.offset * 1e9)


class Sleep(_Replacement):
    def __call__(self, seconds: float, /) -> None:
        clock = waiting_clock()
        if clock is None or not isinstance(seconds, (int, float)) or not 0 < seconds < 25 * FOR_EVER:
            self._real(seconds)  # It also has the errors for bad arguments.
        else:
            clock.wait(Wait("the end of a sleep", is_timeout=False), seconds)


REPLACEMENTS: dict[str, object] = {
    "sleep": Sleep("sleep"),
    **{name: _Seconds(name) for name in ("time", "monotonic", "perf_counter")},
    **{name: _Nanoseconds(name) for name in ("time_ns", "monotonic_ns", "perf_counter_ns")},
}
