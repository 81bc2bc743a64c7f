"""Builds values from a cassette's JSON. It imports no module and calls no constructor that the JSON names."""

import enum
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from harness.core.exchange import Json, Raised

from . import exceptions, layout, models, scalars, web
from .classes import Unstorable, find_class, name_of
from .encoding import CONTAINERS, FACTORIES

_COLLECTIONS = {"tuple": tuple, "set": set, "frozenset": frozenset}


def decode(json: Json, types: Sequence[type] = ()) -> object:
    """A new value each time. Raises `Unstorable` rather than return one that is half-built."""
    with _damage_reported():
        return _Decoder(types).read(json)


def decode_error(raised: Raised, types: Sequence[type] = ()) -> BaseException:
    with _damage_reported():
        return _Decoder(types).read_error(raised)


@contextmanager
def _damage_reported() -> Iterator[None]:
    try:
        yield
    except Unstorable:
        raise
    except Exception as error:
        raise Unstorable(f"the stored value does not fit its type ({error!r})") from error


class _Decoder:
    def __init__(self, types: Sequence[type]) -> None:
        self._types = types
        self._found: dict[str, type] = {}

    def read(self, json: Json) -> Any:
        if isinstance(json, list):
            return [self.read(item) for item in json]
        if not isinstance(json, dict):
            return json
        if "$type" not in json:
            return self._fields(json)
        tag = json["$type"]
        if ":" in tag:
            return self._instance(self._class(tag), json)
        if tag in scalars.TAGS:
            return scalars.read(json)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.read(json["value"]))
        if tag == "dict":
            return (
                self._fields(json["fields"]) if "fields" in json else dict(map(self._entry, json["entries"]))
            )
        if tag == "deque":
            return deque(self.read(json["value"]), json.get("maxlen"))
        if tag == "range":
            return range(*json["value"])
        if tag == "numpy":
            return self._array(json)
        raise Unstorable(f"a value tagged {tag!r} cannot be built")

    def read_error(self, raised: Raised) -> BaseException:
        return exceptions.read(self._class(raised.type), raised, self.read)

    def _class(self, name: str) -> type:
        if name not in self._found:
            self._found[name] = find_class(name, self._types)
        return self._found[name]

    def _fields(self, fields: dict[str, Json]) -> dict[str, Any]:
        return {name: self.read(item) for name, item in fields.items()}

    def _entry(self, entry: Json) -> tuple[Any, Any]:
        key, item = next(iter(entry.items())) if isinstance(entry, dict) else entry
        return self.read(key), self.read(item)

    def _array(self, tagged: dict[str, Json]) -> Any:
        if "numpy" not in sys.modules:
            raise Unstorable("it holds an array and numpy is not imported (import numpy in the test)")
        array = sys.modules["numpy"].array(self.read(tagged["value"]), dtype=str(tagged["dtype"]))
        return array.reshape(tagged["shape"]) if "shape" in tagged else array[()]

    def _instance(self, cls: type, tagged: dict[str, Json]) -> Any:
        if issubclass(cls, BaseException):
            return self.read_error(Raised(tagged["$type"], tagged["message"], tagged.get("state")))
        if issubclass(cls, enum.Enum):
            return _member(cls, tagged)
        if models.handles(cls):
            return models.read(cls, tagged, self._fields)
        if web.handles(cls):
            return web.read(cls, tagged)
        layout.refuse_active(cls)
        base = layout.native_base(cls)
        is_data = base in (object, SimpleNamespace, *CONTAINERS) and not layout.is_machinery(cls)
        if not is_data or not tagged.keys() & {"fields", "value"}:
            raise Unstorable(f"a {name_of(cls)} is not data, so it is never built from a cassette")
        return self._object(cls, base, tagged)

    def _object(self, cls: type, base: Any, tagged: dict[str, Json]) -> Any:
        fields, declared = self._fields(tagged.get("fields", {})), layout.declared_fields(cls)
        expected = layout.assigned_fields(cls) if declared is None else declared
        layout.check_fields(cls, expected, [*fields, *tagged.get("missing", ())], exact=declared is not None)
        value: Any
        if base is tuple and declared is not None:
            value = base.__new__(cls, [fields.pop(name) for name in declared])
        elif base in CONTAINERS:
            value = _filled(cls, base, self.read(tagged["value"]))
        elif "value" in tagged:
            raise Unstorable(f"{name_of(cls)} is no longer the kind of class that was recorded")
        else:
            value = base.__new__(cls)
        if issubclass(cls, defaultdict) and "factory" in tagged:
            fields["default_factory"] = FACTORIES[tagged["factory"]]
        layout.set_state(value, {**fields, **self._fields(tagged.get("attributes", {}))})
        return value


def _filled(cls: type, base: Any, content: Any) -> Any:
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


def _member(cls: type[enum.Enum], tagged: dict[str, Json]) -> enum.Enum:
    if tagged["name"] in cls.__members__:
        return cls.__members__[tagged["name"]]
    if issubclass(cls, enum.Flag) and type(tagged["value"]) is int:
        return cls(tagged["value"])
    raise Unstorable(f"{name_of(cls)} no longer has the member {tagged['name']}")
