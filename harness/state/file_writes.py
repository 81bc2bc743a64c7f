"""Decides whether the run's logged operations account for all of a change to a file, a folder or a link.

It starts from each item as the last scan saw it, applies the run's operations, and compares the result with
what is there now. Any difference, at the end or on the way, means that there was another writer.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.state.folders import FolderSource
from harness.state.source import Evidence, Item, Items
from harness.taps.inside.write_hooks.log import short_hash

_Signature = list[int] | None
_LOGGED_BEFOREHAND = ("truncate", "create", "move", "remove")
"""The operations that may have failed. If so, the path's signature is the same afterwards."""


class _Span(NamedTuple):
    """Bytes that the run wrote. Without a hash, only their place is known."""

    start: int
    end: int
    hash: str | None = None


@dataclass
class _Expected:
    """What an item should be like if only the run has touched it."""

    kind: str | None = None
    """None if it is absent, and "other" for a folder or a link that came from an unwatched place."""
    to: str | None = None
    modes: set[int] | None = None
    """The modes that it may have. None allows any, as does `owner`."""
    owner: list[int] | None = None
    size: int = 0
    modified: int | None = None
    """The time of the last write, if it is known."""
    base: str | None = None
    """The digest of the earlier contents, of which the first `kept` bytes remain, except under `spans`."""
    kept: int = 0
    spans: list[_Span] = field(default_factory=list)
    has_other_writer: bool = False
    is_only_opened: bool = False
    """Whether the run created or emptied it, and no write has been seen since."""
    home: str | None = None
    last_entry: Json = None

    @classmethod
    def of(cls, item: Item | None, signature: _Signature) -> "_Expected":
        """Return the expectation that an item stays as it is."""
        if item is None:
            return cls()
        expected = cls(item["kind"], item.get("to"), {item.get("mode", 0)}, item.get("owner"))
        if item["kind"] == "file":
            expected.base, expected.size, expected.kept = item["sha256"], item["size"], item["size"]
            expected.modified = signature[2] if signature and len(signature) > 1 else None
        return expected

    @classmethod
    def like(cls, signature: _Signature) -> "_Expected":
        """Return the expectation for something from an unwatched place, whose contents were never seen."""
        if signature is None or len(signature) == 1:
            return cls("other")
        return cls("file", size=signature[1], modified=signature[2], spans=[_Span(0, signature[1])])

    def fits(self, signature: _Signature) -> bool:
        """Return whether a path with this signature could be as expected."""
        if signature is None or self.kind is None:
            return signature is None and self.kind is None
        if self.kind != "file" or len(signature) == 1:
            return self.kind != "file" and len(signature) == 1
        return signature[1] == self.size and self.modified in (None, signature[2])

    def cover(self, span: _Span) -> None:
        """Note a write. A span that it overwrites in part can no longer be checked against its hash."""
        if self.spans and span.start < self.size:
            self.spans = [
                _Span(old.start, old.end) if old.start < span.end and span.start < old.end else old
                for old in self.spans
                if not span.start <= old.start <= old.end <= span.end
            ]
        self.spans.append(span)
        self.size = max(self.size, span.end)

    def truncate(self, size: int) -> None:
        """Note that the file was created, cut or extended."""
        self.spans = [
            span if span.end <= size else _Span(span.start, size) for span in self.spans if span.start < size
        ]
        self.kind, self.size, self.kept, self.modified = "file", size, min(self.kept, size), None


