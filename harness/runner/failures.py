"""What a finished run raises."""

from collections.abc import Callable

from harness.core.errors import CannotFire, CheckFailed, FileError, HarnessError, Inconclusive, Mismatch
from harness.core.events import Problem, Returned
from harness.core.journal import Journal
from harness.core.text import count

# What comes first explains what follows: a miss or a bypass is why exchanges are left over.
_ORDER = (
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


def failure(
    journal: Journal, error: BaseException | None, again: Callable[[str], str]
) -> BaseException | None:
    """The journal comes first: the agent may have swallowed a refusal."""
    assert journal.ended is not None
    is_faulted = bool(journal.started.faults)
    is_cancelled = (
        is_faulted and type(error).__name__ == "CancelledError" and journal.since(Returned) is not None
    )
    is_ours = isinstance(error, HarnessError)
    if is_ours or not (is_cancelled or isinstance(error, Exception | SystemExit | BaseExceptionGroup | None)):
        return error
    problems = sorted(journal.problems, key=lambda problem: _ORDER.index(problem.kind))
    if is_faulted:  # A ceiling, a hang and the agent's own error are for the checks to judge.
        if any(entry.struck for entry in journal.entries):  # Or else a ceiling has kept the fault away.
            problems = [problem for problem in problems if problem.kind != "ceiling"]
        return _problem_error(problems[0], len(problems) - 1, journal, again) if problems else None
    first = problems[0] if problems else None
    if first is None and journal.off_recording:
        return Inconclusive(journal.off_recording.message)
    if first is None or first.kind in ("left_over", "no_traffic"):
        if journal.ended.status == "hung":
            return CheckFailed(f"The run is hung: {journal.ended.reason}.")
        if error is not None or first is None:
            return error
    return _problem_error(first, len(problems) - 1, journal, again)


def _problem_error(problem: Problem, others: int, journal: Journal, again: Callable[[str], str]) -> Exception:
    lines = [problem.message]
    if others:
        lines.append(f"({count(others, 'more problem')} followed.)")
    if problem.kind == "storage":
        return FileError(problem.message)
    if problem.kind == "unfired" and problem.index is not None:
        return CannotFire(problem.message)
    if problem.kind not in ("miss", "left_over"):
        return CheckFailed("\n".join(lines))
    if journal.started.mode != "fork":
        lines.append(f"If the change is meant, record {journal.started.cassette} again: {again('missing')}")
    return Mismatch("\n".join(lines))
