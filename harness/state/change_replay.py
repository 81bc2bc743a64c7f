"""Checks that a watched folder is as a cassette expects, and works out what a recorded call leaves there.

Nothing here writes. A call's changes are all checked before `folder_writer` makes any of them.
"""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

from harness.core.litter import backup_name, is_litter
from harness.core.text import clip
from harness.core.workspace import Edit, FileChange
from harness.state.file_contents import (
    ANY_FILE,
    EditsDoNotFit,
    edited,
    filled,
    fits,
    lacking_rights,
    read_item,
    secrets_in,
)
from harness.state.folder_writer import Target
from harness.state.folders import FolderSource, is_never_watched
from harness.state.source import Item, Items
from harness.taps.dummy_keys import dummy_for


class Conflict(Exception):
    """A recorded change does not fit what the folder holds. The message names the file."""


class Unsafe(Exception):
    """A recorded change would write where no cassette may. The message says where."""


def compared_names(source: FolderSource, items: Items) -> set[str]:
    """Return the items that count for a run's start: not litter, or a folder of only ignored files."""
    parents = {posixpath.dirname(name) for name in items}
    names = set()
    for name, item in items.items():
        if is_litter(name):
            continue
        if item["kind"] != "folder" or name == "." or (name not in parents and _is_empty(source, name)):
            names.add(name)
            names.update(_ancestors(name))
    return names


def backups_in_use(paths: Iterable[str], calls: Iterable[tuple[str, Sequence[FileChange]]]) -> set[str]:
    """Return the swap and backup files among `paths` that a call names before any call has written them.

    Each call is given as the text of its arguments and its changes.
    """
    waiting = {path: name for path in paths if (name := backup_name(path))}
    in_use: set[str] = set()
    for arguments, changes in calls if waiting else ():
        for change in changes:
            if change.kind != "absent":
                waiting.pop(change.path, None)
        in_use.update(path for path, name in waiting.items() if name in arguments)
    return in_use


def start_differences(
    source: FolderSource, items: Items, names: set[str], recorded: Mapping[str, str], *, is_written: bool
) -> list[str]:
    """Describe how the items that count, `names`, differ from the fingerprints of the recording's start.

    Litter counts only if it is among `names`, which may also name some that is no longer there.
    `is_written` says that the recording changes the folder. A right that an item has gained never counts,
    because git makes every file readable and writable for its owner.
    """
    lines = []
    litter = set(filter(is_litter, recorded.keys() - names))
    littered = {folder for name in litter for folder in _ancestors(name)}
    for name in sorted(names | (recorded.keys() - litter)):
        if name not in recorded:
            if name not in littered or items[name]["kind"] != "folder":
                lines.append(f"{_title(source, name)} is new")
        elif name not in items:
            if not source.is_excluded(name):
                lines.append(f"{_title(source, name)} is missing")
        else:
            lacked, fingerprint = "", recorded[name]
            if fingerprint.startswith("-"):
                lacked, _, fingerprint = fingerprint.partition(":")
            lost = set(lacking_rights(items[name])).difference(lacked)
            if "r" in lost:
                lines.append(f"{_title(source, name)} is no longer readable")
            elif not fits(items[name], fingerprint, source.copies):
                lines.append(f"{_title(source, name)} differs")
            elif lost and is_written:
                lines.append(f"{_title(source, name)} is no longer writable")
    return lines


def fitted_to_litter(items: Items, changes: Sequence[FileChange]) -> list[FileChange]:
    """Return a call's changes for a folder that may have other litter than it had in the recording.

    Litter goes with a folder that the call deletes, and the litter that the call writes gets its folders.
    """
    by_path = {change.path: change for change in changes}

    def kind_of(name: str) -> str:
        return by_path[name].kind if name in by_path else items.get(name, {}).get("kind", "absent")

    for change in changes:
        if change.kind != "absent" and is_litter(change.path):
            missing = [name for name in _ancestors(change.path) if kind_of(name) != "folder"]
            if all(is_litter(name) and name not in by_path for name in missing):
                by_path.update((name, FileChange(name, "folder", mode=0o755)) for name in missing)
            else:
                del by_path[change.path]
    gone = {name for name in by_path if items.get(name, {}).get("kind") == "folder" != kind_of(name)}
    inside = [name for name in items if name not in by_path and _is_below(name, gone)] if gone else []
    if all(is_litter(name) or items[name]["kind"] == "folder" for name in inside):
        littered = {folder for name in filter(is_litter, inside) for folder in _ancestors(name)}
        for name in inside:
            if is_litter(name):
                by_path[name] = FileChange(name, "absent")
            elif name in littered:
                by_path[name] = FileChange(name, "absent", before="folder")
    return list(by_path.values())


