"""Redacts values that were journalled as plain text and only recognised as secrets later in the run."""

import base64
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from operator import is_
from typing import Any, TypeVar, cast

from harness.core.events import Answered, Attempted, Delivered
from harness.core.exchange import HttpReply, HttpRequest
from harness.core.journal import Entry, Journal, journal_of
from harness.core.long_histories import LongHistories
from harness.core.placeholders import PLACEHOLDER
from harness.engine.checksums import refit
from harness.engine.rewrite import Finder, Span, as_searched, body_text, rewrite_reply, rewrite_text
from harness.engine.secrets.base64_text import encoded_texts
from harness.engine.secrets.logprobs import without_spelled_secrets
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import is_binary, redact_binary
from harness.engine.secrets.stand_ins import with_contents

T = TypeVar("T")

_HOLD_NO_TEXT = frozenset({type(None), bool, int, float})


class StoredText:
    """All the text that a run has stored, decoded, so that a new secret is looked for with one search."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._secrets_checked = redactor.known_count
        self._events_read = 0
        self._texts: list[str] = []
        self._read = _cleaner(self._collect)

    def holds_new_secret(self, journal: Journal) -> bool:
        """Return whether an earlier event holds a secret that has become known since the last call."""
        forms = self._redactor.forms_since(self._secrets_checked)
        self._secrets_checked = self._redactor.known_count
        if not forms:
            return False
        self._read(journal.started)
        for event in journal.events[self._events_read : -1]:
            self._read(event)
        self._events_read = len(journal.events) - 1
        self._texts = ["\0".join(self._texts)]
        return any(form in self._texts[0] for form in forms)

    def _collect(self, text: str) -> list[Span]:
        self._texts += [as_searched(text), *(encoded.text for encoded in encoded_texts(text))]
        for placeholder in PLACEHOLDER.finditer(text):
            with_contents(placeholder[0], self._collect_contents)
        return []

    def _collect_contents(self, text: str) -> str:
        self._collect(text)
        return text


def without_known_secrets(value: T, redactor: Redactor) -> T:
    """Return a journal, an event or a cassette with every known secret redacted, or the same object."""
    clean = _cleaner(redactor.known)
    if not isinstance(value, Journal):
        return cast(T, clean(value))
    started, events = clean(value.started), clean(value.events)
    if started is value.started and events is value.events:
        return value
    return cast(T, journal_of(started, events))


def without_late_secrets(journal: Journal, redactor: Redactor, early: int, *, is_kept: bool) -> Journal:
    """Return the journal with every known secret redacted, or the same object if it contains none.

    `early` is the number of events that the journal had when the last secret was learned. `is_kept` says that
    the run makes live calls or is being recorded, so replayed exchanges may be stored again.
    """
    clean = _cleaner(redactor.known)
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


def _cleaner(known: Finder) -> Callable[[Any], Any]:
    """Return a function that applies a finder to every text in an event, an exchange or a part of one."""
    # Requests share their histories, so each object is cleaned only once. Keeping it reserves its id.
    cache: dict[int, tuple[Any, Any]] = {}
    histories = LongHistories()

    def clean(value: Any) -> Any:
        if type(value) in _HOLD_NO_TEXT:
            return value
        if type(value) is list:  # Keeping every request's history would take quadratic memory.
            return clean_uncached(value)
        if (key := id(value)) not in cache:
            cache[key] = value, clean_uncached(value)
        return cache[key][1]

    def clean_uncached(value: Any) -> Any:
        if isinstance(value, str):
            return rewrite_text(value, known)
        if isinstance(value, HttpReply):
            return rewrite_reply(refit(value, without_spelled_secrets(value, known)), known)
        if is_binary(value) and (text := redact_binary(value, known)) is not value:
            return text
        if (encoded := _base64_payload(value)) is not None:
            # An effect's arguments hold the same string.
            cache[id(encoded)] = encoded, _redact_base64(encoded, known)
        if isinstance(value, HttpRequest) and isinstance(body := value.body, dict):
            parts = {"url": clean(value.url), "headers": clean(value.headers), "body": clean_uncached(body)}
            same = all(map(is_, parts.values(), (value.url, value.headers, body)))
            return value if same else histories.share(replace(value, **parts))
        if isinstance(value, list | tuple):
            items = [clean(item) for item in value]
            return value if all(map(is_, items, value)) else type(value)(items)
        if isinstance(value, dict):
            pairs = {clean(name): clean(item) for name, item in value.items()}
            same = all(map(is_, pairs, value)) and all(map(is_, pairs.values(), value.values()))
            return value if same else pairs
        if is_dataclass(value) and not isinstance(value, type):
            named = ((field.name, getattr(value, field.name)) for field in fields(value) if field.init)
            changes = {name: new for name, old in named if (new := clean(old)) is not old}
            return replace(value, **changes) if changes else value
        return value

    return clean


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
