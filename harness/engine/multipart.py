"""Extracts the boundary and the part names from the headers of a multipart body."""

import re

from harness.core.lazy import lazy_regex

_BOUNDARY = lazy_regex(r'boundary="?([^";]+)', re.IGNORECASE)
_PART_NAME = lazy_regex(r'\bname="([^"]*)"')


def boundary_in(content_type: str) -> bytes | None:
    """Return the boundary that a Content-Type header declares, or None."""
    match = _BOUNDARY.search(content_type)
    return match[1].encode("latin-1", "replace") if match else None


def part_name(headers: object) -> str | None:
    """Return the form field name in a part's headers, or None."""
    match = _PART_NAME.search(str(headers))
    return match[1] if match else None
