"""Rebuilds Python values from the JSON that `encoding` wrote.

A cassette is untrusted, so decoding never calls a constructor or a function that the JSON names.
"""

import enum
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from harness.core.exchange import Json, Raised
from harness.taps.compat import IncompatibleLibrary

from . import exceptions, http_values, object_state, pydantic_values, scalars
from .classes import Unstorable, find_class, name_of
from .encoding import CONTAINERS, FACTORIES
from .renamed_classes import class_successor

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def decode(json: Json, types: Sequence[type] = ()) -> object:
    """Build a new value from its JSON. Raises `Unstorable` rather than return one that is half-built.

    `types` holds classes that cannot be found by name, such as those defined inside a test.
    """
    with _errors_as_unstorable():
        return _Decoder(types).read(json)


def decode_error(raised: Raised, types: Sequence[type] = ()) -> BaseException:
    """Build a new exception from its stored form. Raises `Unstorable` if that is not possible."""
    with _errors_as_unstorable():
        return _Decoder(types).read_error(raised)


@contextmanager
def _errors_as_unstorable() -> Iterator[None]:
    """Turn the errors that damaged or outdated JSON causes into `Unstorable`."""
    try:
        yield
    except (Unstorable, IncompatibleLibrary):
        raise
    except Exception as error:
        raise Unstorable(f"the stored value does not fit its type ({error!r})") from error


class _Decoder:
    """Decodes one value, and looks up each class in it only once."""

    def __init__(self, types: Sequence[type]) -> None:
        self._types = types
        self._classes: dict[str, type] = {}

    def read(self, json: Json) -> Any:
        if isinstance(json, list):
            return [self.read(item) for item in json]
        if not isinstance(json, dict):
            return json
        if "$type" not in json:
            return self._read_fields(json)
        tag = json["$type"]
        if ":" in tag:
            return self._read_instance(self._find_class(tag, json), json)
        if tag in scalars.TAGS:
            return scalars.read(json)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.read(json["value"]))
        if tag == "dict":
            if "fields" in json:
                return self._read_fields(json["fields"])
            return dict(map(self._read_entry, json["entries"]))
        if tag == "deque":
            return deque(self.read(json["value"]), json.get("maxlen"))
        if tag == "range":
            return range(*json["value"])
        if tag == "numpy":
            return self._read_array(json)
        raise Unstorable(f"a value tagged {tag!r} cannot be built")

    def read_error(self, raised: Raised) -> BaseException:
        return exceptions.read(self._find_class(raised.type, {"message": raised.message}), raised, self.read)

    def _find_class(self, name: str, sample: dict[str, Json]) -> type:
        if name not in self._classes:
            try:
                self._classes[name] = find_class(name, self._types)
            except Unstorable:
                # The runner follows renames before the run, but it cannot see a child process's classes.
                if (new := class_successor(name, sample)) is None or not new.is_certain:
                    raise
                self._classes[name] = find_class(new.name)
        return self._classes[name]

    def _read_fields(self, fields: dict[str, Json]) -> dict[str, Any]:
        return {name: self.read(item) for name, item in fields.items()}

    def _read_entry(self, entry: Json) -> tuple[Any, Any]:
        key, item = next(iter(entry.items())) if isinstance(entry, dict) else entry
        return self.read(key), self.read(item)

    def _read_array(self, tagged: dict[str, Json]) -> Any:
        if "numpy" not in sys.modules:
            raise Unstorable("it holds an array and numpy is not imported (import numpy in the test)")
        array = sys.modules["numpy"].array(self.read(tagged["value"]), dtype=str(tagged["dtype"]))
        if "shape" in tagged:
            return array.reshape(tagged["shape"])
        return array[()]  # A numpy scalar is stored without a shape.

    def _read_instance(self, cls: type, tagged: dict[str, Json]) -> Any:
        if issubclass(cls, BaseException):
            return self.read_error(Raised(tagged["$type"], tagged["message"], tagged.get("state")))
        if issubclass(cls, enum.Enum):
            return _find_enum_member(cls, tagged)
        if pydantic_values.handles(cls):
            return pydantic_values.read(cls, tagged, self._read_fields)
        if http_values.handles(cls):
            return http_values.read(cls, tagged)
        object_state.reject_executable(cls)
        base = object_state.native_base(cls)
        is_data = base in (object, SimpleNamespace, *CONTAINERS) and not object_state.is_resource(cls)
        if not is_data or not tagged.keys() & {"fields", "value"}:
            raise Unstorable(f"a {name_of(cls)} is not data, so it is never built from a cassette")
        return self._read_object(cls, base, tagged)

    def _read_object(self, cls: type, base: Any, tagged: dict[str, Json]) -> Any:
        fields, declared = self._read_fields(tagged.get("fields", {})), object_state.declared_fields(cls)
        expected = object_state.assigned_fields(cls) if declared is None else declared
        object_state.check_fields(
            cls, expected, [*fields, *tagged.get("missing", ())], exact=declared is not None
        )
        value: Any
        if base is tuple and declared is not None:
            value = base.__new__(cls, [fields.pop(name) for name in declared])
        elif base in CONTAINERS:
            value = _build_container(cls, base, self.read(tagged["value"]))
        elif "value" in tagged:
            raise Unstorable(f"{name_of(cls)} is no longer the kind of class that was recorded")
        else:
            value = base.__new__(cls)
        if issubclass(cls, defaultdict) and "factory" in tagged:
            fields["default_factory"] = FACTORIES[tagged["factory"]]
        object_state.set_state(value, {**fields, **self._read_fields(tagged.get("attributes", {}))})
        return value


def _build_container(cls: type, base: Any, content: Any) -> Any:
    """Create an instance of a subclass of a built-in type, bypassing the subclass's own methods."""
    if type(content) is not base:
        raise Unstorable(f"{name_of(cls)} is no longer the kind of class that was recorded")
    if base not in (list, set, dict):
        return base.__new__(cls, content)
    value: Any = base.__new__(cls)
    if isinstance(value, OrderedDict):
        for key, item in content.items():
            OrderedDict.__setitem__(value, key, item)
    else:
        base.__init__(value, content)
    return value


def _find_enum_member(cls: type[enum.Enum], tagged: dict[str, Json]) -> enum.Enum:
    if tagged["name"] in cls.__members__:
        return cls.__members__[tagged["name"]]
    if issubclass(cls, enum.Flag) and type(tagged["value"]) is int:
        return cls(tagged["value"])
    raise Unstorable(f"{name_of(cls)} no longer has the member {tagged['name']}")
