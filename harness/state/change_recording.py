"""Describes a watched folder, and what a tool call changed in it, for a cassette."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import replace

from harness.core import limits
from harness.core.litter import backup_name, is_litter
from harness.core.workspace import FileChange, SecretSource
from harness.state.file_contents import (
    FileRedactor,
    as_content,
    edits_between,
    if_readable,
    lacking_rights,
    new_secrets,
    read_item,
)
from harness.state.folders import FolderSource
from harness.state.source import Item, Items

_MIN_COPY_SIZE = 16
"""A smaller file may well equal another one by chance."""


def describe_start(
    source: FolderSource, items: Items, names: set[str], redactor: FileRedactor
) -> dict[str, dict[str, str]]:
    """Return the fingerprint of each of these items, by folder and name.

    A folder that holds only litter is shown by one piece of it, since another machine may have it empty.
    Swap and backup files are all shown, since a later call may name one.
    """
    start: dict[str, dict[str, str]] = {}
    others = sorted(filter(is_litter, items.keys() - names))
    pieces = {posixpath.dirname(name) or ".": name for name in others}
    shown = (name for folder, name in pieces.items() if folder not in names and not is_litter(folder))
    ordered = sorted(names.union(shown, filter(backup_name, others)))

    def describe() -> None:
        start.clear()
        for name in ordered:
            folder, _, base = redactor.name(name).rpartition("/")
            fingerprint = redactor.fingerprint(items[name], source.copies) or ""
            if lacking := lacking_rights(items[name]):
                fingerprint = f"-{lacking}:{fingerprint}"
            start.setdefault(folder or ".", {})[base] = fingerprint

    redactor.settled(describe)
    return start


class ChangeDescriber:
    """Describes the changes of one call.

    `before` has the earlier state of each item that the call changed, and `unchanged` the items that nobody
    has changed since the call began. `litter` is that with which the run started. `mark` returns the
    fingerprint by which checks compare an item.
    """

    def __init__(
        self,
        source: FolderSource,
        before: Mapping[str, Item | None],
        items: Items,
        unchanged: Items,
        litter: Items,
        redactor: FileRedactor,
        mark: Callable[[Item | None], str | None],
    ) -> None:
        self._source, self._items, self._redactor, self._mark = source, items, redactor, mark
        self._before = {name: item for name, item in sorted(before.items()) if item != items.get(name)}
        self._earlier = {
            name: item
            for name, item in {**unchanged, **self._before}.items()
            if item and (name not in items or item != litter.get(name))
        }
        """What a change may be described by. Another machine has other litter, unless a call has made it."""
        self._by_content: dict[str, str] = {}
        self._deleted: dict[str, str] = {}
        """The deleted files, by the last part of their names."""
        for name, item in self._earlier.items():
            if item["kind"] == "file" and name not in items:
                self._by_content[item["sha256"]] = self._deleted[posixpath.basename(name)] = name
            elif item["kind"] == "file" and item["size"] >= _MIN_COPY_SIZE:
                self._by_content.setdefault(item["sha256"], name)
        self._secret_sources: dict[str, SecretSource | None] = {}
        self._by_inode: dict[int, str] = {}
        for name in (*unchanged, *self._before):
            if name in items and items[name]["kind"] == "file":
                self._by_inode.setdefault(source.signatures[name][0], name)

    def changes(self) -> tuple[FileChange, ...]:
        """Return the changes, in the order of their paths."""
        changes: list[FileChange] = []

        def describe() -> None:
            self._secret_sources.clear()
            changes[:] = map(self._describe, self._before)

        self._redactor.settled(describe)
        return tuple(changes)

    def _describe(self, name: str) -> FileChange:
        old, new, redactor = self._before[name], self._items.get(name), self._redactor
        change = FileChange(
            redactor.name(name),
            "absent",
            before=self._fingerprint(old),
            after=self._fingerprint(new),
            mark=self._mark(new),
        )
        if new is None:
            return change
        if new["kind"] == "link" and name != ".":
            return replace(change, kind="link", to=redactor.name(new["to"]))
        if new["kind"] not in ("file", "folder"):
            return replace(change, kind="not stored")
        if old is None or (old["kind"], old.get("mode")) != (new["kind"], new["mode"]):
            change = replace(change, mode=new["mode"] & 0o777)
        if new["kind"] == "folder":
            return replace(change, kind="folder")
        if (first := self._by_inode[self._source.signatures[name][0]]) != name:
            return replace(change, kind="hard link", to=redactor.name(first), mode=None)
        return self._with_content(replace(change, kind="file"), name, new)

    def _with_content(self, change: FileChange, name: str, new: Item) -> FileChange:
        old, copies = self._earlier.get(name), self._source.copies
        data = read_item(new, copies) if new["size"] <= limits.BODY else None
        if data is None:
            return replace(change, kind="not stored")
        if old and old.get("sha256") == new["sha256"]:
            return change
        if data and (twin := self._by_content.get(new["sha256"])):
            return self._from(twin, change)
        base = name if old and old["kind"] == "file" else self._moved_from(name)
        earlier = read_item(self._earlier[base], copies) if base else None
        file = self._redactor.read(data)
        if base and earlier and not file.is_opaque:
            original = self._redactor.read(earlier)
            distinct = set(file.lines)
            is_related = base == name or 2 * len(distinct.intersection(original.lines)) >= len(distinct)
            if is_related and not original.is_opaque:
                edits = edits_between(original, file)
                change = replace(change, edits=edits, secrets_from=self._sources_of(new_secrets(file, edits)))
                return change if base == name else self._from(base, change)
        sources = self._sources_of(new_secrets(file, None))
        return replace(change, content=as_content("".join(file.stored)), secrets_from=sources)

    def _sources_of(self, secrets: Mapping[str, str]) -> tuple[SecretSource, ...]:
        """Return lines that held these secrets before the call, so that a replay copies its own values."""
        wanted = {name: value for name, value in secrets.items() if name not in self._secret_sources}
        self._secret_sources.update(dict.fromkeys(wanted))
        for path in sorted(self._earlier) if wanted else ():
            data = read_item(self._earlier[path], self._source.copies) or b""
            if not any(value.encode(errors="surrogateescape") in data for value in wanted.values()):
                continue
            file = self._redactor.read(data)
            for number in file.masks:
                if text := if_readable(file.stored[number]):
                    for name in [name for name in wanted if name in text]:
                        self._secret_sources[name] = SecretSource(self._redactor.name(path), number + 1, text)
                        del wanted[name]
            if not wanted:
                break
        return tuple(dict.fromkeys(filter(None, map(self._secret_sources.get, secrets))))

    def _moved_from(self, name: str) -> str | None:
        """Return the deleted file that a new one is most likely an edited version of."""
        if len(self._deleted) == 1:
            return next(iter(self._deleted.values()))
        return self._deleted.get(posixpath.basename(name))

    def _from(self, source: str, change: FileChange) -> FileChange:
        fingerprint = self._fingerprint(self._earlier[source])
        return replace(change, source=self._redactor.name(source), source_before=fingerprint)

    def _fingerprint(self, item: Item | None) -> str | None:
        return self._redactor.fingerprint(item, self._source.copies)
