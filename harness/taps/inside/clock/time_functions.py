"""Replaces the functions of the `time` module with ones that follow the run's clock.

A replacement also works outside a run, so it does no harm if the agent keeps a reference to one.
"""

from __future__ import annotations

import functools
import sys
import time
from typing import TYPE_CHECKING, Any

from ..patches import Patches
from . import real, references
from .references import Site, is_date_method, is_freezegun, is_frozen, is_time_function
from .run_clock import Clock, clock_for_code, clock_for_waits, preparations
from .waits import FOR_EVER, Sleep, sleep_in_real_time

if TYPE_CHECKING:
    from .dates import Dates

_PROCESS_WAITERS = ("subprocess", "psutil._psposix")
"""These modules sleep while they wait for a process, which the run may not have started."""


class _Replacement:
    """A callable object. Like a builtin, and unlike a function, it does not bind when stored on a class."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._real = real.builtin(name)
        functools.update_wrapper(self, self._real)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        import pkgutil

        return pkgutil.resolve_name, (f"time:{self._name}",)

    def __repr__(self) -> str:
        return repr(self._real)


class _Reading(_Replacement):
    """Reads one of the clocks. Time that the test has frozen stays frozen."""

    def __call__(self) -> Any:
        # freezegun cannot find the references that were replaced with this object, so pass the call on.
        current = getattr(time, self._name)
        if is_frozen(current) and not is_freezegun(sys._getframe(1).f_globals.get("__name__")):
            return current()
        clock, reading = clock_for_code(), self._real()
        if clock is None or not clock.offset:
            return reading
        if self._name in ("time", "time_ns") and _is_stopped_by_time_machine():
            return reading
        return reading + (round(clock.offset * 1e9) if self._name.endswith("_ns") else clock.offset)


def _skipped_on_the_calendar() -> float:
    clock = clock_for_code()
    return 0.0 if clock is None or _is_stopped_by_time_machine() else clock.offset


def _is_stopped_by_time_machine() -> bool:
    if not real.is_travelling():
        return False
    read = real.builtin("time_ns")
    first = read()
    real.sleep(1e-6)
    return bool(read() == first)


class _Sleep(_Replacement):
    def __call__(self, seconds: float, /) -> None:
        clock = clock_for_waits()
        if clock is not None and sys._getframe(1).f_globals.get("__name__") in _PROCESS_WAITERS:
            clock = None
        if clock is None or not isinstance(seconds, (int, float)) or not 0 < seconds < 25 * FOR_EVER:
            sleep_in_real_time(seconds)  # This also raises the usual errors for bad arguments.
        else:
            clock.wait(Sleep(sys._getframe(1)), seconds)


_REPLACEMENTS: dict[str, object] = {
    name: _Sleep(name) if name == "sleep" else _Reading(name) for name in references.NAMES
}


def install(patches: Patches) -> None:
    """Replace the time functions in `time`, and wherever the agent may have a reference to them."""
    has_dates = False

    def prepare(clock: Clock) -> None:
        nonlocal has_dates
        # Only a clean replay gets dates and the search of the heap. A sweep would pay in each scenario.
        if clock.is_clean and not has_dates:
            has_dates = True
            _dates().install(patches)
        _replace(patches, references.module_sites())
        if clock.is_clean:
            _replace(patches, references.object_sites())

    _replace(patches, references.first_sites())
    preparations.append(prepare)
    patches.on_undo(lambda: preparations.remove(prepare))


@functools.cache
def _dates() -> Dates:
    from .dates import Dates

    return Dates(_skipped_on_the_calendar)


def _replace(patches: Patches, sites: list[Site]) -> None:
    for site in sites:
        before = site.get()
        after = _replaced(before)
        if after is not before:
            site.set(after)
            patches.on_undo(functools.partial(_restore, site, before, after))


def _restore(site: Site, before: object, after: object) -> None:
    if site.get() is after:
        site.set(before)


def _replaced(value: Any) -> Any:
    if type(value) is tuple and any(map(is_time_function, value)):
        return tuple(map(_replaced, value))
    if is_date_method(value):
        return getattr(value.__self__, value.__name__)  # This is the replacement once `Dates` is installed.
    return _REPLACEMENTS[value.__name__] if is_time_function(value) else value
