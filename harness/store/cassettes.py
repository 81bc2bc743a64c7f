"""Loads and saves cassettes. A trace or a vcrpy file can be loaded wherever a cassette can."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from harness.core.cassette import Cassette, Header
from harness.core.errors import FileError
from harness.store import importers
from harness.store.cassette_format import parse, read_header, to_lines
from harness.store.formats import current_lines, first_record, is_current
from harness.store.lines import display_path, read_text, replace_file
from harness.store.records import (
    HeaderRecord,
)
from harness.store.vcrpy.reading import Secrets


def load(path: Path, *, draft: bool = False, redact: Secrets = ()) -> Cassette:
    """Load a cassette, a trace or a vcrpy file. Raise a FileError that names the line if it is damaged.

    With `draft`, the file may be cut off, and its exchanges may be in the order in which they finished.
    `redact` lists extra secrets for another tool's file, which is redacted as it is read.
    """
    if importers.is_foreign(path):
        return importers.load(path, redact)
    text = read_text(path)
    return replace(parse(path, text, draft=draft), content=text.encode())


def load_shared(path: Path, *, redact: Secrets = ()) -> Cassette:
    """Load a cassette through a cache, so that the many runs of a sweep parse it only once.

    The cache is keyed on the file's bytes, because a file can change without its modification time changing.
    """
    try:
        return _load_cached(path, path.read_bytes(), tuple(redact))
    except OSError:
        return load(path)


@lru_cache(maxsize=2)
def _load_cached(path: Path, content: bytes, redact: Secrets) -> Cassette:
    return load(path, redact=redact)


def peek(path: Path) -> Header | None:
    """Return only the header, or None if the file does not begin like a cassette."""
    try:
        if (header := first_record(path)) is None:
            return None
        if not is_current(header, "cassette"):
            header = next(current_lines(path, "cassette", read_text(path), may_be_cut=True))[1]
        return read_header(HeaderRecord.model_validate(header))
    except (ValueError, FileError):
        return None


def size(path: Path) -> int | None:
    """Return the number of exchanges in the trunk, or None if the cassette is missing or damaged."""
    try:
        return len(load(path).trunk)
    except FileError:
        return None


def save(path: Path, cassette: Cassette) -> None:
    """Write a cassette atomically. Another tool's file is never overwritten."""
    importers.refuse_writing(path)
    replace_file(path, to_lines(cassette))


def missing(path: Path, remedy: str) -> FileError:
    """Return the error for a cassette that does not exist. `remedy` is the command that records it."""
    return FileError(f"There is no cassette at {display_path(path)}. Record it: {remedy}")
