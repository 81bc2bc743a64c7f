"""How a sweep is judged. pytest and the command line both follow these rules.

1. Each scenario gets one `Row`, from its run and from whatever error the front end saw.
2. If `clean` fails, no fault is tried, since every scenario would be compared with the wrong outcome.
3. A scenario fails the sweep if it fails, or if it is inconclusive and conclusive results are required.
4. A sweep that has run from end to end also fails if `clean` is inconclusive, if it decided nothing, or if
   it has an unnecessary waiver.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypedDict

from harness.checks.timeline import timeline
from harness.core.errors import CannotFire, CheckFailed, HarnessError, Inconclusive, Mismatch, NotRun
from harness.core.events import Judgement
from harness.core.fault import CLEAN, Fault, scenario_id
from harness.core.journal import repeated_model_calls, rework
from harness.core.text import clip
from harness.runner.options import Options
from harness.runner.request import SweepScenario
from harness.runner.verdict import RunResult

TEST_FAILED = "the test itself"
"""Takes the place of a check's name when a scenario fails although its run did not."""
COULD_NOT_RUN = "the run could not start"
CLEAN_RUN = "the clean run"
CLEAN_FAILED = "the clean run fails, so no fault was tried"


class Row(TypedDict):
    """The result of one scenario, in plain values that an xdist worker can send."""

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


class ScenarioLog:
    """Collects the runs of one scenario, and makes its row."""

    def __init__(
        self, faults: tuple[Fault, ...], rerun: Callable[[str], str], *, is_rerecording: bool = False
    ) -> None:
        """`is_rerecording` says that the cassette from which the sweep was planned is being replaced."""
        self._faults = faults
        self._rerun = rerun
        self._is_rerecording = is_rerecording
        self._row: Row | None = None

    def purpose(self, check_options: Callable[[Options], None] = lambda options: None) -> SweepScenario:
        """Return what to give a `Runner`, so that it runs this scenario and reports here."""
        return SweepScenario(self._faults, self._rerun, self._add, self._add_shrunk, check_options)

    def row(self, error: BaseException | None) -> Row:
        """Return the scenario's row. `error` is what the test or the command's run ended with."""
        row = self._row
        if row is not None and (error is None or row["verdict"] == "fail"):
            return row
        if error is None:
            return self._without_a_run(
                "fail", "The scenario was never judged. Call replay.run, and let its errors out."
            )
        # A new recording may no longer have the call at which a scenario of the old one was aimed.
        if isinstance(error, NotRun) or (isinstance(error, CannotFire) and self._is_rerecording):
            return self._without_a_run("not run", str(error))
        is_ours = isinstance(error, CheckFailed | HarnessError)
        if row is not None and row["verdict"] == "not run" and is_ours:
            return row
        if isinstance(error, Inconclusive):
            if row is not None and row["verdict"] == "inconclusive":
                return row
            return self._without_a_run("inconclusive", str(error))
        if row is not None or not is_ours:
            return self._without_a_run("fail", str(error))
        cause = CLEAN_RUN if isinstance(error, CheckFailed) else COULD_NOT_RUN
        return self._without_a_run("fail", str(error), cause)

    def skipped_row(self, reason: str) -> Row:
        """Return the row of a scenario whose test skipped itself."""
        if self._row is not None and self._row["verdict"] != "pass":
            return self._row
        return self._without_a_run("not run", reason)

    def _add(self, result: RunResult) -> None:
        if result.journal.judged is None:  # The clean run that some scenarios need first.
            return
        row, earlier = self._row_for(result), self._row
        if earlier is not None:  # A test may make several runs, and a later one must not hide a failure.
            waived = row["waived"] + earlier["waived"]
            if earlier["verdict"] == "fail":
                row = earlier
            row["waived"] = waived
        self._row = row

    def _add_shrunk(self, result: RunResult) -> None:
        assert self._row is not None
        self._row["shrinks_to"] = self._row_for(result)

    def _row_for(self, result: RunResult) -> Row:
        journal = result.journal
        judged, ended, cost = journal.judged, journal.ended, rework(journal)
        assert judged is not None and ended is not None
        messages = dict(judged.failed)
        if isinstance(result.error, Mismatch):  # This message also has the command that records again.
            messages = dict.fromkeys(messages, str(result.error))
        return Row(
            id=judged.scenario,
            verdict=judged.verdict,
            failed_checks=list(judged.failed),
            evidence=journal.evidence,
            status=ended.status,
            recovery=judged.recovery,
            messages=messages,
            reason=judged.reason,
            waived=[list(pair) for pair in judged.waived],
            left_the_recording=journal.off_recording is not None,
            timeline=timeline(journal) if judged.failed else [],
            rerun=self._rerun(judged.scenario),
            run_id=journal.started.run_id,
            rework_calls=sum(1 for _ in repeated_model_calls(journal)),
            rework_usd=None if cost is None else float(cost),
            shrinks_to=None,
        )

    def _without_a_run(self, verdict: Judgement, message: str, cause: str = TEST_FAILED) -> Row:
        name = scenario_id(self._faults)
        messages = {cause: message} if verdict == "fail" else {}
        return Row(
            id=name,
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
            rerun=self._rerun(name),
            run_id=None,
            rework_calls=0,
            rework_usd=0,
            shrinks_to=None,
        )


def stops_the_sweep(row: Row) -> bool:
    """Return whether no fault is to be tried after this scenario."""
    return row["id"] == CLEAN and row["verdict"] == "fail"


def fails_the_sweep(row: Row, *, require_conclusive: bool) -> bool:
    """Return whether this scenario makes the sweep fail."""
    return row["verdict"] == "fail" or (row["verdict"] == "inconclusive" and require_conclusive)


def sweep_problems(rows: Sequence[Row], waivers: Iterable[Sequence[str]]) -> list[str]:
    """Return why a complete sweep fails as a whole. `waivers` holds each one's check and scenario pattern."""
    if any(map(stops_the_sweep, rows)):
        return []
    problems = []
    if any(row["id"] == CLEAN and row["verdict"] == "inconclusive" for row in rows):
        problems.append(
            "The clean run is inconclusive, so the faults were compared with an outcome that nothing has "
            "verified. Do what the clean run's message says, and sweep again."
        )
    if not any(row["verdict"] in ("pass", "fail") and row["id"] != CLEAN for row in rows):
        problems.append(
            "The sweep decided no fault scenario, so it proves nothing. Record branches, or give `outcome`."
        )
    needed = {tuple(pair) for row in rows for pair in row["waived"]}
    for check, pattern in waivers:
        if (check, pattern) not in needed:
            where = "" if pattern == "*" else f" in {clip(pattern)}"
            problems.append(
                f"The waiver of {check}{where} is no longer needed: no scenario fails it. Remove it."
            )
    return problems
