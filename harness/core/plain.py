"""Converts an encoded Python value, with its `$type` tags, to the plain JSON that a user would write."""

import json

from harness.core.exchange import Json

MASK = "**********"
"""The text stored in place of a value whose own type keeps it secret."""
PAST_LIMIT = "past_limit"
"""The `$type` stored in place of data that is too deep or too large."""


class NotData(str):
    """A placeholder for a value whose content was not stored. Checks must not treat two of them as equal."""


def plain(encoded: Json) -> Json:
    """Remove the type tags from a value. An object that is not data becomes the text "<its type name>"."""
    if isinstance(encoded, list):
        return [plain(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if "$type" not in encoded:
        return _plain_fields(encoded)
    if encoded["$type"] == "callable" or encoded.get("value") == MASK:
        return NotData(encoded.get("value"))
    if "entries" in encoded:
        entries = encoded["entries"]
        if isinstance(entries, list) and all(map(_is_entry, entries)):
            return dict(map(_plain_entry, entries))
        return _plain_fields(encoded)
    for key in ("value", "root", "base64", "message"):
        if key in encoded:
            return plain(encoded[key])
    if "fields" in encoded:
        fields, extra = encoded["fields"], encoded.get("extra", {})
        if isinstance(fields, dict) and isinstance(extra, dict):
            return _plain_fields({**fields, **extra})
        return _plain_fields(encoded)
    return NotData(f"<{encoded['$type']}>")


def _plain_fields(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: plain(item) for name, item in fields.items()}


def _is_entry(entry: Json) -> bool:
    """Check the shape of a mapping entry. Files get edited, and other software writes `$type` too."""
    return (isinstance(entry, dict) and len(entry) == 1) or (isinstance(entry, list) and len(entry) == 2)


def _plain_entry(entry: Json) -> tuple[str, Json]:
    key, item = next(iter(entry.items())) if isinstance(entry, dict) else entry
    key = plain(key)
    return key if isinstance(key, str) else json.dumps(key), plain(item)
