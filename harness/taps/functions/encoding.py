"""Turns Python values into JSON, adding a `$type` tag to those that JSON cannot hold as they are.

An *encoding* holds enough to rebuild the value, and is used for a tool's results. A *description* only has to
tell values apart, so it accepts anything, and is used for arguments and outputs.
"""

import enum
import functools
import hashlib
import inspect
import io
import json
import math
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping, MappingView, Sequence
from types import SimpleNamespace
from typing import Any

from harness.core import limits
from harness.core.exchange import Json, Raised, set_only
from harness.core.plain import PAST_LIMIT
from harness.taps import compat
from harness.taps.compat import derives_from

from . import exceptions, http_values, object_state, pydantic_values, scalars
from .classes import Unstorable, is_from_library, name_of

FACTORIES = {cls.__name__: cls for cls in (list, dict, set, int, float, str, bool, tuple)}
"""The only `default_factory` values that a cassette can name."""
CONTAINERS = (str, int, float, bytes, tuple, frozenset, list, set, dict)
"""The built-in types whose subclasses can be stored."""

_MAX_INT_BITS = 4096  # Python refuses to read much longer decimal numbers.
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def encode(value: object) -> Json:
    """Return JSON from which `decode` builds an equal value. Raises `Unstorable` if there is none."""
    return _Encoder().encode(value)


def describe(value: object) -> Json:
    """Return JSON that tells this value from others.

    An object that is not data is reduced to its type's name, and a part that is too deep or too large is
    replaced by a marker.
    """
    try:
        return _TruncatingDescriber().write(value)
    except limits.PastLimit:
        return {"$type": PAST_LIMIT}


def describe_fully(value: object) -> Json:
    """Return a description with nothing cut off, for matching calls.

    A partial description would match other values too. So this raises `PastLimit` if the value is too deep or
    too large, and `Unstorable` if a part of it holds data that cannot be read.
    """
    return _ArgumentDescriber().write(value)


def encode_error(exception: BaseException) -> Raised:
    """Return the stored form of an exception, leaving out the attributes that cannot be stored."""
    encoder = _Encoder(in_error=True)
    return exceptions.write(exception, encoder.encode)


