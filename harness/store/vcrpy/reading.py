"""Loads a vcrpy file as a cassette in memory. The cassette is redacted and priced, and has no outcome."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from harness.core import limits
from harness.core.cassette import Cassette, Header
from harness.core.errors import FileError
from harness.core.exchange import Exchange, HttpReply, HttpRequest, WireRequest, header
from harness.core.lazy import lazy_regex
from harness.core.placeholders import PLACEHOLDER
from harness.core.text import distinct
from harness.core.version import __version__
from harness.engine.intake import Intake
from harness.engine.secrets.redaction import Redactor, highest_number
from harness.engine.secrets.rules import signing_variables
from harness.engine.secrets.scrubber import Scrubber
from harness.store.imported_prices import with_prices
from harness.store.lines import display_path
from harness.store.vcrpy import layouts
from harness.store.vcrpy.documents import RESTORE, read_document
from harness.store.vcrpy.repair import with_provider_header

_SECONDS_PER_EXCHANGE = 0.01
"""The gap given to consecutive exchanges. vcrpy stores their order, but not their times."""

NO_SCRATCH = "\0no scratch folder"
_CREATED = lazy_regex(rb'"created(?:_at)?": ?([12]\d{9})\b')
_UNDATED = "The vcrpy file holds no date, so the time of recording is when it was read."

Secrets = Sequence[str | re.Pattern[str]]
Pair = tuple[WireRequest, HttpReply]


def load(path: Path, redact: Secrets = ()) -> Cassette:
    """Load a vcrpy file. `redact` lists secrets to remove in addition to those found automatically."""
    pairs = _read_pairs(path)
    # A file that was exported from a cassette has placeholders already.
    highest_used = max((highest_number(repr(pair)) for pair in pairs), default=0)
    redactor = Redactor(dict(os.environ), redact, highest_used + 1)
    trunk = _build_trunk(path, pairs, redactor)
    if redactor.learned:
        # A secret may appear in an exchange before the one that identifies it as a secret, so redact again.
        trunk = _build_trunk(path, pairs, redactor)
    recorded_at = next((when for _, reply in pairs if (when := _reply_date(reply))), None)
    requests = [request for request, _ in _http_pairs(trunk)]
    cassette_header = Header(
        recorded_at or datetime.now(UTC),
        __version__,
        redactor.text(path.name),
        "vcrpy",
        clients=distinct(header(request.headers, "user-agent") for request in requests),
        secret_variables=distinct([*redactor.variables, *signing_variables(requests)]),
        note=None if recorded_at else _UNDATED,
    )
    return Cassette(with_prices(cassette_header, trunk), trunk, None, highest_number(repr(trunk)))


def _read_pairs(path: Path) -> list[Pair]:
    document = read_document(path)
    pairs: list[Pair] = []
    location, size = "", 0
    try:
        for interaction in layouts.interactions(document):
            location = f", interaction {len(pairs)}"
            request = layouts.read_request(interaction)
            reply = layouts.read_reply(interaction, request.method)
            pairs.append((with_provider_header(request, reply), reply))
            size += len(reply.body)
            if size > limits.EXPANDED:
                raise ValueError(
                    f"the replies up to here unpack to more than {limits.in_mib(limits.EXPANDED)}"
                )
    except (ValueError, limits.PastLimit) as error:
        raise FileError(f"{display_path(path)}{location}: {error}. {RESTORE}") from None
    return pairs


def _build_trunk(path: Path, pairs: list[Pair], redactor: Redactor) -> tuple[Exchange, ...]:
    intake = Intake(Scrubber(redactor, NO_SCRATCH), drop_reasoning=False)
    trunk = []
    for index, (wire, reply) in enumerate(pairs):
        try:
            kind, request = intake.request(wire)
        except limits.PastLimit as error:
            raise FileError(
                f"{display_path(path)}, the request of interaction {index}: {error}. Remove that interaction."
            ) from None
        redacted = intake.reply(reply, kind)
        assert isinstance(redacted, HttpReply) and isinstance(request, HttpRequest)
        if kind == "model" and _secrets_are_in_prompt(request, redacted, redactor):
            redacted = replace(redacted, chunks=reply.chunks)
        trunk.append(Exchange(index, kind, request, redacted, started=index * _SECONDS_PER_EXCHANGE))
    return tuple(trunk)


def _secrets_are_in_prompt(request: HttpRequest, redacted: HttpReply, redactor: Redactor) -> bool:
    """Return whether everything redacted from a reply is a word that its prompt shows anyway.

    A model may copy a plain word from its prompt into a `password` argument, and the tool needs that word.
    """
    words = {word for _, _, word in redactor.restore(redacted.body.decode("latin-1"))}
    if not words or redacted.body.count(b"__SECRET_") != len(PLACEHOLDER.findall(repr(redacted.body))):
        return False
    prompt = set(re.findall(r"\w+", repr(request.body)))
    return words <= prompt


def _http_pairs(trunk: Iterable[Exchange]) -> Iterator[tuple[HttpRequest, HttpReply]]:
    for exchange in trunk:
        assert isinstance(exchange.request, HttpRequest) and isinstance(exchange.reply, HttpReply)
        yield exchange.request, exchange.reply


def _reply_date(reply: HttpReply) -> datetime | None:
    from email.utils import parsedate_to_datetime

    with suppress(ValueError, OverflowError):
        when = parsedate_to_datetime(header(reply.headers, "date") or "")
        return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)
    created = _CREATED.search(reply.body)
    return datetime.fromtimestamp(int(created[1]), UTC) if created else None
