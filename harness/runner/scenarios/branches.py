"""Branches: recordings of what follows a fault, which are stored in the cassette beside its trunk."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.cassette import Branch, Cassette
from harness.core.errors import FileError
from harness.core.events import Answered, Event, OffRecording, UnreadTraffic
from harness.core.exchange import Exchange, HttpReply
from harness.core.fault import Fault, scenario_id
from harness.core.journal import Entry, Journal, total
from harness.core.lazy import dataclass, lazy_regex
from harness.core.text import count, dollars
from harness.engine import answer_events
from harness.engine.matching.keys import KeyBuilder
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.matching.volatile import Rules
from harness.engine.meter import Meter
from harness.engine.model_calls import reading_of
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.tool_registry import ToolRegistry
from harness.runner.frontend import SpendBudget
from harness.runner.scenarios.targets import Targets
from harness.store import cassettes
from harness.store.drafts import recording_lock
from harness.taps.inside.scope import OUTSIDE, entered

if TYPE_CHECKING:
    from harness.engine.recovery.source import RecoverySource

_TRANSIENT_STATUSES = (401, 403, 408, 429)
# The provider no longer holds what the request continues, which says nothing about the agent or the model.
_UNKNOWN_HISTORY = lazy_regex(r"(response|conversation|interaction|item)\b.{0,200} not found", re.IGNORECASE)


@dataclass(kw_only=True)
class BranchWriter:
    """Saves a scenario's branch after each live answer, so that nothing which was paid for is lost."""

    path: Path
    scenario: str
    recorded_at: datetime
    trunk_length: int
    reload: Callable[[], Cassette]
    """Returns the cassette as it is on disk now, since other scenarios add their branches too."""
    source: "RecoverySource"
    matcher: Matcher
    meter: Meter
    scrubber: Scrubber
    budget: SpendBudget

    def add(self, event: Event, journal: Journal, *, is_behind: bool) -> None:
        is_paid = False
        if isinstance(event, UnreadTraffic):
            self.budget.add(None)
        if isinstance(event, Answered) and event.evidence == "live":
            self.budget.add(event.cost)
            is_paid = True
        if is_paid or is_behind:
            with entered(OUTSIDE):
                self._save(journal)

    def secrets_removed(self, journal: Journal) -> None:
        self._save(journal)

    def _save(self, journal: Journal) -> None:
        branch = self._branch(journal)
        if branch is None:
            return
        with recording_lock(self.path):
            cassette = self.reload()
            names = {*cassette.header.secret_variables, *self.scrubber.redactor.variables}
            prices = {**self.meter.used, **cassette.header.prices}
            header = replace(cassette.header, prices=prices, secret_variables=tuple(sorted(names)))
            others = [other for other in cassette.branches if other.scenario != branch.scenario]
            branches = sorted([*others, branch], key=lambda stored: stored.scenario)
            cassettes.save(self.path, replace(cassette, header=header).with_branches(branches))

    def _branch(self, journal: Journal) -> Branch | None:
        applied_effects, interrupted = self.source.in_branch, _interrupted_calls(journal)
        entries: dict[int, Entry] = {}
        for entry in journal.entries:
            belongs = entry.index in applied_effects or entry.parent in entries
            if belongs and _is_worth_storing(entry) and entry.index not in interrupted:
                entries[entry.index] = entry
        if not any(entry.evidence == "live" for entry in entries.values()):
            return None
        served = [entry.recorded for entry in journal.entries[: max(entries)] if entry.recorded is not None]
        return Branch(
            self.scenario,
            max((index + 1 for index in served if index < self.trunk_length), default=0),
            self.recorded_at,
            tuple(self.matcher.exchange_as_recorded(entry.as_exchange()) for entry in entries.values()),
            tuple(applied_effects.get(index, ()) for index in entries),
        )


def unanswered_model_call(journal: Journal) -> str | None:
    """Describe the first live model call that got no usable answer, even on a retry."""
    live = [entry for entry in journal.model_calls if entry.evidence == "live"]
    answered = {entry.call.digest for entry in live if _is_worth_storing(entry)}
    for entry in live:
        if entry.answer and entry.call.digest not in answered:
            reply = entry.reply
            cause = f"HTTP {reply.status}" if isinstance(reply, HttpReply) else entry.answer.detail
            return f"the model did not answer step {entry.index} ({cause or entry.ending})"
    return None


