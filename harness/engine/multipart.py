"""The two labels of a multipart body."""

import re

_BOUNDARY = re.compile(r'boundary="?([^";]+)', re.IGNORECASE)
_PART_NAME = re.compile(r'\bname="([^"]*)"')


def boundary_in(content_type: str) -> bytes | None:
    found = _BOUNDARY.search(content_type)
    return found[1].encode("latin-1", "replace") if found else None


def part_name(headers: object) -> str | None:
    found = _PART_NAME.search(str(headers))
    return found[1] if found else None
