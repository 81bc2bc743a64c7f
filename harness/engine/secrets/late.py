"""A value may pass as plain text and only later show itself to be a secret. This goes back for it."""

import base64
from dataclasses import fields, is_dataclass, replace
from operator import is_
from typing import Any

from harness.core.events import Answered, Attempted, Delivered
from harness.core.exchange import HttpReply, HttpRequest
from harness.core.journal import Entry, Journal, journal_of
from harness.engine.rewrite import Finder, body_text, rewrite_reply, rewrite_text
from harness.engine.secrets import binary


def without_late_secrets(journal: Journal, known: Finder, early: int, *, is_kept: bool) -> Journal:
    """The same journal if it holds none. Every secret was known once it had `early` events.

    `is_kept` says that the run goes live or is recorded, so what it replays may be written anew.
    """
    done: dict[int, Any] = {}  # Histories are shared, so each part is looked at once.

    def clean(value: Any) -> Any:
        if id(value) not in done:
            done[id(value)] = _cleaned(value)
        return done[id(value)]

    def _cleaned(value: Any) -> Any:
        if isinstance(value, str):
            return rewrite_text(value, known)
        if isinstance(value, HttpReply):
            return rewrite_reply(value, known)
        if binary.is_binary(value) and (text := binary.redacted(value, known)) is not value:
            return text
        if (encoded := _base64_of(value)) is not None:
            done[id(encoded)] = _in_base64(encoded, known)  # An effect's arguments hold the same string.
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
        one
        for one in journal.events[early:]
        if not isinstance(one, Attempted | Answered | Delivered)
        or not _is_settled(journal.entries[one.index], is_kept)
    )
    if all(clean(one) is one for one in (journal.started, *journal.events[:early], *later)):
        return journal
    return journal_of(clean(journal.started), clean(journal.events))


def _is_settled(entry: Entry, is_kept: bool) -> bool:
    """A live HTTP exchange was redacted whole as it came. A replayed reply or child is as it was stored."""
    return isinstance(entry.request, HttpRequest) and (entry.evidence == "live" or not is_kept)


def _base64_of(value: object) -> str | None:
    """A binary body, a multipart file or a function's bytes."""
    if isinstance(value, HttpRequest) and value.form == "base64":
        value = {"base64": value.body}
    encoded = value.get("base64") if isinstance(value, dict) else None
    return encoded if isinstance(encoded, str) else None


def _in_base64(encoded: str, known: Finder) -> str:
    try:
        text, codec = body_text(base64.b64decode(encoded, validate=True))
    except ValueError:
        return rewrite_text(encoded, known)
    clean = rewrite_text(text, known)
    if clean is text:
        return rewrite_text(encoded, known)
    return base64.b64encode(clean.encode(codec, "surrogateescape")).decode()
