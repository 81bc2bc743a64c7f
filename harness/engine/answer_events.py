"""Turns what came of a call into its journal event, with its cost."""

from dataclasses import replace
from decimal import Decimal

from harness.core.events import Answered, Evidence, Struck
from harness.core.exchange import Exchange, HttpReply, HttpRequest
from harness.core.journal import Entry
from harness.core.usage import Reading
from harness.engine.meter import Meter
from harness.engine.model_calls import read, reading_of
from harness.engine.recovery.injector import Strike
from harness.engine.sources import Found


def answered(
    at: float,
    entry: Entry,
    exchange: Exchange,
    evidence: Evidence,
    recorded: Exchange | None,
    meter: Meter,
    reading: Reading | None = None,
) -> Answered:
    reading = reading or read(entry.kind, entry.request, exchange.reply)
    return Answered(
        at,
        entry.index,
        exchange.reply,
        exchange.ending,
        evidence,
        exchange.duration,
        exchange.detail,
        recorded=None if recorded is None else recorded.index,
        recorded_at=None if recorded is None else recorded.started,
        reading=reading,
        cost=cost_of(exchange, meter, reading) if reading else Decimal(0),
        overlaps=exchange.overlaps,
    )


def cost_of(exchange: Exchange, meter: Meter, reading: Reading | None = None) -> Decimal | None:
    reading = reading or reading_of(exchange)
    if reading is None:
        return Decimal(0)
    assert isinstance(exchange.request, HttpRequest) and isinstance(exchange.reply, HttpReply | None)
    return meter.cost(exchange.request, exchange.reply, exchange.ending, reading)


def served(at: float, entry: Entry, found: Found, strike: Strike | None, meter: Meter) -> Answered:
    answer = answered(at, entry, found.exchange, found.evidence, found.recorded, meter)
    if found.instead_of is not None:
        cost = cost_of(found.instead_of, meter)
        answer = replace(
            answer, cost=cost, estimated=True, asks_again=found.asks_again, gave_up=found.gave_up
        )
    if found.drift:
        answer = replace(answer, drift=found.drift)
    if strike is None:
        return answer
    if not strike.armed.arrives:
        return _not_arrived(answer, entry, strike)
    return replace(answer, estimated=entry.kind == "model")


def turned_away(at: float, entry: Entry, recorded: Exchange | None, strike: Strike, meter: Meter) -> Answered:
    """For a call that a fault stops before anyone has been asked for its reply."""
    silence = Exchange(-1, entry.kind, entry.request, None, "stalled")
    return _not_arrived(answered(at, entry, recorded or silence, "recorded", recorded, meter), entry, strike)


def struck(at: float, entry: Entry, strike: Strike) -> Struck:
    armed, delivery = strike
    fault = armed.fault
    is_true = (delivery.reply, delivery.ending) == (entry.reply, entry.ending)
    if is_true or not armed.kind.spoils:
        early = (fault.name, fault.argument) == ("stop", "before") and entry.evidence != "live"
        return Struck(at, entry.index, str(fault), fault.name, False, early=early)
    reading = read(entry.kind, entry.request, delivery.reply)
    return Struck(at, entry.index, str(fault), fault.name, True, delivery.reply, delivery.ending, reading)


def _not_arrived(answer: Answered, entry: Entry, strike: Strike) -> Answered:
    """A provider may well bill for a call that timed out, but not for one that it refused."""
    reply = strike.delivery.reply
    is_billed = entry.kind == "model" and not (isinstance(reply, HttpReply) and reply.status >= 400)
    is_billed = is_billed and strike.armed.fault.name != "crash"  # It was never sent.
    known = answer.reading
    # A fetch that fails leaves the stored reply as it was, so the next one is not billed again.
    stored = known.stored if known and known.stored and known.stored.fetched else None
    return replace(
        answer,
        reply=None,
        ending="unreachable",
        duration=0.0,
        detail=None,
        overlaps=0,
        reading=known and (Reading(known.usage, known.sub_calls, stored=stored) if is_billed else Reading()),
        cost=answer.cost if is_billed else Decimal(0),
        estimated=is_billed,
        asks_again=False,
        gave_up=False,
    )
