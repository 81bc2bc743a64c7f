"""The report of a sweep: its totals, and its failures grouped by cause."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from decimal import Decimal

from harness.core.exchange import Json
from harness.core.fault import CLEAN, parse_fault
from harness.core.text import clip, count, dollars, inert, listed
from harness.runner.sweep_policy import Row

_VERDICTS = ("pass", "fail", "inconclusive", "not run")
_RECOVERIES = ("recovered", "failed cleanly", "failed half-way", "stopped")


def as_json(row: Row) -> dict[str, Json]:
    """Return the public fields of a scenario."""
    public = {name: value for name, value in row.items() if name not in ("left_the_recording", "waived")}
    smaller = row["shrinks_to"]
    return {**public, "shrinks_to": smaller["id"] if smaller else None}


def totals(rows: Sequence[Row]) -> dict[str, int]:
    """Count the scenarios by verdict, and the fault scenarios that pass by how the agent recovered."""
    verdicts = Counter(row["verdict"] for row in rows)
    recoveries = Counter(row["recovery"] for row in rows if row["verdict"] == "pass")
    counts = {name: verdicts[name] for name in _VERDICTS} | {name: recoveries[name] for name in _RECOVERIES}
    fields = {name.replace(" ", "_").replace("-", "_"): number for name, number in counts.items()}
    return {"scenarios": len(rows), **fields, "waived": sum(bool(row["waived"]) for row in rows)}


def summary(rows: Sequence[Row]) -> list[str]:
    """Return the totals as lines of text."""
    counts = totals(rows)
    evidence = Counter(row["evidence"] for row in rows if row["verdict"] in ("pass", "fail"))
    waived = f" ({counts['waived']} under a waiver)" if counts["waived"] else ""
    return [
        f"{count(len(rows), 'scenario')}: {counts['pass']} pass{waived}, {counts['fail']} fail, "
        f"{counts['inconclusive']} inconclusive, {counts['not_run']} not run",
        f"Of the faults passed: {counts['recovered']} recovered, {counts['failed_cleanly']} failed cleanly, "
        f"{counts['failed_half_way']} failed half-way, {counts['stopped']} stopped",
        "Evidence: " + (", ".join(f"{times} {name}" for name, times in sorted(evidence.items())) or "none"),
        *_most_expensive_restart(rows),
    ]


def findings(rows: Sequence[Row], record_branches: str) -> list[str]:
    """Return one example for each cause. A cause is a check, and the call whose fault made it fail."""
    causes: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        smallest = row["shrinks_to"] or row
        for check in row["failed_checks"]:
            example = smallest if check in smallest["failed_checks"] else row
            causes[check, _targets(example["id"])].append(example)
    lines = []
    for (check, target), group in causes.items():
        simplest = min(group, key=lambda row: row["id"].count(" & "))
        others = [clip(name) for name in dict.fromkeys(row["id"] for row in group) if name != simplest["id"]]
        where = f" after a fault on {clip(target)}" if target else ""
        heading = f"{check}{where}: {count(len(group), 'scenario')}."
        lines += ["", f"{heading} The simplest is {clip(simplest['id'], 200)}"]
        lines += [f"  {inert(line)}" for line in simplest["messages"][check].splitlines()]
        lines += [*simplest["timeline"], f"  Run it again: {simplest['rerun']}"]
        if others:
            lines.append(f"  Also: {listed(others, 4)}")
    return [*lines, *_undecided(rows, record_branches)]


def _most_expensive_restart(rows: Sequence[Row]) -> list[str]:
    worst = max(rows, key=lambda row: (row["rework_usd"] or 0, row["rework_calls"]), default=None)
    if worst is None or not worst["rework_calls"]:
        return []
    cost = None if worst["rework_usd"] is None else Decimal(str(worst["rework_usd"]))
    calls = count(worst["rework_calls"], "model call")
    return [f"The most expensive restart pays again for {calls}, {dollars(cost)}: {clip(worst['id'], 200)}"]


def _undecided(rows: Sequence[Row], record_branches: str) -> list[str]:
    inconclusive = [row for row in rows if row["verdict"] == "inconclusive"]
    groups = {
        "left the recording": [row for row in inconclusive if row["left_the_recording"]],
        "could not be judged": [row for row in inconclusive if not row["left_the_recording"]],
        "did not run": [row for row in rows if row["verdict"] == "not run"],
    }
    lines = []
    for what, group in groups.items():
        if group:
            lines += ["", f"{count(len(group), 'scenario')} {what}, such as {clip(group[0]['id'], 200)}"]
            lines += [f"  {inert(line)}" for line in group[0]["reason"].splitlines()]
            if what == "left the recording":
                lines.append(f"  Record what follows the faults: {record_branches}")
    return lines


def _targets(scenario: str) -> str:
    if scenario == CLEAN:
        return ""
    return " and ".join(dict.fromkeys(parse_fault(fault).target for fault in scenario.split(" & ")))
