"""An encoded value as a user would write it in JSON."""

import json

from harness.core.exchange import Json

MASK = "**********"
"""What is stored of a value that its own type keeps secret."""
PAST_LIMIT = "past_limit"
"""The `$type` in the place of data that is too deep or too large to store."""


class NotData(str):
    """Stands for a value whose content was not stored, so that no check takes two of them as equal."""


def plain(encoded: Json) -> Json:
    """Strip the type tags. An object that is not data becomes its type's name in angle brackets."""
    if isinstance(encoded, list):
        return [plain(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if "$type" not in encoded:
        return _fields(encoded)
    if encoded["$type"] == "callable" or encoded.get("value") == MASK:
        return NotData(encoded.get("value"))
    if "entries" in encoded:
        entries = encoded["entries"]
        return (
            dict(map(_entry, entries))
            if isinstance(entries, list) and all(map(_is_entry, entries))
            else _fields(encoded)
        )
    for key in ("value", "root", "base64", "message"):
        if key in encoded:
            return plain(encoded[key])
    if "fields" in encoded:
        fields, extra = encoded["fields"], encoded.get("extra", {})
        return _fields(
            {**fields, **extra} if isinstance(fields, dict) and isinstance(extra, dict) else encoded
        )
    return NotData(f"<{encoded['$type']}>")


def _fields(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: plain(item) for name, item in fields.items()}


def _is_entry(entry: Json) -> bool:
    """A file may have been edited, and other software writes `$type` too."""
    return (isinstance(entry, dict) and len(entry) == 1) or (isinstance(entry, list) and len(entry) == 2)


def _entry(entry: Json) -> tuple[str, Json]:
    key, item = next(iter(entry.items())) if isinstance(entry, dict) else entry
    key = plain(key)
    return key if isinstance(key, str) else json.dumps(key), plain(item)
