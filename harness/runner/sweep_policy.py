"""How a sweep is judged. pytest and the command line both follow these rules.

1. Each scenario gets one `Row`, from its run and from whatever error the front end saw.
2. If `clean` fails, no fault is tried, since every scenario would be compared with the wrong outcome.
3. A scenario fails the sweep if it fails or is undecided, unless all that is wrong with it has been accepted.
   A scenario that was not run is undecided too, unless there was nothing to run or its test skipped itself.
4. A failure of `clean`, or of the run itself, cannot be accepted, because then no check has been applied.
5. A sweep that has run from end to end also fails if `clean` is inconclusive, if it decided nothing, or if
   it has a waiver or an accepted entry that it does not need.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import TypedDict, get_args

from harness.checks.causes import generalised
from harness.checks.timeline import timeline
from harness.core.errors import CannotFire, CheckFailed, HarnessError, Inconclusive, Mismatch, NotRun
from harness.core.events import Cause, Judgement, ProblemKind
from harness.core.fault import CLEAN, Fault, scenario_id
from harness.core.journal import Journal, repeated_model_calls, rework
from harness.core.text import clip, listed
from harness.runner.acceptance import Acceptance, covering, describe_entry, without_call_numbers
from harness.runner.options import Options
from harness.runner.request import SweepScenario
from harness.runner.user_checks import cause_of_error, failing_line, whose_choice, without_expansion
from harness.runner.verdict import RunResult
from harness.store.accepted import Entry

TEST_FAILED = "the test itself"
"""Takes the place of a check's name when a scenario fails although its run did not."""
COULD_NOT_RUN = "the run could not start"
CLEAN_RUN = "the clean run"
CLEAN_FAILED = "the clean run fails, so no fault was tried"
_WORST_FIRST = ("fail", "inconclusive", "not run", "pass")


class Failure(TypedDict):
    """One failed check in one scenario."""

    check: str
    cause: str
    rests_on: str
    assumed_effect: str | None
    message: str
    can_be_accepted: bool
    accepted: bool


