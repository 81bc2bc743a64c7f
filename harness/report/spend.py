"""The spend table: what each eval used, what it would cost, and what it did cost."""

from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, TypedDict

from harness.checks.budget import calls_to, tokens
from harness.core.journal import Journal, total
from harness.core.rework import rework
from harness.core.text import clip, count, dollars
from harness.report.numbers import as_decimal, as_float, figure

_DRIFTS_SHOWN = 3


class Summary(TypedDict):
    """One run, in plain values that can travel from an xdist worker."""

    run_id: str
    model_calls: int
    tool_calls: int
    tokens: int | None
    spend_usd: float | None
    billed_usd: float | None
    attempts: int
    rework_usd: float | None
    evidence: str
    drift: list[str]


def summarise(journal: Journal) -> Summary:
    # A call that the harness refused never reached a model or a tool.
    calls = [entry for entry in calls_to(journal, None) if entry.answer or entry.struck]
    models = [entry for entry in calls if entry.kind == "model"]
    used = [tokens(entry) for entry in models]
    return Summary(
        run_id=journal.started.run_id,
        model_calls=len(models),
        tool_calls=len(calls) - len(models),
        tokens=None if None in used else sum(sum(pair) for pair in used if pair),
        spend_usd=as_float(journal.spend),
        billed_usd=as_float(journal.billed),
        attempts=len(journal.attempts),
        rework_usd=as_float(rework(journal)),
        evidence=journal.evidence,
        drift=[
            f"step {entry.index} {entry.answer.drift}"
            for entry in journal.entries
            if entry.answer and entry.answer.drift
        ],
    )


def figures(runs: Sequence[Summary]) -> dict[str, Any]:
    """Unknown is None."""
    used = [run["tokens"] for run in runs]
    return {
        "model_calls": sum(run["model_calls"] for run in runs),
        "tool_calls": sum(run["tool_calls"] for run in runs),
        "tokens": None if None in used else sum(filter(None, used)),
        "spend_usd": as_float(_sum(run["spend_usd"] for run in runs)),
        "billed_usd": as_float(_sum(run["billed_usd"] for run in runs)),
    }


def evidence_of(runs: Sequence[Summary]) -> str:
    return ", ".join(dict.fromkeys(run["evidence"] for run in runs))


def table(evals: dict[str, list[Summary]]) -> list[str]:
    from tabulate import tabulate

    rows = [[clip(name, 90), *_cells(runs), evidence_of(runs)] for name, runs in evals.items()]
    headers = ["eval", "model calls", "tool calls", "tokens", "would-be spend", "billed", "evidence"]
    if any(run["attempts"] > 1 for runs in evals.values() for run in runs):
        headers.insert(5, "of it rework")
        for row, runs in zip(rows, evals.values(), strict=True):
            row.insert(5, _rework(runs))
    aligned = ("left", *["right"] * (len(headers) - 2), "left")
    lines = tabulate(rows, headers, disable_numparse=True, colalign=aligned).splitlines()
    return [*lines, one_line([run for runs in evals.values() for run in runs])]


def one_line(runs: Sequence[Summary]) -> str:
    sums, (used, spend, billed) = figures(runs), _cells(runs)[2:]
    models, tools = sums["model_calls"], sums["tool_calls"]
    spend += f" ({again} of it rework)" if (again := _rework(runs)) else ""
    return (
        f"{count(models, 'model call')}, {count(tools, 'tool call')}, {used} tokens: "
        f"would-be spend {spend}, billed {billed}"
    )


def drift_lines(runs: Sequence[Summary]) -> list[str]:
    drift = [line for run in runs for line in run["drift"]]
    more = [f"and in {count(len(drift) - _DRIFTS_SHOWN, 'more step')}"] if len(drift) > _DRIFTS_SHOWN else []
    return [*drift[:_DRIFTS_SHOWN], *more]


def _cells(runs: Sequence[Summary]) -> list[str]:
    sums = figures(runs)
    counts = [figure(sums[name]) for name in ("model_calls", "tool_calls", "tokens")]
    return [*counts, *(dollars(as_decimal(sums[name])) for name in ("spend_usd", "billed_usd"))]


def _rework(runs: Sequence[Summary]) -> str:
    return (
        dollars(_sum(run["rework_usd"] for run in runs)) if any(run["attempts"] > 1 for run in runs) else ""
    )


def _sum(amounts: Iterable[float | None]) -> Decimal | None:
    return total(map(as_decimal, amounts))
