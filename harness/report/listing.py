"""List the exchanges of a cassette or a journal with their tokens and costs, for `harness show`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal

from harness.core.cassette import Cassette, Forked
from harness.core.exchange import Exchange, FunctionReply, HttpReply, HttpRequest, Json
from harness.core.journal import Entry, Journal, took_effect, total
from harness.core.mcp import McpReply, summary
from harness.core.plain import plain
from harness.core.prices import Price
from harness.core.text import brief, clip, count, dollars
from harness.core.tools import target_of
from harness.core.usage import Reading, Usage, counted_elsewhere
from harness.dialects import recognise
from harness.dialects.free_requests import counted_model
from harness.engine.answer_events import cost_of
from harness.engine.meter import Meter
from harness.report.numbers import as_float, format_count
from harness.store.price_table import look_up

_TOKEN_FIELDS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")


@dataclass(frozen=True)
class _Row:
    exchange: Exchange
    reading: Reading | None
    cost: Decimal | None
    unanswered: bool = False
    denied: bool = False
    counted_elsewhere: bool = False
    """Whether another exchange reports the same usage, so that this row is left out of the totals."""


@dataclass(frozen=True)
class Listing:
    """The exchanges of a run, each with its cost, and general facts about the run."""

    rows: list[_Row]
    facts: dict[str, Json]
    branches: dict[str, "Listing"] = field(default_factory=dict)
    """A cassette's branches, by scenario. They are not included in the totals."""
    has_unread_traffic: bool = False
    """Whether the run may have made model calls that are not among the rows."""

    @property
    def spend(self) -> Decimal | None:
        """The total cost, or None if any part of it is unknown."""
        return None if self.has_unread_traffic else total(row.cost for row in self.rows)

    def as_json(self) -> dict[str, Json]:
        """Return the facts, the exchanges and their totals as a JSON object."""
        exchanges = [_row_as_json(row) for row in self.rows]
        billed = []
        for row, exchange in zip(self.rows, exchanges, strict=True):
            if (
                row.reading
                and not row.counted_elsewhere
                and took_effect(row.exchange.reply, row.exchange.ending)
            ):
                billed += [exchange, *exchange["sub_calls"]]
        totals = {
            "exchanges": len(exchanges),
            "model_calls": sum(exchange["kind"] == "model" for exchange in exchanges),
            **{name: _sum_tokens(name, [usage[name] for usage in billed]) for name in _TOKEN_FIELDS},
            "cost_usd": as_float(self.spend),
        }
        result = {**self.facts, "exchanges": exchanges, "totals": totals}
        if "draft" not in self.facts:  # This lists a journal or a branch, not a whole cassette.
            return result
        fork = self.facts["fork"]
        return result | {
            "draft": self.facts["draft"] is not None,
            "fork": fork and {"of": fork.of, "at": fork.at, "changes": fork.changes, "made_up": fork.made_up},
            "branches": [branch.as_json() for branch in self.branches.values()],
        }

    def as_text(self) -> str:
        """Return the facts, a table of the exchanges and their totals as text."""
        from tabulate import tabulate

        facts = [
            f"{name.replace('_', ' ')}: {_format_fact(value)}" for name, value in self.facts.items() if value
        ]
        headers = ["#", "kind", "call", "result", "in", "out", "cost"]
        alignment = ("right", "left", "left", "left", "right", "right", "right") if self.rows else None
        table = tabulate(list(map(_cells, self.rows)), headers, disable_numparse=True, colalign=alignment)
        totals = self.as_json()["totals"]
        used = (
            f"{format_count(totals['input_tokens'])} input and {format_count(totals['output_tokens'])} output"
        )
        spend = dollars(self.spend)
        lines = [*facts, "", table, "", f"{count(len(self.rows), 'exchange')}, {used} tokens, {spend}"]
        if self.branches:
            rows = [_branch_cells(scenario, branch.rows) for scenario, branch in self.branches.items()]
            lines += ["", tabulate(rows, ["branch after", "steps", "cost"], disable_numparse=True)]
        return "\n".join(lines)


