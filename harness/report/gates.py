"""Regression gates: compare a run with its cassette at a git ref, and check the age of a cassette."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import TypedDict

from harness.checks.budget import calls_to
from harness.checks.output import targets_found
from harness.checks.regression import Figures, Gate, gates
from harness.core.cassette import Cassette, Header
from harness.core.journal import Journal
from harness.core.plain import plain
from harness.core.text import count
from harness.report import traces
from harness.runner.options import Options
from harness.runner.spec import Search
from harness.store.lines import display_path
from harness.taps.functions import describe

_SECONDS_PER_DAY = 86400


class Comparison(TypedDict):
    """The result of comparing a run with its baseline."""

    cassette: str
    ref: str
    gates: list[Gate]
    """The result of each gate. The list is empty if the cassette does not exist at the ref."""
    note: str
    """Why something was not compared, or an empty string."""


def compare(
    path: Path,
    ref: str,
    old: Cassette | None,
    new: Cassette | None,
    journal: Journal,
    searches: Sequence[Search],
    options: Options,
) -> Comparison:
    """Compare a run's spend, calls and found targets with those of `old`, the cassette at `ref`."""
    if old is None:
        return Comparison(
            cassette=display_path(path), ref=ref, gates=[], note=f"new since {ref}, so not compared"
        )
    # Price the baseline at today's rates, so that a price change does not look like a change in the agent.
    pinned_prices = new.header.prices if new else {}
    baseline = traces.from_cassette(old, {**pinned_prices, **options.prices})
    found_before, note = _targets_found(old, searches)
    found_now = list(dict.fromkeys(target for search in searches for target in search.found))
    results = gates(
        Figures(baseline.spend, len(calls_to(baseline.journal, None)), found_before),
        Figures(journal.spend, len(calls_to(journal, None)), found_now),
        options.tolerance,
    )
    return Comparison(cassette=display_path(path), ref=ref, gates=results, note=note)


def regression_message(comparison: Comparison) -> str | None:
    """Return a message that lists the failed gates, or None if no gate failed."""
    lines = [f"  {gate['message']}" for gate in comparison["gates"] if gate["verdict"] == "fail"]
    if not lines:
        return None
    heading = f"{comparison['cassette']} is worse than at {comparison['ref']}:"
    return "\n".join([heading, *lines, "If that is intended, raise `tolerance`."])


def comparison_line(comparison: Comparison) -> str:
    """Summarise every gate on one line, with its value before and after."""
    parts = []
    for gate in comparison["gates"]:
        part = f"{gate['name']} {gate['before']}"
        if gate["after"] != gate["before"]:
            part += f" to {gate['after']}"
        if gate["verdict"] == "fail":
            part += " (FAILS)"
        parts.append(part)
    if comparison["note"]:
        parts.append(comparison["note"])
    return ", ".join(parts)


def too_old(path: Path, header: Header, max_age: float | None) -> str | None:
    """Return a warning if the cassette was recorded more than `max_age` days ago, and None otherwise."""
    days = (datetime.now(UTC) - header.recorded_at.astimezone(UTC)).total_seconds() / _SECONDS_PER_DAY
    if max_age is None or days <= max_age:
        return None
    return (
        f"{display_path(path)} was recorded {count(int(days), 'day')} ago, past the `max_age` of "
        f"{max_age:g}. "
        "The model may answer differently by now: record it again, or run trials."
    )


def _targets_found(old: Cassette, searches: Sequence[Search]) -> tuple[list[str] | None, str]:
    """Return the targets in the baseline's output, or None and a note on why they cannot be known."""
    if not searches:
        return None, ""
    if old.outcome is None:
        return None, "targets not compared: no outcome is stored there"
    output, found = plain(old.outcome.output), []
    for search in searches:
        value = output
        if search.of is not None:
            try:
                value = plain(describe(search.of(SimpleNamespace(output=output))))
            except Exception:
                return None, "targets not compared: `of` needs more than the stored output"
        found += targets_found(value, search.targets)
    return list(dict.fromkeys(found)), ""
