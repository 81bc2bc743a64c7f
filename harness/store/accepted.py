"""Reads and writes a sweep's accepted findings: a small, reviewable JSON file beside the cassette."""

import json
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic_core import ValidationError

from harness.core.errors import FileError
from harness.core.text import clip
from harness.store.lines import MERGE_MARKERS, display_path, read_text, replace_file, writing
from harness.store.validation import Record, limits, validator

SUFFIX = ".accepted.json"
COMMAND_LINE = "harness sweep"
"""What a file names as its sweep, if that is not a pytest test."""
_TYPE = "harness accepted findings"


class Entry(NamedTuple):
    """A finding under one kind of fault, or else an inconclusive scenario, which has only `faults`."""

    faults: str
    """For a finding, a scenario's id without its call numbers. Otherwise the whole id."""
    check: str = ""
    cause: str = ""
    rests_on: str = ""


class _Finding(Record):
    check: Annotated[str, limits(min_length=1)]
    cause: str
    rests_on: Literal["agent", "stand-in"]
    faults: Annotated[list[str], limits(min_length=1)]


class _Document(Record):
    type: Literal["harness accepted findings"]
    version: Literal[1]
    sweep: str
    findings: tuple[_Finding, ...] = ()
    inconclusive: tuple[str, ...] = ()


def path_for(cassette: Path, sweep_name: str | None = None) -> Path:
    """Return the file of a sweep. `sweep_name` tells apart the sweeps that share a cassette."""
    middle = "" if sweep_name in (None, cassette.stem) else f".{sweep_name}"
    return cassette.with_name(f"{cassette.stem}{middle}{SUFFIX}")


def cassettes_beside(path: Path) -> list[Path]:
    """Return the cassettes from whose name `path_for` makes this file's, when it is given no sweep."""
    return [other for other in path.parent.iterdir() if other != path and path_for(other) == path]


def load(path: Path) -> frozenset[Entry]:
    """Return the entries of a file, or none if there is no such file."""
    if not path.exists():
        return frozenset()
    document = _read(path)
    findings = (
        Entry(faults, finding.check, finding.cause, finding.rests_on)
        for finding in document.findings
        for faults in finding.faults
    )
    return frozenset([*findings, *map(Entry, document.inconclusive)])


def sweep_of(path: Path) -> str | None:
    """Return the sweep that wrote a file, or None if the file cannot be read."""
    try:
        return _read(path).sweep
    except FileError:
        return None


def save(path: Path, sweep: str, entries: Collection[Entry]) -> None:
    """Write the entries in a fixed order, one on each line. With no entries, remove the file."""
    if not entries:
        with writing(path):
            path.unlink(missing_ok=True)
        return
    findings: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for entry in sorted(entries):
        if entry.check:
            findings[entry.check, entry.cause, entry.rests_on].append(entry.faults)
    document = {
        "type": _TYPE,
        "version": 1,
        "sweep": sweep,
        "findings": [
            {"check": check, "cause": cause, "rests_on": rests_on, "faults": faults}
            for (check, cause, rests_on), faults in sorted(findings.items())
        ],
        "inconclusive": sorted(entry.faults for entry in entries if not entry.check),
    }
    text = json.dumps(document, indent=2, ensure_ascii=False) + "\n"
    replace_file(path, [text.encode(errors="backslashreplace")])


def _read(path: Path) -> _Document:
    text = read_text(path)
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith(MERGE_MARKERS):
            raise _damaged(path, f", line {number}", "this is a marker from an unfinished merge")
    try:
        document: _Document = validator(_Document).validate_json(text)
        return document
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise _damaged(path, place and f", at {clip(place)}", clip(first["msg"], 200)) from None


def _damaged(path: Path, place: str, cause: str) -> FileError:
    return FileError(
        f"{display_path(path)}{place}: {cause}. Fix this file of accepted findings, or delete it and "
        "write it again with pytest --harness-accept or harness sweep --accept."
    )
