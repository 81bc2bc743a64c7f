"""Refreshes a cassette's stored outcome."""

from dataclasses import replace
from pathlib import Path

from harness.core.cassette import Outcome
from harness.store import cassettes
from harness.store.drafts import recording_lock
from harness.store.lines import writing


def in_place_of(old: Outcome | None, new: Outcome) -> Outcome:
    """Tests share cassettes, and one that watches nothing must not drop what another has stored."""
    return replace(new, footprint=new.footprint or (old.footprint if old else None))


def store_outcome(path: Path, outcome: Outcome) -> bool:
    """Returns whether that changed the cassette."""
    lock = recording_lock(path)
    with writing(Path(lock.lock_file)), lock:
        cassette = cassettes.load(path)
        outcome = in_place_of(cassette.outcome, outcome)
        if outcome != cassette.outcome:
            cassettes.save(path, replace(cassette, outcome=outcome))
        return outcome != cassette.outcome
