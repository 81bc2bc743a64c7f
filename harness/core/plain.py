"""An encoded value as a user would write it in JSON."""

import json

from harness.core.exchange import Json


def plain(encoded: Json) -> Json:
    """Strip the type tags. An object that is not data becomes its type's name in angle brackets."""
    if isinstance(encoded, list):
        return [plain(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if "$type" not in encoded:
        return _fields(encoded)
    if "entries" in encoded:
        return dict(map(_entry, encoded["entries"]))
    for key in ("value", "root", "base64", "message"):
        if key in encoded:
            return plain(encoded[key])
    if "fields" in encoded:
        return _fields({**encoded["fields"], **encoded.get("extra", {})})
    return f"<{encoded['$type']}>"


def _fields(fields: dict[str, Json]) -> dict[str, Json]:
    return {name: plain(item) for name, item in fields.items()}


def _entry(entry: Json) -> tuple[str, Json]:
    key, item = next(iter(entry.items())) if isinstance(entry, dict) else entry
    key = plain(key)
    return key if isinstance(key, str) else json.dumps(key), plain(item)