class _Encoder:
    """Encodes one value, and keeps count of its depth and size."""

    def __init__(self, *, in_error: bool = False) -> None:
        self._enclosing: set[int] = set()
        """The ids of the values that contain the one being written."""
        self._levels = self._values = 0
        self._in_error = in_error
        """Inside an exception, an HTTP response may be stored even if its body has not been read."""

    def encode(self, value: Any) -> Json:
        try:
            return self.write(value)
        except limits.PastLimit as cause:
            raise Unstorable(str(cause)) from None

    def write(self, value: Any) -> Json:
        cls = type(value)
        if value is None or cls is str or cls is bool:
            return value
        if cls is int:
            if value.bit_length() > _MAX_INT_BITS:
                return {"$type": "int", "value": hex(value)}
            return value
        if cls is float:
            if not math.isfinite(value):
                return {"$type": "float", "value": repr(value)}
            return value
        return self._write_nested(value)

    def _write_nested(self, value: Any) -> Json:
        """Write a value that may contain others, checking for cycles and for the size limits."""
        if id(value) in self._enclosing:
            raise Unstorable(f"a {name_of(type(value))} contains itself")
        levels = _json_levels(value)
        self._count_against_limits(levels)
        self._enclosing.add(id(value))
        try:
            return self._write_by_type(value)
        except (Unstorable, limits.PastLimit, compat.IncompatibleLibrary):
            raise
        except RecursionError:
            raise limits.PastLimit("it is nested more deeply than Python's stack allows") from None
        except Exception as error:
            raise Unstorable(f"a {name_of(type(value))} cannot be read ({error!r})") from error
        finally:
            self._enclosing.discard(id(value))
            self._levels -= levels

    def _count_against_limits(self, levels: int) -> None:
        if len(self._enclosing) >= limits.NESTING:
            raise limits.too_deep("it", limits.NESTING)
        if self._levels + levels > limits.STORED_NESTING:
            raise limits.too_deep("as it is stored, it", limits.STORED_NESTING)
        if self._values >= limits.VALUES:
            raise limits.PastLimit(f"it holds more than {limits.VALUES:,} containers and objects")
        self._levels += levels
        self._values += 1

    def write_error(self, error: BaseException) -> Raised:
        before, self._in_error = self._in_error, True
        try:
            return exceptions.write(error, self.write)
        finally:
            self._in_error = before

    def _write_by_type(self, value: Any) -> Json:
        cls = type(value)
        if cls is list:
            return self._write_items(value)
        if cls is dict:
            return self._write_dict(value)
        if cls is tuple:
            return {"$type": "tuple", "value": self._write_items(value)}
        if cls is set or cls is frozenset:
            return {"$type": cls.__name__, "value": sorted(self._write_items(value), key=_sort_key)}
        if cls is range:
            return {"$type": "range", "value": [value.start, value.stop, value.step]}
        if cls is deque:
            return {"$type": "deque", "value": self._write_items(value), **set_only(maxlen=value.maxlen)}
        if issubclass(cls, enum.Enum):
            return {"$type": name_of(cls), "name": value.name, "value": describe(value.value)}
        if issubclass(cls, BaseException):
            raised = self.write_error(value)
            return {"$type": raised.type, "message": raised.message, **set_only(state=raised.state)}
        return self._write_scalar(value) or self._write_library_value(value) or self._write_object(value)

    def _write_scalar(self, value: Any) -> Json:
        return scalars.write(value, subclasses=False)

    def _write_items(self, items: Iterable[Any]) -> list[Json]:
        return [self.write(item) for item in items]

    def _write_fields(self, fields: Mapping[str, Any]) -> dict[str, Json]:
        return {name: self.write(item) for name, item in fields.items()}

    def _write_dict(self, value: dict[Any, Any]) -> Json:
        if all(type(key) is str for key in value):
            fields = self._write_fields(value)
            if "$type" in fields:  # The user's own key must not be mistaken for a tag.
                return {"$type": "dict", "fields": fields}
            return fields
        return {"$type": "dict", "entries": self._write_entries(value)}

    def _write_entries(self, value: dict[Any, Any]) -> list[Json]:
        # A string key stays a JSON key, so that redaction can recognise names such as "password".
        return [
            {key: self.write(item)} if type(key) is str else [self.write(key), self.write(item)]
            for key, item in value.items()
        ]

    def _write_library_value(self, value: Any) -> Json:
        """Write a value from pydantic, an HTTP client or numpy. Return None for any other value."""
        cls = type(value)
        if pydantic_values.handles(cls):
            self._check_buildable(cls)
            return pydantic_values.write(value, self._write_fields)
        if http_values.handles(cls):
            return http_values.write(value, require_body=not self._in_error)
        if (
            cls.__module__ == "numpy"
            and derives_from(cls, "numpy", "ndarray", "generic")
            and value.dtype.kind in "biufU"
        ):
            shape = list(value.shape) if cls.__name__ == "ndarray" else None
            details = {"dtype": value.dtype.str, **set_only(shape=shape)}
            return {"$type": "numpy", "value": self.write(value.tolist()), **details}
        return None

    def _check_buildable(self, cls: type) -> None:
        object_state.reject_executable(cls)

    def _write_object(self, value: Any) -> Json:
        cls = type(value)
        base = object_state.native_base(cls)
        if (
            cls is object
            or base not in (object, SimpleNamespace, *CONTAINERS)
            or object_state.is_resource(cls)
        ):
            raise Unstorable(f"a {name_of(cls)} is not data")
        self._check_buildable(cls)
        try:
            base.__new__(cls)
        except TypeError:
            raise Unstorable(f"a {name_of(cls)} cannot be built from data") from None
        return self._write_state(value, object_state.get_state(value))

    def _write_state(self, value: Any, state: dict[str, Any]) -> Json:
        """Write an object as its class name, its built-in content if it has any, and its attributes."""
        cls = type(value)
        base, declared = object_state.native_base(cls), object_state.declared_fields(cls)
        tagged: dict[str, Json] = {"$type": name_of(cls)}
        if issubclass(cls, tuple) and declared is not None:
            state = {**dict(zip(declared, value, strict=True)), **state}
        elif base in CONTAINERS:
            tagged["value"] = self.write(_as_builtin(value, base))
        if issubclass(cls, defaultdict):
            tagged |= self._write_factory(state.pop("default_factory", None))
        state = {name: item for name, item in state.items() if not is_cache(cls, name)}
        fields = state if declared is None else {name: state[name] for name in declared if name in state}
        if fields or "value" not in tagged:
            tagged["fields"] = self._write_fields(fields)
        others = self._write_fields({name: item for name, item in state.items() if name not in fields})
        expected = object_state.assigned_fields(cls) if declared is None else declared
        return tagged | set_only(
            attributes=others or None, missing=self._missing_fields(expected, fields) or None
        )

    def _missing_fields(self, expected: list[str], fields: dict[str, Any]) -> list[str]:
        return [name for name in expected if name not in fields]

    def _write_factory(self, factory: Any) -> dict[str, Json]:
        if factory is not None and factory not in FACTORIES.values():
            raise Unstorable("the default_factory of a defaultdict is a function (return dict(...) of it)")
        return set_only(factory=factory and factory.__name__)


