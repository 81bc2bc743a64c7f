"""Lenient access to JSON that a remote side wrote, in which any value may have any type."""

import json
from decimal import Decimal

from harness.core.exchange import Json
from harness.core.fast_json import loads
from harness.core.limits import NESTING, is_deeper


def parse(text: str | bytes, otherwise: Json = None) -> Json:
    """`otherwise` also stands for JSON that is too deep for its users to recurse into."""
    text = text if isinstance(text, str) else text.decode(errors="replace").removeprefix("\ufeff")
    try:
        value = loads(text)
    except (ValueError, RecursionError):
        return otherwise
    may_be_deep = len(text) > 2 * NESTING and text.count("[") + text.count("{") > NESTING
    return otherwise if may_be_deep and is_deeper(value, NESTING) else value


def dump(value: Json) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def as_text(value: Json) -> str:
    """`dump` for a part of a reply, which may be nested just deeply enough to parse but not to write."""
    try:
        return dump(value)
    except RecursionError:
        return "[nested too deeply]"


def encode(value: Json) -> bytes:
    # Half of a surrogate pair has no UTF-8 form; this writes it as a JSON escape.
    return dump(value).encode(errors="backslashreplace")


def mapping(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def mappings(value: Json) -> list[dict[str, Json]]:
    """The objects in a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: Json) -> str:
    return value if isinstance(value, str) else ""


def count(*candidates: Json) -> int | None:
    """The first of these that can be a number of tokens."""
    for value in candidates:
        if value is not None and type(value) in (int, float) and 0 <= value < 2**53 and value == int(value):
            return int(value)
    return None


def amount(value: Json) -> Decimal | None:
    """A sum of money."""
    return Decimal(str(value)) if type(value) in (int, float) and 0 <= value < 2**53 else None


def text_of(content: Json) -> str:
    """The text in a message's content, which is a string or a list of blocks."""
    if isinstance(content, str):
        return content
    return "".join(string(block.get("text")) for block in mappings(content) if block.get("type") == "text")
