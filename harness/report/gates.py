"""A run against the cassette of a git ref, and a cassette against the calendar."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import TypedDict

from harness.checks.budget import calls_to
from harness.checks.output import hits
from harness.checks.regression import Figures, Gate, gates
from harness.core.cassette import Cassette, Header
from harness.core.journal import Journal
from harness.core.plain import plain
from harness.core.text import count
from harness.report import traces
from harness.runner.options import Options
from harness.runner.spec import Search
from harness.store.lines import shown
from harness.taps.functions import describe


class Comparison(TypedDict):
    cassette: str
    ref: str
    gates: list[Gate]
    """Empty if the ref has no such cassette."""
    note: str


def compare(
    path: Path,
    ref: str,
    old: Cassette | None,
    new: Cassette | None,
    journal: Journal,
    sought: Sequence[Search],
    options: Options,
) -> Comparison:
    if old is None:
        return Comparison(cassette=shown(path), ref=ref, gates=[], note=f"new since {ref}, so not compared")
    # At today's rates, or a change in the price table would pass for one in the agent.
    before = traces.of_cassette(old, {**(new.header.prices if new else {}), **options.prices})
    was, note = _found_in(old, sought)
    now = list(dict.fromkeys(target for one in sought for target in one.found))
    found = gates(
        Figures(before.spend, len(calls_to(before.journal, None)), was),
        Figures(journal.spend, len(calls_to(journal, None)), now),
        options.tolerance,
    )
    return Comparison(cassette=shown(path), ref=ref, gates=found, note=note)


def complaint(comparison: Comparison) -> str | None:
    lines = [f"  {gate['message']}" for gate in comparison["gates"] if gate["verdict"] == "fail"]
    if not lines:
        return None
    a, b = comparison["cassette"], comparison["ref"]
    return "\n".join([f"{a} is worse than at {b}:", *lines, "If that is meant, raise `tolerance`."])


def line(comparison: Comparison) -> str:
    parts = [
        f"{gate['name']} {gate['before']}"
        + (f" to {gate['after']}" if gate["after"] != gate["before"] else "")
        + " (FAILS)" * (gate["verdict"] == "fail")
        for gate in comparison["gates"]
    ]
    return ", ".join(filter(None, [*parts, comparison["note"]]))


def too_old(path: Path, header: Header, max_age: float | None) -> str | None:
    days = (datetime.now(UTC) - header.recorded_at.astimezone(UTC)).total_seconds() / 86400
    if max_age is None or days <= max_age:
        return None
    return (
        f"{shown(path)} was recorded {count(int(days), 'day')} ago, past the `max_age` of {max_age:g}. "
        "The model may answer otherwise by now: record it again, or run trials."
    )


def _found_in(old: Cassette, sought: Sequence[Search]) -> tuple[list[str] | None, str]:
    if not sought:
        return None, ""
    if old.outcome is None:
        return None, "targets not compared: no outcome is stored there"
    output, found = plain(old.outcome.output), []
    for one in sought:
        try:
            value = output if one.of is None else plain(describe(one.of(SimpleNamespace(output=output))))
        except Exception:
            return None, "targets not compared: `of` needs more than the stored output"
        found += hits(value, one.targets)
    return list(dict.fromkeys(found)), ""