def from_cassette(cassette: Cassette, prices: Mapping[str, Price], *, draft: bool = False) -> Listing:
    """List a cassette and its branches. Costs come from `prices` and the prices pinned in its header."""
    header, outcome = cassette.header, cassette.outcome
    # Prices are pinned when a recording ends, so a draft has to look them up in the price table.
    table = (lambda usage, url: look_up(usage, url, header.recorded_at)) if draft else None
    meter = Meter(prices, header.prices, table)
    facts = {
        "draft": "its recording is still running, or did not succeed" if draft else None,
        "task": header.task,
        "recorded_at": header.recorded_at.isoformat(),
        "harness": header.harness,
        "commit": header.commit,
        "clients": list(header.clients),
        "models": list(header.models),
        "note": header.note,
        "fork": header.fork,
        "status": outcome and outcome.status,
        "output": outcome and plain(outcome.output),
    }

    def priced_rows(exchanges: Iterable[Exchange]) -> list[_Row]:
        return _without_double_billing([_exchange_row(exchange, meter) for exchange in exchanges])

    branches = {
        branch.scenario: Listing(
            priced_rows(branch.exchanges),
            {
                "scenario": branch.scenario,
                "prefix": branch.prefix,
                "recorded_at": branch.recorded_at.isoformat(),
            },
        )
        for branch in cassette.branches
    }
    return Listing(priced_rows(cassette.trunk), facts, branches)


def from_journal(journal: Journal) -> Listing:
    """List a journal, with the costs that were logged during the run."""
    started, ended = journal.started, journal.ended
    facts = {
        "run_id": started.run_id,
        "task": started.task,
        "cassette": started.cassette,
        "mode": started.mode,
        "started_at": started.started_at.isoformat(),
        "attempts": len(journal.attempts),
        "status": ended and ended.status,
        "reason": ended.reason if ended else "the journal has no end: the run is in progress, or was killed",
        "evidence": journal.evidence,
        "uncompared": list(journal.uncompared),
        "problems": [problem.message for problem in journal.problems],
        "output": ended and plain(ended.output),
    }
    rows = _without_double_billing([_entry_row(entry, journal) for entry in journal.entries])
    return Listing(rows, facts, has_unread_traffic=bool(journal.unread_hosts))


def _without_double_billing(rows: list[_Row]) -> list[_Row]:
    """Set the cost to zero in each row whose usage another row also reports."""
    duplicates = counted_elsewhere([row.reading for row in rows])
    return [
        replace(row, cost=Decimal(0), counted_elsewhere=True) if position in duplicates else row
        for position, row in enumerate(rows)
    ]


def _entry_row(entry: Entry, journal: Journal) -> _Row:
    if entry.answer:
        return _Row(entry.as_exchange(), entry.reading, entry.cost, denied=entry.denied)
    exchange = Exchange(entry.index, entry.kind, entry.request, None, parent=entry.parent)
    was_refused = journal.ended or any(problem.index == entry.index for problem in journal.problems)
    if was_refused or entry.kind != "model":
        return _Row(exchange, None, Decimal(0), unanswered=True)
    # The model call was still in flight and may have been billed, so its cost is unknown.
    return _Row(exchange, Reading(), None, unanswered=True)


def _exchange_row(exchange: Exchange, meter: Meter) -> _Row:
    request, reply = exchange.request, exchange.reply
    if not isinstance(request, HttpRequest) or isinstance(reply, FunctionReply):
        return _Row(exchange, None, Decimal(0))
    dialect = recognise(request)
    if dialect is None:
        return _Row(exchange, None, cost_of(exchange, meter))
    reading = dialect.read(request, reply)
    return _Row(exchange, reading, meter.cost(request, reply, exchange.ending, reading))


