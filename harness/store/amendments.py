"""Adds to a stored cassette what is learned after its run: a judge's calls, or the result of its case."""

from collections.abc import Callable
from pathlib import Path

from harness.core.cassette import Cassette
from harness.store import cassettes
from harness.store.drafts import recording_lock
from harness.store.lines import writing


def amend(file: Path, cassette: Path, change: Callable[[Cassette], Cassette]) -> bool:
    """Apply `change` to `file`, which is `cassette` or its new draft. Return whether it changed anything."""
    lock = recording_lock(cassette)
    with writing(Path(lock.lock_file)), lock:
        before = cassettes.load(file)
        after = change(before)
        if after == before:
            return False
        cassettes.save(file, after)
        return True
