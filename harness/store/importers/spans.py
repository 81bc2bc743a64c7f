"""A span in the form that every container is read into, and the spellings of ids, times and attributes."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.dialects.values import mapping, mappings, parse

_HEX_ID = lazy_regex(r"(0x)?([0-9a-fA-F]{1,32})")
_BASE64_ID = lazy_regex(r"[\w+/-]{11}=|[\w+/-]{22}==", re.ASCII)
_LATEST_TIME = 1e11  # In seconds. A larger number is in a smaller unit.
_NESTED_NAMESPACES = ("llm", "input", "output", "tool", "openinference", "gen_ai", "ai", "langfuse")
_WHOLE_VALUE = lazy_regex(
    r"\.(value|messages|definitions|arguments|args|result|json_schema|(invocation_)?parameters|toolChoice"
    r"|usage_details|raw|content)$|observation\.(input|output)$"
)


@dataclass(slots=True)
class Span:
    """A span, a log record that belongs to one, or a vendor's row. Several with one id are merged."""

    format: str
    trace: str
    id: str
    parent: str = ""
    name: str = ""
    start: float | None = None
    """In seconds since 1970."""
    end: float | None = None
    attributes: dict[str, Json] = field(default_factory=dict)
    scope: str = ""
    """The instrumentation library that wrote it."""
    error: str | None = None
    """The message if it failed, which may be empty."""
    dropped: int | None = None
    """How many attributes the tracer dropped, or None if the container does not say."""
    events: list[tuple[str, dict[str, Json]]] = field(default_factory=list)
    metadata: dict[str, Json] = field(default_factory=dict)
    """What the container stores about the whole trace."""

    def merge(self, other: "Span") -> None:
        """Add what a later record says about the same span."""
        for name in ("parent", "name", "start", "end", "scope", "error", "dropped"):
            if (value := getattr(other, name)) is not None and (value != "" or name == "error"):
                setattr(self, name, value)
        self.attributes = _merged(self.attributes, other.attributes)
        self.events += other.events


def _merged(old: Json, new: Json) -> Json:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {name: _merged(old.get(name), value) for name, value in new.items()}
    return old if new is None else new


def read_id(value: Json, digits: int = 16) -> str:
    """Return an id as lower-case hex if it is hex, base64 or an integer, and otherwise as it is."""
    if type(value) is int:
        return f"{value:0{digits}x}" if value else ""
    if not isinstance(value, str):
        return ""
    if found := _HEX_ID.fullmatch(value):
        return found[2].lower() if found[2].strip("0") else ""
    if _BASE64_ID.fullmatch(value):
        return base64.urlsafe_b64decode(value).hex()
    return value


def read_time(value: Json) -> float | None:
    """Return seconds since 1970, from ISO text, a number in any unit, or seconds and nanoseconds."""
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(value, list):
            seconds, nanoseconds = value
            value = float(seconds) + float(nanoseconds) / 1e9
        elif isinstance(value, str) and not value.replace(".", "", 1).isdigit():
            when = datetime.fromisoformat(value.removesuffix(" UTC"))
            value = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
        for unit in (1, 1e3, 1e6, 1e9):
            if 0 < (time := float(value) / unit) < _LATEST_TIME:
                return time
    return None


def read_attributes(attributes: Json) -> dict[str, Json]:
    """Return attributes by their dotted names, from a typed list, a map, nested maps or JSON text."""
    if isinstance(attributes, list):
        return {str(pair.get("key")): any_value(pair.get("value")) for pair in mappings(attributes)}
    flat: dict[str, Json] = {}
    for name, value in mapping(decoded(attributes)).items():
        _flatten(flat, name, value)
    return flat


def _flatten(flat: dict[str, Json], name: str, value: Json) -> None:
    is_nested = isinstance(value, dict) or (name.startswith("llm.") and mappings(value))
    if is_nested and name.partition(".")[0] in _NESTED_NAMESPACES and not _WHOLE_VALUE.search(name):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _flatten(flat, f"{name}.{key}", item)
    elif value is not None:
        flat[name] = value


def any_value(typed: Json) -> Json:
    """Return the value in one of OTLP's `AnyValue` objects."""
    if not isinstance(typed, dict):
        return typed
    for kind, value in typed.items():
        if kind in ("arrayValue", "array_value"):
            return [any_value(item) for item in mappings(mapping(value).get("values"))]
        if kind in ("kvlistValue", "kvlist_value"):
            return read_attributes(mappings(mapping(value).get("values")))
        if kind in ("intValue", "int_value") and isinstance(value, str):
            return parse(value)
        if kind.endswith(("Value", "_value")):
            return value
    return None


def decoded(value: Json) -> Json:
    """Return the object or list inside JSON text, which may be encoded twice. Leave any other value alone."""
    inner = value
    for _ in range(2):
        if isinstance(inner, str) and inner.lstrip().startswith(("{", "[", '"')):
            inner = parse(inner)
    return inner if isinstance(inner, dict | list) else value


def unflatten(attributes: dict[str, Json], prefix: str) -> Json:
    """Rebuild the list that is spread over `PREFIX.0.name` attributes. A missing item becomes None."""
    tree: dict[str, Json] = {}
    for name, value in attributes.items():
        if name.startswith(prefix) and name[len(prefix) : len(prefix) + 1].isdigit():
            *parents, last = name[len(prefix) :].split(".", 12)
            node = tree
            for parent in parents:
                if not isinstance(node.get(parent), dict):
                    node[parent] = {}
                node = node[parent]
            node[last] = value
    return _with_lists(tree) if tree else []


def _with_lists(node: Json) -> Json:
    if not isinstance(node, dict):
        return node
    if all(name.isdigit() for name in node):
        return [_with_lists(node.get(str(index))) for index in range(len(node))]
    return {name: _with_lists(value) for name, value in node.items()}
