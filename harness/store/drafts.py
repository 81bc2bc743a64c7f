"""Drafts, which save each exchange of a recording as soon as it finishes.

A draft lies next to its cassette, as NAME.jsonl.draft, .draft2 and so on. If the recording fails or is
killed, the calls that were paid for are still there. If it succeeds, the drafts are removed. While a
folder has drafts, a .gitignore in it keeps them out of git.
"""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.cassette import Header
from harness.core.errors import FileError
from harness.core.exchange import Exchange
from harness.core.lazy import lazy_regex
from harness.store.cassette_format import exchange_record, header_record
from harness.store.cassettes import load, peek
from harness.store.importers import refuse_writing
from harness.store.lines import (
    Appender,
    LineTooLong,
    display_path,
    remove_unfinished,
    replace_file,
    to_line,
    users_temporary_folder,
    writing,
)
from harness.store.payloads import RequestWriter

if TYPE_CHECKING:
    from filelock import BaseFileLock

_HEADER_START = b'{"type":"cassette"'
_IGNORED_DRAFTS = b"# Unfinished recordings of replay-harness.\n*.draft\n*.draft[0-9]*\n"
_OWN_GITIGNORE = _IGNORED_DRAFTS + b"/.gitignore\n"
_CASSETTE_OR_LFS_POINTER = lazy_regex(rb'"type": ?"cassette",\s*"version"|\Aversion https://git-lfs')


def drafts_of(cassette: Path) -> list[Path]:
    """Return a cassette's drafts, newest first.

    Each attempt has its own draft, so that killing a second attempt cannot lose the calls of the first.
    """
    found = cassette.parent.glob(f"{glob.escape(cassette.name)}.draft*")
    return sorted((path for path in found if _draft_number(path) > 0), key=_draft_number, reverse=True)


def replaces_cassette(cassette: Path) -> bool:
    """Return whether an unfinished recording set out to replace all the cassette's answers."""
    drafts = (load(draft, draft=True) for draft in drafts_of(cassette) if draft.stat().st_size)
    return any(draft.header.record == "all" and draft.trunk for draft in drafts)


def newest(cassette: Path) -> Path:
    """Return the file that holds a recording just made: its draft if one remains, or else the cassette."""
    return next(iter(drafts_of(cassette)), cassette)


def promote(draft: Path, cassette: Path) -> None:
    """Make a draft the cassette, and remove it and older drafts. A newer one belongs to another recorder."""
    # Copy instead of renaming, so that the cassette keeps its permissions and, if it is a link, its target.
    with writing(cassette):
        replace_file(cassette, [draft.read_bytes()])
    _remove(path for path in drafts_of(cassette) if _draft_number(path) <= _draft_number(draft))


def remove_drafts(cassette: Path) -> None:
    """Remove all of a cassette's drafts."""
    _remove(drafts_of(cassette))


def _remove(drafts: Iterable[Path]) -> None:
    for draft in drafts:
        with suppress(OSError, FileError):  # The draft is not needed, so leaving it is not an error.
            draft.unlink()
            _stop_ignoring(draft.parent)


def _ignore_drafts(folder: Path) -> None:
    """Make git ignore a folder's drafts. A .gitignore of the user's own gains the lines that it lacks."""
    path = folder / ".gitignore"
    with writing(path), path.open("a+b") as file:
        file.seek(0)
        rules = file.read()
        if not rules:
            file.write(_OWN_GITIGNORE)
        elif not {b"*", b"*.draft*", b"*.jsonl.draft*", b"*.draft[0-9]*"} & set(rules.splitlines()):
            file.write(b"\n" + _IGNORED_DRAFTS)


def _stop_ignoring(folder: Path) -> None:
    """Remove the .gitignore that `_ignore_drafts` created, once the folder has no draft."""
    path = folder / ".gitignore"
    if _has_drafts(folder) or set(path.read_bytes().splitlines()) != set(_OWN_GITIGNORE.splitlines()):
        return
    path.unlink()
    if _has_drafts(folder):  # Another recording has just begun, and it found the file still there.
        _ignore_drafts(folder)


