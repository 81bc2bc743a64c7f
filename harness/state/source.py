"""What folders, commands and databases have in common."""

from collections.abc import Iterator
from typing import ClassVar, TypeAlias

from harness.core.errors import FileError
from harness.core.exchange import Json

Thing: TypeAlias = dict[str, Json]
"""A file, a row or a line. Its `kind` says which."""
Things: TypeAlias = dict[str, Thing]


class Unreadable(FileError):
    """A watched thing cannot be looked at, for now or for good."""


class Source:
    kind: ClassVar[str]
    label: str

    def spec(self) -> dict[str, Json]:
        """What a later process needs in order to look at it again. It holds no password."""
        raise NotImplementedError

    def read(self, *, patient: bool = True) -> Things:
        """A look in the middle of a run is not `patient`: the agent is waiting, and may hold a lock."""
        raise NotImplementedError

    def title(self, name: str) -> str:
        return f"{self.label}: {name}"

    def place(self, name: str, thing: Thing) -> str:
        return name

    def meaning(self, thing: Thing) -> Json:
        """What checks compare."""
        return thing

    def detail(self, before: Thing | None, after: Thing | None) -> str:
        return ""


def differences(old: Things, new: Things) -> Iterator[tuple[str, Thing | None, Thing | None]]:
    if old != new:
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                yield name, old.get(name), new.get(name)