def _interrupted_calls(journal: Journal) -> set[int]:
    """Return the calls that the harness or the user interrupted, and whose real ending is unknown."""
    interrupted: set[int] = set()
    has_left_recording = False
    for event in journal.events:
        has_left_recording |= isinstance(event, OffRecording)
        if isinstance(event, Answered) and event.ending != "complete":
            was_stopped = (event.detail or "").startswith(("KeyboardInterrupt", "RunEnded"))
            if has_left_recording or was_stopped:
                interrupted.add(event.index)
    return interrupted


def _is_worth_storing(entry: Entry) -> bool:
    """Return whether the call has a real answer. A provider's outage says nothing about its model."""
    if entry.answer is None or (entry.struck and entry.ending == "unreachable"):
        return False
    if entry.ending == "complete" and entry.answer.detail:  # A function whose result cannot be replayed.
        return False
    if entry.kind != "model":
        return True
    if entry.reading and _UNKNOWN_HISTORY.search(entry.reading.error or ""):
        return False
    status = entry.reply.status if isinstance(entry.reply, HttpReply) else 500
    return entry.ending in ("complete", "abandoned") and status < 500 and status not in _TRANSIENT_STATUSES


def surviving_branches(
    path: Path, trunk: Sequence[Exchange], rules: Rules, tool_registry: ToolRegistry
) -> list[Branch]:
    """Return the old cassette's branches whose prefix the new trunk still has, in the new trunk's values."""
    old = None
    with suppress(OSError, FileError):
        if b'"branch"' in path.read_bytes():
            old = cassettes.load(path)
    if old is None:
        return []
    key_builder = KeyBuilder(rules, tool_registry)
    matcher = Matcher(old, rules, tool_registry, key_builder)
    matchable = {exchange.index for exchange in matcher.exchanges}
    common_prefix = 0
    for new_step, old_step in zip(trunk, old.trunk, strict=False):
        if old_step.index in matchable:
            key = key_builder.key(new_step.kind, new_step.request)
            sent = SentRequest(new_step.kind, new_step.request, key, new_step.started)
            if matcher.take(sent) is not old_step:
                break
            if _answer_content(matcher.exchange_today(old_step)) != _answer_content(new_step):
                break
        common_prefix += 1
    return [
        replace(branch, exchanges=tuple(map(matcher.exchange_today, branch.exchanges)))
        for branch in old.branches
        if branch.prefix <= common_prefix
    ]


def _answer_content(exchange: Exchange) -> object:
    """Return what an answer says, without its ids and timings."""
    if reading := reading_of(exchange):
        return reading.text, [(call.name, call.arguments) for call in reading.tool_calls]
    reply = exchange.reply
    return (reply.status, reply.body) if isinstance(reply, HttpReply) else reply


def estimate_branches(
    cassette: Cassette,
    scenarios: Iterable[Sequence[Fault]],
    targets: Targets,
    meter: Meter,
    max_spend: Decimal | None,
) -> str:
    """Say what the missing branches would cost: each as much as the trunk after its fault, plus one turn."""
    costs = [answer_events.cost_of(exchange, meter) for exchange in cassette.trunk]
    most_expensive = max((cost or Decimal(0) for cost in costs), default=Decimal(0))
    estimates = []
    for faults in scenarios:
        if faults and cassette.branch(scenario_id(faults)) is None:
            first = min(
                index for fault in faults for index in targets.selected(fault.target)[fault.nth - 1 :] or [0]
            )
            estimates.append(total([*costs[first + 1 :], most_expensive]))
    limit = "There is no ceiling: `max_spend` sets one."
    if max_spend is not None:
        limit = f"The ceiling is {dollars(max_spend)}."
    cost = dollars(total(estimates))
    return f"Recording up to {count(len(estimates), 'branch')}, at an estimated {cost}. {limit}"
