"""What the trunk says of the clean run, put in today's values for the checks."""

from dataclasses import replace

from harness.core.cassette import Cassette, Outcome
from harness.core.events import Baseline, CleanEffect
from harness.core.exchange import Exchange
from harness.core.journal import Journal, took_effect
from harness.engine import turns
from harness.engine.matching.matcher import Matcher
from harness.engine.model_calls import reading_of
from harness.engine.threads import whole_conversation
from harness.engine.tool_registry import Toolbox


def baseline(at: float, cassette: Cassette, matcher: Matcher, toolbox: Toolbox, journal: Journal) -> Baseline:
    trunk = [one for one in matcher.exchanges if one.index < len(cassette.trunk)]
    effects = []
    for one in trunk:
        if toolbox.change(one.kind, one.request):
            change = toolbox.change(one.kind, matcher.exchange_today(replace(one, reply=None)).request)
            assert change is not None
            effects.append(CleanEffect(one.index, change, took_effect(one.reply, one.ending), one.overlaps))
    outcome = cassette.outcome
    if "empty_results" not in cassette.derived and any(entry.disrupted for entry in journal.entries):
        cassette.derived["empty_results"] = _empty_results(trunk)
    return Baseline(
        at,
        outcome.status if outcome else None,
        outcome and matcher.json_today(outcome.output),
        tuple(effects),
        cassette.derived.get("empty_results", ()),
        len(cassette.trunk),
    )


def own_baseline(at: float, journal: Journal, outcome: Outcome) -> Baseline:
    """A recording is the clean run."""
    effects = (
        CleanEffect(one.index, one.call.change, one.applied, one.answer.overlaps)
        for one in journal.effects
        if one.call.change and one.answer
    )
    return Baseline(at, outcome.status, outcome.output, tuple(effects), exchanges=len(journal.entries))


def _empty_results(trunk: list[Exchange]) -> tuple[str, ...]:
    names: set[str] = set()
    covered: set[tuple[str, str]] = set()
    # The last request of a conversation holds all its results, so the earlier ones need no reading.
    for exchange in reversed([one for one in trunk if one.kind == "model"]):
        reading = reading_of(exchange)
        if reading and any(call.id and (call.id, call.name) in covered for call in reading.tool_calls):
            continue
        for call, result in turns.steps(whole_conversation(exchange, trunk).entries):
            covered.add((call.id, call.name))
            names.update([call.name] if result and turns.is_empty(result.content) else [])
    return tuple(sorted(names))
