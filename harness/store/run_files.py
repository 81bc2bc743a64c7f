"""Loads the files that a run starts from: a replay's cassette, or what a recording may reuse."""

from collections.abc import Callable
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.errors import FileError
from harness.store import cassettes
from harness.store.drafts import drafts_of, replaces_cassette
from harness.store.lines import display_path
from harness.store.vcrpy.reading import Secrets


def load_for_replay(path: Path, remedy: Callable[[], str], *, redact: Secrets, is_shared: bool) -> Cassette:
    """Load a cassette, through the cache if `is_shared`. `remedy` says how to record one that is missing."""
    _refuse_folder(path)
    if not path.exists():
        raise cassettes.missing(path, remedy())
    load = cassettes.load_shared if is_shared else cassettes.load
    return load(path, redact=redact)


def load_for_recording(path: Path, *, from_scratch: bool) -> tuple[Cassette | None, tuple[Cassette, ...]]:
    """Return the cassette and the drafts whose answers a recording may reuse."""
    _refuse_folder(path)
    if from_scratch:
        return None, ()
    drafts = tuple(cassettes.load(draft, draft=True) for draft in drafts_of(path) if draft.stat().st_size)
    if not path.exists() or replaces_cassette(path):
        return None, drafts
    return cassettes.load(path), drafts


def _refuse_folder(path: Path) -> None:
    if path.is_dir():
        raise FileError(
            f"{display_path(path)} is a folder. Name a file, such as {display_path(path / 'run.jsonl')}."
        )