def check_paths(source: FolderSource, items: Items, calls: Iterable[Sequence[FileChange]]) -> None:
    """Raise `Unsafe` if these calls, made in order, would go through a link or into a folder such as .git."""
    links = {name for name, item in items.items() if item["kind"] == "link"}
    for changes in calls:
        earlier = set(links)
        for change in changes:
            if change.kind == "link":
                links.add(change.path)
            else:
                links.discard(change.path)
        for change in changes:
            paths = [change.path, change.to] if change.kind == "hard link" else [change.path]
            for path in filter(None, paths):
                if is_never_watched(path):
                    raise Unsafe(f"{_title(source, path)}, which is never watched")
                # What a call deletes may have been in a folder that it has replaced with a link.
                if link := (earlier if change.kind == "absent" else links).intersection(_ancestors(path)):
                    raise Unsafe(f"{_title(source, path)}, through the link {_title(source, min(link))}")


def renamed_folders(changes: Sequence[FileChange]) -> dict[str, str]:
    """Return the new name of each folder that these changes delete, if its files go to a new folder."""
    deleted = {change.path for change in changes if change.kind == "absent"}
    created = {change.path for change in changes if change.kind == "folder" and change.before is None}
    renamed: dict[str, str] = {}
    for change in changes:
        if change.source in deleted:
            for old, new in zip(_ancestors(change.source), _ancestors(change.path), strict=False):
                if old in deleted and new in created:
                    renamed.setdefault(old, new)
    return renamed