def _has_drafts(folder: Path) -> bool:
    return any(map(is_draft, folder.glob("*.draft*")))


def is_draft(path: Path) -> bool:
    """Return whether a path is named like a draft."""
    return _draft_number(path) > 0


def _draft_number(path: Path) -> int:
    """Return 1 for `.draft`, 2 for `.draft2` and so on, or 0 if the path is not a draft."""
    if path.suffix == ".draft":
        return 1
    digits = path.suffix.removeprefix(".draft")
    return int(digits) if digits.isdecimal() else 0


class Draft:
    """A new draft file, to which a recording appends its exchanges."""

    def __init__(self, cassette: Path, header: Header) -> None:
        check_replaceable(cassette)
        older = drafts_of(cassette)
        for path in (cassette, *older):
            remove_unfinished(path)
        suffix = f".draft{_draft_number(older[0]) + 1}" if older else ".draft"
        self.path = cassette.with_name(cassette.name + suffix)
        self._file = Appender(self.path)
        self._requests = RequestWriter()
        try:
            # Writing the header now reveals a full disk before any call has been paid for.
            self._file.append(header_record(header))
            _ignore_drafts(cassette.parent)
        except BaseException:
            self.discard()
            raise

    def add(self, exchange: Exchange) -> None:
        """Append a finished exchange."""
        try:
            self._file.append(exchange_record(exchange, self._requests))
        except LineTooLong:
            self._requests.forget_bases()
            raise

    def replace(self, header: Header, exchanges: Iterable[Exchange]) -> None:
        """Rewrite the whole draft with this header and these exchanges."""
        self._file.stop()
        self._requests = RequestWriter()
        replace_file(self.path, _lines(header, exchanges, self._requests))
        self._file = Appender(self.path)

    def close(self) -> None:
        """Close the file and keep it."""
        self._file.close()

    def discard(self) -> None:
        """Close the file and delete it."""
        self.close()
        _remove([self.path])


def save_draft(path: Path, header: Header, exchanges: Iterable[Exchange]) -> None:
    """Write a whole draft atomically."""
    replace_file(path, _lines(header, exchanges, RequestWriter()))


def _lines(header: Header, exchanges: Iterable[Exchange], requests: RequestWriter) -> Iterator[bytes]:
    """Yield a draft's lines. An exchange too long for a line is skipped, so that the others are saved."""
    yield to_line(header_record(header))
    for exchange in exchanges:
        try:
            yield to_line(exchange_record(exchange, requests))
        except LineTooLong:
            requests.forget_bases()


def check_replaceable(path: Path) -> None:
    """Raise a FileError unless a recording may overwrite `path`.

    A mistyped command must not destroy a script or a data set. A damaged cassette may be overwritten.
    """
    if is_draft(path):
        raise FileError(
            f"{display_path(path)} is a draft. Name its cassette, {display_path(path.with_suffix(''))}."
        )
    refuse_writing(path)
    with writing(path):
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(4096).replace(b"\0", b"")  # Without its NULs, UTF-16 matches too.
            if (
                not start.strip()
                or _CASSETTE_OR_LFS_POINTER.search(start)
                or _HEADER_START.startswith(start)
                or peek(path)
            ):
                return
    raise FileError(
        f"{display_path(path)} is not a cassette, and a recording would replace it. "
        "Give the cassette another name, or delete that file first."
    )


def recording_lock(cassette: Path) -> "BaseFileLock":
    """Return the lock that lets only one process write a cassette at a time.

    The lock file is outside the project, and is the same however the cassette's path is spelled.
    """
    from filelock import FileLock

    folder = users_temporary_folder("harness-locks")
    with writing(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    return FileLock(folder / f"{path_digest(cassette)}.lock", thread_local=False)


def path_digest(path: Path) -> str:
    """Return a short hash of a path that is the same however the path is spelled."""
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
