"""Tracks the credentials that the `expired` fault has ended, and lets a log-in give a new one.

A log-in is a call whose recorded reply holds an expired credential. Its replay gives a new token instead,
which is translated back before a request is matched. Credentials are compared as the agent sent them, so
nothing here may be stored.
"""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from harness.core.exchange import Exchange, FunctionRequest, HttpRequest, Reply, Request, WireRequest
from harness.core.journal import Entry
from harness.core.lazy import dataclass, lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.dialects.replies import json_reply
from harness.engine.rewrite import Span, rewrite_json, rewrite_text
from harness.engine.secrets.scrubber import Scrubber, rewrite_any_reply
from harness.engine.sources import Found

_RENEWAL = 1_000_000
"""Each renewal adds this to the number of a placeholder, which is more than any run's count of secrets."""
_NUMBER = lazy_regex(r"(?<=__SECRET_)[0-9]{1,18}(?=_)")
_SUFFIX = lazy_regex(r"-renewed-[0-9]+")
_LOGIN_PATH = lazy_regex(
    r"(?i)[-_/](?:log[-_]?[io]n|sign[-_]?in|o?auth|authenticate|(?:access|refresh)?tokens?|refresh)/?$"
).search


@dataclass(frozen=True)
class Credential:
    """What a call presented, and to whom."""

    service: tuple[str, str]
    values: tuple[str, ...]


