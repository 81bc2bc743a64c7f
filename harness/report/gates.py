"""Regression gates: compare a run with its cassette at a git ref, and check the age of a cassette."""

import shlex
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import TypedDict

from harness.checks.budget import calls_to
from harness.checks.output import targets_found
from harness.checks.regression import Figures, Gate, effects_gate, gates
from harness.core.cassette import Cassette, Header
from harness.core.journal import Journal
from harness.core.plain import plain
from harness.core.prices import price_key
from harness.core.text import count
from harness.core.tools import Tool
from harness.core.usage import usages
from harness.report import traces
from harness.report.effect_changes import RecordingPair
from harness.runner.options import Options
from harness.runner.spec import Search
from harness.store import accepted_effects
from harness.store.lines import display_path
from harness.taps.functions import describe

_SECONDS_PER_DAY = 86400
_MAX_EFFECTS_SHOWN = 10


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
    tools: Sequence[Tool] = (),
    made: Cassette | None = None,
) -> Comparison:
    """Compare a run's spend, calls, found targets and effects with those of `old`, the cassette at `ref`.

    `new` is the cassette that the run followed. `made` is the one that it recorded, if it recorded one.
    """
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
        Figures(
            baseline.spend,
            len(calls_to(baseline.journal, None)),
            found_before,
            _billed_units(baseline.journal),
        ),
        Figures(journal.spend, len(calls_to(journal, None)), found_now, _billed_units(journal)),
        options.tolerance,
    )
    if current := made or (new and _as_sent(new, journal)):
        effects, is_accepted = _compare_effects(path, old, current, options, tools)
        results.append(effects)
        if is_accepted:
            note = ", ".join(filter(None, [note, "the change of effects is accepted"]))
        elif effects["verdict"] == "fail":
            effects["message"] += f"\n  {_how_to_accept(path, ref, is_stored=current is new)}"
    return Comparison(cassette=display_path(path), ref=ref, gates=results, note=note)


def regression_message(comparison: Comparison) -> str | None:
    """Return a message that lists the failed gates, or None if no gate failed."""
    failed = [gate for gate in comparison["gates"] if gate["verdict"] == "fail"]
    if not failed:
        return None
    lines = [f"{comparison['cassette']} is worse than at {comparison['ref']}:"]
    lines += [f"  {gate['message']}" for gate in failed if gate["name"] != "effects"]
    if lines[1:]:
        lines.append("  If that is intended, raise `tolerance`.")
    return "\n".join([*lines, *(f"  {gate['message']}" for gate in failed if gate["name"] == "effects")])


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


def _billed_units(journal: Journal) -> Counter[Hashable] | None:
    """Return how many of each priced unit a run used, or None if it did not report them all."""
    if journal.unread_hosts:
        return None
    units: Counter[Hashable] = Counter()
    for entry in journal.entries:
        if entry.reading is None:
            if entry.cost != 0:
                return None
            continue
        for usage in usages(entry.reading) if entry.cost != 0 else ():
            if usage.input_tokens is None or usage.output_tokens is None:
                return None
            counts = {name: value for name, value in asdict(usage).items() if isinstance(value, int)}
            counts |= {"requests": 1, "uncached": usage.input_tokens - (usage.cache_read_tokens or 0)}
            units.update({(price_key(usage), usage.region, name): used for name, used in counts.items()})
    return units


def _as_sent(cassette: Cassette, journal: Journal) -> Cassette:
    """Return the cassette with the run's own tool calls, where relaxed matching answered different ones."""
    sent = {
        entry.recorded: entry.request
        for entry in journal.entries
        if entry.kind != "model" and entry.answer and entry.answer.drift and entry.recorded is not None
    }
    if all(sent.get(step.index, step.request) == step.request for step in cassette.trunk):
        return cassette
    trunk = (replace(step, request=sent.get(step.index, step.request)) for step in cassette.trunk)
    return replace(cassette, trunk=tuple(trunk))


def _compare_effects(
    path: Path, old: Cassette, new: Cassette, options: Options, tools: Sequence[Tool]
) -> tuple[Gate, bool]:
    """Return the effects gate, and whether it passes because its change has been accepted.

    It reads the cassette and not the journal: a replay is held to its cassette, but skips its tools' bodies.
    """
    pair = RecordingPair(old, new, tools, options.volatile)
    is_accepted = bool(pair.effect_changes) and accepted_effects.is_accepted(path, old, new)
    texts = [change.text.replace("\n", "\n    ") for change in pair.effect_changes if not is_accepted]
    gate = effects_gate(*pair.effect_counts, texts, options.tolerance)
    if gate["message"] and len(texts) > _MAX_EFFECTS_SHOWN:
        rest = f"and {len(texts) - _MAX_EFFECTS_SHOWN:,} more, which `harness diff --baseline` lists"
        gate["message"] = "\n    ".join([gate["message"].split("\n")[0], *texts[:_MAX_EFFECTS_SHOWN], rest])
    return gate, is_accepted


def _how_to_accept(path: Path, ref: str, *, is_stored: bool) -> str:
    command = shlex.join(["harness", "gate", display_path(path), "--baseline", ref, "--accept"])
    if not is_stored:
        return (
            "If that is intended, store it by running this again with --harness-record=missing "
            f"and no baseline. Then accept it: {command}"
        )
    return f"If that is intended, accept it and commit the file that this writes: {command}"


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
