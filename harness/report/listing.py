"""A cassette or a journal, exchange by exchange, as `harness show` prints it."""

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
from harness.dialects.counting import counted_model
from harness.engine.matching.misses import describe_call
from harness.engine.meter import Meter
from harness.report.numbers import as_float, figure
from harness.store.price_table import look_up

_COUNTS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")


@dataclass(frozen=True)
class _Row:
    exchange: Exchange
    reading: Reading | None
    cost: Decimal | None
    unanswered: bool = False
    counted_elsewhere: bool = False


@dataclass(frozen=True)
class Listing:
    rows: list[_Row]
    facts: dict[str, Json]
    branches: dict[str, "Listing"] = field(default_factory=dict)
    """By scenario. They are no part of the totals."""

    def as_json(self) -> dict[str, Json]:
        exchanges = [_as_json(row) for row in self.rows]
        billed = [
            usage
            for row, one in zip(self.rows, exchanges, strict=True)
            if row.reading
            and not row.counted_elsewhere
            and took_effect(row.exchange.reply, row.exchange.ending)
            for usage in (one, *one["sub_calls"])
        ]
        totals = {
            "exchanges": len(exchanges),
            "model_calls": sum(one["kind"] == "model" for one in exchanges),
            **{name: _sum(name, [usage[name] for usage in billed]) for name in _COUNTS},
            "cost_usd": as_float(total(row.cost for row in self.rows)),
        }
        listed = {**self.facts, "exchanges": exchanges, "totals": totals}
        if "draft" not in self.facts:  # A journal or a branch.
            return listed
        fork = self.facts["fork"]
        return listed | {
            "draft": self.facts["draft"] is not None,
            "fork": fork and {"of": fork.of, "at": fork.at, "changes": fork.changes, "made_up": fork.made_up},
            "branches": [branch.as_json() for branch in self.branches.values()],
        }

    def as_text(self) -> str:
        from tabulate import tabulate

        facts = [f"{name.replace('_', ' ')}: {_fact(value)}" for name, value in self.facts.items() if value]
        headers = ["#", "kind", "call", "result", "in", "out", "cost"]
        aligned = ("right", "left", "left", "left", "right", "right", "right") if self.rows else None
        table = tabulate(list(map(_cells, self.rows)), headers, disable_numparse=True, colalign=aligned)
        totals = self.as_json()["totals"]
        used = " and ".join(f"{figure(totals[f'{side}_tokens'])} {side}" for side in ("input", "output"))
        spend = dollars(total(row.cost for row in self.rows))
        lines = [*facts, "", table, "", f"{count(len(self.rows), 'exchange')}, {used} tokens, {spend}"]
        if self.branches:
            rows = [_branch_cells(scenario, branch.rows) for scenario, branch in self.branches.items()]
            lines += ["", tabulate(rows, ["branch after", "steps", "cost"], disable_numparse=True)]
        return "\n".join(lines)