class Row(TypedDict):
    """The result of one scenario, in plain values that an xdist worker can send."""

    id: str
    verdict: str
    accepted: bool
    """Whether it failed or is undecided, and all of that is accepted."""
    failed_checks: list[str]
    failures: list[Failure]
    is_undecided: bool
    """Whether some check could not be decided. Another may have failed."""
    accepts_undecided: bool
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
        self,
        faults: tuple[Fault, ...],
        rerun: Callable[[str], str],
        acceptance: Acceptance | None = None,
        *,
        is_rerecording: bool = False,
    ) -> None:
        """`is_rerecording` says that the cassette from which the sweep was planned is being replaced."""
        self._faults = faults
        self._rerun = rerun
        self._acceptance = acceptance or Acceptance()
        self._is_rerecording = is_rerecording
        self._row: Row | None = None
        self._results: list[RunResult] = []

    def purpose(self, check_options: Callable[[Options], None] = lambda options: None) -> SweepScenario:
        """Return what to give a `Runner`, so that it runs this scenario and reports here."""
        return SweepScenario(self._faults, self._rerun, self._add, self._add_shrunk, check_options)

    def row(
        self, error: BaseException | None, redact: Callable[[str], str] = str, *, can_be_accepted: bool = True
    ) -> Row:
        """Return the scenario's row. `error` is what the test or the command's run ended with.

        `redact` removes the secrets from the text of an error that the test itself raised.
        """
        row = deepcopy(self._row) or self._blank_row()
        if error is None and self._row is None:
            message = "The scenario was never judged. Call replay.run, and let its errors out."
            _add_failure(row, TEST_FAILED, Cause(generalised(message)), message, can_be_accepted=False)
        elif error is not None and not self._is_explained(error):
            self._add_error(row, error, redact)
        for failure in row["failures"]:
            failure["can_be_accepted"] &= can_be_accepted
        return self._with_acceptance(row)

    def skipped_row(self, reason: str) -> Row:
        """Return the row of a scenario whose test skipped itself."""
        if self._row is not None and self._row["verdict"] != "pass":
            return self.row(None)
        row = self._blank_row()
        _worsen(row, "not run", reason, is_undecided=False)
        return row

    def _is_explained(self, error: BaseException) -> bool:
        """Return whether the error only repeats what the verdict on a run says."""
        if self._row is None or self._row["verdict"] == "pass":
            return False
        if any(error is result.error for result in self._results):
            return True
        # `run.expect` may apply a check that has already failed, and been accepted.
        return isinstance(error, CheckFailed) and _expectation_of(error) in self._row["failed_checks"]

    def _add_error(self, row: Row, error: BaseException, redact: Callable[[str], str]) -> None:
        message = redact(str(error))
        if isinstance(error, CannotFire) and self._is_rerecording and not isinstance(error, NotRun):
            # A new recording may no longer have the call at which a scenario of the old one was aimed.
            _worsen(row, "not run", message, is_undecided=False)
        elif isinstance(error, NotRun | Inconclusive):
            _worsen(row, "not run" if isinstance(error, NotRun) else "inconclusive", message)
        elif self._row is None and isinstance(error, CheckFailed | HarnessError):
            check = CLEAN_RUN if isinstance(error, CheckFailed) else COULD_NOT_RUN
            _add_failure(row, check, Cause(generalised(message)), message, can_be_accepted=False)
        else:
            self._add_failed_test(row, error, redact)

    def _add_failed_test(self, row: Row, error: BaseException, redact: Callable[[str], str]) -> None:
        message, key = redact(str(error)), cause_of_error(error, redact)
        if not isinstance(error, CheckFailed | HarnessError):
            message = f"{type(error).__name__}: {without_expansion(message) or key}"
        elif expectation := _expectation_of(error):
            key = f"{expectation} fails in {redact(failing_line(error))}"
        journal = self._results[-1].journal if self._results else None
        cause = Cause(key, whose_choice(journal) if journal else "agent")
        is_about_the_run = journal is not None and not isinstance(error, HarnessError)
        _add_failure(row, TEST_FAILED, cause, message, can_be_accepted=is_about_the_run)
        if journal is not None:
            row["timeline"] = timeline(journal)

    def _add(self, result: RunResult) -> bool:
        """Take in a run. Return whether it failed only in accepted ways, so that the test can go on."""
        if result.journal.judged is None:  # The clean run that some scenarios need first.
            return False
        self._results.append(result)
        row = self._with_acceptance(self._row_for(result))
        goes_on = row["accepted"] and not row["is_undecided"] and isinstance(result.error, CheckFailed)
        self._row = row if self._row is None else _merged(self._row, row)
        return goes_on

    def _add_shrunk(self, result: RunResult) -> None:
        assert self._row is not None
        self._row["shrinks_to"] = self._row_for(result)

    def _with_acceptance(self, row: Row) -> Row:
        has_faults = bool(self._faults)
        for failure in row["failures"]:
            failure["can_be_accepted"] &= has_faults
            failure["accepted"] = failure["can_be_accepted"] and self._acceptance.allows(_entry(row, failure))
        are_accepted = [failure["accepted"] for failure in row["failures"]]
        if row["is_undecided"]:
            row["accepts_undecided"] = has_faults and self._acceptance.allows(Entry(row["id"]))
            are_accepted.append(row["accepts_undecided"])
        row["accepted"] = bool(are_accepted) and all(are_accepted)
        return row

    def _row_for(self, result: RunResult) -> Row:
        journal = result.journal
        judged, ended, cost = journal.judged, journal.ended, rework(journal)
        assert judged is not None and ended is not None
        row = self._blank_row(judged.scenario)
        row["evidence"], row["status"], row["run_id"] = journal.evidence, ended.status, journal.started.run_id
        row["waived"] = [list(pair) for pair in judged.waived]
        row["left_the_recording"] = journal.off_recording is not None
        row["rework_calls"] = sum(1 for _ in repeated_model_calls(journal))
        row["rework_usd"] = None if cost is None else float(cost)
        row["recovery"] = judged.recovery
        if judged.reason:
            verdict: Judgement = "not run" if judged.verdict == "not run" else "inconclusive"
            _worsen(row, verdict, judged.reason, is_undecided=not _is_second_fault_unreached(journal))
        for check, message in judged.failed.items():
            if isinstance(result.error, Mismatch):  # This message also has the command that records again.
                message = str(result.error)
            is_a_check = check not in get_args(ProblemKind)
            _add_failure(row, check, judged.causes[check], message, can_be_accepted=is_a_check)
        if judged.failed:
            row["timeline"] = timeline(journal)
        return row

    def _blank_row(self, name: str | None = None) -> Row:
        name = name or scenario_id(self._faults)
        return Row(
            id=name,
            verdict="pass",
            accepted=False,
            failed_checks=[],
            failures=[],
            is_undecided=False,
            accepts_undecided=False,
            evidence="recorded",
            status=None,
            recovery=None,
            messages={},
            reason="",
            waived=[],
            left_the_recording=False,
            timeline=[],
            rerun=self._rerun(name),
            run_id=None,
            rework_calls=0,
            rework_usd=0,
            shrinks_to=None,
        )


