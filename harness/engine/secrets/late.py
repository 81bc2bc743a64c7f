"""Redacts values that were journalled as plain text and only recognised as secrets later in the run."""

import base64
from dataclasses import fields, is_dataclass, replace
from operator import is_
from typing import Any

from harness.core.events import Answered, Attempted, Delivered
from harness.core.exchange import HttpReply, HttpRequest
from harness.core.journal import Entry, Journal, journal_of
from harness.engine.rewrite import Finder, body_text, rewrite_reply, rewrite_text
from harness.engine.secrets.scrubber import is_binary, redact_binary


def without_late_secrets(journal: Journal, known: Finder, early: int, *, is_kept: bool) -> Journal:
    """Return the journal with every known secret redacted, or the same object if it contains none.

    `early` is the number of events that the journal had when the last secret was learned. `is_kept` says that
    the run makes live calls or is being recorded, so replayed exchanges may be stored again.
    """
    cache: dict[int, Any] = {}  # Requests share their histories, so each object is cleaned only once.

    def clean(value: Any) -> Any:
        if id(value) not in cache:
            cache[id(value)] = clean_uncached(value)
        return cache[id(value)]

    def clean_uncached(value: Any) -> Any:
        if isinstance(value, str):
            return rewrite_text(value, known)
        if isinstance(value, HttpReply):
            return rewrite_reply(value, known)
        if is_binary(value) and (text := redact_binary(value, known)) is not value:
            return text
        if (encoded := _base64_payload(value)) is not None:
            cache[id(encoded)] = _redact_base64(encoded, known)  # An effect's arguments hold the same string.
        if isinstance(value, list | tuple):
            items = [clean(item) for item in value]
            return value if all(map(is_, items, value)) else type(value)(items)
        if isinstance(value, dict):
            pairs = {clean(name): clean(item) for name, item in value.items()}
            same = all(map(is_, pairs, value)) and all(map(is_, pairs.values(), value.values()))
            return value if same else pairs
        if is_dataclass(value) and not isinstance(value, type):
            parts = ((field.name, getattr(value, field.name)) for field in fields(value))
            changes = {name: new for name, old in parts if (new := clean(old)) is not old}
            return replace(value, **changes) if changes else value
        return value

    # Most runs learn their last secret from their first call, so few exchanges need a second look.
    later = (
        event
        for event in journal.events[early:]
        if not isinstance(event, Attempted | Answered | Delivered)
        or not _is_already_redacted(journal.entries[event.index], is_kept)
    )
    if all(clean(event) is event for event in (journal.started, *journal.events[:early], *later)):
        return journal
    return journal_of(clean(journal.started), clean(journal.events))


def _is_already_redacted(entry: Entry, is_kept: bool) -> bool:
    """Return whether an exchange that came after the last secret was learned can be skipped.

    A live HTTP exchange was fully redacted as it arrived. A replayed reply or nested call is still as it was
    stored, which matters only if it may be stored again.
    """
    return isinstance(entry.request, HttpRequest) and (entry.evidence == "live" or not is_kept)


def _base64_payload(value: object) -> str | None:
    """Return the base64 text of a binary body, a multipart file or a function's bytes, or else None."""
    if isinstance(value, HttpRequest) and value.form == "base64":
        value = {"base64": value.body}
    encoded = value.get("base64") if isinstance(value, dict) else None
    return encoded if isinstance(encoded, str) else None


def _redact_base64(encoded: str, known: Finder) -> str:
    try:
        text, codec = body_text(base64.b64decode(encoded, validate=True))
    except ValueError:
        return rewrite_text(encoded, known)
    clean = rewrite_text(text, known)
    if clean is text:
        return rewrite_text(encoded, known)
    return base64.b64encode(clean.encode(codec, "surrogateescape")).decode()
