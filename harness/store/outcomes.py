"""Updates a cassette: its outcome, and the requests and names that a replay has accepted."""

import json
from dataclasses import replace
from pathlib import Path

from harness.core.cassette import Cassette, Outcome
from harness.core.changes import Accepted
from harness.core.exchange import Exchange
from harness.engine.renames import with_names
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


def store_outcome(path: Path, outcome: Outcome, accepted: Accepted | None = None) -> bool:
    """Store the outcome and the accepted changes, and return whether that changed the file."""
    lock = recording_lock(path)
    with writing(Path(lock.lock_file)), lock:
        stored = cassettes.load(path)
        cassette = _with_accepted(stored, accepted) if accepted else stored
        outcome = merge_outcomes(cassette.outcome, outcome)
        if cassette is stored and is_same_outcome(outcome, cassette.outcome):
            return False
        cassettes.save(path, replace(cassette, outcome=outcome))
        return True


def _with_accepted(cassette: Cassette, accepted: Accepted) -> Cassette:
    cassette = with_names(cassette, accepted.names)
    changes = {change["index"]: change for change in accepted.requests}

    def updated(exchange: Exchange) -> Exchange:
        if (change := changes.get(exchange.index)) is None:
            return exchange
        fields = dict(change["fields"])
        if "headers" in fields:
            fields["headers"] = tuple(map(tuple, fields["headers"]))
        return replace(exchange, request=replace(exchange.request, **fields), stale=change["stale"])

    return replace(cassette, trunk=tuple(map(updated, cassette.trunk))) if changes else cassette
