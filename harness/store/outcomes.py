"""Replaces the outcome that a cassette stores."""

import json
from dataclasses import replace
from pathlib import Path

from harness.core.cassette import Outcome
from harness.store import cassettes
from harness.store.drafts import recording_lock
from harness.store.lines import writing


def merge_outcomes(old: Outcome | None, new: Outcome) -> Outcome:
    """Return the new outcome, with the old one's watched state if the new run watched nothing.

    Tests share cassettes, so a test that watches nothing must not drop what another one stored.
    """
    if new.footprint or old is None:
        return new
    return replace(new, footprint=old.footprint)


def is_same_outcome(new: Outcome, old: Outcome | None) -> bool:
    """Return whether two outcomes would be stored alike. Python's own equality takes True for 1."""
    return (
        old is not None
        and new == old
        and json.dumps(new.output, sort_keys=True) == json.dumps(old.output, sort_keys=True)
    )


def store_outcome(path: Path, outcome: Outcome) -> bool:
    """Store the outcome in the cassette, and return whether that changed the file."""
    lock = recording_lock(path)
    with writing(Path(lock.lock_file)), lock:
        cassette = cassettes.load(path)
        outcome = merge_outcomes(cassette.outcome, outcome)
        if is_same_outcome(outcome, cassette.outcome):
            return False
        cassettes.save(path, replace(cassette, outcome=outcome))
        return True
