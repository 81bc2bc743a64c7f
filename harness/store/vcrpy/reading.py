"""A vcrpy file as a cassette in memory: redacted, priced, and with no stored outcome."""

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
from harness.core.usage import usages
from harness.core.version import __version__
from harness.dialects import recognise
from harness.engine.intake import Intake
from harness.engine.meter import Meter
from harness.engine.secrets.redaction import PLACEHOLDER, Redactor, highest_number
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.secrets.signing import signing_variables
from harness.store.lines import shown
from harness.store.price_table import look_up, table_version
from harness.store.vcrpy import layouts
from harness.store.vcrpy.documents import RESTORE, read_document
from harness.store.vcrpy.repair import recognisable

STEP = 0.01
"""Seconds from one exchange to the next. vcrpy keeps their order and no times."""

_NO_SCRATCH = "\0no scratch folder"
_CREATED = re.compile(rb'"created(?:_at)?": ?([12]\d{9})\b')
_UNDATED = "The vcrpy file holds no date, so the time of recording is when it was read."

Secrets = Sequence[str | re.Pattern[str]]
Pair = tuple[WireRequest, HttpReply]


def load(path: Path, redact: Secrets = ()) -> Cassette:
    pairs = _pairs(path)
    # A file that was exported from a cassette has placeholders already.
    taken = max((highest_number(repr(pair)) for pair in pairs), default=0)
    redactor = Redactor(dict(os.environ), redact, taken + 1)
    trunk = _trunk(path, pairs, redactor)
    if redactor.learned:  # A secret may stand in an earlier exchange than the one that gives it away.
        trunk = _trunk(path, pairs, redactor)
    dated = next((when for _, reply in pairs if (when := _date(reply))), None)
    head = Header(
        dated or datetime.now(UTC),
        __version__,
        redactor.text(path.name),
        "vcrpy",
        clients=_distinct(header(request.headers, "user-agent") for request, _ in _http(trunk)),
        secret_variables=_distinct([*redactor.variables, *signing_variables(one for one, _ in _http(trunk))]),
        note=None if dated else _UNDATED,
    )
    return Cassette(_priced(head, trunk), trunk, None, highest_number(repr(trunk)))


def _pairs(path: Path) -> list[Pair]:
    document = read_document(path)
    pairs: list[Pair] = []
    where, size = "", 0
    try:
        for interaction in layouts.interactions(document):
            where = f", interaction {len(pairs)}"
            request = layouts.request_of(interaction)
            reply = layouts.reply_of(interaction, request.method)
            pairs.append((recognisable(request, reply), reply))
            if (size := size + len(reply.body)) > limits.EXPANDED:
                raise ValueError(
                    f"the replies up to here unpack to more than {limits.in_mib(limits.EXPANDED)}"
                )
    except RecursionError:  # Aliases can nest deeper than the text does.
        raise FileError(
            f"{shown(path)}{where}: {limits.too_deep('it', limits.FILE_NESTING)}. {RESTORE}"
        ) from None
    except (ValueError, limits.PastLimit) as error:
        raise FileError(f"{shown(path)}{where}: {error}. {RESTORE}") from None
    return pairs


def _trunk(path: Path, pairs: list[Pair], redactor: Redactor) -> tuple[Exchange, ...]:
    intake = Intake(Scrubber(redactor, _NO_SCRATCH), drop_reasoning=False)
    trunk = []
    for index, (wire, reply) in enumerate(pairs):
        try:
            kind, request = intake.request(wire)
        except limits.PastLimit as error:
            raise FileError(
                f"{shown(path)}, the request of interaction {index}: {error}. Take that interaction out."
            ) from None
        redacted = intake.reply(reply, kind)
        assert isinstance(redacted, HttpReply) and isinstance(request, HttpRequest)
        if kind == "model" and _hides_nothing(request, redacted, redactor):
            redacted = replace(redacted, chunks=reply.chunks)
        trunk.append(Exchange(index, kind, request, redacted, started=index * STEP))
    return tuple(trunk)


def _hides_nothing(request: HttpRequest, redacted: HttpReply, redactor: Redactor) -> bool:
    """A model may put a plain word of its prompt in a `password` argument, and its tool needs the word."""
    words = {word for _, _, word in redactor.restore(redacted.body.decode("latin-1"))}
    if not words or redacted.body.count(b"__SECRET_") != len(PLACEHOLDER.findall(repr(redacted.body))):
        return False
    prompt = set(re.findall(r"\w+", repr(request.body)))
    return words <= prompt


def _http(trunk: Iterable[Exchange]) -> Iterator[tuple[HttpRequest, HttpReply]]:
    for exchange in trunk:
        assert isinstance(exchange.request, HttpRequest) and isinstance(exchange.reply, HttpReply)
        yield exchange.request, exchange.reply


def _priced(head: Header, trunk: Sequence[Exchange]) -> Header:
    """vcrpy pins no prices, so they are the table's for the day of the recording."""
    meter = Meter({}, {}, lambda usage, url: look_up(usage, url, head.recorded_at))
    models: list[str | None] = []
    for request, reply in _http(trunk):
        if dialect := recognise(request):
            reading = dialect.read(request, reply)
            meter.cost(request, reply, "complete", reading)
            models += [usage.model for usage in usages(reading)]
    table = table_version() if models else None
    return replace(head, models=_distinct(models), prices=meter.used, price_table=table)


def _date(reply: HttpReply) -> datetime | None:
    from email.utils import parsedate_to_datetime

    with suppress(ValueError, OverflowError):
        when = parsedate_to_datetime(header(reply.headers, "date") or "")
        return when.astimezone(UTC) if when.tzinfo else when.replace(tzinfo=UTC)
    created = _CREATED.search(reply.body)
    return datetime.fromtimestamp(int(created[1]), UTC) if created else None


def _distinct(values: Iterable[str | None]) -> tuple[str, ...]:
    return tuple(sorted(set(filter(None, values))))
