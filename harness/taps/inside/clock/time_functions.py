"""Replaces the functions of the `time` module with ones that follow the run's clock.

Patching `time` is not enough, because modules keep references from before the run, as in `from time import
sleep` or a default argument. Those are found and replaced too. A replacement also works outside a run, so
it does no harm if the agent keeps a reference to one.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..patches import Patches
from . import real
from .run_clock import clock_for_code, clock_for_waits
from .stacks import is_test_tool
from .waits import FOR_EVER, Wait, sleep_in_real_time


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
        if _is_frozen(current) and not _is_freezegun(sys._getframe(1).f_globals.get("__name__")):
            return current()
        clock, reading = clock_for_code(), self._real()
        if clock is None or (self._name in ("time", "time_ns") and _is_stopped_by_time_machine()):
            return reading
        return reading + (round(clock.offset * 1e9) if self._name.endswith("_ns") else clock.offset)


def _is_freezegun(module: object) -> bool:
    return isinstance(module, str) and module.startswith("freezegun.")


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
        if clock is None or not isinstance(seconds, (int, float)) or not 0 < seconds < 25 * FOR_EVER:
            sleep_in_real_time(seconds)  # This also raises the usual errors for bad arguments.
        else:
            clock.wait(Wait("the end of a sleep", is_timeout=False), seconds)


_REPLACEMENTS: dict[str, object] = {
    "sleep": _Sleep("sleep"),
    **{name: _Reading(name) for name in ("time", "monotonic", "perf_counter")},
    **{name: _Reading(name) for name in ("time_ns", "monotonic_ns", "perf_counter_ns")},
}


# Finding and replacing references


class _Site(NamedTuple):
    """A place that holds a time function, or a tuple of defaults with one in it."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


# In a child that starts runs of its own, another copy of this package has already put its replacements in.
_OUTER_REPLACEMENTS = {
    id(value) for value in vars(time).values() if type(value).__module__.endswith(".clock.time_functions")
}

# The sites are cached, since searching every module for each run would be slow.
_searched_modules: list[object] = []
_sites_by_module: dict[str, tuple[object, list[_Site]]] = {}
_all_sites: list[_Site] = []


def install(patches: Patches) -> None:
    """Replace the time functions in `time`, and wherever a loaded module refers to them."""
    # These two are never cached: a script defines more names after its first run, and `time` may be mocked.
    uncached = [*_sites_in_module(time), *_sites_in_module(sys.modules.get("__main__"))]
    for site in uncached + _known_sites():
        before = site.get()
        after = _replaced(before)
        if after is not before:
            site.set(after)
            patches.on_undo(functools.partial(_restore, site, before, after))


def _restore(site: _Site, before: object, after: object) -> None:
    if site.get() is after:
        site.set(before)


def _known_sites() -> list[_Site]:
    global _searched_modules, _sites_by_module, _all_sites
    if list(sys.modules.values()) != _searched_modules:
        modules, earlier = sys.modules.copy(), _sites_by_module
        _sites_by_module = {}
        for name, module in modules.items():
            if name in earlier and earlier[name][0] is module:
                _sites_by_module[name] = earlier[name]
            elif name not in ("time", "__main__"):
                sites = [] if is_test_tool(name) else list(_sites_in_module(module))
                _sites_by_module[name] = module, sites
        _searched_modules = list(modules.values())
        _all_sites = [site for _, sites in _sites_by_module.values() for site in sites]
    return _all_sites


# The functions below use only `type()` on a module's values, as `isinstance` and `getattr` load lazy objects.


def _is_time_function(value: Any) -> bool:
    if type(value) is not BuiltinFunctionType:
        return id(value) in _OUTER_REPLACEMENTS
    return value.__self__ is time and value.__name__ in _REPLACEMENTS


def _is_frozen(value: Any) -> bool:
    return type(value) is FunctionType and _is_freezegun(value.__module__)


def _replaced(value: Any) -> Any:
    if type(value) is tuple and any(map(_is_time_function, value)):
        return tuple(map(_replaced, value))
    return _REPLACEMENTS[value.__name__] if _is_time_function(value) else value


def _sites_in_module(module: object) -> Iterator[_Site]:
    if not issubclass(type(module), ModuleType):
        return
    names = object.__getattribute__(module, "__dict__")
    items = list(names.items())
    uses_time = False
    for name, value in items:
        if value is time:
            uses_time = True
        elif name in _REPLACEMENTS or _is_time_function(value) or _is_frozen(value):  # It may be mocked now.
            uses_time = True
            yield _dict_site(names, name)
    if not uses_time:
        return
    for _, value in items:
        if type(value) is FunctionType:
            yield from _sites_in_function(value)
        elif issubclass(type(value), type):
            yield from _sites_in_class(value)


def _sites_in_class(cls: type) -> Iterator[_Site]:
    for name, value in list(type.__getattribute__(cls, "__dict__").items()):
        if _is_time_function(value):
            yield _Site(functools.partial(vars(cls).get, name), functools.partial(_set_on_class, cls, name))
        elif type(value) is FunctionType:
            yield from _sites_in_function(value)
        elif type(value) in (staticmethod, classmethod) and type(value.__func__) is FunctionType:
            yield from _sites_in_function(value.__func__)


def _set_on_class(cls: type, name: str, value: object) -> None:
    with suppress(TypeError):  # An extension's class cannot be changed.
        type.__setattr__(cls, name, value)


def _sites_in_function(function: FunctionType) -> Iterator[_Site]:
    if any(map(_is_time_function, function.__defaults__ or ())):
        yield _attribute_site(function, "__defaults__")
    keywords = function.__kwdefaults__ or {}
    yield from (_dict_site(keywords, name) for name, value in keywords.items() if _is_time_function(value))
    for cell in function.__closure__ or ():  # A dataclass keeps `default_factory=time.monotonic` here.
        with suppress(ValueError):
            if _is_time_function(cell.cell_contents):
                yield _attribute_site(cell, "cell_contents")


def _dict_site(names: dict[str, Any], name: str) -> _Site:
    return _Site(functools.partial(names.get, name), functools.partial(names.__setitem__, name))


def _attribute_site(holder: object, name: str) -> _Site:
    return _Site(functools.partial(getattr, holder, name), functools.partial(setattr, holder, name))
