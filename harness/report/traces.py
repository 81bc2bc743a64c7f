"""A journal or a cassette in one form, so that either can be read, compared and viewed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from re import Pattern

from harness.core.cassette import Cassette
from harness.core.events import Answered, Attempted, Delivered, Ended, Started
from harness.core.exchange import Json
from harness.core.journal import Entry, Journal, total
from harness.core.prices import Price
from harness.core.watch import Footprint, footprint
from harness.engine.toolbox import Toolbox
from harness.report import listing
from harness.store import cassettes, journals
from harness.store.drafts import is_draft
from harness.store.lines import shown
from harness.store.runs import state_of


@dataclass(frozen=True)
class Trace:
    name: str
    journal: Journal
    listed: listing.Listing
    status: str
    """A run's status, or else `running`, `draft`, `branch`, or `unknown` where no outcome is stored."""
    reason: str
    cassette: Cassette | None = None
    """Set if it was read from one. A cassette does not say which of its functions are effects."""

    @property
    def costs(self) -> list[Decimal | None]:
        return [row.cost for row in self.listed.rows]

    @property
    def spend(self) -> Decimal | None:
        return total(self.costs)

    @property
    def footprint(self) -> Footprint | None:
        """What it left changed. None if nothing was watched."""
        if self.cassette is None:
            return footprint(self.journal.events)
        return self.cassette.outcome.footprint if self.cassette.outcome else None

    @property
    def output(self) -> Json:
        return self.journal.ended.output if self.journal.ended else None


def load(
    path: Path,
    prices: Mapping[str, Price],
    toolbox: Toolbox | None = None,
    redact: Sequence[str | Pattern[str]] = (),
) -> Trace:
    if not journals.is_journal(path):
        draft = is_draft(path)
        cassette = cassettes.load(path, draft=draft, redact=redact)
        return of_cassette(cassette, prices, toolbox, name=shown(path), draft=draft)
    # Asked first: a run that ends while its journal is being read must not look as if it had died.
    state = state_of(path)
    trace = of_journal(journals.load(path))
    return trace if trace.journal.ended else replace(trace, status=state.status, reason=state.reason)


def of_journal(journal: Journal) -> Trace:
    ended = journal.ended
    status, reason = (ended.status, ended.reason) if ended else ("running", "it has not ended")
    return Trace(journal.started.run_id, journal, listing.of_journal(journal), status, reason)


def of_cassette(
    cassette: Cassette,
    prices: Mapping[str, Price],
    toolbox: Toolbox | None = None,
    *,
    name: str = "cassette",
    draft: bool = False,
) -> Trace:
    header, outcome = cassette.header, cassette.outcome
    listed = listing.of_cassette(cassette, prices, draft=draft)
    journal = Journal(Started(name, header.task, name, "record", header.recorded_at, {}, 0))
    toolbox = toolbox or Toolbox()
    # Not through `apply`: a draft's numbers have gaps, and a branch's do not begin at 0.
    for row in listed.rows:
        one, end = row.exchange, row.exchange.started + row.exchange.duration
        change = toolbox.change(one.kind, one.request) if one.parent is None else None
        call = Attempted(one.started, one.index, one.kind, one.request, one.parent, change)
        answer = Answered(end, one.index, one.reply, one.ending, "recorded", one.duration, one.detail)
        answer = replace(answer, reading=row.reading, cost=row.cost, overlaps=one.overlaps)
        journal.entries.append(Entry(call, answer=answer, delivery=Delivered(end, one.index, one.ending)))
    journal.effects = [entry for entry in journal.entries if entry.call.change]
    if outcome:
        last = max((entry.ended or 0.0 for entry in journal.entries), default=0.0)
        journal.ended = Ended(last, outcome.status, "as recorded", outcome.output)
        return Trace(name, journal, listed, outcome.status, "as recorded", cassette)
    if draft:
        return Trace(name, journal, listed, "draft", listed.facts["draft"], cassette)
    return Trace(name, journal, listed, "unknown", "the file stores no outcome", cassette)


def branches_of(trace: Trace, prices: Mapping[str, Price], toolbox: Toolbox | None = None) -> list[Trace]:
    found = []
    for branch in trace.cassette.branches if trace.cassette else ():
        assert trace.cassette is not None
        header = replace(trace.cassette.header, recorded_at=branch.recorded_at)
        name = f"{trace.name}, after {branch.scenario}"
        alone = of_cassette(Cassette(header, branch.exchanges), prices, toolbox, name=name)
        found.append(replace(alone, status="branch", reason=f"what followed {branch.scenario}"))
    return found