def _add_failure(row: Row, check: str, cause: Cause, message: str, *, can_be_accepted: bool) -> None:
    row["verdict"] = "fail"
    row["failures"].append(
        Failure(
            check=check,
            cause=cause.key,
            rests_on=cause.rests_on,
            assumed_effect=cause.assumed_effect,
            message=message,
            can_be_accepted=can_be_accepted,
            accepted=False,
        )
    )
    row["messages"].setdefault(check, message)
    row["failed_checks"] = list(row["messages"])


def _worsen(row: Row, verdict: Judgement, reason: str, *, is_undecided: bool = True) -> None:
    row["verdict"] = min(row["verdict"], verdict, key=_WORST_FIRST.index)
    row["reason"] = row["reason"] or reason
    row["is_undecided"] |= is_undecided


def _merged(earlier: Row, later: Row) -> Row:
    """Combine two runs of one scenario. A test may make several, and none must hide what another found."""
    worst, other = sorted([later, earlier], key=lambda row: _WORST_FIRST.index(row["verdict"]))
    worst["waived"] += other["waived"]
    worst["failures"] += other["failures"]
    worst["messages"] = other["messages"] | worst["messages"]
    worst["failed_checks"] = list(worst["messages"])
    worst["reason"] = worst["reason"] or other["reason"]
    worst["is_undecided"] |= other["is_undecided"]
    return worst


def _is_second_fault_unreached(journal: Journal) -> bool:
    """Return whether the run ended before the call that its second fault was aimed at.

    That is the scenario of the first fault alone, so nothing is left undecided. A fault that did reach its
    call and could not be delivered has that call's step.
    """
    problems = [problem for problem in journal.problems if problem.kind == "unfired"]
    has_two_faults = len(journal.started.faults) > 1
    return has_two_faults and bool(problems) and all(problem.index is None for problem in problems)


def _expectation_of(error: BaseException) -> str | None:
    """Return the name of the check with which the message of a failed `run.expect` begins."""
    match = re.match(r"(\w+): ", str(error))
    return match[1] if match else None


def _entry(row: Row, failure: Failure) -> Entry:
    return Entry(without_call_numbers(row["id"]), failure["check"], failure["cause"], failure["rests_on"])


def entries_of(rows: Iterable[Row]) -> set[Entry]:
    """Return the entries that would accept these scenarios, as far as they can be accepted."""
    entries = set()
    for row in rows:
        entries |= {_entry(row, failure) for failure in row["failures"] if failure["can_be_accepted"]}
        if row["is_undecided"] and row["id"] != CLEAN:
            entries.add(Entry(row["id"]))
    return entries


def unneeded_entries(rows: Sequence[Row], expected: Iterable[Sequence[str]]) -> list[Entry]:
    """Return the accepted entries that a complete sweep did not need. `expected` is what it could show."""
    if any(map(stops_the_sweep, rows)):
        return []
    needed = {entry for seen in entries_of(rows) for entry in covering(seen)}
    unchecked = {
        without_call_numbers(row["id"])
        for row in rows
        if row["verdict"] == "not run" or not all(failure["can_be_accepted"] for failure in row["failures"])
    }
    entries = (Entry(*fields) for fields in expected)
    return [
        entry
        for entry in entries
        if entry not in needed and without_call_numbers(entry.faults) not in unchecked
    ]


def stops_the_sweep(row: Row) -> bool:
    """Return whether no fault is to be tried after this scenario."""
    return row["id"] == CLEAN and row["verdict"] == "fail"


def fails_the_sweep(row: Row) -> bool:
    """Return whether this scenario makes the sweep fail."""
    return (row["verdict"] == "fail" or row["is_undecided"]) and not row["accepted"]


def sweep_problems(
    rows: Sequence[Row], waivers: Iterable[Sequence[str]], expected: Iterable[Sequence[str]], accept: str
) -> list[str]:
    """Return why a complete sweep fails as a whole.

    `waivers` holds each one's check and scenario pattern, `expected` the accepted entries that the sweep must
    need, and `accept` the command that writes those again.
    """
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
    if unneeded := unneeded_entries(rows, expected):
        what = "An accepted entry is" if len(unneeded) == 1 else "Accepted entries are"
        problems.append(
            f"{what} no longer needed, and would hide the bug if it came back: "
            f"{listed([describe_entry(entry) for entry in unneeded], 2)}. Update the file: {accept}"
        )
    return problems
