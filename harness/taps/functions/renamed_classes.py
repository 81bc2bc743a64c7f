"""Finds the class that has taken the place of one which a cassette names. It imports and calls nothing."""

import enum
import inspect
import sys
from collections.abc import Collection
from importlib.machinery import PathFinder
from typing import Any

from harness.core.exchange import Json
from harness.engine.renames import Successor, are_opposed, are_related, successor
from harness.taps.compat import is_pydantic_model

from . import heap, object_state
from .classes import name_of


def class_successor(old: str, sample: dict[str, Json], taken: Collection[str] = ()) -> Successor | None:
    """Return the new name of a class, if it has one. `sample` is a stored instance of the class."""
    module = old.partition(":")[0]
    if ":" not in old or "<locals>" in old:
        return None
    if heap.is_class(found := look_up(old)):
        is_alias = name_of(found) != old and heap.origin_of_class(found) == "user"
        return Successor(name_of(found), is_certain=True) if is_alias else None
    if found is not None or not (is_users(module) or _is_deleted(module)):
        return None
    candidates = []
    for new, cls in users_classes().items():
        is_near = cls.__module__ == module or module not in sys.modules or are_related(old, new)
        is_opposite = are_opposed(old, new) and not issubclass(cls, BaseException)
        if new not in taken and is_near and not is_opposite and _has_shape(cls, sample):
            candidates.append(new)
    return successor(old, candidates)


def _has_shape(cls: Any, sample: dict[str, Json]) -> bool:
    """Return whether a stored instance could be one of this class."""
    if "message" in sample or issubclass(cls, BaseException):
        return "message" in sample and issubclass(cls, BaseException)
    if "name" in sample or issubclass(cls, enum.Enum):
        return issubclass(cls, enum.Enum) and sample.get("name") in list(cls.__members__)
    fields = set(sample["fields"]) if isinstance(sample.get("fields"), dict) else set()
    declared = cls.model_fields if is_pydantic_model(cls) else object_state.declared_fields(cls)
    if declared is not None:
        return set(declared) == fields
    assigned = set(object_state.assigned_fields(cls))
    return assigned <= {*fields, *sample.get("missing", ())} and bool(assigned) == bool(fields)


def look_up(name: str) -> Any:
    """Return what a stored name refers to now, or None. This imports nothing and runs no code."""
    module, _, qualname = name.partition(":")
    first, *rest = qualname.split(".")
    found = heap.namespace_of(module).get(first)
    for part in rest:
        found = inspect.getattr_static(found, part, None) if heap.is_class(found) else None
    return found


def is_users(module: str) -> bool:
    """Return whether a module is loaded, and is the user's own."""
    path = heap.namespace_of(module).get("__file__")
    return type(path) is str and heap.origin_of_path(path) == "user"


def _is_deleted(module: str) -> bool:
    """Return whether a module no longer exists, as opposed to not having been imported yet."""
    if module in sys.modules or module in sys.stdlib_module_names:
        return False
    package = module.rpartition(".")[0]
    if package and package not in sys.modules:
        return _is_deleted(package)
    folders = heap.namespace_of(package).get("__path__", []) if package else None
    return PathFinder.find_spec(module, folders) is None


def users_classes() -> dict[str, type]:
    """Return the classes at the top level of the user's loaded modules, by name."""
    values = (
        value
        for module in list(sys.modules)
        if is_users(module)
        for value in heap.namespace_of(module).values()
    )
    classes = [value for value in values if heap.is_class(value) and heap.origin_of_class(value) == "user"]
    return {name_of(cls): cls for cls in classes}