class FileWrites:
    """What the run did to one folder between two scans.

    `signatures` are those of the earlier scan. `overlapping` are the entries that were logged during the
    later one.
    """

    def __init__(
        self,
        source: FolderSource,
        previous: Items,
        signatures: Mapping[str, list[int]],
        entries: Sequence[Json],
        overlapping: Sequence[Json],
    ) -> None:
        self._source, self._previous, self._signatures = source, previous, signatures
        self._expected: dict[str, _Expected] = {}
        self.postponed: list[Json] = []
        """The entries of operations that came too late for this scan."""
        seen = [(name, entry) for entry in entries if (name := source.name_of(entry.get("path", "")))]
        late = set()
        for entry in overlapping:
            if name := source.name_of(entry.get("path", "")):
                if name in late or entry["found"] == source.signatures.get(name):
                    late.add(name)
                    self.postponed.append(entry)
                else:
                    seen.append((name, entry))
        for name, entry in self._without_failures(seen):
            self._apply(name, entry)

    def evidence(self, name: str, before: Item | None, after: Item | None) -> Evidence | None:
        """Return who changed an item, or None if the run was not seen to change it."""
        expected = self._expected.get(name)
        if expected is None:
            return None
        step, intent = expected.last_entry["step"], expected.last_entry["intent"]
        since = expected.last_entry.get("since", 0.0)
        if not expected.has_other_writer and self._is_as_expected(name, expected, after):
            return Evidence("run", step, intent, expected.home, since=since)
        # C code or a child process may have written through the run's descriptor.
        is_likely = expected.is_only_opened and not expected.has_other_writer
        return Evidence("likely" if is_likely else "unknown", step, intent, expected.home, since=since)

    def _without_failures(self, entries: Sequence[tuple[str, Json]]) -> list[tuple[str, Json]]:
        afterwards: dict[str, _Signature] = {}
        kept = []
        for name, entry in reversed(entries):
            is_same = entry["found"] == afterwards.get(name, self._source.signatures.get(name))
            if not (is_same and entry.get("op") in _LOGGED_BEFOREHAND):
                kept.append((name, entry))
            afterwards[name] = entry["found"]
        return kept[::-1]

    def _checked(self, name: str, found: _Signature) -> _Expected:
        """Return the expectation for an item, after comparing it with what the run found there."""
        if name not in self._expected:
            self._expected[name] = _Expected.of(self._previous.get(name), self._signatures.get(name))
            self._expected[name].has_other_writer = found != self._signatures.get(name)
        expected = self._expected[name]
        expected.has_other_writer |= not expected.fits(found)
        return expected

    def _apply(self, name: str, entry: Json) -> None:
        old = new = self._checked(name, entry["found"])
        match entry.get("op"):
            case "write":
                start, end = entry["range"]
                new.cover(_Span(start, end, entry["hash"]))
                new.modified = entry["left"][2]
            case "truncate":
                new.truncate(entry["size"])
            case "remove":
                new = _Expected()
            case "create" if "like" in entry:
                new = _Expected.like(entry["like"])
            case "create":
                new = _Expected(entry.get("kind", "link"), entry.get("to"))
            case "move":
                new = replace(self._origin(entry), home=entry["home"])
                new.spans = list(new.spans)
            case "original removed":
                new.home = entry["home"]
            case "chmod" if new.modes is not None:
                new.modes = {*new.modes, entry["mode"]}
            case "chown":
                new.owner = None
            case "utime":
                new.modified = None
        if entry.get("op") in ("write", "truncate"):
            new.is_only_opened = entry.get("size") == 0
        new.has_other_writer |= old.has_other_writer
        new.last_entry = entry
        self._expected[name] = new

    def _origin(self, entry: Json) -> _Expected:
        """Return the expectation for what is being moved, with any sign of another writer."""
        name = self._source.name_of(entry["origin"])
        if name is None or self._source.is_excluded(name):
            return _Expected.like(entry["like"])
        expected = self._checked(name, entry["like"])
        expected.last_entry = entry
        return expected

    def _is_as_expected(self, name: str, expected: _Expected, item: Item | None) -> bool:
        if not expected.fits(self._source.signatures.get(name)):
            return False
        if item is None or expected.kind == "other":
            return True
        return (
            (item["kind"], item.get("to")) == (expected.kind, expected.to)
            and (expected.modes is None or item.get("mode", 0) in expected.modes)
            and expected.owner in (None, item.get("owner"))
            and (item["kind"] != "file" or self._has_expected_bytes(expected, item))
        )

    def _has_expected_bytes(self, expected: _Expected, item: Item) -> bool:
        """Compare the contents, since two writes within one clock tick leave the same times.

        A file that is too large to have a copy is judged by its size and times alone.
        """
        if not expected.spans and expected.kept == expected.size and item["sha256"] == expected.base:
            return True
        with suppress(FileError):
            actual = b"".join(self._source.copies.read(item["sha256"]))
            wanted = bytearray(expected.size)
            if expected.base and expected.kept:
                wanted[: expected.kept] = b"".join(self._source.copies.read(expected.base))[: expected.kept]
            for start, end, written in expected.spans:
                if written is not None and short_hash(actual[start:end]) != written:
                    return False
                wanted[start:end] = actual[start:end]
            return wanted == actual
        return True
