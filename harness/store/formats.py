"""The format version of each kind of stored file, and the migrations from earlier versions.

Every later release must be able to read all of a file that an earlier release wrote. So a change to what
is written needs three things: the next number in VERSIONS, a migration from the previous version, and
fixtures of the new format in tests/formats/. The fixtures of older formats never change.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Literal, TypeAlias

from harness.core import limits
from harness.core.exchange import Json
from harness.core.text import brief
from harness.store.lines import line_error, parse_json, parse_lines

Format: TypeAlias = Literal["cassette", "journal", "snapshot"]
Lines: TypeAlias = Iterator[tuple[int, Json]]
"""A file's records, header first, each with its line number for error messages."""

VERSIONS: dict[Format, int] = {"cassette": 2, "journal": 2, "snapshot": 2}

MIGRATIONS: dict[tuple[Format, int], Callable[[Lines], Lines]] = {
    # Format 2 only adds fields and kinds of line.
    ("cassette", 1): lambda lines: lines,
    ("journal", 1): lambda lines: lines,
    ("snapshot", 1): lambda lines: lines,
}
"""Each function converts lines of that version to the next. `current_lines` updates the header's version."""


def current_lines(path: Path, kind: Format, text: str, *, may_be_cut: bool) -> Lines:
    """Parse a file's text and migrate its lines to the current format. The file itself is not changed."""
    lines = parse_lines(path, text, may_be_cut=may_be_cut)
    number, header = next(lines)
    stored_version = _checked_version(path, number, header, kind)
    lines = chain([(number, header)], lines)
    for version in range(stored_version, VERSIONS[kind]):
        lines = MIGRATIONS[kind, version](lines)
        number, header = next(lines)
        lines = chain([(number, {**header, "version": version + 1})], lines)
    return lines


def first_record(path: Path) -> Json:
    """Return a file's first record without reading the rest, or None if it does not begin with JSON.

    This only identifies a file, so it tolerates bytes that a full load would refuse.
    """
    with suppress(OSError, ValueError, limits.PastLimit):
        with path.open("rb") as binary:
            encoding = json.detect_encoding(binary.read(4))
        with path.open(encoding=encoding, errors="replace") as file:
            lines = iter(lambda: file.readline(limits.HEAD), "")
            return parse_json(next(filter(str.strip, lines), ""))
    return None


def is_current(header: Json, kind: Format) -> bool:
    """Return whether a header has the current version. If not, the file must go through `current_lines`."""
    return isinstance(header, dict) and header.get("version") == VERSIONS[kind]


def _checked_version(path: Path, number: int, header: Json, kind: Format) -> int:
    if not isinstance(header, dict) or header.get("type") != kind:
        raise line_error(path, number, f"this is not the header of a {kind}", "Check the path.")
    version, current = header.get("version"), VERSIONS[kind]
    if type(version) is int and version > current:
        cause = f"it is in format version {version}, newer than this harness's {current}"
        raise line_error(path, number, cause, "Upgrade replay-harness.")
    if type(version) is not int or not (version == current or (kind, version) in MIGRATIONS):
        raise line_error(
            path, number, f"version: no release has written a {kind} of format {brief(version, 40)}"
        )
    return version
