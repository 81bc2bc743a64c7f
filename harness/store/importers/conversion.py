"""Turns a trace into a cassette that is redacted and priced."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime

from harness.core import limits
from harness.core.cassette import Cassette, Header
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json
from harness.core.fast_json import dumps
from harness.core.trace import Trace, TraceOrigin
from harness.core.version import __version__
from harness.dialects.traced.exchanges import to_exchanges
from harness.engine.secrets.redaction import Redactor, highest_number
from harness.engine.secrets.scrubber import Scrubber
from harness.store.imported_prices import with_prices
from harness.store.vcrpy.reading import NO_SCRATCH, Secrets

_UNDATED = "The trace holds no date, so the time of recording is when it was imported."


def to_cassette(trace: Trace, redact: Secrets = ()) -> Cassette:
    """Return a trace as a cassette. `redact` lists secrets in addition to those found automatically."""
    exchanges, origin = to_exchanges(trace.steps), asdict(trace.origin)
    # A trace that was exported from a cassette has placeholders already.
    redactor = Redactor(dict(os.environ), redact, _highest_secret(exchanges, origin) + 1)
    scrubber = Scrubber(redactor, NO_SCRATCH)
    learned = None
    # A secret may appear before the place that identifies it as one, so redact again after finding any.
    while learned != redactor.learned:
        learned = redactor.learned
        trunk = tuple(_redacted(exchanges, scrubber))
        fields = scrubber.json(origin | {"turns": list(trace.origin.turns)})
    header = Header(
        trace.started_at or datetime.now(UTC),
        __version__,
        f"trace {fields['id']}",
        "trace",
        secret_variables=tuple(sorted(redactor.variables)),
        note=None if trace.started_at else _UNDATED,
        trace=TraceOrigin(**fields | {"turns": tuple(fields["turns"])}),
    )
    return Cassette(with_prices(header, trunk), trunk, None, _highest_secret(trunk, fields))


def _highest_secret(exchanges: Sequence[Exchange], origin: Json) -> int:
    """Return the highest number in any placeholder. Raise `PastLimit` for values too deep to store."""
    parts = [origin]
    entries: dict[int, Json] = {}
    for exchange in exchanges:
        request, reply = exchange.request, exchange.reply
        if isinstance(request, FunctionRequest):
            parts.append(request.arguments)
        else:
            parts.append(request.body | {"history": None})
            entries.update((id(entry), entry) for entry in request.body.get("history", ()))
        if isinstance(reply, FunctionReply):
            parts.append([reply.value, reply.error and reply.error.message])
        elif reply:
            parts.append(reply.body.decode(errors="replace"))
    parts += entries.values()
    if limits.is_deeper(parts, limits.STORED_NESTING):
        raise limits.too_deep("a value", limits.STORED_NESTING)
    return highest_number(dumps(parts).decode())


def _redacted(exchanges: Sequence[Exchange], scrubber: Scrubber) -> Iterator[Exchange]:
    earlier: list[Json] = []
    earlier_redacted: list[Json] = []
    for exchange in exchanges:
        request = exchange.request
        if isinstance(request, FunctionRequest):
            request = FunctionRequest(scrubber.text(request.name), scrubber.json(request.arguments))
        else:
            # A history usually repeats the one before it, and only what it adds needs to be searched.
            history = request.body.get("history", [])
            kept = len(earlier) if history[: len(earlier)] == earlier else 0
            body = scrubber.json(request.body | {"history": history[kept:]} if kept else request.body)
            if kept:
                body = body | {"history": earlier_redacted + body["history"]}
            earlier, earlier_redacted = history, body.get("history", [])
            request = replace(request, url=scrubber.text(request.url), body=body)
        yield replace(
            exchange,
            request=request,
            reply=exchange.reply and scrubber.reply(exchange.reply),
            detail=exchange.detail and scrubber.text(exchange.detail),
        )