def of_cassette(cassette: Cassette, prices: Mapping[str, Price], *, draft: bool = False) -> Listing:
    header, outcome = cassette.header, cassette.outcome
    # Prices are pinned when a recording ends, so a draft has only the table to go by.
    table = (lambda usage, url: look_up(usage, url, header.recorded_at)) if draft else None
    meter = Meter(prices, header.prices, table)
    facts = {
        "draft": "its recording is going on, or did not succeed" if draft else None,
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
    branches = {
        one.scenario: Listing(
            _billed_once([_priced(exchange, meter) for exchange in one.exchanges]),
            {"scenario": one.scenario, "prefix": one.prefix, "recorded_at": one.recorded_at.isoformat()},
        )
        for one in cassette.branches
    }
    return Listing(_billed_once([_priced(exchange, meter) for exchange in cassette.trunk]), facts, branches)


def _fork(fork: Forked) -> str:
    made_up = [f"made up: step {', '.join(map(str, fork.made_up))}"] if fork.made_up else []
    return "; ".join([f"of {fork.of} at step {fork.at}", *made_up, *fork.changes])


def of_journal(journal: Journal) -> Listing:
    started, ended = journal.started, journal.ended
    facts = {
        "run_id": started.run_id,
        "task": started.task,
        "cassette": started.cassette,
        "mode": started.mode,
        "started_at": started.started_at.isoformat(),
        "attempts": len(journal.attempts),
        "status": ended and ended.status,
        "reason": ended.reason if ended else "the journal has no end: the run is going on, or was killed",
        "evidence": journal.evidence,
        "problems": [problem.message for problem in journal.problems],
        "output": ended and plain(ended.output),
    }
    return Listing(_billed_once([_journalled(entry, journal) for entry in journal.entries]), facts)


def _billed_once(rows: list[_Row]) -> list[_Row]:
    free = counted_elsewhere([row.reading for row in rows])
    return [
        replace(row, cost=Decimal(0), counted_elsewhere=True) if at in free else row
        for at, row in enumerate(rows)
    ]


def _journalled(entry: Entry, journal: Journal) -> _Row:
    if entry.answer:
        return _Row(entry.as_exchange(), entry.reading, entry.cost)
    exchange = Exchange(entry.index, entry.kind, entry.request, None, parent=entry.parent)
    was_refused = journal.ended or any(problem.index == entry.index for problem in journal.problems)
    if was_refused or entry.kind != "model":
        return _Row(exchange, None, Decimal(0), unanswered=True)
    return _Row(exchange, Reading(), None, unanswered=True)  # In flight, so it may well have been billed.


def _priced(exchange: Exchange, meter: Meter) -> _Row:
    request, reply = exchange.request, exchange.reply
    if not isinstance(request, HttpRequest) or isinstance(reply, FunctionReply):
        return _Row(exchange, None, Decimal(0))
    dialect = recognise(request)
    if dialect is None:
        return _Row(exchange, None, Decimal(0))
    reading = dialect.read(request, reply)
    return _Row(exchange, reading, meter.cost(request, reply, exchange.ending, reading))


def _as_json(row: _Row) -> dict[str, Json]:
    exchange, reading = row.exchange, row.reading or Reading()
    counted = (
        isinstance(exchange.request, HttpRequest) and not row.reading and counted_model(exchange.request)
    )
    return {
        "index": exchange.index,
        "kind": exchange.kind,
        "target": target_of(exchange.kind, exchange.request),
        "parent": exchange.parent,
        "ending": None if row.unanswered else exchange.ending,
        "http_status": exchange.reply.status if isinstance(exchange.reply, HttpReply) else None,
        **_usage(Usage(counted) if counted else reading.usage),
        "tool_calls": [call.name for call in reading.tool_calls],
        "sub_calls": [_usage(usage) for usage in reading.sub_calls],
        "cost_usd": as_float(row.cost),
    }


def _usage(usage: Usage) -> dict[str, Json]:
    return {"model": usage.model, **{name: getattr(usage, name) for name in _COUNTS}}


def _sum(name: str, counts: list[int | None]) -> int | None:
    """Many hosts say nothing of a cache that they did not use, so one report is enough for those."""
    known = [number for number in counts if number is not None]
    is_known = len(known) == len(counts) or (name.startswith("cache") and bool(known))
    return sum(known) if is_known else None


def _cells(row: _Row) -> list[str]:
    exchange, reading = row.exchange, row.reading
    call = (
        clip(reading.usage.model or "?", 60) if reading else clip(describe_call("http", exchange.request), 60)
    )
    inside = "" if exchange.parent is None else f"(in {exchange.parent}) "
    usage = reading.usage if reading else None
    figures = (
        [figure(usage.input_tokens), figure(usage.output_tokens), dollars(row.cost)] if usage else [""] * 3
    )
    return [str(exchange.index), exchange.kind, inside + call, clip(" ".join(_result(row)), 60), *figures]


def _branch_cells(scenario: str, rows: list[_Row]) -> list[str]:
    ends = dict.fromkeys(str(row.exchange.index) for row in (*rows[:1], *rows[-1:]))
    return [clip(scenario), "-".join(ends), dollars(total(row.cost for row in rows))]


def _result(row: _Row) -> Iterable[str]:
    reply, reading = row.exchange.reply, row.reading
    if row.unanswered:
        yield "no answer"
    elif row.exchange.ending != "complete":
        yield f"[{row.exchange.ending}]"
    if isinstance(reply, McpReply):
        yield clip(summary(reply), 60)
    elif isinstance(reply, FunctionReply):
        value = plain(reply.value if reply.items is None else list(reply.items))
        yield f"raised {reply.error.type.rpartition(':')[2]}" if reply.error else brief(value, 60)
    elif reading and reading.tool_calls:
        yield "calls " + ", ".join(call.name for call in reading.tool_calls)
    elif reading and reading.text:
        yield brief(reading.text, 60)
    elif reply is not None:
        yield f"{reply.status}, {count(len(reply.body), 'byte')}"


def _fact(value: Json) -> str:
    if isinstance(value, Forked):
        value = _fork(value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ", ".join(value)
    return clip(value, 300) if isinstance(value, str) else brief(value, 300)
