"""Compare several forks, and the runs that they were forked from, in one table."""

import os
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path

from harness.core.exchange import Json
from harness.core.plain import plain
from harness.core.text import brief, clip, dollars
from harness.report import traces
from harness.report.numbers import format_count
from harness.report.spend import summarise
from harness.report.traces import Trace

# Each column's heading and alignment.
_COLUMNS = {
    "run": "left",
    "at": "right",
    "changes": "left",
    "status": "left",
    "model + tool calls": "right",
    "tokens": "right",
    "spend": "right",
    "billed": "right",
    "saved": "right",
    "output": "left",
}


def fork_table(*forks: str | os.PathLike[str]) -> str:
    """Return a text table that compares forks by their changes, status, calls, tokens, spend and output.

    Each argument is a value that `Replay.fork` returned, or the path of a cassette. Pass the original
    cassette too, to see the forks next to the run that they came from.
    """
    return as_text([traces.load(Path(fork), {}) for fork in forks])


def as_json(runs: Sequence[Trace]) -> dict[str, Json]:
    """Return the table as a JSON object, with one item under `forks` for each run."""
    rows = [
        {name: float(value) if isinstance(value, Decimal) else value for name, value in _row(run).items()}
        for run in runs
    ]
    return {"forks": rows}


def as_text(runs: Sequence[Trace]) -> str:
    """Return the table as text, with one row for each run."""
    from tabulate import tabulate

    rows = [_cells(_row(run)) for run in runs]
    alignment = tuple(_COLUMNS.values()) if rows else None
    return tabulate(rows, list(_COLUMNS), disable_numparse=True, colalign=alignment)


def _cells(row: dict[str, Json]) -> list[str]:
    changes = clip("; ".join(row["changes"]), 50)
    step = billed = saved = ""
    if row["at"] is not None:  # The run is a fork.
        changes = changes or "none"
        step, billed, saved = str(row["at"]), dollars(row["billed_usd"]), dollars(row["saved_usd"])
    if row["draft"]:
        status, output = f"{row['status']} (draft)", ""
    else:
        status, output = row["status"], brief(row["output"], 50)
    return [
        clip(row["name"], 40),
        step,
        changes,
        status,
        f"{row['model_calls']} + {row['tool_calls']}",
        format_count(row["tokens"]),
        dollars(row["spend_usd"]),
        billed,
        saved,
        output,
    ]


def _row(run: Trace) -> dict[str, Json]:
    fork = run.cassette.header.fork if run.cassette else None
    summary, is_draft = summarise(run.journal), run.status == "draft"
    status = run.status
    if fork and fork.status:
        status = fork.status
    elif is_draft:
        status = "unfinished"
    return {
        "name": Path(run.name).name.removesuffix(".jsonl"),
        "of": fork and fork.of,
        "at": fork and fork.at,
        "changes": list(fork.changes) if fork else [],
        "status": status,
        "draft": is_draft,
        "model_calls": summary["model_calls"],
        "tool_calls": summary["tool_calls"],
        "tokens": summary["tokens"],
        "spend_usd": run.spend,
        "billed_usd": fork and fork.billed,
        "saved_usd": fork and fork.saved,
        "output": plain(run.output),
    }
