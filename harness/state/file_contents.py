"""Turns the contents of files into fingerprints and edits that hold no secret, and applies those edits.

A file may hold values that must not be stored, or that differ between runs: secrets, volatile values and
paths. Its *fingerprint* is a hash of all the rest, then `x` if it is executable, then the places of those
values as `line_masks` writes them. So a replay can check a file without knowing what its secrets were. Edits
go by line for the same reason, and a secret on an edited line is carried over from the replay's own file.
"""

import base64
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from os.path import commonprefix

from harness.core.errors import FileError
from harness.core.placeholders import PLACEHOLDER
from harness.core.workspace import Content, Edit
from harness.engine.archives import is_packed
from harness.engine.matching import volatile
from harness.engine.rewrite import Span, rewrite_text
from harness.engine.secrets.redaction import Redactor
from harness.state import line_masks
from harness.state.copies import Copies, digest_of
from harness.state.line_diff import differences
from harness.state.source import Item

ANY_FILE = "file"
"""The fingerprint of an archive that holds a secret, of which no part can be hashed."""
_HASH_LENGTH = 10
_LONG = 2000
"""Beyond this many characters, an edit is narrowed down within its lines, and the old text is left out."""
_EDIT_OVERHEAD = 50
_SCRATCH = "__SCRATCH__"
_LINES = re.compile(r"[^\n]*\n|[^\n]+").findall
_WORDS = re.compile(r"[^,; \n]{0,63}[,; \n]|[^,; \n]{1,64}").findall
_BLOCKS = re.compile(r"(?s).{1,64}").findall
_NOT_TEXT = re.compile("[\0\udc80-\udcff]").search
_STORED_VALUE = re.compile(f"{PLACEHOLDER.pattern}|{_SCRATCH}")
_IN_BINARY = re.compile(r"__SECRET_FILE_\d+_OF_(\d{1,5})_BYTES__").fullmatch


class EditsDoNotFit(Exception):
    """A file is not the one that some edits were made for."""


@dataclass
class RedactedFile:
    """The lines of a file as they are, and as they may be stored."""

    lines: list[str]
    stored: list[str]
    masks: dict[int, line_masks.Mask] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict)
    """The text that each placeholder in `stored` stands for."""
    is_opaque: bool = False
    """Whether it is an archive that had to be packed again, so that `stored` has other lines."""


class FileRedactor:
    """Finds what must not be stored or compared in the files of one run.

    It searches with a redactor of its own, because a secret that the run's redactor learned from a file
    would change how requests match. `folders` are the paths that differ between machines.
    """

    def __init__(
        self, own: Redactor, run: Redactor, rules: volatile.Rules, folders: Iterable[str], scratch: str
    ) -> None:
        self._own, self._run, self._rules, self._scratch = own, run, rules, scratch
        paths = sorted({*folders, scratch} - {"/"}, key=len, reverse=True)
        self._paths = re.compile(rf"(?:{'|'.join(map(re.escape, paths))})(?![\w-])")
        self._numbers: dict[str, int] = {}
        self._inherited = -1

    def settled(self, work: Callable[[], object]) -> None:
        """Do some work, and again if it found a new secret, which a file read earlier may hold too."""
        if self._inherited != self._run.learned:
            self._inherited = self._run.learned
            self._own.inherit(self._run)
        known = self._own.known_count
        work()
        if self._own.known_count != known:
            work()

    def name(self, text: str) -> str:
        """Return a path or a link's target as it may be stored."""
        return rewrite_text(text.replace(self._scratch, _SCRATCH), self._secrets)

    def read(self, data: bytes) -> RedactedFile:
        """Return a file's lines, each with its secrets replaced. Their number stays the same."""
        text = _decode(data)
        lines = _LINES(text)
        if is_packed(data):
            redacted = self._own.binary(data)
            return RedactedFile(lines, _LINES(_decode(redacted)), is_opaque=redacted != data)
        is_binary = "\0" in text
        spans = self._secrets(text, is_binary)
        unstable = [found.span() for found in self._paths.finditer(text)]
        if not is_binary:
            unstable += [(start, end) for start, end, _ in volatile.Finder(self._rules).find(text)]
        if not spans and not unstable:
            return RedactedFile(lines, lines)
        file, starts = RedactedFile(lines, list(lines)), [0, *accumulate(map(len, lines))]
        replacements: dict[int, list[Span]] = {}
        masked: dict[int, list[tuple[int, int]]] = {}
        for start, end, placeholder in [*spans, *((*span, "") for span in unstable)]:
            for number in range(bisect_right(starts, start) - 1, bisect_right(starts, end - 1)):
                line, offset = lines[number], starts[number]
                head, stop = max(start - offset, 0), min(end - offset, len(line) - line.endswith("\n"))
                masked.setdefault(number, []).append((head, stop))
                if placeholder and head < stop:
                    part = placeholder
                    if stop - head != end - start:  # The secret spans several lines.
                        part = self._placeholder(line[head:stop], is_binary)
                    replacements.setdefault(number, []).append((head, stop, part))
                    file.secrets[part] = line[head:stop]
        for number, ranges in masked.items():
            line = lines[number]
            file.masks[number] = line_masks.mask_for(line, ranges)
            for head, stop, part in reversed(replacements.get(number, ())):
                line = line[:head] + part + line[stop:]
            file.stored[number] = line.replace(self._scratch, _SCRATCH)
        return file

    def fingerprint(self, item: Item | None, copies: Copies) -> str | None:
        """Return the fingerprint of a file, a folder or a link."""
        if item is None:
            return None
        data = read_item(item, copies)
        file = self.read(data) if data else RedactedFile([], [])
        if file.is_opaque:
            return ANY_FILE
        return f"{_hash(item, file.lines, file.masks)} {line_masks.to_text(file.masks)}".rstrip()

    def _secrets(self, text: str, is_binary: bool = False) -> list[Span]:
        return [
            (start, end, self._placeholder(text[start:end], is_binary))
            for start, end, _ in self._own.find(text)
        ]

    def _placeholder(self, value: str, is_binary: bool) -> str:
        """Return the run's placeholder for a secret, which a replay can fill in, or else one for files."""
        for start, end, placeholder in self._run.known(value):
            if (start, end) == (0, len(value)) and PLACEHOLDER.fullmatch(placeholder):
                return placeholder
        number = self._numbers.setdefault(value, len(self._numbers) + 1)
        size = f"_OF_{len(_encode(value))}_BYTES" if is_binary else ""
        return f"__SECRET_FILE_{number}{size}__"


