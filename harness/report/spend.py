"""Build the spend table: each eval's calls and tokens, what it would cost live, and what was billed."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, TypedDict

from harness.checks.budget import calls_to, tokens
from harness.core.journal import Journal, rework, total
from harness.core.text import clip, count, dollars
from harness.core.trace import SYSTEM_PROMPT
from harness.report.numbers import as_decimal, as_float, format_count

_MAX_DRIFT_LINES = 3


class Summary(TypedDict):
    """The totals of one run, in plain values that an xdist worker can send to the main process."""

    run_id: str
    model_calls: int
    tool_calls: int
    tokens: int | None
    spend_usd: float | None
    billed_usd: float | None
    attempts: int
    rework_usd: float | None
    evidence: str
    uncompared: list[str]
    drift: list[str]


def summarise(journal: Journal) -> Summary:
    """Return the totals of one run."""
    # A call that the harness refused never reached a model or a tool, so it is not counted.
    calls = [entry for entry in calls_to(journal, None) if entry.answer or entry.struck]
    models = [entry for entry in calls if entry.kind == "model"]
    used = [tokens(entry) for entry in models]
    return Summary(
        run_id=journal.started.run_id,
        model_calls=len(models),
        tool_calls=len(calls) - len(models),
        tokens=None if None in used or journal.unread_hosts else sum(sum(pair) for pair in used if pair),
        spend_usd=as_float(journal.spend),
        billed_usd=as_float(journal.billed),
        attempts=len(journal.attempts),
        rework_usd=as_float(rework(journal)),
        evidence=journal.evidence,
        uncompared=list(journal.uncompared),
        drift=[
            f"step {entry.index} {entry.answer.drift}"
            for entry in journal.entries
            if entry.answer and entry.answer.drift
        ],
    )


def usage_totals(runs: Sequence[Summary]) -> dict[str, Any]:
    """Add up the calls, tokens and spend of several runs. An unknown total is None."""
    used = [run["tokens"] for run in runs]
    return {
        "model_calls": sum(run["model_calls"] for run in runs),
        "tool_calls": sum(run["tool_calls"] for run in runs),
        "tokens": None if None in used else sum(filter(None, used)),
        "spend_usd": as_float(_sum_money(run["spend_usd"] for run in runs)),
        "billed_usd": as_float(_sum_money(run["billed_usd"] for run in runs)),
    }


def evidence_of(runs: Sequence[Summary]) -> str:
    """List the distinct kinds of evidence that the runs rest on."""
    return ", ".join(dict.fromkeys(run["evidence"] for run in runs))


def table(evals: dict[str, list[Summary]]) -> list[str]:
    """Return the lines of the spend table: one row for each eval, and then the totals."""
    from tabulate import tabulate

    rows = [[clip(name, 90), *_cells(runs), evidence_of(runs)] for name, runs in evals.items()]
    headers = ["eval", "model calls", "tool calls", "tokens", "would-be spend", "billed", "evidence"]
    if any(run["attempts"] > 1 for runs in evals.values() for run in runs):
        headers.insert(5, "of it rework")
        for row, runs in zip(rows, evals.values(), strict=True):
            row.insert(5, _rework_cell(runs))
    alignment = ("left", *["right"] * (len(headers) - 2), "left")
    lines = tabulate(rows, headers, disable_numparse=True, colalign=alignment).splitlines()
    every_run = [run for runs in evals.values() for run in runs]
    return [*lines, totals_line(every_run), *uncompared_lines(every_run)]


def uncompared_lines(runs: Sequence[Summary]) -> list[str]:
    """Name the fields that the traces behind these runs do not hold."""
    names = sorted({clip(name, 60) for run in runs for name in run["uncompared"]})
    if not names:
        return []
    lines = [f"Not compared, because the trace does not hold them: {', '.join(names)}"]
    if {"history", "hidden values", SYSTEM_PROMPT}.intersection(names):
        lines.append(
            "Warning: the trace lacks some or all of the prompts, so an edit to them still passes. Import a "
            "trace that keeps them, or store today's with pytest --harness-update or harness replay --update."
        )
    return lines


def totals_line(runs: Sequence[Summary]) -> str:
    """Summarise the calls, tokens and spend of several runs on one line."""
    sums, (used, spend, billed) = usage_totals(runs), _cells(runs)[2:]
    models, tools = sums["model_calls"], sums["tool_calls"]
    if repeated := _rework_cell(runs):
        spend += f" ({repeated} of it rework)"
    return (
        f"{count(models, 'model call')}, {count(tools, 'tool call')}, {used} tokens: "
        f"would-be spend {spend}, billed {billed}"
    )


def drift_lines(runs: Sequence[Summary]) -> list[str]:
    """Describe the first few steps whose requests drifted from the recording."""
    drift = [line for run in runs for line in run["drift"]]
    lines = drift[:_MAX_DRIFT_LINES]
    if len(drift) > _MAX_DRIFT_LINES:
        lines.append(f"and in {count(len(drift) - _MAX_DRIFT_LINES, 'more step')}")
    return lines


def _cells(runs: Sequence[Summary]) -> list[str]:
    sums = usage_totals(runs)
    counts = [format_count(sums[name]) for name in ("model_calls", "tool_calls", "tokens")]
    return [*counts, *(dollars(as_decimal(sums[name])) for name in ("spend_usd", "billed_usd"))]


def _rework_cell(runs: Sequence[Summary]) -> str:
    if any(run["attempts"] > 1 for run in runs):
        return dollars(_sum_money(run["rework_usd"] for run in runs))
    return ""


def _sum_money(amounts: Iterable[float | None]) -> Decimal | None:
    return total(map(as_decimal, amounts))
