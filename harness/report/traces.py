"""Load a journal or a cassette into a common form, so that either can be shown, compared and viewed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from re import Pattern

from harness.core.cassette import Cassette, Declared
from harness.core.events import Answered, Attempted, Delivered, Ended, Started
from harness.core.exchange import FunctionRequest, Json
from harness.core.journal import Entry, Journal
from harness.core.prices import Price
from harness.core.tools import Tool
from harness.core.watch import Footprint, footprint
from harness.engine.tool_registry import ToolRegistry
from harness.report import listing
from harness.report.listing import Listing
from harness.store import cassettes, journals
from harness.store.drafts import is_draft
from harness.store.lines import display_path
from harness.store.runs import state_of


@dataclass(frozen=True)
class Trace:
    """One run, read from a journal or from a cassette."""

    name: str
    journal: Journal
    listing: Listing
    status: str
    """The run's status, or `running`, `draft` or `branch`, or `unknown` if no outcome is stored."""
    reason: str
    cassette: Cassette | None = None
    """The source cassette, if any. Unlike a journal, it may not say which functions are effects."""

    @property
    def costs(self) -> list[Decimal | None]:
        """The cost of each step, with None where it is unknown."""
        return [row.cost for row in self.listing.rows]

    @property
    def spend(self) -> Decimal | None:
        """The total cost, or None if the cost of any step is unknown."""
        return self.listing.spend

    @property
    def footprint(self) -> Footprint | None:
        """The changes that the run left in watched state, or None if nothing was watched."""
        if self.cassette is None:
            return footprint(self.journal.events)
        return self.cassette.outcome.footprint if self.cassette.outcome else None

    @property
    def output(self) -> Json:
        """The agent's output, or None if the run has not ended."""
        return self.journal.ended.output if self.journal.ended else None


def load(
    path: Path,
    prices: Mapping[str, Price],
    tool_registry: ToolRegistry | None = None,
    redact: Sequence[str | Pattern[str]] = (),
) -> Trace:
    """Read a journal, a cassette or a draft, whichever the file is."""
    if not journals.is_journal(path):
        draft = is_draft(path)
        cassette = cassettes.load(path, draft=draft, redact=redact)
        return from_cassette(cassette, prices, tool_registry, name=display_path(path), draft=draft)
    # Check the state first, so that a run that ends while its journal is being read is not shown as dead.
    state = state_of(path)
    trace = from_journal(journals.load(path))
    if trace.journal.ended:
        return trace
    return replace(trace, status=state.status, reason=state.reason)


def from_journal(journal: Journal) -> Trace:
    """Return the trace of a journal."""
    ended = journal.ended
    status, reason = (ended.status, ended.reason) if ended else ("running", "it has not ended")
    return Trace(journal.started.run_id, journal, listing.from_journal(journal), status, reason)


def from_cassette(
    cassette: Cassette,
    prices: Mapping[str, Price],
    tool_registry: ToolRegistry | None = None,
    *,
    name: str = "cassette",
    draft: bool = False,
) -> Trace:
    """Return the trace of a cassette's trunk, with a journal rebuilt from its exchanges."""
    header, outcome = cassette.header, cassette.outcome
    cassette_listing = listing.from_cassette(cassette, prices, draft=draft)
    journal = Journal(Started(name, header.task, name, "record", header.recorded_at, {}, 0))
    tool_registry = (tool_registry or ToolRegistry()).with_discovered(header.tools or ())
    tool_registry.note_calls_inside_reads(cassette.trunk)
    tool_registry.note_commands(cassette.trunk)
    running: set[int | None] = {None}  # The parents whose calls are made in a replay too.
    # `Journal.apply` cannot be used here: a draft's indexes have gaps, and a branch's do not start at 0.
    for row in cassette_listing.rows:
        exchange = row.exchange
        end = exchange.started + exchange.duration
        request = exchange.request
        change = tool_registry.change(exchange.kind, request) if exchange.parent in running else None
        if (
            exchange.parent in running
            and isinstance(request, FunctionRequest)
            and tool_registry.reruns(request.name)
        ):
            running.add(exchange.index)
        call = Attempted(
            exchange.started, exchange.index, exchange.kind, exchange.request, exchange.parent, change
        )
        answer = Answered(
            end,
            exchange.index,
            exchange.reply,
            exchange.ending,
            "recorded",
            exchange.duration,
            exchange.detail,
            reading=row.reading,
            cost=row.cost,
            overlaps=exchange.overlaps,
            files=exchange.files,
            reach=exchange.reach,
        )
        journal.entries.append(
            Entry(call, answer=answer, delivery=Delivered(end, exchange.index, exchange.ending))
        )
    journal.effects = [entry for entry in journal.entries if entry.call.change]
    if outcome:
        last = max((entry.ended or 0.0 for entry in journal.entries), default=0.0)
        journal.ended = Ended(last, outcome.status, "as recorded", outcome.output)
        return Trace(name, journal, cassette_listing, outcome.status, "as recorded", cassette)
    if draft:
        return Trace(name, journal, cassette_listing, "draft", cassette_listing.facts["draft"], cassette)
    return Trace(name, journal, cassette_listing, "unknown", "the file stores no outcome", cassette)


def branch_traces(
    trace: Trace, prices: Mapping[str, Price], tool_registry: ToolRegistry | None = None
) -> list[Trace]:
    """Return a separate trace for each branch of the cassette that `trace` was read from."""
    if trace.cassette is None:
        return []
    branches = []
    for branch in trace.cassette.branches:
        header = replace(trace.cassette.header, recorded_at=branch.recorded_at)
        name = f"{trace.name}, after {branch.scenario}"
        branch_trace = from_cassette(Cassette(header, branch.exchanges), prices, tool_registry, name=name)
        branches.append(replace(branch_trace, status="branch", reason=f"what followed {branch.scenario}"))
    return branches


def stored_tools(cassette: Cassette) -> list[Tool]:
    """Return the reads and effects that were declared when a cassette was recorded. Format 1 has none."""
    declared = cassette.header.declared or Declared()
    keys = dict(declared.keys)
    effects = (Tool(target, "effect", key=keys.get(target)) for target in declared.effects)
    return [*map(Tool, declared.reads), *effects]
