"""Notices what a run leaves in the objects that its callable holds, since no crash may inherit that."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from operator import is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

_MOST_LOOKED_AT = 200
_MOST_KEPT = 1000
_SIMPLE = (str, bytes, int, float, type(None))
_NOT_HELD = (*_SIMPLE, type, ModuleType)
_NOBODYS = sys.stdlib_module_names | {"harness", "_pytest"}
_changed: dict[int, object] = {}
"""By id. Holding each keeps its id from going to another object."""


@contextmanager
def noticed(agent: object, patches: Iterable[tuple[object, str]]) -> Iterator[None]:
    before = _held_by([agent, *(vars(target).get(name) for target, name in patches)])
    try:
        yield
    finally:
        for one, contents in before:
            if type(one) is not FunctionType and _differ(contents, _contents(one)):
                _changed[id(one)] = one
        for key in list(_changed)[:-_MOST_KEPT]:
            _changed.pop(key, None)


def is_changed(value: object) -> bool:
    return id(value) in _changed


def _held_by(root: object) -> list[tuple[object, list[Any]]]:
    """Each object, with its contents."""
    found, seen = [(root, _contents(root))], {id(root)}
    for _, contents in found:
        for inner in contents:
            if issubclass(type(inner), _NOT_HELD) or len(found) >= _MOST_LOOKED_AT or id(inner) in seen:
                continue
            seen.add(id(inner))
            found.append((inner, _contents(inner)))
    return found


def _differ(before: list[Any], after: list[Any]) -> bool:
    if len(before) == len(after) and all(map(is_, before, after)):
        return False
    return list(map(_mark, before)) != list(map(_mark, after))


def _mark(value: object) -> object:
    return (value,) if type(value) in _SIMPLE else id(value)


def _contents(value: Any) -> list[Any]:
    kind = type(value)
    try:
        if kind is FunctionType:
            # A script's globals travel with its functions, unlike those of a module.
            names = value.__code__.co_names if value.__module__ == "__main__" else ()
            used = [value.__globals__[name] for name in names if name in value.__globals__]
            return [*(value.__closure__ or ()), *(value.__defaults__ or ()), *used]
        if kind.__name__ == "cell":
            return [value.cell_contents]
        if kind is MethodType:
            return [value.__self__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords]
        if issubclass(kind, dict):
            return [dict.__len__(value), *islice(dict.values(value), _MOST_LOOKED_AT)]
        if kind in (list, set, tuple):
            return [len(value), *islice(value, _MOST_LOOKED_AT)]
        package = kind.__module__.partition(".")[0]
        # The caches inside a path or a `Replay` are nobody's memory of a task.
        if package == "types" or package not in _NOBODYS:
            return list(object.__getattribute__(value, "__dict__").values())
    except (RuntimeError, ValueError, AttributeError):  # Changed by a thread, empty, or without a dict.
        pass
    return []
