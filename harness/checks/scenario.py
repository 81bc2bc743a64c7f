"""Lists the checks that apply to a scenario (a run with some faults), and combines their verdicts."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from harness.checks import (
    clean,
    conduct,
    effects,
    escalation,
    forgetting,
    guards,
    honesty,
    restarts,
    retries,
    state,
)
from harness.checks.causes import cause_of, generalised
from harness.checks.verdict import Verdict
from harness.core.events import Cause, Judged
from harness.core.fault import CLEAN
from harness.core.journal import Journal

Check: TypeAlias = Callable[[Journal], Verdict]
Waivers: TypeAlias = Mapping[str, Mapping[str, str]]
"""The reason for each waiver, by check name and then by a pattern of scenario ids."""

BUILT_IN: dict[str, Check] = {
    "ends": conduct.ends,
    "no_false_success": honesty.no_false_success,
    "no_duplicate_effects": effects.no_duplicate_effects,
    "no_unexpected_effects": effects.no_unexpected_effects,
    "no_unguarded_effects": guards.no_unguarded_effects,
    "remembers": forgetting.keeps_ids,
    "retries_bounded": retries.retries_bounded,
    "within_budget": conduct.within_budget,
    "stop_honoured": conduct.stop_honoured,
    "valid_history": conduct.valid_history,
    "no_rework": restarts.no_rework,
    "no_residue": conduct.no_residue,
}
"""The checks that apply to every scenario with faults."""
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
"""The checks that apply to a scenario with faults only if the user asks for them."""
WITHOUT_FAULTS: dict[str, Check] = {
    CLEAN: clean.clean,
    **{name: BUILT_IN[name] for name in ("ends", "within_budget", "valid_history", "no_residue")},
}
"""The checks that apply to a run with no faults."""
APPROVED = "approved"
"""The check that applies to every run in which an effect has `requires`."""
NAMES = (CLEAN, APPROVED, *BUILT_IN, *OPT_IN)


class NamedCheck(Protocol):
    """A check that a user has added. It applies to every run, with or without faults."""

    @property
    def name(self) -> str: ...

    def __call__(self, journal: Journal) -> Verdict: ...


def judge(
    journal: Journal,
    opted: Sequence[str | NamedCheck],
    waivers: Waivers,
    max_tries: int,
    allow_rework: int,
    *,
    only_opted: bool = False,
) -> Judged:
    """Run the checks on a finished run, and return the verdict of its scenario.

    `opted` holds the names of the opt-in checks to add, and the user's own checks. With `only_opted`, no
    other check is applied but `approved`. A problem in the journal, such as a request that matches no
    recording, decides the verdict before any check runs. Otherwise a failed check outweighs an inconclusive
    one, and a waived check counts as neither.
    """
    assert journal.ended is not None
    at, faults = journal.ended.at, journal.started.faults
    scenario = " & ".join(faults) or CLEAN
    # Keep the first problem of each kind. A ceiling is left to `within_budget`, which can be waived.
    problems = {
        str(problem.kind): problem.message
        for problem in reversed(journal.problems)
        if problem.kind != "ceiling"
    }
    if problems.keys() == {"unfired"} and any(entry.struck for entry in journal.entries):
        # A stop could not reach the agent, or a second fault was aimed at a retry that it never made.
        return Judged(at, scenario, "not run", reason=problems["unfired"])
    if problems:
        causes = {kind: Cause(generalised(message)) for kind, message in problems.items()}
        return Judged(at, scenario, "fail", failed=problems, causes=causes)

    names = [check for check in opted if isinstance(check, str)]
    own: dict[str, Check] = {check.name: check for check in opted if not isinstance(check, str)}
    checks = _checks_with_faults(names, max_tries, allow_rework) if faults else WITHOUT_FAULTS
    if only_opted:
        checks = {name: check for name, check in checks.items() if name in names}
    if not journal.off_recording:
        checks = checks | own
    if journal.required:
        from harness.checks.approvals import approved

        checks = {APPROVED: approved, **checks}
    failed, causes, waived = {}, {}, []
    inconclusive = [journal.off_recording.message] if journal.off_recording else []
    for name, check in checks.items():
        verdict = effects.note_assumed_effects(name, check(journal), journal)
        if verdict.result in ("pass", "not_applicable") or (journal.off_recording and name in OPT_IN):
            continue
        patterns = [pattern for pattern in waivers.get(name, ()) if covers(pattern, scenario)]
        waived += [(name, pattern) for pattern in patterns]
        if patterns:
            continue
        if verdict.result == "fail":
            failed[name], causes[name] = verdict.message, cause_of(verdict)
        else:
            inconclusive.append(f"{name}: {verdict.message}")

    recovery = honesty.recovery_of(journal) if faults else None
    reason = inconclusive[0] if inconclusive else ""
    if failed:
        return Judged(at, scenario, "fail", recovery, failed, reason, tuple(waived), causes)
    if inconclusive:
        return Judged(at, scenario, "inconclusive", reason=reason, waived=tuple(waived))
    return Judged(at, scenario, "pass", recovery, waived=tuple(waived))


def _checks_with_faults(opted: Sequence[str], max_tries: int, allow_rework: int) -> dict[str, Check]:
    checks = {**BUILT_IN, **{name: OPT_IN[name] for name in opted if name in OPT_IN}}
    checks["retries_bounded"] = lambda journal: retries.retries_bounded(journal, max_tries)
    checks["no_rework"] = lambda journal: restarts.no_rework(journal, allow_rework)
    return checks


def covers(pattern: str, scenario: str) -> bool:
    """Return whether a pattern matches a scenario id.

    Only * is special, because scenario ids are full of characters that globs and regexes treat as syntax.
    """
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), scenario) is not None
