"""Lenient helpers for JSON from a remote party, in which any value may have an unexpected type."""

import json
from decimal import Decimal

from harness.core.exchange import Json
from harness.core.fast_json import loads
from harness.core.limits import NESTING, is_deeper, may_be_deeper


def parse(text: str | bytes, otherwise: Json = None) -> Json:
    """Parse JSON. Return `otherwise` if it is invalid, or nested too deeply for callers to recurse into."""
    text = text if isinstance(text, str) else text.decode(errors="replace").removeprefix("\ufeff")
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        return otherwise
    may_be_deep = len(text) > 2 * NESTING and may_be_deeper(text, NESTING)
    return otherwise if may_be_deep and is_deeper(value, NESTING) else value


def dump(value: Json) -> str:
    """Return a value as compact JSON text."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def as_text(value: Json) -> str:
    """Return `dump(value)`, or a placeholder if the value was shallow enough to parse but not to write."""
    try:
        return dump(value)
    except RecursionError:
        return "[nested too deeply]"


def encode(value: Json) -> bytes:
    """Return a value as compact JSON in UTF-8."""
    # A lone surrogate has no UTF-8 form, so it is written as a JSON escape.
    return dump(value).encode(errors="backslashreplace")


def mapping(value: Json) -> dict[str, Json]:
    """Return the value if it is an object, and otherwise an empty dict."""
    return value if isinstance(value, dict) else {}


def mappings(value: Json) -> list[dict[str, Json]]:
    """Return the objects in a list, or an empty list if the value is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def without(fields: dict[str, Json], *names: str) -> dict[str, Json]:
    """Return a copy of an object that lacks these fields."""
    return {name: value for name, value in fields.items() if name not in names}


def string(value: Json) -> str:
    """Return the value if it is a string, and otherwise an empty string."""
    return value if isinstance(value, str) else ""


def count(*candidates: Json) -> int | None:
    """Return the first candidate that is a valid count (a whole number, not negative), or None."""
    for value in candidates:
        if value is not None and type(value) in (int, float) and 0 <= value < 2**53 and value == int(value):
            return int(value)
    return None


def amount(value: Json) -> Decimal | None:
    """Return the value as a sum of money, or None if it is negative or not a number."""
    return Decimal(str(value)) if type(value) in (int, float) and 0 <= value < 2**53 else None


def content_text(content: Json) -> str:
    """Return the text in a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return content
    return "".join(string(block.get("text")) for block in mappings(content) if block.get("type") == "text")
