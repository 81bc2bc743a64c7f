"""Decides whether a run passed. These functions are pure: they read a journal, and change nothing."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import field
from typing import Literal, TypeAlias

from harness.checks.effects import no_duplicate_effects
from harness.checks.scenario import NamedCheck, judge
from harness.checks.timeline import timeline
from harness.core.errors import CannotFire, CheckFailed, FileError, HarnessError, Inconclusive, Mismatch
from harness.core.events import Judged, Problem, Returned
from harness.core.journal import Journal
from harness.core.lazy import dataclass
from harness.core.text import clip, count
from harness.runner.options import Options

Verdict: TypeAlias = Literal["pass", "fail", "inconclusive"]

# An earlier kind explains the later ones. For example, a miss is why exchanges are left over.
_PROBLEM_ORDER = (
    "storage",
    "miss",
    "bypass",
    "unsupported",
    "upstream",
    "callback",
    "ceiling",
    "late",
    "unfired",
    "left_over",
    "no_traffic",
)
_SUCCESSFUL_STATUSES = ("completed", "degraded", "escalated")


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What a run is held to, and what its failure messages advise. The run's mode supplies it."""

    options: Options
    checks: Sequence[str | NamedCheck] = ()
    """The checks that decide a run which is not a scenario. A scenario's journal has its own verdict."""
    must_succeed: bool = False
    """Whether a status such as `failed` or `stopped` fails the run, as it does a recording."""
    on_mismatch: Callable[[Problem], Sequence[str]] = lambda problem: ()
    """Returns the lines of advice for a run that does not match its cassette."""
    on_failed_check: Callable[[Judged], Sequence[str]] = lambda judged: ()
    on_leaving_the_recording: Callable[[Journal], Sequence[str]] = lambda journal: ()


@dataclass(frozen=True, eq=False)
class RunResult:
    """The verdict on one run."""

    journal: Journal
    verdict: Verdict
    error: BaseException | None
    """What the front end should raise. It is None exactly when the verdict is `pass`."""
    is_sound: bool
    """Whether the run itself went as it should, checks aside. Only a sound run may change a cassette."""
    seen: set[str] = field(default_factory=set)
    """The checks that the test has itself seen fail, for `is_expected`."""
    notes: list[str] = field(default_factory=list)
    """What the front end should tell the user about a new recording."""


def decide(journal: Journal, agent_error: BaseException | None, policy: Policy) -> RunResult:
    """Return the verdict on a finished run. The journal comes first, as the agent may swallow a refusal."""
    error = _run_error(journal, agent_error, policy)
    is_sound = error is None
    if error is None:
        error = _check_error(journal, policy)
    if error is None:
        return RunResult(journal, "pass", None, is_sound)
    return RunResult(journal, "inconclusive" if isinstance(error, Inconclusive) else "fail", error, is_sound)


def _run_error(journal: Journal, agent_error: BaseException | None, policy: Policy) -> BaseException | None:
    """Return what went wrong with the run itself, before any check is applied."""
    ended = journal.ended
    assert ended is not None
    if agent_error is not None and _overrides_the_journal(agent_error, journal):
        return agent_error
    problems = sorted(journal.problems, key=lambda problem: _PROBLEM_ORDER.index(problem.kind))
    if problems and problems[0].kind == "miss" and journal.problems[0].kind == "bypass":
        # An agent tells its model about what was blocked, and that request is then a miss.
        problems.sort(key=lambda problem: problem is not journal.problems[0])
    if journal.started.faults:
        # Under a fault, the checks judge a hang and the agent's own error. They judge a ceiling too,
        # unless the ceiling kept the fault from firing.
        if any(entry.struck for entry in journal.entries):
            problems = [problem for problem in problems if problem.kind != "ceiling"]
        return _problem_error(problems, policy) if problems else None
    if not problems and journal.off_recording:
        return Inconclusive(journal.off_recording.message)
    if not problems or problems[0].kind in ("left_over", "no_traffic"):
        # An agent that hangs or raises leaves calls unmade, so report that cause instead of its effect.
        if ended.status == "hung":
            return CheckFailed(f"The run hung: {ended.reason}.")
        if agent_error is not None:
            return agent_error
    if problems:
        return _problem_error(problems, policy)
    if policy.must_succeed and ended.status not in _SUCCESSFUL_STATUSES:
        return CheckFailed(f"The run failed: {ended.reason}.")
    return None


