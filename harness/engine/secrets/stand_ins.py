"""Gives a replayed secret a stand-in that has its structure, so that the agent can still parse it.

A secret that first appears in a reply gets a placeholder that also names its shape, such as
`__SECRET_3_HEX_32__`. A replay hands the agent a made-up value of that shape, and redacts it to the same
placeholder when the agent sends it on. Text in a shape, such as a JWT's redacted claims, is in base32.
"""

import base64
import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.dialects.values import parse
from harness.engine.secrets import private_keys
from harness.engine.secrets.base64_text import decoded_text
from harness.engine.secrets.vendors import key_prefix

_SHAPED = lazy_regex(r"__SECRET_([0-9]{1,18})_([A-Z0-9]+)((?:_[A-Za-z0-9]+)*)__")
_CONTAINERS = ("JWT", "JSON", "ENCODED")
_JWT = lazy_regex(r"(eyJ[\w-]+)\.([\w-]+)\.([\w-]*)", re.ASCII).fullmatch
_UUID = lazy_regex(r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}").fullmatch
_HEX = lazy_regex(r"(?:[0-9a-fA-F]{2}){8,}").fullmatch
_URL = lazy_regex(r"([a-z][a-z0-9+]{0,30})://([^/\s]*@)?\S+").fullmatch
_BASE64 = lazy_regex(r"[\w+/-]{14,}={0,2}", re.ASCII).fullmatch
_IS_PUBLIC_FIELD = lazy_regex(
    r"(?i)user(?:_?name)?|login|host(?:name)?|port|engine|(?:db|database)_?(?:name)?|region|type|\w*(?:identifier|_id)"
).fullmatch
_MAX_LENGTH = 100_000


class Redacting(Protocol):
    """The part of the redactor that handles what is inside a secret."""

    def json(self, value: Json) -> Json:
        """Return the JSON value with its secrets replaced."""

    def learn(self, value: str) -> str:
        """Treat a value as a secret, and return its placeholder."""


def shape_of(value: str, redactor: Redacting, *, keep_length: bool) -> str:
    """Return what a placeholder says about this secret after its number, such as `_UUID`, or nothing."""
    if len(value) > _MAX_LENGTH:
        return ""
    if token := _jwt_parts(value):
        return f"_JWT_{_pack(json.dumps(redactor.json(token)))}"
    if value.startswith("-----BEGIN ") and (key := private_keys.describe(value)):
        return f"_PEM_{_pack(json.dumps(key))}"
    if value.startswith("{") and isinstance(fields := parse(value.encode(errors="replace")), dict):
        outline = json.dumps(redactor.json(_without_values(fields, redactor)))
        return f"_JSON_{_pack(outline)}" if PLACEHOLDER.search(outline) else ""
    if _UUID(value):
        return "_UUID"
    if value.isascii() and value.isdigit():
        return f"_DIGITS_{len(value)}"
    if _HEX(value):
        return f"_HEX_{len(value)}"
    if prefix := key_prefix(value):
        return f"_KEY_{_pack(prefix)}_{len(value)}"
    is_base64 = len(value) % 4 == 0 and _BASE64(value)
    if is_base64 and not keep_length and (text := decoded_text(value)):
        user, colon, password = text.partition(":")
        if colon and re.fullmatch(r"[\w.@-]{1,15}", user) and password and not password.startswith("//"):
            return f"_ENCODED_{_pack(f'{user}:{redactor.learn(password)}')}"
        return f"_ENCODED_{_pack(redactor.learn(text))}"
    if is_base64:
        return f"_BASE64_{len(value.rstrip('=')) * 3 // 4}"
    if url := _URL(value):
        return f"_URL_{_pack(url[1] + '://' + ('user:password@' if url[2] else ''))}"
    return f"_TEXT_{len(value.encode(errors='replace'))}" if keep_length else ""


def stand_in(placeholder: str, inner: Callable[[str], str]) -> tuple[str, str] | None:
    """Return a placeholder's stand-in and the placeholder that it is redacted to, or None if it has no shape.

    `inner` gives the value for a placeholder that is inside this one.
    """
    shaped = _SHAPED.fullmatch(placeholder)
    if shaped is None:
        return None
    number, kind, details = int(shaped[1]), shaped[2], shaped[3].split("_")[1:]
    try:
        value = _make(number, kind, details, inner)
    except (ValueError, LookupError, TypeError):
        return None  # Someone has edited the placeholder.
    return value, f"__SECRET_{number}_JWT_{details[0]}__" if kind == "JWT" else placeholder


