"""Finds the references to time functions that modules took before the run, and swaps them."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..patches import Patches
from .stacks import is_test_tool
from .times import REPLACEMENTS


class _Site(NamedTuple):
    """A place that holds a time function, or a tuple of defaults with one in it."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


# In a child that starts runs of its own, another copy of this package has been here first.
_OUTER = {id(value) for value in vars(time).values() if type(value).__module__.endswith(".clock.times")}
_seen: list[object] = []
_sites: dict[str, tuple[object, list[_Site]]] = {}
_all: list[_Site] = []


def swap(patches: Patches) -> None:
    # A script goes on defining names after its first run, and a test may have had a mock in `time`.
    changing = [*_in_module(time), *_in_module(sys.modules.get("__main__"))]
    for site in changing + _known_sites():
        before = site.get()
        after = _swapped(before)
        if after is not before:
            site.set(after)
            patches.on_undo(partial(_restore, site, before, after))


def _restore(site: _Site, before: object, after: object) -> None:
    if site.get() is after:
        site.set(before)


def _known_sites() -> list[_Site]:
    global _seen, _sites, _all
    if list(sys.modules.values()) != _seen:
        modules, earlier = sys.modules.copy(), _sites
        _sites = {}
        for name, module in modules.items():
            if name in earlier and earlier[name][0] is module:
                _sites[name] = earlier[name]
            elif name not in ("time", "__main__"):
                _sites[name] = module, [] if is_test_tool(name) else list(_in_module(module))
        _seen, _all = list(modules.values()), [site for _, sites in _sites.values() for site in sites]
    return _all


# Only `type()` is used on what modules hold: `isinstance` and `getattr` would wake lazy objects.


def _is_time_function(value: Any) -> bool:
    if type(value) is not BuiltinFunctionType:
        return id(value) in _OUTER
    return value.__self__ is time and value.__name__ in REPLACEMENTS


def _swapped(value: Any) -> Any:
    if type(value) is tuple and any(map(_is_time_function, value)):
        return tuple(map(_swapped, value))
    return REPLACEMENTS[value.__name__] if _is_time_function(value) else value


def _in_module(module: object) -> Iterator[_Site]:
    if not issubclass(type(module), ModuleType):
        return
    names = object.__getattribute__(module, "__dict__")
    items = list(names.items())
    uses_time = False
    for name, value in items:
        if value is time:
            uses_time = True
        elif name in REPLACEMENTS or _is_time_function(value):  # By name too, as it may be mocked just now.
            uses_time = True
            yield _in_dict(names, name)
    for _, value in items if uses_time else ():
        if type(value) is FunctionType:
            yield from _in_function(value)
        elif issubclass(type(value), type):
            yield from _in_class(value)


def _in_class(cls: type) -> Iterator[_Site]:
    for name, value in list(type.__getattribute__(cls, "__dict__").items()):
        if _is_time_function(value):
            yield _Site(partial(vars(cls).get, name), partial(_set_on_class, cls, name))
        elif type(value) is FunctionType:
            yield from _in_function(value)
        elif type(value) in (staticmethod, classmethod) and type(value.__func__) is FunctionType:
            yield from _in_function(value.__func__)


def _set_on_class(cls: type, name: str, value: object) -> None:
    with suppress(TypeError):  # An extension's class cannot be changed.
        type.__setattr__(cls, name, value)


def _in_function(function: FunctionType) -> Iterator[_Site]:
    if any(map(_is_time_function, function.__defaults__ or ())):
        yield _in_attribute(function, "__defaults__")
    keywords = function.__kwdefaults__ or {}
    yield from (_in_dict(keywords, name) for name, value in keywords.items() if _is_time_function(value))
    for cell in function.__closure__ or ():  # Where a dataclass keeps `default_factory=time.monotonic`.
        with suppress(ValueError):
            if _is_time_function(cell.cell_contents):
                yield _in_attribute(cell, "cell_contents")


def _in_dict(names: dict[str, Any], name: str) -> _Site:
    return _Site(partial(names.get, name), partial(names.__setitem__, name))


def _in_attribute(holder: object, name: str) -> _Site:
    return _Site(partial(getattr, holder, name), partial(setattr, holder, name))
