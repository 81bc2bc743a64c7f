"""Keeps one copy of each replayed cassette beside the journals, so that they need not repeat its bodies.

A copy is named after the digest of its content and never changes, so a journal outlives any change to its
cassette. The journal's first line names the copy, and a large value is stored as a list of pieces. The pieces
join to give the value's JSON text:

    [120, 2300]   bytes 120 to 2299 of the copy
    "text"        this text, which the copy does not have at that place

Runs and `remove_unused` need no lock, and either may be killed at any point, because of their order. A run
writes its journal's first line, and then makes sure that the copy exists. `remove_unused` renames a copy,
looks at the journals once more, and only then deletes it or gives it its name back.

A run that finds a secret in a copy writes every journal that names it again, whole and redacted, so that the
copy can go. `harness.runner.earlier_runs` does that.
"""

import json
import math
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path

from harness.core import limits
from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.store.file_starts import as_ascii
from harness.store.lines import display_path, parse_json, read_text

_PREFIX = ".cassette-"  # The dot keeps it from being taken for the newest journal.
_NAME = lazy_regex(rf"{re.escape(_PREFIX)}[0-9a-f]{{32}}")
_BEING_REMOVED = ".removed"
_MIN_BLOCK = 48
_MAX_BLOCKS = 1 << 18  # A larger cassette gets longer blocks, which bounds the memory of its index.
_NEARBY = 1024
_COMPARED_AT_ONCE = 2048

Piece = tuple[int, int] | str


class CassetteCopy:
    """The bytes of a cassette, in which values can be looked for. Several runs may share one instance."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.name = _name_of(content)
        self._block = max(_MIN_BLOCK, len(content) // _MAX_BLOCKS)

    def store(self, folder: Path) -> bool:
        """Make sure that the folder has this copy, and return whether it was new there. Raises OSError."""
        path = folder / self.name
        with suppress(OSError):
            if path.read_bytes() == self.content:
                os.utime(path)  # `remove_unused` skips the copies that were used lately.
                return False
        new_file = folder / f"{self.name}.{secrets.token_hex(4)}.new"
        try:
            new_file.write_bytes(self.content)
            new_file.replace(path)
        except OSError:
            new_file.unlink(missing_ok=True)
            raise
        return True

    def split(self, text: bytes, near: int) -> tuple[list[Piece], int]:
        """Return the pieces of a UTF-8 text, and the end of the last range. No pieces means no range.

        The search starts at `near`, since a replay usually goes through its cassette in order.
        """
        content = self.content
        start = content.find(text[:_MIN_BLOCK], near, near + _NEARBY)
        if start >= 0 and content.startswith(text, start):
            return [(start, start + len(text))], start + len(text)
        pieces: list[Piece] = []
        done = 0
        while found := self._next_block(text, done, near):
            at, start = found
            before = min(at - done, start, _COMPARED_AT_ONCE)
            before = _common_suffix(text[at - before : at], content[start - before : start])
            begin, end = at - before, at + _common_prefix(text, at, content, start)
            while _is_inside_character(text, begin):
                begin += 1
            while _is_inside_character(text, end):
                end -= 1
            if begin > done:
                pieces.append(text[done:begin].decode())
            done, near = end, start + end - at
            pieces.append((start + begin - at, near))
        if 0 < done < len(text):
            pieces.append(text[done:].decode())
        return pieces, near

    def _next_block(self, text: bytes, at: int, near: int) -> tuple[int, int] | None:
        """Return where a block of the text from `at` on is, both in the text and in the copy."""
        size, last = self._block, len(text) - self._block
        # After a changed id or time, the text goes on close to where it left off.
        for probe in range(at, min(at + 2 * size, last) + 1, size // 2):
            if (start := self.content.find(text[probe : probe + size], near, near + _NEARBY + size)) >= 0:
                return probe, start
        first = at
        while at <= last:
            blocks = self._blocks
            for probe in range(at, min(at + size, last + 1)):
                if (known := blocks.get(text[probe : probe + size])) is not None:
                    return probe, known
            at += size + min(at - first, _NEARBY) // 2  # New text is crossed in growing strides.
        return None

    @cached_property
    def _blocks(self) -> dict[bytes, int]:
        content, size = self.content, self._block
        return {content[start : start + size]: start for start in range(0, len(content), size)}


def holds(content: bytes, text: str) -> bool:
    """Return whether a file's content has this text, as it is or escaped for JSON up to twice."""
    forms = {text}
    for _ in range(2):
        forms |= {
            json.dumps(form, ensure_ascii=is_ascii)[1:-1] for form in forms for is_ascii in (False, True)
        }
    return any(form.encode(errors="surrogatepass") in content for form in forms)


def is_copy(name: str) -> bool:
    """Return whether a file with this name is a copy, or what a killed process left of one."""
    return name.startswith(_PREFIX)


def _name_of(content: bytes) -> str:
    return _PREFIX + sha256(content).hexdigest()[:32]


def _is_inside_character(text: bytes, at: int) -> bool:
    return at < len(text) and text[at] & 0xC0 == 0x80