def _row_as_json(row: _Row) -> dict[str, Json]:
    exchange, reading = row.exchange, row.reading or Reading()
    usage = reading.usage
    # A request that only counts tokens has no usage, but it still names a model.
    if (
        isinstance(exchange.request, HttpRequest)
        and not row.reading
        and (model := counted_model(exchange.request))
    ):
        usage = Usage(model)
    return {
        "index": exchange.index,
        "kind": exchange.kind,
        "target": target_of(exchange.kind, exchange.request),
        "parent": exchange.parent,
        "ending": None if row.unanswered else exchange.ending,
        "http_status": exchange.reply.status if isinstance(exchange.reply, HttpReply) else None,
        **_usage_as_json(usage),
        "tool_calls": [call.name for call in reading.tool_calls],
        "sub_calls": [_usage_as_json(sub_call) for sub_call in reading.sub_calls],
        "cost_usd": as_float(row.cost),
    }


def _usage_as_json(usage: Usage) -> dict[str, Json]:
    return {"model": usage.model, **{name: getattr(usage, name) for name in _TOKEN_FIELDS}}


def _sum_tokens(name: str, counts: list[int | None]) -> int | None:
    """Add up one token field over all calls, or return None if the total is unknown.

    Many providers omit the cache fields when no cache was used, so for those one known value is enough.
    """
    known = [number for number in counts if number is not None]
    if len(known) == len(counts) or (name.startswith("cache") and known):
        return sum(known)
    return None


def _cells(row: _Row) -> list[str]:
    from harness.engine.matching.misses import describe_call

    exchange = row.exchange
    if row.reading:
        usage = row.reading.usage
        call = clip(usage.model or "?", 60)
        numbers = [format_count(usage.input_tokens), format_count(usage.output_tokens), dollars(row.cost)]
    else:
        call = clip(describe_call("http", exchange.request), 60)
        numbers = ["", "", ""]
    if exchange.parent is not None:
        call = f"(in {exchange.parent}) {call}"
    return [str(exchange.index), exchange.kind, call, clip(" ".join(_result_parts(row)), 60), *numbers]


def _branch_cells(scenario: str, rows: list[_Row]) -> list[str]:
    first_and_last = dict.fromkeys(str(row.exchange.index) for row in (*rows[:1], *rows[-1:]))
    return [clip(scenario), "-".join(first_and_last), dollars(total(row.cost for row in rows))]


def _result_parts(row: _Row) -> Iterable[str]:
    reply, reading = row.exchange.reply, row.reading
    if row.unanswered:
        yield "no answer"
    elif row.denied:
        yield "[denied by policy]"
    elif row.exchange.ending != "complete":
        yield f"[{row.exchange.ending}]"
    if reach := row.exchange.reach:
        if any(access.refused for access in reach.accesses):
            yield "[refused by its sandbox]"
        elif reach.changed_nothing:
            yield "[changed nothing]"
    if changed := sum(len(folder.changes) for folder in row.exchange.files):
        yield f"[changed {count(changed, 'path')}]"
    if isinstance(reply, McpReply):
        yield clip(summary(reply), 60)
    elif isinstance(reply, FunctionReply):
        if reply.error:
            yield f"raised {reply.error.type.rpartition(':')[2]}"
        else:
            yield brief(plain(reply.value if reply.items is None else list(reply.items)), 60)
    elif reading and reading.tool_calls:
        yield "calls " + ", ".join(call.name for call in reading.tool_calls)
    elif reading and reading.text:
        yield brief(reading.text, 60)
    elif reply is not None:
        yield f"{reply.status}, {count(len(reply.body), 'byte')}"


def _format_fact(value: Json) -> str:
    if isinstance(value, Forked):
        value = _describe_fork(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ", ".join(value)
    return clip(value, 300) if isinstance(value, str) else brief(value, 300)


def _describe_fork(fork: Forked) -> str:
    parts = [f"of {fork.of} at step {fork.at}"]
    if fork.made_up:
        parts.append(f"made up: step {', '.join(map(str, fork.made_up))}")
    return "; ".join([*parts, *fork.changes])
