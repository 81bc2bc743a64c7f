"""Recording what follows a fault, and keeping it when the trunk is recorded again."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.cassette import Branch, Cassette
from harness.core.errors import FileError
from harness.core.events import Answered, OffRecording
from harness.core.exchange import Exchange, HttpReply
from harness.core.fault import Fault, scenario_id
from harness.core.journal import Entry, Journal, total
from harness.core.text import count, dollars
from harness.engine import answering
from harness.engine.matching.keys import Keyer
from harness.engine.matching.matcher import Matcher, Sent
from harness.engine.matching.volatile import Rules
from harness.engine.meter import Meter
from harness.engine.readings import reading_of
from harness.engine.recovery.source import Recovering
from harness.engine.toolbox import Toolbox
from harness.runner.scenarios.targets import Targets
from harness.runner.vcrpy_tools import with_tool_results
from harness.store import cassettes
from harness.store.drafts import recording_lock

if TYPE_CHECKING:
    from harness.runner.session import Session


def save_branch(session: "Session") -> None:
    """All that this run has paid for so far goes into the cassette."""
    plan, journal, parts, matcher = session.plan, session.journal, session.pipeline.parts, session.matcher
    assert isinstance(parts.source, Recovering) and matcher is not None and plan.cassette is not None
    applied = parts.source.in_branch
    entries: dict[int, Entry] = {}
    cut_off = _cut_off(journal)
    for entry in journal.entries:
        belongs = entry.index in applied or entry.parent in entries
        if belongs and _is_evidence(entry) and entry.index not in cut_off:
            entries[entry.index] = entry
    if not any(entry.evidence == "live" for entry in entries.values()):
        return
    trunk = len(plan.cassette.trunk)
    used = [one.recorded for one in journal.entries[: max(entries)] if one.recorded is not None]
    branch = Branch(
        scenario_id(plan.faults),
        max((index + 1 for index in used if index < trunk), default=0),
        plan.now,
        tuple(matcher.exchange_as_recorded(entry.as_exchange()) for entry in entries.values()),
        tuple(applied.get(index, ()) for index in entries),
    )
    with recording_lock(plan.path):
        cassette = with_tool_results(cassettes.load(plan.path), plan.declared, plan.options)
        names = {*cassette.header.secret_variables, *parts.scrubber.redactor.variables}
        prices = {**parts.meter.used, **cassette.header.prices}
        header = replace(cassette.header, prices=prices, secret_variables=tuple(sorted(names)))
        others = [one for one in cassette.branches if one.scenario != branch.scenario]
        branches = sorted([*others, branch], key=lambda one: one.scenario)
        cassettes.save(plan.path, replace(cassette, header=header).with_branches(branches))


def why_not_recorded(journal: Journal) -> str | None:
    cause = unanswered(journal)
    return (
        cause and f"The branch is not recorded: {cause}. Check the key and the server, and record it again."
    )


def unanswered(journal: Journal) -> str | None:
    live = [entry for entry in journal.model_calls if entry.evidence == "live"]
    answered = {entry.call.digest for entry in live if _is_evidence(entry)}
    for entry in live:
        if entry.answer and entry.call.digest not in answered:
            reply = entry.reply
            cause = f"HTTP {reply.status}" if isinstance(reply, HttpReply) else entry.answer.detail
            return f"the model did not answer step {entry.index} ({cause or entry.ending})"
    return None


def _cut_off(journal: Journal) -> set[int]:
    """The calls that the harness or the user interrupted, and that were never seen to their end."""
    cut_off: set[int] = set()
    has_left = False
    for event in journal.events:
        has_left |= isinstance(event, OffRecording)
        if isinstance(event, Answered) and event.ending != "complete":
            is_interrupted = (event.detail or "").startswith(("KeyboardInterrupt", "RunEnded"))
            if has_left or is_interrupted:
                cut_off.add(event.index)
    return cut_off


def _is_evidence(entry: Entry) -> bool:
    """A provider's bad day says nothing of what its model would answer."""
    if entry.answer is None or (entry.struck and entry.ending == "unreachable"):
        return False
    if entry.ending == "complete" and entry.answer.detail:  # A function that cannot be replayed.
        return False
    status = entry.reply.status if isinstance(entry.reply, HttpReply) else 500
    is_bad_day = (
        entry.ending not in ("complete", "abandoned") or status >= 500 or status in (401, 403, 408, 429)
    )
    return entry.kind != "model" or not is_bad_day


def surviving(path: Path, trunk: Sequence[Exchange], rules: Rules, toolbox: Toolbox) -> list[Branch]:
    """The old cassette's branches whose prefix the new trunk still has, in the new trunk's values."""
    old = None
    with suppress(OSError, FileError):
        old = cassettes.load(path) if b'"branch"' in path.read_bytes() else None
    if old is None:
        return []
    keyer = Keyer(rules, toolbox)
    matcher = Matcher(old, rules, toolbox, keyer)
    matchable = {one.index for one in matcher.exchanges}
    same = 0
    for new, was in zip(trunk, old.trunk, strict=False):
        if was.index in matchable:
            sent = Sent(new.kind, new.request, keyer.key(new.kind, new.request), new.started)
            if matcher.take(sent) is not was or _gist(matcher.exchange_today(was)) != _gist(new):
                break
        same += 1
    kept = (branch for branch in old.branches if branch.prefix <= same)
    return [replace(one, exchanges=tuple(map(matcher.exchange_today, one.exchanges))) for one in kept]


def _gist(exchange: Exchange) -> object:
    if reading := reading_of(exchange):
        return reading.text, [(call.name, call.arguments) for call in reading.tool_calls]
    reply = exchange.reply
    return (reply.status, reply.body) if isinstance(reply, HttpReply) else reply


def estimate(
    cassette: Cassette,
    scenarios: Iterable[Sequence[Fault]],
    targets: Targets,
    meter: Meter,
    ceiling: Decimal | None,
) -> str:
    """Each branch is taken to cost what the trunk does from its first fault on, and one turn more."""
    costs = [answering.cost_of(one, meter) for one in cassette.trunk]
    dearest = max((cost or Decimal(0) for cost in costs), default=Decimal(0))
    each = []
    for faults in scenarios:
        if faults and cassette.branch(scenario_id(faults)) is None:
            first = min(
                index for one in faults for index in targets.selected(one.target)[one.nth - 1 :] or [0]
            )
            each.append(total([*costs[first + 1 :], dearest]))
    limit = (
        "There is no ceiling: `max_spend` sets one."
        if ceiling is None
        else f"The ceiling is {dollars(ceiling)}."
    )
    return f"Recording up to {count(len(each), 'branch')}, at an estimated {dollars(total(each))}. {limit}"
