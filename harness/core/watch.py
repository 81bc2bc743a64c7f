"""Watched state: the types that the `watch` option accepts, and the journal's record of changes to it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, replace
from typing import Any, Literal, TypeAlias

from harness.core.lazy import dataclass
from harness.core.text import brief, clip

By: TypeAlias = Literal["run", "likely", "unknown", "later"]
"""Who made a change.

run      the run's own code was seen to write it
likely   it changed during a live tool call or an `intent` block, but no writer was seen
unknown  it changed at some other time, or there are signs of a second writer
later    it changed after the run had ended
"""


@dataclass(frozen=True)
class Folder:
    """A folder or a single file to watch for changes."""

    path: str | os.PathLike[str]
    """The path of the folder or the file."""
    _: KW_ONLY
    exclude: Sequence[str] = ()
    """Globs for what to ignore. Each is matched against names and against paths within the folder."""
    max_copy: int = 64 << 20
    """The size limit for backups, in bytes. A larger file is only hashed, so it cannot be restored."""


@dataclass(frozen=True)
class Command:
    """A command whose output describes some state to watch. It runs each time the state is inspected."""

    words: str | Sequence[str]
    """The command line, as one string or as a list of arguments. It runs without a shell."""


@dataclass(frozen=True)
class Database:
    """A database to watch for changed rows."""

    connect: str | os.PathLike[str] | Callable[[], Any]
    """The path of a SQLite file, a PostgreSQL URL, or a function that opens a new DB-API connection."""
    _: KW_ONLY
    tables: Sequence[str] | Mapping[str, Sequence[str]] = ()
    """The tables to watch. The default is all of them. A mapping also gives each table's key columns."""
    ignore: Sequence[str] = ()
    """Columns that checks do not compare, as `column` or `table.column`."""
    name: str | None = None
    """The name under which the database appears in reports."""


@dataclass(frozen=True, slots=True)
class Changed:
    """A file, a row or a line of a command's output has changed since it was last inspected."""

    at: float
    watch: int
    """The index of the watched item in the `watch` option."""
    what: str
    place: str
    """The path within the folder, or the name of the table. It is the same on every machine."""
    before: str | None
    """A fingerprint that leaves out volatile and ignored values, or None if the item did not exist."""
    after: str | None
    by: By
    detail: str = ""
    step: int | None = None
    during: bool = False
    """Whether the change happened during `step` rather than after it."""
    intent: str | None = None
    intent_from: Literal["agent", "model"] | None = None
    attempt: int = 1
    is_back: bool = False
    """Whether this change restores the item to its state at the snapshot."""

    @property
    def how(self) -> str:
        """The kind of change: "created", "deleted" or "modified"."""
        return change_verb(self.before, self.after)

    def __str__(self) -> str:
        text = f"{clip(self.what, 200)} {self.how}"
        if self.detail:
            text += f" ({clip(self.detail)})"
        if self.step is not None:
            when = "in" if self.during else "after"
            text += f", {when} step {self.step}"
        if self.intent:
            text += f", {self.intent_from}'s intent {brief(self.intent, 80)}"
        if self.by != "run":
            text += "; the writer was not seen"
        return text


@dataclass(frozen=True, slots=True, order=True)
class Mark:
    """A change that a run leaves behind, in a form that can be compared between runs."""

    watch: int
    place: str
    before: str
    """The fingerprint before the change. It is empty if the item did not exist."""
    after: str


@dataclass(frozen=True, slots=True)
class Footprint:
    """All the changes that a run leaves behind in watched state."""

    watches: tuple[str, ...]
    marks: tuple[Mark, ...]
    own: tuple[int, ...] = ()
    """The indexes of the marks made outside any tool. A replay skips tools, but makes these changes again."""


@dataclass(frozen=True, slots=True)
class Watching:
    """The snapshot of the watched state was taken."""

    at: float
    watches: tuple[str, ...]
    """The kind of each watched item: "folder", "command" or "database"."""
    clean: Footprint | None = None
    """The footprint of the clean run, if the cassette has one."""
    replaces_clean: bool = False
    """Whether this run will be stored as the clean run."""
    due: tuple[Mark, ...] = ()
    """The changes that the agent should repeat: the clean run's own marks, on items that started the same."""
    replayed: tuple[int, ...] = ()
    """The watched folders in which a replay makes the changes that tools made in the recording."""


def change_verb(before: object, after: object) -> str:
    """Return "created", "deleted" or "modified". None stands for an item that does not exist."""
    if before is None:
        return "created"
    if after is None:
        return "deleted"
    return "modified"


def net_changes(events: Iterable[object]) -> list[Changed]:
    """Return one change for each item that ends up different, from its first state to its last."""
    merged: dict[tuple[int, str], Changed] = {}
    for event in events:
        if isinstance(event, Changed):
            first = merged.get((event.watch, event.what), event)
            merged[event.watch, event.what] = replace(event, before=first.before)
    return [change for change in merged.values() if not change.is_back]


def lasting_changes(events: Sequence[object]) -> list[Changed]:
    """Return every change, except those to items that ended up as they started."""
    changed_items = {(change.watch, change.what) for change in net_changes(events)}
    return [
        event for event in events if isinstance(event, Changed) and (event.watch, event.what) in changed_items
    ]


def mark_of(change: Changed) -> Mark:
    """Convert a change to the form that can be compared between runs."""
    return Mark(change.watch, change.place, change.before or "", change.after or "")


def footprint(events: Sequence[object]) -> Footprint | None:
    """Return the changes that a run left behind, or None if it watched no state."""
    watching = next((event for event in events if isinstance(event, Watching)), None)
    if watching is None:
        return None
    changes = sorted(net_changes(events), key=mark_of)
    by_others = {
        (event.watch, event.what)
        for event in events
        if isinstance(event, Changed) and (event.during or event.by != "run")
    }
    own = (index for index, change in enumerate(changes) if (change.watch, change.what) not in by_others)
    return Footprint(watching.watches, tuple(map(mark_of, changes)), tuple(own))
