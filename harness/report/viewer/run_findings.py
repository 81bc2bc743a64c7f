"""What went wrong in one run, as far as its journal says."""

from collections.abc import Iterator
from typing import Literal, TypedDict

from harness.core.events import Attempted, Checked, Problem, Rejected
from harness.core.journal import Journal


class RunFinding(TypedDict):
    """One failed check, problem or warning."""

    tone: Literal["bad", "odd", "warn"]
    """`bad` is a failure, `odd` is undecided, and `warn` fails nothing."""
    title: str
    message: str
    step: int | None


def rejection_of(journal: Journal) -> Rejected | None:
    """Return why the harness did not pass the run, if it did not."""
    return next((event for event in reversed(journal.events) if isinstance(event, Rejected)), None)


def findings_in(journal: Journal) -> list[RunFinding]:
    """Return each finding once. A problem is also a scenario's failed check, and the run's own error."""
    findings: dict[str, RunFinding] = {}
    for finding in _all_findings(journal):
        findings.setdefault(finding["message"], finding)
    if rejected := rejection_of(journal):
        told = [finding for finding in findings.values() if finding["message"] in rejected.message]
        if not told:
            tone: Literal["bad", "odd"] = "bad" if rejected.verdict == "fail" else "odd"
            own = RunFinding(tone=tone, title="the run", message=rejected.message, step=None)
            return [own, *findings.values()]
        if rejected.message.startswith(told[0]["message"]):
            told[0]["message"] = rejected.message  # It goes on with the advice.
    return list(findings.values())


def _all_findings(journal: Journal) -> Iterator[RunFinding]:
    last_step = None
    for event in journal.events if journal.problems else ():
        if isinstance(event, Attempted):
            last_step = event.index
        elif isinstance(event, Problem):
            step = last_step if event.index is None and event.kind == "ceiling" else event.index
            yield RunFinding(tone="bad", title=event.kind.replace("_", " "), message=event.message, step=step)
    if judged := journal.judged:
        for check, message in judged.failed.items():
            yield RunFinding(tone="bad", title=check, message=message, step=None)
        if judged.reason:
            title = "not run" if judged.verdict == "not run" else "inconclusive"
            step = journal.off_recording.index if journal.off_recording else None
            yield RunFinding(tone="odd", title=title, message=judged.reason, step=step)
        for check, where in judged.waived:
            yield RunFinding(tone="warn", title="waived", message=f"{check} in {where}", step=None)
    for event in journal.events:
        if isinstance(event, Checked) and event.result != "pass":
            title = event.check if event.turn is None else f"{event.check}, in turn {event.turn}"
            tone: Literal["bad", "odd"] = "bad" if event.result == "fail" else "odd"
            yield RunFinding(tone=tone, title=title, message=event.message, step=None)
