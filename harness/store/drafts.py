"""Drafts: what a recording has paid for so far, beside the cassette that it is to become."""

import glob
import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.cassette import Header
from harness.core.errors import FileError
from harness.core.exchange import Exchange
from harness.store.cassettes import exchange_record, header_record, peek
from harness.store.lines import (
    Appender,
    LineTooLong,
    remove_unfinished,
    replace_file,
    shown,
    temporary_folder,
    to_line,
    writing,
)
from harness.store.payloads import RequestWriter
from harness.store.vcrpy import refuse_writing

if TYPE_CHECKING:
    from filelock import BaseFileLock

_HEADER = b'{"type":"cassette"'
_OURS = re.compile(rb'"type": ?"cassette",\s*"version"|\Aversion https://git-lfs')


def drafts_of(cassette: Path) -> list[Path]:
    """Newest first. Each attempt has its own, so that a second kill cannot cost the first one's calls."""
    found = cassette.parent.glob(f"{glob.escape(cassette.name)}.draft*")
    return sorted((path for path in found if _number(path) > 0), key=_number, reverse=True)


def newest(cassette: Path) -> Path:
    """Of a cassette that has just been recorded: the draft in which it is held back, or else itself."""
    return next(iter(drafts_of(cassette)), cassette)


def promote(draft: Path, cassette: Path) -> None:
    """A newer draft is another recorder's, and stays."""
    # By copy, so that a cassette that is a link, or has permissions of its own, stays so.
    with writing(cassette):
        replace_file(cassette, [draft.read_bytes()])
    _remove(one for one in drafts_of(cassette) if _number(one) <= _number(draft))


def remove_drafts(cassette: Path) -> None:
    _remove(drafts_of(cassette))


def _remove(drafts: Iterable[Path]) -> None:
    for draft in drafts:
        with suppress(OSError):  # The cassette is safe, so this is no reason to fail.
            draft.unlink()


def is_draft(path: Path) -> bool:
    return _number(path) > 0


def _number(path: Path) -> int:
    digits = path.suffix.removeprefix(".draft")
    if digits == path.suffix:
        return 0
    return int(digits) if digits.isdecimal() else int(not digits)


class Draft:
    def __init__(self, cassette: Path, header: Header) -> None:
        check_replaceable(cassette)
        older = drafts_of(cassette)
        for path in (cassette, *older):
            remove_unfinished(path)
        self.path = cassette.with_name(f"{cassette.name}.draft{_number(older[0]) + 1 if older else ''}")
        self._file = Appender(self.path)
        self._requests = RequestWriter()
        try:
            self._file.append(header_record(header))  # A full disk shows now, before anything is paid.
        except BaseException:
            self.discard()
            raise

    def add(self, exchange: Exchange) -> None:
        try:
            self._file.append(exchange_record(exchange, self._requests))
        except LineTooLong:
            self._requests.start_afresh()
            raise

    def replace(self, header: Header, exchanges: Iterable[Exchange]) -> None:
        self._file.stop()
        self._requests = RequestWriter()
        replace_file(self.path, _lines(header, exchanges, self._requests))
        self._file = Appender(self.path)

    def close(self) -> None:
        self._file.close()

    def discard(self) -> None:
        self.close()
        with suppress(OSError):
            self.path.unlink()


def save_draft(path: Path, header: Header, exchanges: Iterable[Exchange]) -> None:
    replace_file(path, _lines(header, exchanges, RequestWriter()))


def _lines(header: Header, exchanges: Iterable[Exchange], requests: RequestWriter) -> Iterator[bytes]:
    """An exchange that no line can hold must not cost the others."""
    yield to_line(header_record(header))
    for exchange in exchanges:
        try:
            yield to_line(exchange_record(exchange, requests))
        except LineTooLong:
            requests.start_afresh()


def check_replaceable(path: Path) -> None:
    """A slip on the command line must not cost a script or a data set. A damaged cassette may go."""
    if is_draft(path):
        raise FileError(f"{shown(path)} is a draft. Name its cassette, {shown(path.with_suffix(''))}.")
    refuse_writing(path)
    with writing(path):
        if not path.exists():
            return
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(4096).replace(b"\0", b"")  # UTF-16 too.
            if not start.strip() or _OURS.search(start) or _HEADER.startswith(start) or peek(path):
                return
    raise FileError(
        f"{shown(path)} is not a cassette, and a recording would replace it. "
        "Give the cassette another name, or delete that file first."
    )


def recording_lock(cassette: Path) -> "BaseFileLock":
    """Kept out of the project, and the same for every way of spelling the cassette's path."""
    from filelock import FileLock

    user = os.getuid() if hasattr(os, "getuid") else ""
    folder = temporary_folder() / f"harness-locks-{user}"
    with writing(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    return FileLock(folder / f"{path_digest(cassette)}.lock", thread_local=False)


def path_digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:24]
