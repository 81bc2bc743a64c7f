"""The base class of everything that can be watched: folders, commands and databases."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.watch import By

Item: TypeAlias = dict[str, Json]
"""The state of one file, table, row or line of output. Its `kind` key says which."""
Items: TypeAlias = dict[str, Item]
"""All the items of a source, by name."""


class Unreadable(FileError):
    """A watched source cannot be read. The cause may be temporary, such as a lock."""


@dataclass(frozen=True)
class Evidence:
    """What the write log says about a change to an item that the run's own code has written."""

    by: By
    step: int | None
    intent: int | None
    moved_from: str | None = None
    """Where a file was before the run moved it here."""
    own_part: Item | None = None
    """For a row that somebody else wrote too, the earlier row with only the run's columns changed."""
    since: float = 0.0
    """When the process that wrote a file joined the run, on the clock of `os.times`."""


class Source:
    """One entry of the option `watch`."""

    kind: ClassVar[str]
    label: str

    def spec(self) -> dict[str, Json]:
        """Return the arguments from which a later process can rebuild this source, without any password."""
        raise NotImplementedError

    def read(self, *, can_wait: bool = True) -> Items:
        """Return the current items.

        `can_wait` is false in the middle of a run, when the agent is blocked on the scan and may hold a lock.
        """
        raise NotImplementedError

    def title(self, name: str) -> str:
        """Return the name of an item as it is shown to the user."""
        return f"{self.label}: {name}"

    def place(self, name: str, item: Item) -> str:
        """Return where an item is, in a form that is the same in every run and on every machine."""
        return name

    def comparable(self, item: Item) -> Json:
        """Return the part of an item that checks compare."""
        return item

    def detail(self, before: Item | None, after: Item | None) -> str:
        """Return a short description of a change to an item."""
        return ""


def differences(old: Items, new: Items) -> Iterator[tuple[str, Item | None, Item | None]]:
    """Yield the name, old state and new state of each item that differs. None means that it is absent."""
    if old != new:
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                yield name, old.get(name), new.get(name)