class FolderReplay:
    """Follows one watched folder through a replay. `restore` returns the run's value for a placeholder."""

    def __init__(self, source: FolderSource, restore: Callable[[str], str]) -> None:
        self._source, self._restore = source, restore
        self._secrets: dict[str, str] = {}
        """What this folder's own files have in the place of each placeholder."""
        self._left: dict[str, tuple[Item | None, str | None]] = {}
        """What the replay left at each path, with the fingerprint that the recording had there."""
        self._made_up: dict[bytes, str] = {}
        """What was written for each secret that no file here had, with the name in its placeholder."""

    def plan(self, items: Items, changes: Sequence[FileChange], *, is_repeat: bool) -> dict[str, Target]:
        """Return what to write. A change that has been made already is left out. Raises `Conflict`."""
        due = []
        for change in changes:
            if self._source.is_excluded(change.path):
                continue
            if change.kind == "not stored":
                raise Conflict(f"{_title(self._source, change.path)} could not be stored")
            stale = self._stale_path(items, change, is_repeat)
            if stale is None:
                due.append(change)
            elif is_litter(stale) and is_litter(change.path):
                continue
            elif not is_repeat and not self._is(items, change.path, change.after):
                how = "is not as it was then" if stale in items else "is missing"
                raise Conflict(f"{_title(self._source, stale)} {how}")
        bases, targets = {}, {}
        try:
            for change in due:
                self._learn_copied_secrets(items, change)
                if change.kind == "file" and change.content is None:
                    bases[change.path] = base = self._content(items, change.source or change.path)
                    self._secrets.update(secrets_in(base, change.edits))
            for change in due:
                targets[change.path] = self._target(
                    items.get(change.path), change, bases.get(change.path, b"")
                )
        except EditsDoNotFit:
            raise Conflict(f"the recorded edit does not fit {_title(self._source, change.path)}") from None
        if (problem := next(self._misplaced(items, targets), None)) is None:
            return targets
        if is_repeat:  # Later calls have rearranged the folder.
            return {}
        raise Conflict(problem)

    def note_made(self, items: Items, changes: Iterable[FileChange]) -> None:
        """Remember what some changes have left. It differs from the recording if a secret was replaced."""
        self._left.update((change.path, (items.get(change.path), change.after)) for change in changes)

    def files_with_made_up_secrets(self, items: Items) -> list[str]:
        """Return the files in which the replay has left a placeholder or a dummy for a new secret."""
        values = [
            value
            for value, name in self._made_up.items()
            if os.environ.get(name, "") in ("", dummy_for(name))
        ]
        files = (name for name in self._left if name in items) if values else ()
        contents = ((name, read_item(items[name], self._source.copies) or b"") for name in files)
        return sorted(name for name, data in contents if any(value in data for value in values))

    def _is(self, items: Items, name: str, fingerprint: str | None) -> bool:
        item = items.get(name)
        return self._left.get(name) == (item, fingerprint) or fits(item, fingerprint, self._source.copies)

    def _stale_path(self, items: Items, change: FileChange, is_repeat: bool) -> str | None:
        """Return the path that is not as it was before the recorded change, if there is one."""
        is_edit = change.kind == "file" and change.content is None and not change.source
        replaces_litter = is_litter(change.path) and not is_edit and not is_repeat
        if not replaces_litter and not self._is(items, change.path, change.before):
            return change.path
        if change.source and not self._is(items, change.source, change.source_before):
            return change.source
        return None

    def _learn_copied_secrets(self, items: Items, change: FileChange) -> None:
        for found in change.secrets_from:
            # If the line is gone, the secret counts as a new one.
            with suppress(EditsDoNotFit):
                line = Edit(found.line, 1, found.text)
                self._secrets.update(secrets_in(self._content(items, found.path), [line]))

    def _content(self, items: Items, name: str) -> bytes:
        item = items.get(name)
        data = read_item(item, self._source.copies) if item and item["kind"] == "file" else None
        if data is None:
            raise EditsDoNotFit
        return data

    def _target(self, item: Item | None, change: FileChange, base: bytes) -> Target:
        mode = change.mode
        if mode is None:
            mode = (item or {}).get("mode", 0o644) & 0o777
        if change.kind != "file":
            return Target(change.kind, to=change.to or "", mode=mode)
        fill = partial(filled, values=self._secrets, restore=self._restore, made_up=self._made_up)
        data = edited(base, change.edits, fill) if change.content is None else fill(change.content)
        if change.after == ANY_FILE and change.content is not None:
            self._made_up[data] = ""  # The placeholders are packed inside it.
        return Target("file", data, mode=mode)

    def _misplaced(self, items: Items, targets: Mapping[str, Target]) -> Iterator[str]:
        """Describe each target that the resulting tree has no place for."""

        def kind_of(name: str) -> str:
            return targets[name].kind if name in targets else items.get(name, {}).get("kind", "absent")

        for name, target in targets.items():
            if target.kind != "absent" and name != "." and kind_of(_parent(name)) != "folder":
                yield f"{_title(self._source, _parent(name))} is not a folder"
            if target.kind == "hard link" and kind_of(target.to) != "file":
                yield f"{_title(self._source, target.to)} is not a file"
        if any(target.kind != "folder" and name in items for name, target in targets.items()):
            for name in items.keys() - targets.keys() - {"."}:
                if kind_of(_parent(name)) != "folder":
                    yield f"{_title(self._source, name)} was not there then"


def _parent(name: str) -> str:
    return name.rpartition("/")[0] or "."


def _ancestors(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _is_below(name: str, folders: set[str]) -> bool:
    return not folders.isdisjoint((".", *_ancestors(name)))


def _is_empty(source: FolderSource, name: str) -> bool:
    try:
        return not os.listdir(source.path_of(name))
    except OSError:
        return True


def _title(source: FolderSource, name: str) -> str:
    return clip(source.label if name == "." else name, 200)
