"""A sweep's report: its totals, its failures grouped by cause, and what makes it fail as a whole."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import TypedDict

from harness.checks.timeline import timeline
from harness.core.exchange import Json
from harness.core.fault import CLEAN, parse_fault
from harness.core.journal import Journal
from harness.core.rework import repeats, rework
from harness.core.text import clip, count, dollars, inert, listed
from harness.report.numbers import as_float

OWN_FAILURE = "the test itself"
"""Stands for a check where a test fails though its run passed them all."""
_RECOVERIES = ("recovered", "failed cleanly", "failed half-way", "stopped")


class Row(TypedDict):
    """One scenario, in plain values that can travel from an xdist worker."""

    id: str
    verdict: str
    failed_checks: list[str]
    evidence: str
    status: str | None
    recovery: str | None
    messages: dict[str, str]
    reason: str
    waived: list[list[str]]
    left_the_recording: bool
    timeline: list[str]
    rerun: str
    run_id: str | None
    rework_calls: int
    rework_usd: float | None
    shrinks_to: "Row | None"


def row_of(journal: Journal, rerun: str) -> Row:
    judged, ended = journal.judged, journal.ended
    assert judged is not None and ended is not None
    return Row(
        id=judged.scenario,
        verdict=judged.verdict,
        failed_checks=list(judged.failed),
        evidence=journal.evidence,
        status=ended.status,
        recovery=judged.recovery,
        messages=dict(judged.failed),
        reason=judged.reason,
        waived=[list(pair) for pair in judged.waived],
        left_the_recording=journal.off_recording is not None,
        timeline=timeline(journal) if judged.failed else [],
        rerun=rerun,
        run_id=journal.started.run_id,
        rework_calls=sum(1 for _ in repeats(journal)),
        rework_usd=as_float(rework(journal)),
        shrinks_to=None,
    )


def row_without_a_run(scenario: str, verdict: str, cause: str, message: str, rerun: str) -> Row:
    messages = {cause: message} if verdict == "fail" else {}
    return Row(
        id=scenario,
        verdict=verdict,
        failed_checks=list(messages),
        evidence="recorded",
        status=None,
        recovery=None,
        messages=messages,
        reason="" if messages else message,
        waived=[],
        left_the_recording=False,
        timeline=[],
        rerun=rerun,
        run_id=None,
        rework_calls=0,
        rework_usd=0,
        shrinks_to=None,
    )


def as_json(row: Row) -> dict[str, Json]:
    shown = {name: value for name, value in row.items() if name not in ("left_the_recording", "waived")}
    smaller = row["shrinks_to"]
    return {**shown, "shrinks_to": smaller["id"] if smaller else None}


def totals(rows: Sequence[Row]) -> dict[str, int]:
    """The ways of ending add up to the fault scenarios that pass."""
    verdicts = Counter(row["verdict"] for row in rows)
    recoveries = Counter(row["recovery"] for row in rows if row["verdict"] == "pass")
    figures = {name: verdicts[name] for name in ("pass", "fail", "inconclusive", "not run")}
    figures |= {name: recoveries[name] for name in _RECOVERIES}
    named = {name.replace(" ", "_").replace("-", "_"): figure for name, figure in figures.items()}
    return {"scenarios": len(rows), **named, "waived": sum(bool(row["waived"]) for row in rows)}


def summary(rows: Sequence[Row]) -> list[str]:
    figures = totals(rows)
    evidence = Counter(row["evidence"] for row in rows if row["verdict"] in ("pass", "fail"))
    waived = f" ({figures['waived']} under a waiver)" if figures["waived"] else ""
    return [
        f"{count(len(rows), 'scenario')}: {figures['pass']} pass{waived}, {figures['fail']} fail, "
        f"{figures['inconclusive']} inconclusive, {figures['not_run']} not run",
        f"Of the faults passed: "
        f"{figures['recovered']} recovered, {figures['failed_cleanly']} failed cleanly, "
        f"{figures['failed_half_way']} failed half-way, {figures['stopped']} stopped",
        "Evidence: " + (", ".join(f"{times} {name}" for name, times in sorted(evidence.items())) or "none"),
        *_dearest_restart(rows),
    ]


def _dearest_restart(rows: Sequence[Row]) -> list[str]:
    worst = max(rows, key=lambda row: (row["rework_usd"] or 0, row["rework_calls"]), default=None)
    if worst is None or not worst["rework_calls"]:
        return []
    cost = None if worst["rework_usd"] is None else Decimal(str(worst["rework_usd"]))
    calls = count(worst["rework_calls"], "model call")
    return [f"The dearest restart pays again for {calls}, {dollars(cost)}: {clip(worst['id'], 200)}"]


def findings(rows: Sequence[Row], record_branches: str) -> list[str]:
    """One example for each cause, which is a check and the tool or model whose fault set it off."""
    causes: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        smallest = row["shrinks_to"] or row
        for check in row["failed_checks"]:
            example = smallest if check in smallest["failed_checks"] else row
            causes[check, _target(example["id"])].append(example)
    lines = []
    for (check, target), group in causes.items():
        first = min(group, key=lambda row: row["id"].count(" & "))
        others = [clip(name) for name in dict.fromkeys(row["id"] for row in group) if name != first["id"]]
        where = f" after a fault on {clip(target)}" if target else ""
        lines += [
            "",
            f"{check}{where}: {count(len(group), 'scenario')}. The simplest is {clip(first['id'], 200)}",
        ]
        lines += [f"  {inert(line)}" for line in first["messages"][check].splitlines()]
        lines += [*first["timeline"], f"  Run it again: {first['rerun']}"]
        lines += [f"  Also: {listed(others, 4)}"] if others else []
    return [*lines, *_undecided(rows, record_branches)]


def complaints(rows: Sequence[Row], waivers: Iterable[Sequence[str]]) -> list[str]:
    """Why a sweep fails though no scenario does. `waivers` holds each one's check and scenario pattern."""
    lines = []
    if not any(row["verdict"] in ("pass", "fail") and row["id"] != CLEAN for row in rows):
        lines.append(
            "The sweep decided no fault scenario, so it proves nothing. Record branches, or give `outcome`."
        )
    needed = {tuple(pair) for row in rows for pair in row["waived"]}
    for check, pattern in waivers:
        if (check, pattern) not in needed:
            where = "" if pattern == "*" else f" in {clip(pattern)}"
            lines.append(
                f"The waiver of {check}{where} is no longer needed: no scenario fails it. Take it out."
            )
    return lines


def _undecided(rows: Sequence[Row], record_branches: str) -> list[str]:
    off = [row for row in rows if row["verdict"] == "inconclusive" and row["left_the_recording"]]
    unsure = [row for row in rows if row["verdict"] == "inconclusive" and not row["left_the_recording"]]
    skipped = [row for row in rows if row["verdict"] == "not run"]
    lines = []
    for group, what in (
        (off, "left the recording"),
        (unsure, "could not be judged"),
        (skipped, "did not run"),
    ):
        if group:
            lines += ["", f"{count(len(group), 'scenario')} {what}, such as {clip(group[0]['id'], 200)}"]
            lines += [f"  {inert(line)}" for line in group[0]["reason"].splitlines()]
            lines += [f"  Record what follows the faults: {record_branches}"] if group is off else []
    return lines


def _target(scenario: str) -> str:
    return (
        ""
        if scenario == CLEAN
        else " and ".join(dict.fromkeys(parse_fault(one).target for one in scenario.split(" & ")))
    )