def _overrides_the_journal(error: BaseException, journal: Journal) -> bool:
    """Return whether this is the harness's own error or an interrupt, which is raised as it is."""
    if isinstance(error, HarnessError):
        return True
    if isinstance(error, Exception | SystemExit | BaseExceptionGroup):
        return False
    has_returned = journal.since(Returned) is not None
    is_our_cancellation = journal.started.faults and type(error).__name__ == "CancelledError" and has_returned
    return not is_our_cancellation


def _problem_error(problems: Sequence[Problem], policy: Policy) -> Exception:
    first, *others = problems
    if first.kind == "storage":
        return FileError(first.message)
    if first.kind == "unfired" and first.index is not None:
        return CannotFire(first.message)
    lines = [first.message]
    if others:
        lines.append(f"({count(len(others), 'more problem')} followed.)")
    if first.kind in ("miss", "left_over"):
        return Mismatch("\n".join([*lines, *policy.on_mismatch(first)]))
    return CheckFailed("\n".join(lines))


def _check_error(journal: Journal, policy: Policy) -> CheckFailed | None:
    """Return the failure of the checks that the policy applies, if any."""
    judged, options = journal.judged, policy.options
    if judged is None and (policy.checks or journal.required):
        judged = judge(
            journal, policy.checks, options.waive, options.max_tries, options.allow_rework, only_opted=True
        )
    if judged is None:
        return None
    if judged.verdict == "fail":
        lines = [f"{check}: {message}" for check, message in judged.failed.items()]
        if journal.judged is not None:
            lines += timeline(journal)
        lines += [f"(evidence: {journal.evidence})", *policy.on_failed_check(judged)]
        return CheckFailed("\n".join(lines))
    if judged.verdict == "inconclusive":
        name = clip(judged.scenario, 200) if journal.started.faults else "The replay"
        lines = [f"{name} is inconclusive. {judged.reason}"]
        if journal.off_recording:
            lines += policy.on_leaving_the_recording(journal)
        return Inconclusive("\n".join(lines))
    return None


def can_be_expected(result: RunResult, options: Options) -> bool:
    """Return whether a run's only failure is one of the built-in checks after a fault.

    A test may mean such a check to fail, so it gets the run first, and can catch the failure itself.
    """
    journal, judged = result.journal, result.journal.judged
    if not result.is_sound or judged is None or not journal.started.faults:
        return False
    if journal.off_recording and not judged.failed:
        return False  # The run was cut off, so the test could make no check of it.
    return _unmet_checks(judged).isdisjoint(getattr(check, "name", check) for check in options.checks)


def is_expected(result: RunResult) -> bool:
    """Return whether the test has itself seen every check fail that failed the run."""
    assert result.journal.judged is not None
    return _unmet_checks(result.journal.judged) <= result.seen


def _unmet_checks(judged: Judged) -> set[str]:
    return set(judged.failed) or {judged.reason.partition(":")[0]}


def late_call(problems: Iterable[Problem]) -> str | None:
    """Return the message about the first call that came after the run had ended, if any did."""
    return next((problem.message for problem in problems if problem.kind == "late"), None)


def raise_for_late_calls(journals: Iterable[Journal]) -> None:
    """Raise CheckFailed if a thread or task of one of these runs has made a call since it ended."""
    for journal in journals:
        if message := late_call(journal.problems):
            raise CheckFailed(message)


def decide_trial(
    journals: Sequence[Journal], failure: str | None, *, is_inconclusive: bool
) -> tuple[Verdict, str]:
    """Return the verdict on one trial, and its reason. `failure` is what the trial's own checks reported.

    The journals come first, since a test may have caught what its run raised.
    """
    problems = {problem.kind: problem.message for journal in journals for problem in journal.problems}
    doubts = [
        problems.get("upstream"),
        *(journal.off_recording.message for journal in journals if journal.off_recording),
        failure if is_inconclusive else None,
    ]
    if doubt := next(filter(None, doubts), None):
        return "inconclusive", doubt
    # This applies whatever the trial's own checks are, because a replay would have failed on the extra call.
    for duplicates in map(no_duplicate_effects, journals):
        if duplicates.result == "fail":
            return "fail", f"no_duplicate_effects: {duplicates.message}"
    if failure is not None:
        return "fail", failure or "It failed, and gave no reason."
    if problems:
        return "fail", next(iter(problems.values()))
    return "pass", ""
