"""Notices when a run changes the objects that its callable holds.

A later crash scenario would pickle those objects, changes included, and the agent would then remember things
that a real crash erases. `pickling` refuses any object that is marked here.

This wraps every ordinary run of a callable, so the search is shallow and bounded.
"""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from operator import is_
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

_MAX_OBJECTS = 200
_MAX_ITEMS_PER_CONTAINER = 200
_MAX_REMEMBERED = 1000
_SCALAR_TYPES = (str, bytes, int, float, type(None))
_UNTRACKED_TYPES = (*_SCALAR_TYPES, type, ModuleType)
_UNTRACKED_PACKAGES = sys.stdlib_module_names | {"harness", "_pytest"}
"""Their objects, such as a path or a `Replay`, change only their caches, which are not agent state."""

_mutated: dict[int, object] = {}
"""The changed objects by id. Holding each object keeps its id from being reused."""


@contextmanager
def track(agent: object, patches: Iterable[tuple[object, str]]) -> Iterator[None]:
    """Mark the objects that change inside the block, among those that the agent and the patches hold."""
    snapshot = _take_snapshot([agent, *(vars(target).get(name) for target, name in patches)])
    try:
        yield
    finally:
        for value, contents in snapshot:
            if type(value) is not FunctionType and _differ(contents, _contents(value)):
                _mutated[id(value)] = value
        for key in list(_mutated)[:-_MAX_REMEMBERED]:
            _mutated.pop(key, None)


def was_mutated(value: object) -> bool:
    """Return whether an earlier run has changed this object."""
    return id(value) in _mutated


def _take_snapshot(root: object) -> list[tuple[object, list[Any]]]:
    """Return the objects that `root` leads to, breadth first, each with its current contents."""
    snapshot = [(root, _contents(root))]
    seen = {id(root)}
    for _, contents in snapshot:  # The list grows during the loop.
        for value in contents:
            if (
                issubclass(type(value), _UNTRACKED_TYPES)
                or len(snapshot) >= _MAX_OBJECTS
                or id(value) in seen
            ):
                continue
            seen.add(id(value))
            snapshot.append((value, _contents(value)))
    return snapshot


def _differ(before: list[Any], after: list[Any]) -> bool:
    if len(before) == len(after) and all(map(is_, before, after)):
        return False
    return list(map(_comparison_key, before)) != list(map(_comparison_key, after))


def _comparison_key(value: object) -> object:
    """Return a key that compares scalars by value and everything else by identity."""
    return (value,) if type(value) in _SCALAR_TYPES else id(value)


def _contents(value: Any) -> list[Any]:
    """Return the objects that a value refers to directly, and its length if it is a container."""
    value_type = type(value)
    try:
        if value_type is FunctionType:
            # A script's globals are pickled with its functions, unlike the globals of a module.
            names = value.__code__.co_names if value.__module__ == "__main__" else ()
            used_globals = [value.__globals__[name] for name in names if name in value.__globals__]
            return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *used_globals]
        if value_type is CellType:
            return [value.cell_contents]
        if value_type is MethodType:
            return [value.__self__]
        if value_type is functools.partial:
            return [value.func, value.args, value.keywords]
        if issubclass(value_type, dict):
            return [dict.__len__(value), *islice(dict.values(value), _MAX_ITEMS_PER_CONTAINER)]
        if value_type in (list, set, tuple):
            return [len(value), *islice(value, _MAX_ITEMS_PER_CONTAINER)]
        package = value_type.__module__.partition(".")[0]
        if package == "types" or package not in _UNTRACKED_PACKAGES:  # `types` has SimpleNamespace.
            return list(object.__getattribute__(value, "__dict__").values())
    except (RuntimeError, ValueError, AttributeError):
        pass  # Another thread has changed it, it is an empty cell, or it has no `__dict__`.
    return []
