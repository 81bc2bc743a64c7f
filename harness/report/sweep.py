"""The report of a sweep: its totals and its findings, on one screen."""

from collections import Counter
from collections.abc import Sequence

from harness.checks.causes import generalised
from harness.core.exchange import Json
from harness.core.fault import CLEAN
from harness.core.text import clip, count, dollars, inert, listed
from harness.report.numbers import as_decimal
from harness.runner.findings import Finding, findings_of
from harness.runner.sweep_policy import Row, entries_of

_VERDICTS = ("pass", "fail", "inconclusive", "not run")
_RECOVERIES = ("recovered", "failed cleanly", "failed half-way", "stopped")
_PRIVATE_FIELDS = ("left_the_recording", "waived", "failures", "is_undecided", "accepts_undecided")
_MAX_FINDINGS = 10
"""How many new findings, and how many accepted ones, are listed."""
_MESSAGE_LINES = 12
"""How many lines the messages of the new findings share. Each gets at least one."""
_CHOICES = {"agent": "the agent's own choice", "stand-in": "the stand-in's choice"}


def as_json(row: Row) -> dict[str, Json]:
    """Return the public fields of a scenario."""
    public = {name: value for name, value in row.items() if name not in _PRIVATE_FIELDS}
    smaller = row["shrinks_to"]
    return {**public, "shrinks_to": smaller["id"] if smaller else None}


def totals(rows: Sequence[Row]) -> dict[str, int]:
    """Count the scenarios by verdict, and the fault scenarios that pass by how the agent recovered."""
    verdicts = Counter(row["verdict"] for row in rows)
    recoveries = Counter(row["recovery"] for row in rows if row["verdict"] == "pass")
    counts = {name: verdicts[name] for name in _VERDICTS} | {name: recoveries[name] for name in _RECOVERIES}
    fields = {name.replace(" ", "_").replace("-", "_"): number for name, number in counts.items()}
    waived, accepted = sum(bool(row["waived"]) for row in rows), sum(row["accepted"] for row in rows)
    return {"scenarios": len(rows), **fields, "waived": waived, "accepted": accepted}


def summary(rows: Sequence[Row]) -> list[str]:
    """Return the totals as lines of text."""
    counts = totals(rows)
    evidence = Counter(row["evidence"] for row in rows if row["verdict"] in ("pass", "fail"))
    waived = f" ({counts['waived']} under a waiver)" if counts["waived"] else ""
    accepted = f"; {counts['accepted']} accepted" if counts["accepted"] else ""
    return [
        f"{count(len(rows), 'scenario')}: {counts['pass']} pass{waived}, {counts['fail']} fail, "
        f"{counts['inconclusive']} inconclusive, {counts['not_run']} not run{accepted}",
        f"Of the faults passed: {counts['recovered']} recovered, {counts['failed_cleanly']} failed cleanly, "
        f"{counts['failed_half_way']} failed half-way, {counts['stopped']} stopped",
        "Evidence: " + (", ".join(f"{times} {name}" for name, times in sorted(evidence.items())) or "none"),
        *_most_expensive_restart(rows),
    ]


