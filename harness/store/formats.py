"""The version of each kind of stored file, and the migrations from the earlier ones.

A file that a release has stored must open, whole, in every later release. So a change to what is written
needs three things: the next number in VERSIONS, a migration from the one before, and fixtures of the new
format in tests/formats/, beside the old ones, which never change.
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
from harness.store.lines import bad_line, parse_json, parse_lines

Format: TypeAlias = Literal["cassette", "journal", "snapshot"]
Lines: TypeAlias = Iterator[tuple[int, Json]]
"""Each record with the number of its line in the file, for messages. The first is the header."""

VERSIONS: dict[Format, int] = {"cassette": 1, "journal": 1, "snapshot": 1}

MIGRATIONS: dict[tuple[Format, int], Callable[[Lines], Lines]] = {}
"""Each turns the lines of that version into those of the next. The header's number is raised for it."""


def current_lines(path: Path, kind: Format, text: str, *, may_be_cut: bool) -> Lines:
    """A file's lines in today's format. The file itself stays as it is."""
    lines = parse_lines(path, text, may_be_cut=may_be_cut)
    number, header = next(lines)
    stored = _version(path, number, header, kind)
    lines = chain([(number, header)], lines)
    for version in range(stored, VERSIONS[kind]):
        lines = MIGRATIONS[kind, version](lines)
        number, header = next(lines)
        lines = chain([(number, {**header, "version": version + 1})], lines)
    return lines


def first_record(path: Path) -> Json:
    """Without reading the whole file, however it is saved. None if it does not begin with JSON."""
    with suppress(OSError, ValueError, limits.PastLimit):
        with path.open("rb") as binary:
            encoding = json.detect_encoding(binary.read(4))
        with path.open(encoding=encoding, errors="replace") as file:
            lines = iter(lambda: file.readline(limits.HEAD), "")
            return parse_json(next(filter(str.strip, lines), ""))
    return None


def is_current(header: Json, kind: Format) -> bool:
    """For readers that look at only a part of a file. Any other version needs `current_lines`."""
    return isinstance(header, dict) and header.get("version") == VERSIONS[kind]


def _version(path: Path, number: int, header: Json, kind: Format) -> int:
    if not isinstance(header, dict) or header.get("type") != kind:
        raise bad_line(path, number, f"this is not the header of a {kind}", "Check the path.")
    version, known = header.get("version"), VERSIONS[kind]
    if type(version) is int and version > known:
        cause = f"it is in format version {version}, newer than this harness's {known}"
        raise bad_line(path, number, cause, "Upgrade replay-harness.")
    if type(version) is not int or not (version == known or (kind, version) in MIGRATIONS):
        raise bad_line(
            path, number, f"version: no release has written a {kind} of format {brief(version, 40)}"
        )
    return version