def with_claims(placeholder: str, edit: Callable[[dict[str, Json]], dict[str, Json]]) -> str:
    """Return a JWT's placeholder whose stand-in has edited claims. Any other placeholder is unchanged.

    The stand-in is still redacted to the original placeholder.
    """
    shaped = _SHAPED.fullmatch(placeholder)
    if shaped is None or shaped[2] != "JWT":
        return placeholder
    details = shaped[3].split("_")[1:]
    try:
        header, claims = json.loads(_unpack(details[-1]))
    except (ValueError, LookupError, TypeError):
        return placeholder
    edited = edit(dict(claims))
    if edited == claims:
        return placeholder
    return f"__SECRET_{shaped[1]}_JWT_{details[0]}_{_pack(json.dumps([header, edited]))}__"


def with_contents(placeholder: str, edit: Callable[[str], str]) -> str:
    """Return a placeholder with the text inside it edited, such as a JWT's claims. Most have none."""
    shaped = _SHAPED.fullmatch(placeholder)
    if shaped is None or shaped[2] not in _CONTAINERS:
        return placeholder
    try:
        details = [_pack(edit(_unpack(detail))) for detail in shaped[3].split("_")[1:]]
    except ValueError:
        return placeholder
    return "_".join([f"__SECRET_{shaped[1]}_{shaped[2]}", *details]) + "__"


def filler(label: object, length: int) -> str:
    """Return text of this length that is plainly no secret, and that differs for each label."""
    start = f"stand-in-{label}-"
    return (start if len(start) <= length else f"s{label}-").ljust(min(length, _MAX_LENGTH), "x")


def _make(number: int, kind: str, details: list[str], inner: Callable[[str], str]) -> str:
    match kind:
        case "JWT":
            parts = json.loads(_filled_json(_unpack(details[-1]), inner))
            texts = [json.dumps(part, separators=(",", ":")) for part in parts] + [filler(number, 32)]
            return ".".join(base64.urlsafe_b64encode(text.encode()).decode().rstrip("=") for text in texts)
        case "JSON":
            return _filled_json(_unpack(details[0]), inner)
        case "ENCODED":
            text = PLACEHOLDER.sub(lambda found: inner(found[0]), _unpack(details[0]))
            return base64.b64encode(text.encode(errors="replace")).decode()
        case "PEM":
            return _private_key(number, details[0])
        case "UUID":
            return f"00000000-0000-4000-8000-{number:012}"
        case "DIGITS" | "HEX":
            first = "9" if kind == "DIGITS" else "f"
            return first + str(number).zfill(min(int(details[0]), _MAX_LENGTH) - 1)
        case "KEY":
            prefix = _unpack(details[0])
            length = min(int(details[1]), _MAX_LENGTH)
            return f"{prefix}STANDIN{number}X".ljust(length, "X")
        case "BASE64":
            return base64.b64encode(filler(number, int(details[0])).encode()).decode()
        case "URL":
            return f"{_unpack(details[0])}stand-in-{number}.invalid/stand-in"
        case "TEXT":
            return filler(number, int(details[0]))
    raise ValueError(kind)


@lru_cache(maxsize=64)
def _private_key(number: int, description: str) -> str:
    """Return a throwaway key. Making one is slow, so the runs of one process share it."""
    return private_keys.make(**json.loads(_unpack(description)))


def _filled_json(text: str, inner: Callable[[str], str]) -> str:
    return PLACEHOLDER.sub(lambda found: json.dumps(inner(found[0]))[1:-1], text)


def _jwt_parts(value: str) -> list[Json] | None:
    """Return a JWT's header and claims. An unsigned token loses its claims, which alone make it valid."""
    token = _JWT(value)
    if token is None:
        return None
    parts = [parse((decoded_text(part) or "").encode()) for part in (token[1], token[2])]
    if not all(isinstance(part, dict) for part in parts):
        return None
    return parts if token[3] else [parts[0], {}]


def _without_values(value: Any, redactor: Redacting, name: str = "") -> Json:
    """Redact every value of a JSON document that is secret as a whole, except for fields such as `host`."""
    if isinstance(value, dict):
        return {key: _without_values(item, redactor, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_values(item, redactor, name) for item in value]
    if _IS_PUBLIC_FIELD(name) or value is None or isinstance(value, bool):
        return value
    return redactor.learn(value) if isinstance(value, str) else 0


def _pack(text: str) -> str:
    return base64.b32encode(text.encode(errors="replace")).decode().rstrip("=")


def _unpack(packed: str) -> str:
    return base64.b32decode(packed + "=" * (-len(packed) % 8)).decode()