def _common_prefix(text: bytes, at: int, content: bytes, start: int) -> int:
    """Return how many bytes of `text` from `at` on are the same as those of `content` from `start` on."""
    length = 0
    while (part := text[at + length : at + length + _COMPARED_AT_ONCE]) and content.startswith(
        part, start + length
    ):
        length += len(part)
    other = content[start + length : start + length + len(part)]
    return length + _common_suffix(part[: len(other)][::-1], other[::-1])


def _common_suffix(first: bytes, second: bytes) -> int:
    """Return how many bytes are the same at the ends of two texts of one length."""
    difference = int.from_bytes(first, "little") ^ int.from_bytes(second, "little")
    return len(first) - (difference.bit_length() + 7) // 8


class CopyReader:
    """Joins the pieces in one journal. It reads the copy only when a piece needs it."""

    def __init__(self, journal: Path, name: Json, cassette: str) -> None:
        self._journal, self._name, self._cassette = journal, name, cassette
        self._joined = 0

    def values(self, stored: Json) -> dict[str, Json]:
        """Return the value that each list of pieces stands for. Raise ValueError if one is malformed."""
        if not isinstance(stored, dict) or not all(isinstance(pieces, list) for pieces in stored.values()):
            raise ValueError("`from_cassette` must hold lists of pieces")
        try:
            return {name: parse_json(self._join(pieces)) for name, pieces in stored.items()}
        except limits.PastLimit as error:
            raise ValueError(str(error)) from None

    def _join(self, pieces: list[Json]) -> bytes:
        parts = [piece.encode() if isinstance(piece, str) else self._range(piece) for piece in pieces]
        self._joined += sum(map(len, parts))
        if self._joined > limits.EXPANDED:
            raise ValueError(f"the values up to here expand to more than {limits.in_mib(limits.EXPANDED)}")
        return b"".join(parts)

    def _range(self, piece: Json) -> memoryview:
        match piece:
            case [int(start), int(stop)] if 0 <= start <= stop <= len(self._content):
                return self._content[start:stop]
        raise ValueError("it refers to something that the copy of its cassette does not have")

    @cached_property
    def _content(self) -> memoryview:
        name = self._name
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError("it refers to a copy of its cassette, but the first line names none")
        for path in self._places(name):
            with suppress(FileError):
                if os.path.isfile(path) and _name_of(content := read_text(path).encode()) == name:
                    return memoryview(content)
        journal = self._journal
        state = "is damaged" if (journal.parent / name).exists() else "is not beside it"
        raise FileError(
            f"{display_path(journal)} keeps its calls in the hidden file {name}, which {state}. "
            "Copy that file from the .harness/runs folder in which the run was made, or open the journal in "
            "a checkout that has the cassette as it was then. `harness view RUN -o FILE` writes a page that "
            "stands alone."
        )

    def _places(self, name: str) -> Iterable[Path]:
        """Yield the files that may have the content. A journal that was moved may find it in the project."""
        folder = self._journal.resolve().parent
        yield folder / name
        yield from folder.glob(f"{name}.*")
        yield folder / name  # It may have been given its name back meanwhile.
        for root in (Path.cwd(), *Path.cwd().parents):
            yield root / ".harness" / "runs" / name
            yield root / self._cassette


def remove_unused(folder: Path, names: Iterable[str], *, unused_since: float = math.inf) -> None:
    """Remove the copies among these files that no journal in the folder names.

    To save reading every journal, a copy that a run has used since the given time is left alone.
    """
    unused: dict[str, list[str]] = {}
    for name in names:
        with suppress(OSError):
            if (match := _NAME.match(name)) and os.stat(f"{folder}/{name}").st_mtime <= unused_since:
                unused.setdefault(match[0], []).append(name)
    read: set[str] = set()
    _drop_needed(folder, unused, read)
    for copy, files in unused.items():
        if copy in files:
            files.remove(copy)
            with suppress(OSError):
                new_name = f"{copy}.{secrets.token_hex(4)}{_BEING_REMOVED}"
                (folder / copy).rename(folder / new_name)
                files.append(new_name)
    _drop_needed(folder, unused, read)
    for files in unused.values():
        for name in files:
            with suppress(OSError):
                (folder / name).unlink()


def _drop_needed(folder: Path, unused: dict[str, list[str]], read: set[str]) -> None:
    """Take the copies that a journal names out of `unused`, and give renamed ones their names back."""
    for name in sorted(os.listdir(folder)) if unused else ():
        if not name.endswith(".jsonl") or name in read:
            continue
        try:
            with open(f"{folder}/{name}", "rb") as file:
                header = file.readline(limits.HEAD)
        except (FileNotFoundError, IsADirectoryError):
            continue
        if header.endswith(b"\n"):
            read.add(name)
        for copy in _NAME.findall(as_ascii(header).decode("latin-1")):
            for renamed in unused.pop(copy, ()):
                if renamed.endswith(_BEING_REMOVED):
                    with suppress(OSError):
                        (folder / renamed).replace(folder / copy)
        if not unused:
            return
