"""Keeps the expiry times in recorded replies as far ahead as they were in the recording.

Without this, an agent that logs in again once its token has expired stops replaying after an hour.

A time is moved by the age of the cassette, once a tenth of its lifetime has passed and less than a day is
left. If the agent sends the moved time on, it matches the recorded one. These are never moved: a time that
had passed when it was recorded, anything in a model's reply, and a time that is in the stored output and came
without a credential.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from email.utils import format_datetime, parsedate_to_datetime
from functools import cached_property, lru_cache

from harness.core.cassette import Cassette
from harness.core.exchange import Exchange, HttpReply, Json, Reply
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.engine.rewrite import Path, Span, rewrite_body, rewrite_fields, rewrite_text
from harness.engine.secrets.rules import is_wrapper, words
from harness.engine.secrets.stand_ins import with_claims

_SECONDS_PER_DAY = 86_400
_TIME = (
    r"(?<![\w.])(?:[12]\d{9}(?:\d{3}|\.\d+)?"
    r"|\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?)?"
    r"|[A-Z][a-z]{2}, \d\d[ -][A-Z][a-z]{2}[ -]\d{4} \d\d:\d\d:\d\d GMT)(?!\w)"
)
_ANY_TIME = lazy_regex(_TIME)
# A name and a time in text: a cookie's attribute, an XML element, or JSON inside a string.
_LABELLED_TIME = lazy_regex(rf"""(?<![\w-])([A-Za-z][\w-]{{1,60}}+)\\*["']?\s*[:=>]\s*\\*["']?({_TIME})""")
_NAMES_AN_EXPIRY = lazy_regex(
    r"expir|^exp$|(?:valid|good)_?(?:until|till|to|through|thru)|not_?(?:on_or_)?after|^refresh_(?:at|on|after)$"
).search
_NAMES_AN_ISSUE_TIME = lazy_regex(r"(?:issued|created|obtained)(?:_at|_on)?|iat").fullmatch
_MAY_HOLD_EXPIRY = lazy_regex(
    rb"_jwt_|exp(?:ir|(?![a-z]))|valid[-_. ]?[tu]|good[-_. ]?[tu]|not[-_. ]?(?:af|on)|refresh[-_. ]?[ao]"
).search
"""A quick test of a reply in lower case, which finds a JWT and every name of an expiry."""
_LIFETIME = lazy_regex(rb"""expires_?[Ii]n\\*["']\s*:\s*"?(\d{1,9})\b""").search
_HOLDS_CREDENTIAL = lazy_regex(rb"__SECRET_").search


class Expiries:
    """Moves the expiry times in a cassette's replies, and remembers what each was in the recording."""

    def __init__(self, cassette: Cassette, started_at: datetime) -> None:
        self.recorded: dict[str, str] = {}
        """Maps each time that has been moved to the recorded one."""
        self._moved: dict[str, str] = {}
        self._cassette = cassette
        self._recorded_at = cassette.header.recorded_at.timestamp()
        self._started_at = int(started_at.timestamp())
        self._age = int(self._started_at - self._recorded_at)

    def refresh(self, exchange: Exchange, reply: Reply | None) -> Reply | None:
        """Return the reply to an exchange, with each expiry time that has come near moved ahead."""
        if reply is None or exchange.kind == "model" or self._age <= 0:
            return reply
        if isinstance(reply, HttpReply):
            written = repr(reply.headers).encode() + reply.body
        else:
            written = json.dumps([reply.value, reply.items]).encode()
        if not _MAY_HOLD_EXPIRY(written.lower()):
            return reply
        lifetime = _LIFETIME(written)
        received_at = self._recorded_at + exchange.started

        def move(name: str, text: str) -> str:
            if _is_expiry(name):
                lasts = 0
            elif lifetime and _NAMES_AN_ISSUE_TIME(words(name)):
                lasts = int(lifetime[1])
            else:
                return text
            # A time that the agent reports is the task's data, unless it came with a credential.
            if text in self._output and not _HOLDS_CREDENTIAL(written):
                return text
            return self._move(text, lasts, received_at)

        def find(path: Path | None, text: str, _is_number: bool) -> list[Span]:
            name = next((key for key in reversed(path or ()) if not _is_wrapper(key)), "")
            spans = list(_spans(name, text, move))
            for token in PLACEHOLDER.finditer(text) if "_JWT_" in text else ():
                renewed = with_claims(token[0], lambda claims: self._renewed(claims, received_at))
                spans.append((*token.span(), renewed))
            return sorted(spans)

        if isinstance(reply, HttpReply):
            headers = tuple(
                (name, rewrite_text(value, lambda text, name=name: find((name,), text, False)))  # type: ignore[misc]
                for name, value in reply.headers
            )
            return rewrite_body(replace(reply, headers=headers), find)
        return replace(
            reply, value=rewrite_fields(reply.value, find), items=rewrite_fields(reply.items, find)
        )

    def to_recorded(self, text: str) -> list[Span]:
        """Return the spans that turn moved times back into the recorded ones."""
        return _replacements(text, self.recorded)

    def to_today(self, text: str) -> list[Span]:
        """Return the spans that turn recorded times into the moved ones."""
        return _replacements(text, self._moved)

    @cached_property
    def _output(self) -> str:
        outcome = self._cassette.outcome
        output: Json = outcome and outcome.output
        return repr(output)

    def _renewed(self, claims: dict[str, Json], received_at: float) -> dict[str, Json]:
        """Return the claims of a JWT as they would be if it had been issued for this run."""
        times = {
            name: claims[name] for name in ("exp", "iat", "nbf") if type(claims.get(name)) in (int, float)
        }
        if "exp" not in times or self._move(str(times["exp"]), 0, received_at) == str(times["exp"]):
            return claims
        # A replay is faster than its recording, and must not get a token from its own future.
        moved = {name: min(value + self._age, self._started_at) for name, value in times.items()}
        return claims | moved | {"exp": times["exp"] + self._age}

    def _move(self, text: str, lasts: int, received_at: float) -> str:
        """Return a time moved by the cassette's age, if what expires `lasts` seconds after it is at risk.

        A time is left alone while it is far off or the cassette is fresh, and if it had already passed.
        """
        try:
            lifetime = _seconds(text) + lasts - received_at
            if lifetime <= 0 or self._age < lifetime / 10 or lifetime - self._age > _SECONDS_PER_DAY:
                return text
            moved = _later(text, self._age)
        except (ValueError, OverflowError):
            return text
        self._moved[text], self.recorded[moved] = moved, text
        return moved


@lru_cache(maxsize=1024)
def _is_expiry(name: str) -> bool:
    return bool(_NAMES_AN_EXPIRY(words(name)))


def _is_wrapper(key: str) -> bool:
    """Return whether a key only gives the type of a value, as DynamoDB's and protobuf's do."""
    return is_wrapper(key) or key in ("N", "S", "seconds")


def _spans(name: str, text: str, move: Callable[[str, str], str]) -> Iterator[Span]:
    if _ANY_TIME.fullmatch(text):
        times = [(name, 0, len(text))]
    else:
        times = [(found[1], *found.span(2)) for found in _LABELLED_TIME.finditer(text)]
    for label, start, end in times:
        if (moved := move(label, text[start:end])) != text[start:end]:
            yield start, end, moved


def _replacements(text: str, values: dict[str, str]) -> list[Span]:
    if not any(value in text for value in values):
        return []
    return [(*found.span(), values[found[0]]) for found in _ANY_TIME.finditer(text) if found[0] in values]


def _seconds(text: str) -> float:
    """Return a time as Unix seconds. A date lasts until its end, and a time with no zone is taken as UTC."""
    if text.endswith("GMT"):
        return parsedate_to_datetime(text).timestamp()
    if "-" not in text:
        return int(text) / 1000 if _is_milliseconds(text) else float(text)
    when = datetime.fromisoformat(text)
    seconds = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    return seconds if ":" in text else seconds + _SECONDS_PER_DAY


def _later(text: str, seconds: int) -> str:
    """Return a time that is this much later, written in the same form."""
    if text.endswith("GMT"):
        return format_datetime(parsedate_to_datetime(text) + timedelta(seconds=seconds), usegmt=True)
    if "-" not in text:
        whole, point, fraction = text.partition(".")
        return f"{int(whole) + seconds * (1000 if _is_milliseconds(text) else 1)}{point}{fraction}"
    if ":" not in text:
        return (date.fromisoformat(text) + timedelta(days=math.ceil(seconds / _SECONDS_PER_DAY))).isoformat()
    length = len("2000-01-01T00:00:00" if text[16:17] == ":" else "2000-01-01T00:00")
    when = datetime.fromisoformat(text[:length]) + timedelta(seconds=seconds)
    return when.isoformat(text[10])[:length] + text[length:]


def _is_milliseconds(text: str) -> bool:
    return text.isdigit() and len(text) == 13
