"""Takes the secrets that a run knows out of the files of its cassette's earlier runs, which did not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.core.errors import FileError
from harness.core.journal import Journal, journal_of
from harness.core.text import count, listed
from harness.engine.secrets.late import without_known_secrets
from harness.engine.secrets.redaction import Redactor
from harness.store import cassette_copies, cassettes, drafts, journals, runs
from harness.store.journals import JournalHeader
from harness.store.lines import display_path


def redact_drafts(cassette: Path, redactor: Redactor) -> None:
    """Redact the drafts of earlier recordings. The caller holds the cassette's lock, so none is in use."""
    for path in drafts.drafts_of(cassette)[1:]:
        with suppress(FileError):  # A damaged draft is reported by the recording that tries to use it.
            draft = cassettes.load(path, draft=True)
            if (redacted := without_known_secrets(draft, redactor)) is not draft:
                cassettes.save(path, redacted)


def redact_journals(earlier: Sequence[JournalHeader], known: Redactor, *, is_recording: bool) -> list[str]:
    """Redact these journals, if one of their hidden copies or of the recordings among them holds a secret.

    A journal whose copy holds one is rewritten whole, so that the copy can go. One that is still being
    written is left for a later run. Return a note if one that has a secret cannot be rewritten.
    """
    redactor = Redactor({})  # Redacting numbers new placeholders, which must not change the run's own.
    redactor.inherit(known)
    folder, forms = earlier[0].path.parent, redactor.forms_since(0)
    names = dict.fromkeys(header.copy for header in reversed(earlier) if header.copy)
    copies = [folder / name for name in names]
    recordings = [header.path for header in earlier if header.is_recording]
    exposed = {copy.name for copy in copies if _holds(_content(copy), forms)}
    # Loading a copy is slow, so the older ones are loaded only if the newest has a secret.
    if exposed or (is_recording and copies and _has_streamed_secret(copies[0], redactor)):
        exposed.update(copy.name for copy in copies if _has_streamed_secret(copy, redactor))
    elif not is_recording or not any(_holds(_content(path), forms) for path in recordings):
        return []
    kept = []
    for header in earlier:
        path, content = header.path, _content(header.path)
        needs_copy = header.copy in exposed and _holds(content, [header.copy])
        has_secret = needs_copy or _holds(content, forms)
        # A replay must stay fast, and may come here each time.
        may_be_split = b"stream" in content and (is_recording or header.is_recording)
        if (has_secret or may_be_split) and runs.state_of(path).status != "running":
            try:
                journals.rewrite(path, partial(_redacted, redactor=redactor), is_needed=needs_copy)
            except FileError:
                # Another process may have rewritten or removed it meanwhile.
                if has_secret and _content(path) == content:
                    kept.append(display_path(path))
    with suppress(OSError):
        files = [name for name in os.listdir(folder) if name.startswith(tuple(exposed))]
        cassette_copies.remove_unused(folder, files)
    return [_explain_kept(kept)] if kept else []


def _redacted(journal: Journal, redactor: Redactor) -> Journal:
    """Return a journal without the secrets, or the same one. Its run keeps its id, whatever that contains."""
    redacted = without_known_secrets(journal, redactor)
    if redacted.started is journal.started:
        return redacted
    started = replace(journal.started, task=redacted.started.task, faults=redacted.started.faults)
    return journal_of(started, redacted.events)


def _explain_kept(paths: list[str]) -> str:
    return (
        f"A secret is still in {count(len(paths), 'earlier journal')}, which could not be rewritten: "
        f"{listed(paths, 3)}. `harness verify FILE` says if one is damaged or from a newer release. "
        "To be rid of the secret, delete .harness/runs."
    )


def _holds(content: bytes, forms: Sequence[str]) -> bool:
    return any(cassette_copies.holds(content, form) for form in forms)


def _has_streamed_secret(copy: Path, redactor: Redactor) -> bool:
    """Return whether a copy has a secret that a search of its bytes misses, since a stream has split it."""
    if b"stream" in _content(copy):
        with suppress(FileError):
            cassette = cassettes.load(copy)
            return without_known_secrets(cassette.trunk, redactor) is not cassette.trunk
    return False


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
