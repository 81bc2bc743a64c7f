"""Takes the secrets that a run knows out of the files of its cassette's earlier runs, which did not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness.core.errors import FileError
from harness.engine.secrets.late import without_known_secrets
from harness.engine.secrets.redaction import Redactor
from harness.store import cassette_copies, cassettes, drafts, journals, runs
from harness.store.journals import JournalHeader


def redact_drafts(cassette: Path, redactor: Redactor) -> None:
    """Redact the drafts of earlier recordings. The caller holds the cassette's lock, so none is in use."""
    for path in drafts.drafts_of(cassette)[1:]:
        with suppress(FileError):  # A damaged draft is reported by the recording that tries to use it.
            draft = cassettes.load(path, draft=True)
            if (redacted := without_known_secrets(draft, redactor)) is not draft:
                cassettes.save(path, redacted)


def redact_journals(earlier: Sequence[JournalHeader], known: Redactor, *, is_recording: bool) -> None:
    """Redact these journals, if one of their hidden copies or of the recordings among them holds a secret.

    A journal whose copy holds one is rewritten whole, so that the copy can go. One that is still being
    written is left for a later run.
    """
    redactor = Redactor({})  # Redacting numbers new placeholders, which must not change the run's own.
    redactor.inherit(known)
    folder, forms = earlier[0].path.parent, redactor.forms_since(0)
    names = dict.fromkeys(header.copy for header in reversed(earlier) if header.copy)
    copies = [folder / name for name in names]
    exposed = {copy.name for copy in copies if _holds(copy, forms)}
    # Loading a copy is slow, so the older ones are loaded only if the newest has a secret.
    if exposed or (is_recording and copies and _has_streamed_secret(copies[0], redactor)):
        exposed.update(copy.name for copy in copies if _has_streamed_secret(copy, redactor))
    elif not is_recording or not any(_holds(header.path, forms) for header in earlier if header.is_recording):
        return
    for header in earlier:
        if runs.state_of(header.path).status != "running":
            _redact_journal(header.path, redactor, exposed.intersection([header.copy]))
    with suppress(OSError):
        files = [name for name in os.listdir(folder) if name.startswith(tuple(exposed))]
        cassette_copies.remove_unused(folder, files)


def _redact_journal(path: Path, redactor: Redactor, exposed_copies: set[str]) -> None:
    """Rewrite a journal if it has to be. One that holds a secret and cannot be rewritten is deleted."""
    try:
        journal = journals.load(path)
        redacted = without_known_secrets(journal, redactor)
        if exposed_copies or redacted is not journal:
            journals.save(path, redacted)
    except FileError:
        # Another process may have rewritten it meanwhile, and removed the copy.
        if _holds(path, [*exposed_copies, *redactor.forms_since(0)]):
            with suppress(OSError):
                path.unlink()


def _holds(path: Path, forms: Sequence[str]) -> bool:
    content = _content(path)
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
