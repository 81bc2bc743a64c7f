"""Fast JSON encoding and decoding, for the code that runs on every exchange.

pydantic's codec is several times faster than the standard library's, but it rejects lone surrogates and deep
nesting. Whatever it rejects is passed to the standard library.
"""

import json
from dataclasses import fields, is_dataclass
from typing import NoReturn

from pydantic_core import from_json, to_json, to_jsonable_python

from harness.core.exchange import Json


def _reject_constant(constant: str) -> NoReturn:
    raise ValueError(constant)


def _to_jsonable(value: Json) -> Json:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return to_jsonable_python(value)


_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False, default=_to_jsonable
).encode
strict_decoder = json.JSONDecoder(parse_constant=_reject_constant)
"""A decoder that rejects NaN and Infinity, which are not valid JSON."""


def loads(text: str | bytes, *, strict: bool = False) -> Json:
    """Parse JSON text or UTF-8 bytes. Raise ValueError or RecursionError if that is not possible.

    With `strict`, NaN and Infinity are rejected.
    """
    try:
        return from_json(text, allow_inf_nan=not strict)
    except (ValueError, TypeError):
        text = text if isinstance(text, str) else text.decode()
        return strict_decoder.decode(text) if strict else json.loads(text)


def dumps(value: Json) -> bytes:
    """Encode a value as compact JSON. Dataclasses become objects, and decimals and times become strings."""
    try:
        return to_json(value)
    except ValueError:
        # A lone surrogate cannot be encoded as UTF-8, but its backslash form is a valid JSON escape.
        return _encode(value).encode(errors="backslashreplace")