class _Describer(_Encoder):
    """Describes one value. Unlike the encoder, it accepts cycles and objects that cannot be rebuilt."""

    def __init__(self) -> None:
        super().__init__(in_error=True)
        self._cycles = 0
        self._visited: dict[int, tuple[int, Any]] = {}

    def _write_nested(self, value: Any) -> Json:
        if id(value) in self._visited:
            self._cycles += 1
            return {"$type": "cycle", "value": self._visited[id(value)][0]}
        before = self._cycles
        self._visited[id(value)] = (len(self._visited), value)
        try:
            return super()._write_nested(value)
        except Unstorable as problem:
            return self._write_unreadable(value, problem)
        finally:
            # A value that is part of a cycle is written only once. Otherwise a densely connected graph
            # would take exponential time.
            if self._cycles == before:
                del self._visited[id(value)]

    def _write_unreadable(self, value: Any, problem: Unstorable) -> Json:
        return {"$type": name_of(type(value))}

    def _write_scalar(self, value: Any) -> Json:
        return scalars.write(value, subclasses=True)

    def _write_entries(self, value: dict[Any, Any]) -> list[Json]:
        return sorted(super()._write_entries(value), key=_sort_key)

    def _check_buildable(self, cls: type) -> None:
        """Accept every class, because nothing is ever built from a description."""

    def _missing_fields(self, expected: list[str], fields: dict[str, Any]) -> list[str]:
        return []

    def _write_factory(self, factory: Any) -> dict[str, Json]:
        return {}

    def _write_object(self, value: Any) -> Json:
        cls = type(value)
        # From Python 3.14 on a partial counts as a routine, but its arguments are data.
        if issubclass(cls, type) or (inspect.isroutine(value) and not issubclass(cls, functools.partial)):
            return {"$type": "callable", "value": name_of(value)}
        state = object_state.get_state(value)
        if object_state.declared_fields(cls) is not None or object_state.native_base(cls) in CONTAINERS:
            return self._write_state(value, state)
        content = export_data(value)
        if content is not None:
            return {"$type": name_of(cls), "value": self.write(content)}
        if _is_client(cls, state):
            return {"$type": name_of(cls)}
        if issubclass(cls, Mapping):
            return {"$type": name_of(cls), "value": self.write(dict(value))}
        if issubclass(cls, Sequence | MappingView | deque):
            return {"$type": name_of(cls), "value": self._write_items(value)}
        if object_state.native_base(cls) not in (object, SimpleNamespace):
            # A type written in C has no attributes to read, but its repr may show its data.
            text = repr(value)
            if not text.startswith("<"):
                return {"$type": name_of(cls), "value": _ADDRESS.sub("0x", text)}
        if state:
            return self._write_plain_object(value, state)
        return {"$type": name_of(cls)}

    def _write_plain_object(self, value: Any, state: dict[str, Any]) -> Json:
        """Write public attributes under `fields` and private ones under `attributes`.

        Private attributes tell calls apart, but checks on an output read only the fields.
        """
        cls = type(value)
        public = {name: item for name, item in state.items() if _is_public(cls, name)}
        tagged = self._write_state(value, public or state)
        assert isinstance(tagged, dict)
        private = (name for name in state if public and name not in public and not is_cache(cls, name))
        others = self._write_fields({name: state[name] for name in private if "cache" not in name.lower()})
        return tagged | set_only(attributes=others or None)


