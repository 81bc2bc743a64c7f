"""Several forks, and the runs that they come from, in one table."""

import os
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from harness.core.exchange import Json
from harness.core.plain import plain
from harness.core.text import brief, clip, dollars
from harness.report import traces
from harness.report.numbers import figure
from harness.report.spend import summarise
from harness.report.traces import Trace


def fork_table(*forks: str | os.PathLike[str]) -> str:
    """Each is what `Replay.fork` returned, or the path of a cassette."""
    return as_text([traces.load(Path(one), {}) for one in forks])


def as_json(runs: Sequence[Trace]) -> dict[str, Json]:
    rows = [
        {name: float(one) if isinstance(one, Decimal) else one for name, one in _row(run).items()}
        for run in runs
    ]
    return {"forks": rows}


def as_text(runs: Sequence[Trace]) -> str:
    from tabulate import tabulate

    rows = []
    for row in map(_row, runs):
        is_fork = row["at"] is not None
        rows.append(
            [
                clip(row["name"], 40),
                str(row["at"]) if is_fork else "",
                clip("; ".join(row["changes"]), 50) or "none" * is_fork,
                row["status"] + " (draft)" * row["draft"],
                f"{row['model_calls']} + {row['tool_calls']}",
                figure(row["tokens"]),
                dollars(row["spend_usd"]),
                *(dollars(row[name]) if is_fork else "" for name in ("billed_usd", "saved_usd")),
                "" if row["draft"] else brief(row["output"], 50),
            ]
        )
    headers = [
        "run",
        "at",
        "changes",
        "status",
        "model + tool calls",
        "tokens",
        "spend",
        "billed",
        "saved",
        "output",
    ]
    aligned = ("left", "right", "left", "left", *["right"] * 5, "left") if rows else None
    return tabulate(rows, headers, disable_numparse=True, colalign=aligned)


def _row(run: Trace) -> dict[str, Json]:
    fork = run.cassette.header.fork if run.cassette else None
    figures, is_draft = summarise(run.journal), run.status == "draft"
    return {
        "name": Path(run.name).name.removesuffix(".jsonl"),
        "of": fork and fork.of,
        "at": fork and fork.at,
        "changes": list(fork.changes) if fork else [],
        "status": (fork and fork.status) or ("unfinished" if is_draft else run.status),
        "draft": is_draft,
        "model_calls": figures["model_calls"],
        "tool_calls": figures["tool_calls"],
        "tokens": figures["tokens"],
        "spend_usd": run.spend,
        "billed_usd": fork and fork.billed,
        "saved_usd": fork and fork.saved,
        "output": plain(run.output),
    }