def read_item(item: Item, copies: Copies) -> bytes | None:
    """Return a file's content or a link's target. Return None for anything else, or if there is no copy."""
    if item["kind"] == "link":
        return _encode(item["to"])
    if item["kind"] == "file":
        with suppress(FileError):
            return b"".join(copies.read(item["sha256"]))
    return None


def fits(item: Item | None, fingerprint: str | None, copies: Copies) -> bool:
    """Return whether a file, a folder or a link has this fingerprint. None stands for nothing being there."""
    if item is None or fingerprint is None:
        return item is None and fingerprint is None
    if fingerprint == ANY_FILE:
        return bool(item["kind"] == "file")
    expected, _, places = fingerprint.partition(" ")
    masks = line_masks.from_text(places)
    lines = _LINES(_decode(read_item(item, copies) or b"")) if masks or item["kind"] == "link" else []
    return _hash(item, lines, masks) == expected


def lacking_rights(item: Item) -> str:
    """Return "r" if an item's owner cannot read it, followed by "w" if the owner cannot write to it."""
    mode = item.get("mode", 0o600)
    return "".join(right for right, bit in (("r", 0o400), ("w", 0o200)) if not mode & bit)


def as_content(text: str) -> Content:
    """Return text as it is, and other data in base64."""
    return {"base64": base64.b64encode(_encode(text)).decode()} if _NOT_TEXT(text) else text


def edits_between(old: RedactedFile, new: RedactedFile) -> tuple[Edit, ...]:
    """Return the edits that turn one file into another."""
    edits: list[Edit] = []
    untouched = {number for number in old.masks if old.stored[number] != old.lines[number]}
    written: set[str] = set()
    for removed, added in differences(old.lines, new.lines):
        before = "".join(old.stored[removed.start : removed.stop])
        after = "".join(new.stored[added.start : added.stop])
        has_secret = not untouched.isdisjoint(removed)
        is_masked = any(at in old.masks for at in removed) or any(at in new.masks for at in added)
        untouched.difference_update(removed)
        written.update(_stored_values(after) if is_masked else ())
        if not is_masked and before and after and (len(before) > _LONG or _NOT_TEXT(before)):
            edits += _edits_within(removed.start + 1, before, after)
        else:
            shown = before if has_secret else if_readable(before)
            edits.append(Edit(removed.start + 1, len(removed), shown, as_content(after)))
    # A secret that was copied from an untouched line is taken from there, by an edit that changes nothing.
    for number in sorted(untouched) if written else ():
        line = old.stored[number]
        if copied := written.intersection(_stored_values(line)):
            written -= copied
            edits.append(Edit(number + 1, 1, line, as_content(line)))
    return tuple(sorted(edits, key=lambda edit: (edit.line, edit.column or 0, edit.removed)))


def new_secrets(file: RedactedFile, edits: Sequence[Edit] | None) -> dict[str, str]:
    """Return the secrets, by placeholder, that these edits add to a file. With None, all of it is new."""
    if edits is None:
        return dict(file.secrets)
    removed = {name for edit in edits for name in _stored_values(edit.old or "")}
    added = {name for edit in edits for name in _stored_values(_text_of(edit.new))}
    return {name: value for name, value in file.secrets.items() if name in added - removed}


