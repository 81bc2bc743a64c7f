"""What the option `watch` takes, and what is said of a change to it."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, TypeAlias

from harness.core.text import brief, clip

By: TypeAlias = Literal["run", "likely", "unknown", "later"]
"""
run      the run's own code was seen to write it
likely   it changed during a live tool call or an `intent` block, but no writer was seen
unknown  it changed at some other time, or there are signs of a second writer
later    it changed after the run had ended
"""


@dataclass(frozen=True)
class Folder:
    """A folder, or one file."""

    path: str | os.PathLike[str]
    _: KW_ONLY
    exclude: Sequence[str] = ()
    """Globs, each tried on a name and on its path within the folder."""
    max_copy: int = 64 << 20
    """A file of more bytes is hashed but not copied, so it cannot be restored."""


@dataclass(frozen=True)
class Command:
    """A command whose output describes some state. It runs without a shell, at every look."""

    words: str | Sequence[str]


@dataclass(frozen=True)
class Database:
    """A SQLite file, a PostgreSQL URL, or a function that opens a new DB-API connection."""

    connect: str | os.PathLike[str] | Callable[[], Any]
    _: KW_ONLY
    tables: Sequence[str] | Mapping[str, Sequence[str]] = ()
    """By default, all. A mapping also gives each table's key columns."""
    ignore: Sequence[str] = ()
    """Columns that checks do not compare, as `column` or `table.column`."""
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Changed:
    """A file, a row or a line of a command's output is not as it was at the last look."""

    at: float
    watch: int
    """Its place in the option `watch`."""
    what: str
    place: str
    """The path within the folder, or the table: the same on every machine."""
    before: str | None
    """A fingerprint, without what is volatile or ignored. None where the thing did not exist."""
    after: str | None
    by: By
    detail: str = ""
    step: int | None = None
    during: bool = False
    """Whether it changed during that step, and not after it."""
    intent: str | None = None
    intent_from: Literal["agent", "model"] | None = None
    attempt: int = 1
    is_back: bool = False
    """Whether this change leaves the thing as it was at the snapshot."""

    @property
    def how(self) -> str:
        return verb(self.before, self.after)

    def __str__(self) -> str:
        detail = f" ({clip(self.detail)})" if self.detail else ""
        step = "" if self.step is None else f", {'in' if self.during else 'after'} step {self.step}"
        intent = f", {self.intent_from}'s intent {brief(self.intent, 80)}" if self.intent else ""
        writer = "" if self.by == "run" else "; the writer was not seen"
        return f"{clip(self.what, 200)} {self.how}{detail}{step}{intent}{writer}"


@dataclass(frozen=True, slots=True, order=True)
class Mark:
    """A change that a run leaves, in terms that another run's can be compared with."""

    watch: int
    place: str
    before: str
    """Empty where the thing did not exist."""
    after: str


@dataclass(frozen=True, slots=True)
class Footprint:
    """All that a run leaves changed."""

    watches: tuple[str, ...]
    marks: tuple[Mark, ...]
    own: tuple[int, ...] = ()
    """Which marks the agent made outside any tool. A replay skips tools, but makes these again."""


@dataclass(frozen=True, slots=True)
class Watching:
    """The snapshot has been taken."""

    at: float
    watches: tuple[str, ...]
    """The kind of each: folder, command or database."""
    clean: Footprint | None = None
    """The clean run's, if the cassette has it."""
    replaces_clean: bool = False
    """Whether this run is to be stored as the clean one."""
    due: tuple[Mark, ...] = ()
    """The clean run's own marks, on things that have begun as they did then."""


def verb(before: object, after: object) -> str:
    return "created" if before is None else "deleted" if after is None else "modified"


def net(events: Iterable[object]) -> list[Changed]:
    """One change for each thing that ends up otherwise than it began: its last, from its first state."""
    merged: dict[tuple[int, str], Changed] = {}
    for event in events:
        if isinstance(event, Changed):
            first = merged.get((event.watch, event.what), event)
            merged[event.watch, event.what] = replace(event, before=first.before)
    return [change for change in merged.values() if not change.is_back]


def lasting(events: Sequence[object]) -> list[Changed]:
    """Every change, but for those of things that ended as they began."""
    left = {(change.watch, change.what) for change in net(events)}
    return [one for one in events if isinstance(one, Changed) and (one.watch, one.what) in left]


def mark_of(change: Changed) -> Mark:
    return Mark(change.watch, change.place, change.before or "", change.after or "")


def footprint(events: Sequence[object]) -> Footprint | None:
    watching = next((event for event in events if isinstance(event, Watching)), None)
    if watching is None:
        return None
    changes = sorted(net(events), key=mark_of)
    by_others = {
        (one.watch, one.what)
        for one in events
        if isinstance(one, Changed) and (one.during or one.by != "run")
    }
    own = (number for number, one in enumerate(changes) if (one.watch, one.what) not in by_others)
    return Footprint(watching.watches, tuple(map(mark_of, changes)), tuple(own))
