"""Reads the first bytes of a file, from which its format is recognised."""

import re
import zlib
from contextlib import suppress
from pathlib import Path

from harness.core.lazy import lazy_regex

GZIP = b"\x1f\x8b"

_OUR_START = lazy_regex(
    rb"""\A\W*"type":\s*"(?:model|http|function|mcp|branch|outcome)",\s*"(?:index|scenario|exchanges)"
    | \A(?:\W*|[^\n]*)"type":\s*"(?:cassette|journal|snapshot)" """,
    re.VERBOSE,
)


def read_start(path: Path, size: int = 4096) -> bytes | None:
    """Return a file's first bytes, with any gzip undone, or None if it cannot be read."""
    with suppress(OSError, ValueError):
        if path.is_file():  # Opening a pipe could block forever.
            with path.open("rb") as file:
                start = file.read(size)
            if start.startswith(GZIP):
                with suppress(zlib.error):
                    return zlib.decompressobj(wbits=31).decompress(start, size)
            return start
    return None


def as_ascii(start: bytes) -> bytes:
    """Remove a BOM and the NULs of UTF-16, so that the names of fields can be searched for."""
    return start.replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")


def is_ours(path: Path) -> bool:
    """Return whether a file begins like one that the harness wrote."""
    return _OUR_START.match(as_ascii(read_start(path) or b"")) is not None
