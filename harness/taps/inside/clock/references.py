"""Finds the places that hold one of the original functions of the `time` module, or `datetime.now`.

Patching `time` is not enough, because code keeps references from before the run, as in `from time import
sleep`, a default argument, or an attribute of a rate limiter.
"""

from __future__ import annotations

import functools
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

from . import real
from .stacks import is_test_tool

NAMES = ("sleep", "time", "monotonic", "perf_counter", "time_ns", "monotonic_ns", "perf_counter_ns")

_STANDARD_FOLDER = os.path.dirname(os.__file__) + os.sep

# In a child that starts runs of its own, another copy of this package has already put its replacements in.
_OUTER_REPLACEMENTS = {
    id(value) for value in vars(time).values() if type(value).__module__.endswith(".clock.time_functions")
}
_ORIGINALS = tuple(map(real.builtin, NAMES))


class Site(NamedTuple):
    """A place that holds a time function, or a tuple of defaults with one in it."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


class _ModuleSearch:
    """Searches each loaded module only once, since searching them all for each run would be slow."""

    def __init__(self, search: Callable[[object], Iterator[Site]]) -> None:
        self._search = search
        self._searched: list[object] = []
        self._by_module: dict[str, tuple[object, list[Site]]] = {}
        self._sites: list[Site] = []

    def sites(self) -> list[Site]:
        if list(sys.modules.values()) != self._searched:
            modules, earlier, found = sys.modules.copy(), self._by_module, {}
            for name, module in modules.items():
                if name in earlier and earlier[name][0] is module:
                    found[name] = earlier[name]
                elif name not in ("time", "__main__"):
                    found[name] = module, [] if is_test_tool(name) else list(self._search(module))
            self._by_module, self._searched = found, list(modules.values())
            self._sites = [site for _, sites in found.values() for site in sites]
        return self._sites


def first_sites() -> list[Site]:
    """Return `time`'s own sites, and those through which an agent is likely to sleep."""
    # These two are never cached: a script defines more names after its first run, and `time` may be mocked.
    uncached = [*_sites_in_module(time), *_sites_in_module(sys.modules.get("__main__"))]
    return uncached + _quick_search.sites()


def module_sites() -> list[Site]:
    """Return the sites in every module, with its functions and classes."""
    return _full_search.sites()


def object_sites() -> list[Site]:
    """Return the sites in dicts and in the attributes of objects. This walks the whole heap."""
    sites: list[Site] = []
    for holder in gc.get_referrers(*_ORIGINALS):
        names = holder
        if type(holder) is not dict:
            try:
                names = object.__getattribute__(holder, "__dict__")
            except AttributeError:
                continue
        # The dict of a module, a class or a replacement has one of these keys.
        if type(names) is dict and "__name__" not in names and "__module__" not in names:
            sites += [
                _dict_site(names, key) for key, value in names.copy().items() if is_time_function(value)
            ]
    return sites


# The functions below use only `type()` on a module's values, as `isinstance` and `getattr` load lazy objects.


def is_time_function(value: Any) -> bool:
    """Return whether a value is one of the original functions."""
    if type(value) is not BuiltinFunctionType:
        return bool(_OUTER_REPLACEMENTS) and id(value) in _OUTER_REPLACEMENTS  # `id` runs the audit hooks.
    return value.__name__ in NAMES if value.__self__ is time else is_date_method(value)


def is_date_method(value: Any) -> bool:
    """Return whether a value is the original `datetime.now` or `datetime.utcnow`, bound to its class."""
    if type(value) is not BuiltinFunctionType or value.__name__ not in ("now", "utcnow"):
        return False
    return value.__qualname__.startswith("datetime.")


def is_freezegun(module: object) -> bool:
    """Return whether this is the name of one of freezegun's modules."""
    return isinstance(module, str) and module.startswith("freezegun.")


def is_frozen(value: Any) -> bool:
    """Return whether a value is freezegun's stand-in for a function."""
    return type(value) is FunctionType and is_freezegun(value.__module__)


def _likely_sleeps(module: object) -> Iterator[Site]:
    """Yield all the sites of a module of the user's, but only `sleep` for a library. This is far quicker."""
    if not issubclass(type(module), ModuleType):
        return
    names = object.__getattribute__(module, "__dict__")
    path = names.get("__file__")
    if type(path) is str and "-packages" not in path and not path.startswith(_STANDARD_FOLDER):
        yield from _sites_in_module(module)
    elif "sleep" in names:
        yield _dict_site(names, "sleep")


def _sites_in_module(module: object) -> Iterator[Site]:
    if not issubclass(type(module), ModuleType):
        return
    names = object.__getattribute__(module, "__dict__")
    items = list(names.items())
    uses_time = False
    may_be_frozen = "freezegun" in sys.modules
    for name, value in items:
        if value is time or name == "datetime":
            uses_time = True
        elif name in NAMES or is_time_function(value) or (may_be_frozen and is_frozen(value)):
            # A value with one of these names may be mocked now.
            uses_time = True
            yield _dict_site(names, name)
    if not uses_time:
        return
    for _, value in items:
        if type(value) is FunctionType:
            yield from _sites_in_function(value)
        elif issubclass(type(value), type):
            yield from _sites_in_class(value)


def _sites_in_class(cls: type) -> Iterator[Site]:
    for name, value in list(type.__getattribute__(cls, "__dict__").items()):
        if is_time_function(value):
            yield Site(functools.partial(vars(cls).get, name), functools.partial(_set_on_class, cls, name))
        elif type(value) is FunctionType:
            yield from _sites_in_function(value)
        elif type(value) in (staticmethod, classmethod) and type(value.__func__) is FunctionType:
            yield from _sites_in_function(value.__func__)


def _set_on_class(cls: type, name: str, value: object) -> None:
    with suppress(TypeError):  # An extension's class cannot be changed.
        type.__setattr__(cls, name, value)


def _sites_in_function(function: FunctionType) -> Iterator[Site]:
    if any(map(is_time_function, function.__defaults__ or ())):
        yield _attribute_site(function, "__defaults__")
    keywords = function.__kwdefaults__ or {}
    yield from (_dict_site(keywords, name) for name, value in keywords.items() if is_time_function(value))
    for cell in function.__closure__ or ():  # A dataclass keeps `default_factory=time.monotonic` here.
        with suppress(ValueError):
            if is_time_function(cell.cell_contents):
                yield _attribute_site(cell, "cell_contents")


def _dict_site(names: dict[str, Any], name: str) -> Site:
    return Site(functools.partial(names.get, name), functools.partial(names.__setitem__, name))


def _attribute_site(holder: object, name: str) -> Site:
    return Site(functools.partial(getattr, holder, name), functools.partial(setattr, holder, name))


_quick_search = _ModuleSearch(_likely_sleeps)
_full_search = _ModuleSearch(_sites_in_module)
