"""Builds the `Baseline` event: the summary of the clean run that the checks compare a run with."""

from dataclasses import replace

from harness.core.cassette import Cassette, Outcome
from harness.core.events import Baseline, CleanEffect
from harness.core.exchange import Exchange
from harness.core.journal import Journal, took_effect
from harness.engine import turns
from harness.engine.matching.matcher import Matcher
from harness.engine.model_calls import reading_of, whole_conversation
from harness.engine.recovery.clean_results import hosted_reads, withheld_results
from harness.engine.tool_registry import ToolRegistry


def baseline(
    at: float, cassette: Cassette, matcher: Matcher, tool_registry: ToolRegistry, journal: Journal
) -> Baseline:
    """Return the baseline from a cassette's trunk, with the current run's volatile values."""
    trunk = [exchange for exchange in matcher.exchanges if exchange.index < len(cassette.trunk)]
    effects = []
    for exchange in trunk:
        if tool_registry.change(exchange.kind, exchange.request):
            request = matcher.exchange_today(replace(exchange, reply=None)).request
            change = tool_registry.change(exchange.kind, request)
            assert change is not None
            applied = took_effect(exchange.reply, exchange.ending)
            effects.append(CleanEffect(exchange.index, change, applied, exchange.overlaps))
    outcome = cassette.outcome
    if "empty_results" not in cassette.derived and any(entry.disrupted for entry in journal.entries):
        cassette.derived["empty_results"] = _tools_with_empty_results(trunk)
    return Baseline(
        at,
        outcome.status if outcome else None,
        outcome and matcher.json_today(outcome.output),
        tuple(effects),
        cassette.derived.get("empty_results", ()),
        len(cassette.trunk),
        withheld=withheld_results(trunk, journal),
        hosted_reads=hosted_reads(tool_registry, journal),
    )


def own_baseline(at: float, journal: Journal, outcome: Outcome) -> Baseline:
    """Return the baseline for a recording, which is itself the clean run."""
    effects = (
        CleanEffect(entry.index, entry.call.change, entry.applied, entry.answer.overlaps)
        for entry in journal.effects
        if entry.call.change and entry.answer
    )
    return Baseline(at, outcome.status, outcome.output, tuple(effects), exchanges=len(journal.entries))


def _tools_with_empty_results(trunk: list[Exchange]) -> tuple[str, ...]:
    """Return the names of the tools that gave the model an empty result even in the clean run."""
    names: set[str] = set()
    covered: set[tuple[str, str]] = set()
    # The last request of a conversation holds all its results, so the earlier requests can be skipped.
    for exchange in reversed(trunk):
        if exchange.kind != "model":
            continue
        reading = reading_of(exchange)
        if reading and any(call.id and (call.id, call.name) in covered for call in reading.tool_calls):
            continue
        for call, result in turns.steps(whole_conversation(exchange, trunk).entries):
            covered.add((call.id, call.name))
            if result and turns.is_empty(result.content):
                names.add(call.name)
    return tuple(sorted(names))