class _ArgumentDescriber(_Describer):
    """A describer that refuses to reduce a value with data in it to the name of its type.

    The insides of a library's object are exempt. They are its machinery, and not what the caller passed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_in_library = False

    def _write_unreadable(self, value: Any, problem: Unstorable) -> Json:
        if not self._is_in_library:
            raise problem
        return super()._write_unreadable(value, problem)

    def _write_object(self, value: Any) -> Json:
        cls, was_in_library = type(value), self._is_in_library
        is_holder = cls is SimpleNamespace or object_state.native_base(cls) in CONTAINERS
        self._is_in_library = was_in_library or (is_from_library(cls) and not is_holder)
        try:
            described = super()._write_object(value)
        finally:
            self._is_in_library = was_in_library
        if len(described) == 1 and not was_in_library:
            if object_state.is_iterator(cls):
                raise Unstorable(f"a {name_of(cls)} is an iterator, which cannot be read without using it up")
            if object_state.hides_data(cls):
                raise Unstorable(f"a {name_of(cls)} does not show its data")
        return described


class _TruncatingDescriber(_Describer):
    """A describer that replaces each part that is too deep with a marker, and keeps the rest."""

    def _write_nested(self, value: Any) -> Json:
        try:
            return super()._write_nested(value)
        except limits.PastLimit:
            if self._values >= limits.VALUES:  # This limit applies to the whole value, not to one part.
                raise
            return {"$type": PAST_LIMIT}


def _json_levels(value: Any) -> int:
    """Return the most levels of JSON nesting that can lie between a value and the values inside it."""
    cls = type(value)
    if cls is list:
        return 1
    if cls is dict:
        is_untagged = "$type" not in value and all(type(key) is str for key in value)
        return 1 if is_untagged else 3
    if issubclass(cls, BaseException):
        return 4
    return 2


def _as_builtin(value: Any, base: Any) -> Any:
    """Convert an instance of a built-in type's subclass to that type, ignoring the subclass's overrides."""
    if base is dict:
        return dict(OrderedDict.items(value) if isinstance(value, OrderedDict) else dict.items(value))
    if base in (str, int, float, bytes):
        return base.__getnewargs__(value)[0]
    return base(base.__iter__(value))


def export_data(value: Any) -> Any:
    """Return the data of a value that does not keep it in attributes, such as an array or a buffer.

    The result is None for any other value.
    """
    cls = type(value)
    if issubclass(cls, io.BytesIO | io.StringIO):
        return None if value.closed else value.getvalue()
    if issubclass(cls, functools.partial):
        return [value.func, value.args, value.keywords]
    if issubclass(cls, re.Pattern):
        return [value.pattern, value.flags]
    if derives_from(cls, "pandas", "DataFrame"):
        return value.to_dict("split")
    if derives_from(cls, "pandas", "Series"):
        return [value.index.tolist(), value.tolist()]
    if derives_from(cls, "PIL", "Image"):
        return [value.mode, value.size, hashlib.sha256(value.tobytes()).hexdigest()]
    if object_state.defines(cls, "tolist"):
        return value.tolist()
    return None


def _is_client(cls: type, state: dict[str, Any]) -> bool:
    """Return whether an object is a resource, or the user's own wrapper that opens and closes one."""
    return object_state.is_resource(cls) or (
        object_state.is_closable(cls) and any(object_state.is_resource(type(item)) for item in state.values())
    )


def _is_public(cls: type, name: str) -> bool:
    """Return whether an attribute is public. `_cents` counts as public if `cents` is a property."""
    if not name.startswith("_"):
        return not is_cache(cls, name)
    return isinstance(getattr(cls, name.rpartition("__")[2].lstrip("_"), None), property)


def is_cache(cls: type, name: str) -> bool:
    """Return whether an attribute only caches a value that is computed from the others."""
    if name == compat.ATTRS_HASH_CACHE:
        return True
    return isinstance(getattr(cls, name, None), functools.cached_property)


def _sort_key(item: Json) -> tuple[bool, Any]:
    """Sort numbers first, by value, and everything else by its JSON text."""
    if type(item) in (int, float):
        return False, item
    return True, json.dumps(item, sort_keys=True)