def findings(rows: Sequence[Row], record_branches: str, accept: str) -> list[str]:
    """Return the findings and the undecided scenarios. The arguments are the commands that it advises."""
    found = findings_of(rows)
    new = [finding for finding in found if not finding["accepted"]]
    lines = []
    if new:
        lines += ["", f"{count(len(new), 'finding')}{', the most harmful first' if len(new) > 1 else ''}:"]
    for number, finding in enumerate(new[:_MAX_FINDINGS], 1):
        lines += _describe_new(number, finding, max(1, _MESSAGE_LINES // len(new)))
    if len(new) > _MAX_FINDINGS:
        lines.append(f"And {len(new) - _MAX_FINDINGS} more, which the JSON lists.")
    lines += _undecided(rows, record_branches)
    lines += _describe_accepted([finding for finding in found if finding["accepted"]], rows)
    if entries_of(row for row in rows if not row["accepted"]):
        lines += ["", f"To accept these for now, so that only new ones fail: {accept}"]
    return lines


def headline(finding: Finding) -> str:
    """Return a finding's cause. Its numbers and ids are masked only if it stands for several scenarios."""
    message = finding["message"]
    if len(finding["scenarios"]) == 1 and finding["cause"] == generalised(message):
        return message.strip().partition("\n")[0].rstrip(".")
    return finding["cause"]


def notes_on(finding: Finding) -> list[str]:
    """Return how many scenarios show a finding, and what it rests on."""
    notes = [count(len(finding["scenarios"]), "scenario")]
    if 0 < len(finding["new_scenarios"]) < len(finding["scenarios"]):
        notes.append(f"accepted in all but {len(finding['new_scenarios'])}")
    notes.append(_CHOICES[finding["rests_on"]])
    if tool := finding["assumed_effect"]:
        notes.append(f"only if {clip(tool)} is an effect")
    return notes


def why_undecided(row: Row) -> str:
    """Return what happened to an undecided scenario, as words that follow "3 scenarios"."""
    if row["verdict"] == "not run":
        return "did not run"
    return "left the recording" if row["left_the_recording"] else "could not be judged"


def _describe_new(number: int, finding: Finding, max_lines: int) -> list[str]:
    message = finding["message"].splitlines() or [""]
    if finding["scenario"] != CLEAN and len(message) > max_lines:  # Nothing else matters if `clean` fails.
        message[max_lines - 1 :] = [f"{message[max_lines - 1]} ..."]
    return [
        f"{number}. {_title(finding)} ({', '.join(notes_on(finding))})",
        f"   {clip(finding['scenario'], 200)}: {clip(message[0], 600)}",
        *(f"   {clip(line, 600)}" for line in message[1:]),
        f"   Run it again: {inert(finding['rerun'])}",
    ]


def _describe_accepted(accepted: Sequence[Finding], rows: Sequence[Row]) -> list[str]:
    lines = [
        f"Accepted: {_title(finding)} ({count(len(finding['scenarios']), 'scenario')})"
        for finding in accepted[:_MAX_FINDINGS]
    ]
    if len(accepted) > _MAX_FINDINGS:
        lines.append(f"Accepted: {count(len(accepted) - _MAX_FINDINGS, 'more finding')}")
    if undecided := [clip(row["id"]) for row in rows if row["accepts_undecided"]]:
        lines.append(f"Accepted as inconclusive: {listed(undecided, 3)}")
    return ["", *lines] if lines else []


def _title(finding: Finding) -> str:
    return f"{clip(finding['check'])}: {clip(headline(finding), 120)}"


def _most_expensive_restart(rows: Sequence[Row]) -> list[str]:
    worst = max(rows, key=lambda row: (row["rework_usd"] or 0, row["rework_calls"]), default=None)
    if worst is None or not worst["rework_calls"]:
        return []
    cost = as_decimal(worst["rework_usd"])
    calls = count(worst["rework_calls"], "model call")
    return [f"The most expensive restart pays again for {calls}, {dollars(cost)}: {clip(worst['id'], 200)}"]


def _undecided(rows: Sequence[Row], record_branches: str) -> list[str]:
    undecided = [row for row in rows if row["is_undecided"] and not row["accepts_undecided"]]
    lines = []
    for what in ("left the recording", "could not be judged", "did not run"):
        group = [row for row in undecided if why_undecided(row) == what]
        if not group:
            continue
        reason = group[0]["reason"].splitlines()
        if len(reason) > 4:  # The cause comes first and the next step last, with a diff in between.
            reason[2:-1] = ["..."]
        failed = sum(row["verdict"] == "fail" for row in group)
        note = f" ({failed} after failing a check)" if failed else ""
        lines += ["", f"{count(len(group), 'scenario')} {what}{note}, such as {clip(group[0]['id'], 200)}"]
        lines += [f"   {clip(line, 600)}" for line in reason]
        if what == "left the recording":
            lines.append(f"   Record what follows the faults: {record_branches}")
        else:
            lines.append(f"   Run it again: {inert(group[0]['rerun'])}")
    return lines
