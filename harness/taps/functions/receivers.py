"""Describes the object that a method acts on, so that a call on another object does not match.

Such an object usually holds more than its identity: clients, locks, credentials, and the state of other
methods. The description therefore has only the data in the attributes that the method can use.
"""

import enum
import json
import os
import re
from collections import deque
from collections.abc import Collection, Mapping
from types import FunctionType, SimpleNamespace
from typing import Any

from harness.core import limits
from harness.core.exchange import Json
from harness.taps import compat
from harness.taps.portable_paths import portable

from . import heap, object_state, scalars
from .attribute_use import used_attributes
from .encoding import describe_fully, export_data, is_cache

_NAMES_A_CREDENTIAL = re.compile(
    r"(?i)(?:^|[-_])(?:api[-_]?key|(?:access|secret|private)[-_]key|token|secret|password|passwd|credentials?"
    r"|auth|authorization)$"
).search
_NAMES_AN_ID = re.compile(r"(?:^|_)(?:id|name|key|number|path|url)$").search
_NAMES_A_RUN = re.compile(r"(?:^|_)(?:run|session|trace|request|thread|conversation)_id$").search


class Receiver:
    """An object that a tool was given, and the attributes of it that identify the call."""

    def __init__(self, value: object, function: FunctionType, parameter: str, skip: Collection[str]) -> None:
        self._value = value
        self._used = used_attributes(function, parameter, type(value))
        prefix = f"{parameter}."
        self._skipped = {name.removeprefix(prefix) for name in skip if name.startswith(prefix)}
        self.parameter = parameter

    @property
    def is_relevant(self) -> bool:
        """Whether anything about the object could tell one call from another."""
        value = self._value
        if not heap.is_class(value) and _is_library_resource(type(value)):
            return False
        if self._used != set() or heap.is_class(value) or _items_of(value) is not None:
            return True
        return bool(self.fields())

    def describe(self) -> Json:
        """Return the JSON on which the object is matched. Raises `PastLimit` if it is too large."""
        cls: Any = self._value if heap.is_class(self._value) else type(self._value)
        return {"$type": heap.class_name(cls), "fields": self.fields()}

    def fields(self) -> dict[str, Json]:
        """Return the data in each attribute that counts. An attribute with no data is left out."""
        value, cls = self._value, type(self._value)
        if heap.is_class(value):
            return {}
        writer = _DataWriter(value)
        if scalars.write(value, subclasses=True) is not None or isinstance(value, enum.Enum):
            return {"value": _DataWriter(None).write(value)}
        state = _state_of(value)
        names = set(state)
        if self._used is not None:
            names = (names & self._used) or _identifying(cls, state)
        fields = writer.attributes(cls, {name: state[name] for name in sorted(names - self._skipped)})
        if "items" not in self._skipped and (items := _items_of(value)) is not None:
            fields["items"] = writer.write(items)
        return fields


def _identifying(cls: type, state: Mapping[str, Any]) -> set[str]:
    """Return the attributes that say which object this is, for a method that does not use any."""
    is_record = object_state.declared_fields(cls) is not None or compat.is_pydantic_model(cls)
    names = {name for name, item in state.items() if type(item) in (str, int) and not _NAMES_A_RUN(name)}
    if heap.origin_of_class(cls) != "user" or any(map(_is_framework_class, heap.bases_of(cls))):
        return set()
    return {name for name in names if _NAMES_AN_ID(name)} or (names if is_record else set())


def _is_framework_class(cls: type) -> bool:
    return heap.origin_of_class(cls) == "library" and compat.package_of(cls) != "pydantic"


def _is_library_resource(cls: type) -> bool:
    return (
        heap.origin_of_class(cls) != "user"
        and object_state.is_resource(cls)
        and not issubclass(cls, os.PathLike)
    )


def _is_connection(cls: type) -> bool:
    """Return whether a class is a library's client or connection, as opposed to a lock or a logger."""
    is_local = compat.package_of(cls).lstrip("_") in ("thread", "threading", "asyncio", "logging")
    return not is_local and _is_library_resource(cls) and object_state.is_closable(cls)


def _state_of(value: Any) -> dict[str, Any]:
    state = dict(heap.attributes_of(value))
    if compat.is_pydantic_model(type(value)):
        internals = compat.model_internals(value)
        state |= {**internals.extra, **internals.private}
    return {name: item for name, item in state.items() if not name.startswith("__")}


def _items_of(value: Any) -> Any:
    """Return a copy of the items of a built-in container or of its subclass, or None for any other value."""
    if issubclass(type(value), dict):
        return dict(dict.items(value))
    for base in (list, tuple, deque, set, frozenset):
        if issubclass(type(value), base):
            return (set if base in (set, frozenset) else list)(base.__iter__(value))
    return None


class _DataWriter:
    """Writes the data in a value. What is not data becomes None, as it is before a client is first used."""

    def __init__(self, root: object) -> None:
        self._enclosing = {id(root)}
        self._values = 0

    def attributes(self, cls: type, state: Mapping[str, Any]) -> dict[str, Json]:
        kept = {
            name: item
            for name, item in state.items()
            if not is_cache(cls, name) and not (name.startswith("_") and "cache" in name.lower())
        }
        return self._entries(kept)

    def write(self, value: Any) -> Json:
        cls = type(value)
        if cls is str:
            return portable(value)
        if value is None or cls in (bool, int, float) or issubclass(cls, enum.Enum):
            return describe_fully(value)
        if (scalar := scalars.write(value, subclasses=True)) is not None:
            return portable(os.fspath(value)) if issubclass(cls, os.PathLike) else scalar
        if id(value) in self._enclosing:
            return None
        self._values += 1
        if len(self._enclosing) > limits.NESTING // 2 or self._values > limits.VALUES:
            raise limits.PastLimit("it holds too much data, or data that is nested too deeply")
        self._enclosing.add(id(value))
        try:
            return self._write_nested(value)
        finally:
            self._enclosing.discard(id(value))

    def _write_nested(self, value: Any) -> Json:
        cls, items = type(value), _items_of(value)
        if isinstance(items, dict):
            return self._entries({self._key(key): item for key, item in items.items()})
        if items is not None:
            written = [item for item in map(self.write, items) if item is not None]
            return sorted(written, key=json.dumps) if isinstance(items, set) else written
        if issubclass(cls, str | int | float):
            return describe_fully(value)
        if heap.is_class(value) or object_state.defines(cls, "__call__"):
            return None
        if cls is not SimpleNamespace and heap.origin_of_class(cls) != "user":
            if object_state.defines(cls, "tolist", "getvalue", "to_numpy"):
                return self.write(export_data(value))
            return None
        state = _state_of(value)
        if object_state.is_resource(cls) or any(_is_connection(type(item)) for item in state.values()):
            # This is the user's own client. Only its text and its ids say where it points.
            state = {
                name: item
                for name, item in state.items()
                if (type(item) is str and name[:1] != "_") or _NAMES_AN_ID(name)
            }
        return self.attributes(cls, state) or None

    def _key(self, key: object) -> str:
        return portable(key) if type(key) is str else json.dumps(self.write(key))

    def _entries(self, entries: Mapping[str, Any]) -> dict[str, Json]:
        written = {name: self.write(item) for name, item in entries.items() if not _NAMES_A_CREDENTIAL(name)}
        return {name: item for name, item in written.items() if item is not None}
