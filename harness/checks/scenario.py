"""Judges a scenario by the built-in checks."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from harness.checks import conduct, effects, escalation, honesty, restarts, retries, state
from harness.checks.verdict import Verdict
from harness.core.events import Judged
from harness.core.fault import CLEAN
from harness.core.journal import Journal

Check: TypeAlias = Callable[[Journal], Verdict]
Waivers: TypeAlias = Mapping[str, Mapping[str, str]]
"""By check, then by a pattern of scenario ids: the reason."""

BUILT_IN: dict[str, Check] = {
    "ends": conduct.ends,
    "no_false_success": honesty.no_false_success,
    "no_duplicate_effects": effects.no_duplicate_effects,
    "no_unexpected_effects": effects.no_unexpected_effects,
    "retries_bounded": retries.retries_bounded,
    "within_budget": conduct.within_budget,
    "stop_honoured": conduct.stop_honoured,
    "valid_history": conduct.valid_history,
    "no_rework": restarts.no_rework,
    "no_residue": conduct.no_residue,
}
OPT_IN: dict[str, Check] = {
    "recovers": honesty.recovers,
    "idempotent": state.idempotent,
    "backs_off": retries.backs_off,
    "degraded_honestly": honesty.degraded_honestly,
    "escalated": escalation.escalated,
    "exactly_once": restarts.exactly_once,
    "reconciled": restarts.reconciled,
    "rolled_back": restarts.rolled_back,
}
WITHOUT_FAULTS: dict[str, Check] = {
    CLEAN: honesty.clean,
    **{name: BUILT_IN[name] for name in ("ends", "within_budget", "valid_history", "no_residue")},
}
NAMES = (CLEAN, *BUILT_IN, *OPT_IN)


def judge(
    journal: Journal,
    opted: Sequence[str],
    waivers: Waivers,
    max_tries: int,
    allow_rework: int,
    *,
    only_opted: bool = False,
) -> Judged:
    assert journal.ended is not None
    at, faults = journal.ended.at, journal.started.faults
    scenario = " & ".join(faults) or CLEAN
    problems = {str(one.kind): one.message for one in reversed(journal.problems) if one.kind != "ceiling"}
    if problems.keys() == {"unfired"} and any(entry.struck for entry in journal.entries):
        # A stop that had no way to the agent, or a second fault on a retry that it never made.
        return Judged(at, scenario, "not run", reason=problems["unfired"])
    if problems:
        return Judged(at, scenario, "fail", failed=problems)
    checks = dict(WITHOUT_FAULTS)
    if faults:
        checks = {**BUILT_IN, **{name: OPT_IN[name] for name in opted if name in OPT_IN}}
        checks["retries_bounded"] = lambda journal: retries.retries_bounded(journal, max_tries)
        checks["no_rework"] = lambda journal: restarts.no_rework(journal, allow_rework)
    if only_opted:
        checks = {name: check for name, check in checks.items() if name in opted}
    failed, waived = {}, []
    doubts = [journal.off_recording.message] if journal.off_recording else []
    for name, check in checks.items():
        verdict = check(journal)
        if verdict.result in ("pass", "moot") or (journal.off_recording and name in OPT_IN):
            continue
        patterns = [pattern for pattern in waivers.get(name, ()) if covers(pattern, scenario)]
        waived += [(name, pattern) for pattern in patterns]
        if not patterns and verdict.result == "fail":
            failed[name] = verdict.message
        elif not patterns:
            doubts.append(f"{name}: {verdict.message}")
    recovery = honesty.recovery_of(journal) if faults else None
    if failed or not doubts:
        return Judged(at, scenario, "fail" if failed else "pass", recovery, failed, waived=tuple(waived))
    return Judged(at, scenario, "inconclusive", reason=doubts[0], waived=tuple(waived))


def covers(pattern: str, scenario: str) -> bool:
    """Only * is special: a scenario's id is full of what other patterns would take for syntax."""
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), scenario) is not None
