"""Decides which of the tool calls that are running made each change to a watched folder."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeAlias

from harness.state.source import Item, Items

_Path: TypeAlias = tuple[int, str]
"""The index of a watch, and the name of an item."""


@dataclass
class Claims:
    """The changes that one running call has made, or may have made."""

    outer: Collection[int]
    """The calls inside which it was made."""
    began: float
    items: list[Items]
    """The items of every source when it began."""
    before: dict[_Path, tuple[int, Item | None]] = field(default_factory=dict)
    """The number of the first change to each item, and the item's state before that."""
    certain: set[_Path] = field(default_factory=set)


class CallClaims:
    """Shares out changes among overlapping calls, so that each change is stored with only one of them.

    A call also gets the changes of the calls inside it, since a replay that answers it skips those.
    """

    def __init__(self) -> None:
        self.running: dict[int, Claims] = {}
        self._changes = 0

    def innermost(self, is_eligible: Callable[[int], bool]) -> list[int]:
        """Return the eligible calls that have no eligible call inside them."""
        steps = list(filter(is_eligible, self.running))
        outer = {outer for step in steps for outer in self.running[step].outer}
        return [step for step in steps if step not in outer]

    def add(self, path: _Path, before: Item | None, steps: Collection[int]) -> None:
        """Note a change that one of these calls has made."""
        self._changes += 1
        for step in steps:
            for claims in filter(None, map(self.running.get, (step, *self.running[step].outer))):
                claims.before.setdefault(path, (self._changes, before))
                if len(steps) == 1:
                    claims.certain.add(path)

    def end(self, step: int) -> dict[_Path, Item | None]:
        """Return the earlier state of each item whose change belongs to a call that has just ended.

        An item that another running call has certainly changed too goes to that call. A change that either
        may have made goes to the first to end, because the agent may look at the file next.
        """
        own = self.running.pop(step)
        rivals = [claims for other, claims in self.running.items() if other not in own.outer]
        result = {}
        for path, first in own.before.items():
            sharing = [claims for claims in rivals if path in claims.before]
            first = min([first, *(claims.before[path] for claims in sharing)], key=lambda change: change[0])
            heirs = [claims for claims in sharing if path in claims.certain]
            for claims in sharing:
                del claims.before[path]
            for claims in heirs:
                claims.before[path] = first
            if not heirs:
                result[path] = first[1]
        return result
