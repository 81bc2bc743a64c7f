"""JSON for the road that every exchange takes.

pydantic's codec is several times quicker than the standard library's. It refuses lone surrogates and deep
nesting, so the standard library has the last word on whatever it refuses.
"""

import json
from dataclasses import fields, is_dataclass
from typing import NoReturn

from pydantic_core import from_json, to_json, to_jsonable_python

from harness.core.exchange import Json


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _plain(value: Json) -> Json:
    return (
        {one.name: getattr(value, one.name) for one in fields(value)}
        if is_dataclass(value)
        else to_jsonable_python(value)
    )


_encode = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), check_circular=False, default=_plain
).encode
strict_decoder = json.JSONDecoder(parse_constant=_not_json)
"""It refuses NaN and Infinity, as JSON does."""


def loads(text: str | bytes, *, strict: bool = False) -> Json:
    """Bytes are UTF-8. Raises ValueError or RecursionError."""
    try:
        return from_json(text, allow_inf_nan=not strict)
    except (ValueError, TypeError):
        text = text if isinstance(text, str) else text.decode()
        return strict_decoder.decode(text) if strict else json.loads(text)


def dumps(value: Json) -> bytes:
    """On one line, with no spaces. Dataclasses become objects, and decimals and times text."""
    try:
        return to_json(value)
    except ValueError:
        # A lone surrogate has no UTF-8, but its backslash form is the JSON escape for it.
        return _encode(value).encode(errors="backslashreplace")