def secrets_in(data: bytes, edits: Sequence[Edit]) -> dict[str, str]:
    """Return what a file has in the place of each placeholder in the lines that its edits take out."""
    lines = _LINES(_decode(data))
    values: dict[str, str] = {}
    for edit in edits:
        actual = lines[edit.line - 1 : edit.line - 1 + edit.removed] if edit.column is None else []
        for stored, line in zip(_LINES(edit.old or ""), actual, strict=False):
            if _STORED_VALUE.search(stored):
                values.update(_values_in(stored, line))
    return values


def filled(
    content: Content, values: Mapping[str, str], restore: Callable[[str], str], made_up: dict[bytes, str]
) -> bytes:
    """Return stored content with its placeholders replaced from `values`, or else by `restore`.

    Each secret that is not from `values` is added to `made_up`, with the name in its placeholder.
    """

    def value_of(found: re.Match[str]) -> str:
        if values.get(found[0]):
            return values[found[0]]
        sized = _IN_BINARY(found[0])  # A placeholder of another length would corrupt the file.
        value = "*" * int(sized[1]) if sized else restore(found[0])
        if found[1]:
            made_up[_encode(value)] = found[1]
        return value

    try:
        return _encode(_STORED_VALUE.sub(value_of, _text_of(content)))
    except (ValueError, KeyError):
        raise EditsDoNotFit from None


def edited(data: bytes, edits: Sequence[Edit], fill: Callable[[Content], bytes]) -> bytes:
    """Return a file's content with these edits made."""
    text = _decode(data)
    starts, pieces, done = [0, *accumulate(map(len, _LINES(text)))], [], 0
    for edit in edits:
        last = edit.line - 1 + (edit.removed if edit.column is None else 0)
        if last >= len(starts):
            raise EditsDoNotFit
        start = starts[edit.line - 1] + (edit.column or 0)
        stop = starts[last] if edit.column is None else start + edit.removed
        if start < done or stop > len(text):
            raise EditsDoNotFit
        pieces += [_encode(text[done:start]), fill(edit.new)]
        done = stop
    return b"".join([*pieces, _encode(text[done:])])


def _hash(item: Item, lines: Sequence[str], masks: Mapping[int, line_masks.Mask]) -> str:
    """Return the first part of a fingerprint."""
    kind: str = item["kind"]
    if kind not in ("file", "link"):
        return kind
    if masks or kind == "link":
        kept = (masks[number].apply(line) if number in masks else line for number, line in enumerate(lines))
        digest = digest_of([_encode("".join(kept))])
    else:
        digest = item["sha256"]
    # Of the mode, only this bit is the same under every umask and in every checkout.
    flag = "@" if kind == "link" else "x" * bool(item["mode"] & 0o100)
    return digest[:_HASH_LENGTH] + flag


def _edits_within(line: int, before: str, after: str) -> list[Edit]:
    """Return the smallest edits by character. Words suit text, and blocks suit data that keeps its length."""
    head = len(commonprefix([before, after]))
    tail = len(commonprefix([before[head:][::-1], after[head:][::-1]]))
    before, after = before[head : len(before) - tail], after[head : len(after) - tail]
    choices = [[(0, before, after)], _differing_parts(_WORDS(before), _WORDS(after))]
    if len(before) == len(after):
        choices.append(_differing_parts(_BLOCKS(before), _BLOCKS(after)))
    parts = min(choices, key=lambda parts: sum(_EDIT_OVERHEAD + len(new) for _, _, new in parts))
    return [Edit(line, len(old), if_readable(old), as_content(new), head + at) for at, old, new in parts]


def _differing_parts(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, str, str]]:
    columns = [0, *accumulate(map(len, old))]
    return [
        (
            columns[removed.start],
            "".join(old[removed.start : removed.stop]),
            "".join(new[added.start : added.stop]),
        )
        for removed, added in differences(old, new)
    ]


def if_readable(text: str) -> str | None:
    """Return a text, or None if it is empty, long or binary."""
    return text if 0 < len(text) <= _LONG and not _NOT_TEXT(text) else None


def _stored_values(text: str) -> list[str]:
    return [found[0] for found in _STORED_VALUE.finditer(text)]


def _values_in(stored: str, line: str) -> Iterator[tuple[str, str]]:
    """Pair each placeholder of a stored line with the text that the real line has in its place."""
    names = list(_STORED_VALUE.finditer(stored))
    head, tail = stored[: names[0].start()], stored[names[-1].end() :]
    if not line.startswith(head) or not line.endswith(tail):
        raise EditsDoNotFit
    at, stop = len(head), len(line) - len(tail)
    for name, following in pairwise(names):
        between = stored[name.end() : following.start()]
        end = line.find(between, at + 1, stop)
        if end < 0:
            raise EditsDoNotFit
        yield name[0], line[at:end]
        at = end + len(between)
    yield names[-1][0], line[at:stop]


def _text_of(content: Content) -> str:
    return content if isinstance(content, str) else _decode(base64.b64decode(content["base64"]))


def _decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
