"""The model calls that a run pays for again, because the agent was started again."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

from harness.core.journal import Entry, Journal, total


class Repeat(NamedTuple):
    earlier: Entry
    again: Entry


def repeats(journal: Journal) -> Iterator[Repeat]:
    latest: dict[tuple[str, int], Entry] = {}
    for entry in journal.model_calls if len(journal.attempts) > 1 else ():
        # One that never arrived, or was refused, bought nothing.
        if entry.applied:
            earlier = latest.get(entry.same_call)
            if earlier is not None and earlier.attempt < entry.attempt:
                yield Repeat(earlier, entry)
            latest[entry.same_call] = entry


def rework(journal: Journal) -> Decimal | None:
    return total(one.again.cost for one in repeats(journal))
