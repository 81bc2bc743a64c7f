"""Builds the journal events that say how a call was answered, what it cost and which fault affected it."""

from dataclasses import replace
from decimal import Decimal
from typing import TYPE_CHECKING

from harness.core.events import Answered, Evidence, Struck
from harness.core.exchange import Exchange, HttpReply, HttpRequest
from harness.core.journal import Entry, took_effect
from harness.core.usage import Reading
from harness.dialects.providers import may_be_billed
from harness.dialects.traced.exchanges import is_traced
from harness.engine.meter import Meter
from harness.engine.model_calls import read, reading_of

if TYPE_CHECKING:
    from harness.engine.recovery.injector import Injection
    from harness.engine.sources import Found


def cost_of(
    exchange: Exchange, meter: Meter, reading: Reading | None = None, *, is_live: bool = False
) -> Decimal | None:
    """Return an exchange's cost in USD, or None if it is unknown.

    A tool call is free, unless it is a request to a model provider that may be billed.
    """
    reading = reading or reading_of(exchange)
    if reading is None:
        is_billed = isinstance(exchange.request, HttpRequest) and may_be_billed(exchange.request)
        return None if is_billed and took_effect(exchange.reply, exchange.ending) else Decimal(0)
    assert isinstance(exchange.request, HttpRequest) and isinstance(exchange.reply, HttpReply | None)
    return meter.cost(exchange.request, exchange.reply, exchange.ending, reading, is_live=is_live)


def for_exchange(
    at: float,
    entry: Entry,
    exchange: Exchange,
    evidence: Evidence,
    recorded: Exchange | None,
    meter: Meter,
    reading: Reading | None = None,
) -> Answered:
    """Return the event for a call that got the reply in `exchange`.

    `recorded` is the cassette's exchange that the call matched, if any. Pass `reading` if the reply has
    already been parsed.
    """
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
        cost=cost_of(exchange, meter, reading, is_live=evidence == "live"),
        overlaps=exchange.overlaps,
        reach=exchange.reach,
    )


def for_replayed_call(
    at: float, entry: Entry, found: "Found", injection: "Injection | None", meter: Meter
) -> Answered:
    """Return the event for a call that a source answered without making the real call."""
    answer = for_exchange(at, entry, found.exchange, found.evidence, found.recorded, meter)
    if found.instead_of is not None:
        cost = cost_of(found.instead_of, meter)
        answer = replace(
            answer, cost=cost, estimated=True, asks_again=found.asks_again, gave_up=found.gave_up
        )
    if found.uncompared:
        answer = replace(answer, uncompared=found.uncompared)
    if found.drift:
        answer = replace(answer, drift=found.drift)
    elif found.exchange.stale and found.evidence == "recorded":
        answer = replace(answer, evidence="stale", drift=found.exchange.stale)
    if injection is None:
        return answer
    if not injection.armed.arrives:
        return _as_unreachable(answer, entry, injection)
    return replace(answer, estimated=entry.kind == "model")


def for_blocked_call(
    at: float, entry: Entry, recorded: Exchange | None, injection: "Injection", meter: Meter
) -> Answered:
    """Return the event for a call that a fault stopped before any reply was available."""
    exchange = recorded or Exchange(-1, entry.kind, entry.request, None, "stalled")
    answer = for_exchange(
        at, entry, exchange, "trace" if is_traced(exchange.request) else "recorded", recorded, meter
    )
    return _as_unreachable(answer, entry, injection)


def for_fault(at: float, entry: Entry, injection: "Injection") -> Struck:
    """Return the event that says a fault fired on this call, and what the agent receives."""
    armed, delivery = injection
    fault = armed.fault
    is_unchanged = (delivery.reply, delivery.ending) == (entry.reply, entry.ending)
    spoils = armed.kind.spoils
    if is_unchanged or (not spoils and delivery.reply in (None, entry.reply)):
        early = (fault.name, fault.argument) == ("stop", "before") and entry.evidence != "live"
        return Struck(at, entry.index, str(fault), fault.name, False, early=early)
    reading = read(entry.kind, entry.request, delivery.reply)
    return Struck(at, entry.index, str(fault), fault.name, spoils, delivery.reply, delivery.ending, reading)


def _as_unreachable(answer: Answered, entry: Entry, injection: "Injection") -> Answered:
    """Turn an answer into that of a call which a fault kept from reaching the server."""
    # A provider may bill for a call that timed out, but not for one that it refused or that was never sent.
    reply = injection.delivery.reply
    was_refused = isinstance(reply, HttpReply) and (
        reply.status >= 400 or injection.armed.fault.argument == "context_overflow"
    )
    was_sent = injection.armed.fault.name != "crash"
    is_billed = entry.kind == "model" and was_sent and not was_refused
    reading = answer.reading
    if reading is not None and is_billed:
        # A failed fetch leaves the provider's stored reply as it was, so the next fetch is not billed again.
        stored = reading.stored if reading.stored and reading.stored.fetched else None
        reading = Reading(reading.usage, reading.sub_calls, stored=stored)
    elif reading is not None:
        reading = Reading()
    return replace(
        answer,
        reply=None,
        ending="unreachable",
        duration=0.0,
        detail=None,
        overlaps=0,
        reach=None,
        reading=reading,
        cost=answer.cost if is_billed else Decimal(0),
        estimated=is_billed,
        asks_again=False,
        gave_up=False,
    )