class Credentials:
    """The credentials that have expired in one run."""

    def __init__(self, scrubber: Scrubber) -> None:
        self._scrubber = scrubber
        self._wire: WireRequest | None = None
        self._expired: dict[Credential, object] = {}
        """Maps each to the fault that ended it."""
        self._tokens: set[str] = set()
        self._renewals = 0

    def note_request(self, wire: WireRequest | None) -> None:
        """Remember the HTTP request that carries the next call. Hold the pipeline's lock until it is open.

        The call itself cannot tell: it is redacted, and an MCP call has no headers.
        """
        self._wire = wire

    def expire(self, entry: Entry, fault: object) -> None:
        """End the credential of the call that is being opened."""
        if credential := self._credential_of(entry):
            self._expired[credential] = fault
            self._tokens.update(token for value in credential.values for token in _tokens_in(value))

    def is_refused(self, entry: Entry, fault: object, *, is_target: bool) -> bool:
        """Return whether the call that is being opened has the credential which this fault has ended."""
        credential = self._credential_of(entry)
        if credential is None or self._expired.get(credential) is not fault:
            return False
        # An old token may be traded for a new one.
        return is_target or bool(credential.values and not _is_login(entry.request))

    @property
    def has_expired(self) -> bool:
        """Whether any credential has expired."""
        return bool(self._tokens)

    def gave_expired_token(self, exchange: Exchange) -> bool:
        """Return whether a recorded call is the log-in that gave a token which has now expired."""
        return self._with_new_tokens(exchange) is not None

    def as_recorded(self, request: Request) -> Request:
        """Return a request with the recorded tokens in place of the renewed ones."""
        if not self._renewals:
            return request
        if isinstance(request, FunctionRequest):
            return replace(request, arguments=rewrite_json(request.arguments, _recorded_tokens))
        return replace(
            request,
            url=rewrite_text(request.url, _recorded_tokens),
            headers=tuple((name, rewrite_text(value, _recorded_tokens)) for name, value in request.headers),
            body=rewrite_json(request.body, _recorded_tokens),
        )

    def renewed(self, found: Found, entries: Sequence[Entry]) -> Found:
        """Return the answer to a call, with a new token in place of an expired one that it would hand out."""
        exchange = found.exchange
        if not self._tokens or found.renews:
            return found
        reply = self._with_new_tokens(exchange)
        if reply is None:
            return found
        self._renewals += 1
        # A log-in that the agent repeats is one more than the recording has.
        is_repeat = any(entry.recorded == exchange.index and entry.applied for entry in entries)
        index = -1 if is_repeat else exchange.index
        return replace(found, exchange=replace(exchange, reply=reply, index=index), renews=True)

    def unrecorded_login(self, entry: Entry, trunk: Sequence[Exchange]) -> Found | None:
        """Return the answer to a log-in that only an expiry leads to, such as the use of a refresh token."""
        request = entry.request
        if not self._tokens or not isinstance(request, HttpRequest) or not _is_login(request):
            return None
        logins = (step for step in trunk if step.kind == "http" and _host(step.request) == _host(request))
        reply = next(filter(None, map(self._with_new_tokens, logins)), None)
        if reply is None and "grant_type" in str(request.body):  # OAuth says what this reply looks like.
            token = f"__SECRET_{(self._renewals + 1) * _RENEWAL}__"
            reply = json_reply(200, {"access_token": token, "token_type": "Bearer", "expires_in": 3600})
        if reply is None:
            return None
        self._renewals += 1
        return Found(Exchange(-1, entry.kind, request, reply), "stand-in", renews=True)

    def with_users_login(self, found: Found) -> Found:
        """Mark a reply from the `answers` option as a renewal, if it answers a log-in after an expiry."""
        is_renewal = bool(self._tokens) and _is_login(found.exchange.request)
        return replace(found, renews=True) if is_renewal else found

    def _with_new_tokens(self, exchange: Exchange) -> Reply | None:
        """Return the reply with its expired tokens renewed, or None if it hands out none."""
        request, renewal = repr(exchange.request), self._renewals + 1

        def find(text: str) -> list[Span]:
            if text in self._tokens and not PLACEHOLDER.search(text):  # It was too plain to be redacted.
                is_login = _is_login(exchange.request) and text not in request
                return [(0, len(text), f"{text}-renewed-{renewal}")] if is_login else []
            return [
                (*match.span(), _NUMBER.sub(lambda old: str(int(old[0]) + renewal * _RENEWAL), match[0], 1))
                for match in PLACEHOLDER.finditer(text)
                if match[0] not in request and self._value_of(match[0]) in self._tokens
            ]

        reply = exchange.reply and rewrite_any_reply(exchange.reply, find)
        return None if reply == exchange.reply else reply

    def _value_of(self, placeholder: str) -> str:
        return rewrite_text(placeholder, self._scrubber.redactor.restore)

    def _credential_of(self, entry: Entry) -> Credential | None:
        from harness.faults.kinds.expired import credential_in

        wire = self._wire
        is_http = isinstance(entry.request, HttpRequest) or "://" in getattr(entry.request, "server", "")
        if wire is None or not is_http:
            return None
        return Credential((entry.kind, urlsplit(wire.url).netloc), credential_in(wire.url, wire.headers))


def _tokens_in(value: str) -> Iterator[str]:
    """Yield the parts of a header's value that a log-in may have given, such as the word after "Bearer"."""
    scheme, _, token = value.partition(" ")
    if not token or "=" in scheme:
        token = value
    yield token
    for cookie in value.split(";"):
        if (content := cookie.partition("=")[2].strip('"')).strip("="):
            yield content
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(token).decode().partition(":")[2]


def _recorded_tokens(text: str) -> list[Span]:
    numbers = (
        match for match in _NUMBER.finditer(text) if int(match[0]) > _RENEWAL and int(match[0]) % _RENEWAL
    )
    spans = [(*match.span(), str(int(match[0]) % _RENEWAL)) for match in numbers]
    return sorted([*spans, *((*match.span(), "") for match in _SUFFIX.finditer(text))])


def _is_login(request: Request) -> bool:
    if isinstance(request, FunctionRequest):
        return bool(_LOGIN_PATH("/" + re.split("[:.]", request.name)[-1]))
    return bool(_LOGIN_PATH(request.url.partition("?")[0]))


def _host(request: Request) -> str | None:
    return urlsplit(request.url).hostname if isinstance(request, HttpRequest) else None
