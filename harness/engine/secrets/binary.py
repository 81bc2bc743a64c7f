"""A function's bytes that are not UTF-8 are stored in base64, where no search or match sees a secret."""

import base64
from operator import is_

from harness.core.exchange import Json
from harness.engine.rewrite import Finder, rewrite_text
from harness.engine.secrets.redaction import PLACEHOLDER


def is_binary(value: object) -> bool:
    return (
        isinstance(value, dict)
        and value.get("$type") in ("bytes", "bytearray")
        and isinstance(value.get("base64"), str)
    )


def redacted(binary: dict[str, Json], known: Finder) -> Json:
    """As text if they hold a secret, so that its placeholder is matched and restored like any other."""
    try:
        text = base64.b64decode(binary["base64"], validate=True).decode(errors="surrogateescape")
    except ValueError:
        return binary
    text = rewrite_text(text, known)
    return {"$type": binary["$type"], "value": text} if PLACEHOLDER.search(text) else binary


def all_redacted(value: Json, known: Finder) -> Json:
    """Whatever did not change is the very same object."""
    if is_binary(value):
        return redacted(value, known)
    if isinstance(value, dict):
        fields = {name: all_redacted(item, known) for name, item in value.items()}
        return value if all(map(is_, fields.values(), value.values())) else fields
    if isinstance(value, list):
        items = [all_redacted(item, known) for item in value]
        return value if all(map(is_, items, value)) else items
    return value
