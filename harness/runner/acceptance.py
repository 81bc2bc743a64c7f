"""Which of a sweep's failures are accepted.

A finding is accepted for the kinds of fault, and the targets, under which it was seen. So the same symptom
under a fault that the agent used to survive is new. Call numbers are left out, so that entries outlive a
recording with one more step. An inconclusive scenario is accepted by its whole id.
"""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from harness.core.lazy import lazy_regex
from harness.core.text import clip, count
from harness.store import accepted
from harness.store.accepted import Entry
from harness.store.lines import display_path

_CALL_NUMBER = lazy_regex(r"#\d+(?=\+?(?: & |$))")


@dataclass(frozen=True)
class Acceptance:
    """What one invocation accepts of one sweep."""

    entries: frozenset[Entry] = frozenset()
    """What the sweep's file holds."""
    accepts_new: bool = False
    requires_conclusive: bool = False

    def allows(self, entry: Entry) -> bool:
        """Return whether this finding or inconclusive scenario leaves the sweep green."""
        if not entry.check and self.requires_conclusive:
            return False
        return self.accepts_new or not self.entries.isdisjoint(covering(entry))


def without_call_numbers(scenario: str) -> str:
    """Turn "timeout@model#2+" into "timeout@model+"."""
    return _CALL_NUMBER.sub("", scenario)


def covering(entry: Entry) -> set[Entry]:
    """Return the entries that accept this one. A finding under one fault covers the pairs that include it."""
    singles = entry.faults.split(" & ") if entry.check else []
    return {entry, *(entry._replace(faults=fault) for fault in singles)}


def update_file(path: Path, sweep: str, seen: Iterable[Entry], unneeded: Collection[Entry]) -> str:
    """Add what the sweep saw to its file, and drop what it no longer needs. Return a line that says so."""
    before = accepted.load(path)
    entries = before.difference(unneeded).union(seen)
    entries = frozenset(entry for entry in entries if entries.isdisjoint(covering(entry) - {entry}))
    name = display_path(path)
    if entries == before:
        return f"{name} is up to date." if entries else "There is nothing to accept."
    accepted.save(path, sweep, entries)
    if not entries:
        return f"Removed {name}, since nothing in it is needed any more."
    return f"Accepted {describe(entries)} in {name}. Review that file, and commit it."


def describe(entries: Collection[Entry]) -> str:
    """Count the findings and the inconclusive scenarios among these entries."""
    findings = {(entry.check, entry.cause) for entry in entries if entry.check}
    inconclusive = sum(not entry.check for entry in entries)
    return f"{count(len(findings), 'finding')} and {count(inconclusive, 'inconclusive scenario')}"


def describe_entry(entry: Entry) -> str:
    """Name one entry, for a message."""
    if not entry.check:
        return f"the inconclusive scenario {clip(entry.faults)}"
    return f'{clip(entry.check)} "{clip(entry.cause)}" under {clip(entry.faults)}'
