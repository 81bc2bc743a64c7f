"""@pytest.mark.dataset: makes one item for each case, and scores them together.

With `min_score`, a wrong answer is reported as an expected failure, so that its recording is kept. The
score is judged when the session ends, in the process that has every worker's reports.
"""

import os
from collections.abc import Generator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from harness.checks.regression import DEFAULTS
from harness.core.cassette import CaseResult
from harness.core.errors import HarnessError, Inconclusive, Mismatch, UsageError
from harness.core.text import inert, listed
from harness.pytest_plugin.cassette_names import DATASET_CASE, node_id
from harness.pytest_plugin.gates import RUNNER
from harness.pytest_plugin.late_failures import report_late_failure
from harness.pytest_plugin.redacted_reports import redacted
from harness.report.scores import CaseReport, scores
from harness.store import datasets, importers
from harness.store.amendments import amend
from harness.store.lines import display_path

if TYPE_CHECKING:
    from harness.runner.replay import Runner
    from harness.runner.trials import Trials
    from harness.store.revisions import Revision

_CASE = pytest.StashKey[CaseReport]()
_IS_BROKEN = pytest.StashKey[bool]()
"""Whether any trial of the case ended with an error of the harness."""
_LAST_FAILED = "cache/lastfailed"
_NOT_A_REASON = ("(evidence", "+  where")
"""The starts of the lines that a check, or pytest's `assert`, adds to its message."""
_EXAMPLE = 'dataset("cases.csv", min_score=0.85, by="topic")'


@dataclass(frozen=True)
class _Member:
    """What a case's item knows of its data set. It is the second argument of the item's own marker."""

    id: str
    group: str | None
    total: int
    min_score: float | None
    by: str | None


class Datasets:
    """The pytest plugin for every data set of one invocation."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._has_trials = config.getoption("harness_trials") is not None
        self._cases: dict[str, CaseReport] = {}
        self._failed_datasets: set[str] = set()

    def generate(self, metafunc: pytest.Metafunc) -> None:
        """Parametrise a test with the cases of its data set."""
        definition = metafunc.definition
        mark = definition.get_closest_marker("dataset")
        assert mark is not None
        try:
            if "case" not in metafunc.fixturenames:
                if mark not in definition.own_markers:
                    return  # The marker is its module's or its class's.
                raise UsageError("It is marked `dataset` but does not take `case`. Add the argument.")
            file, min_score, by = _read_marker(mark)
            if min_score is not None and definition.get_closest_marker("sweep"):
                raise UsageError("A sweep has findings, not a score. Leave out min_score, or the sweep.")
            path = self._find(file, definition.path.parent)
            cases = datasets.load(path)
            if by is not None and not any(by in case for case in cases):
                raise UsageError(
                    f"`by` names {by!r}, but {display_path(path)} has no such field. "
                    f"Choose one of: {listed(list(cases[0]), 20)}."
                )
        except HarnessError as error:
            raise pytest.Collector.CollectError(inert(f"{definition.name}: {error}")) from None
        parameters = []
        for case, group in zip(cases, datasets.groups(cases, by) if by else [None] * len(cases), strict=True):
            member = _Member(case.id, group, len(cases), min_score, by)
            own_cassette = case["cassette"] if path.is_dir() else None
            own_mark = getattr(pytest.mark, DATASET_CASE)(case.label, member, cassette=own_cassette)
            parameters.append(pytest.param(case, id=case.label, marks=own_mark))
        metafunc.parametrize("case", parameters, indirect=True)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        """Catch a wrong answer ahead of the other plugins, so that their own checks still apply."""
        __tracebackhide__ = True
        if _CASE not in item.stash or RUNNER not in item.stash:
            return (yield)
        case, runner = item.stash[_CASE], item.stash[RUNNER]
        try:
            yield
        except BaseException as error:
            if isinstance(error, HarnessError):
                item.stash[_IS_BROKEN] = True
            if self._has_trials or not _is_wrong_answer(error, runner):
                raise
            lines = [line.strip() for line in redacted(str(error), item).strip().splitlines()]
            case["reason"] = " ".join(line for line in lines[:2] if not line.startswith(_NOT_A_REASON))
            self._note_answer(case, runner, passed=False)
            if case["min_score"] is None:
                raise
            for run in runner.passed:
                run.searches.clear()  # The `targets` gate would fail the case, and hold back its recording.
        else:
            if runner.passed and not self._has_trials:
                self._note_answer(case, runner, passed=True)
            else:
                case["result"] = "passed"

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if report.when == "setup" and (case := _new_report(item, self._config)):
            item.stash[_CASE] = case
        if _CASE not in item.stash or report.when == "teardown":
            return report
        case = item.stash[_CASE]
        if report.skipped:
            case["result"] = "skipped"
        elif report.passed and report.when == "call" and case["result"] == "wrong":
            _excuse(report, case["reason"])
        report.harness_case = case.copy()
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if case := getattr(report, "harness_case", None):
            self._cases[report.nodeid] = case

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput") or self._config.getoption("setuponly", False):
            return
        is_shard = not (self._config.getoption("harness_shard") or "/1").endswith("/1")
        for score in scores(self._cases.values()):
            if problems := score.problems(is_shard=is_shard):
                self._failed_datasets.add(score.test)
                message = "\n".join([*map(inert, problems), *score.lines()])
                report_late_failure(session, score.test, message, "call", is_group=True)

    @pytest.hookimpl(trylast=True, specname="pytest_sessionfinish")
    def pytest_sessionfinish_for_last_failed(self) -> None:
        """Make `--lf` run every case of a data set that failed, since only all of them have a score."""
        cache = getattr(self._config, "cache", None)
        if cache is None or not self._failed_datasets:
            return
        failed = cache.get(_LAST_FAILED, {})
        failed |= {name: True for name, case in self._cases.items() if case["test"] in self._failed_datasets}
        cache.set(_LAST_FAILED, {name: True for name in failed if name not in self._failed_datasets})

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for score in scores(self._cases.values()):
            terminalreporter.write_line(f"Data set {inert(score.test)}")
            for line in score.lines():
                terminalreporter.write_line(f"  {line}")

    def _find(self, file: Path, test_folder: Path) -> Path:
        """Return the data set's path: beside the test, or else from the project's root."""
        places = list(dict.fromkeys([test_folder / file, self._config.rootpath / file]))
        if found := next((place for place in places if place.exists()), None):
            return found
        raise UsageError(f"There is no data set at {' or '.join(map(display_path, places))}. Check the path.")

    @cached_property
    def _revision(self) -> "Revision | None":
        from harness.store.revisions import Revision

        ref = self._config.getoption("harness_baseline")
        return None if ref is None else Revision(ref, self._config.rootpath)

    def _note_answer(self, case: CaseReport, runner: "Runner", *, passed: bool) -> None:
        """Store the answer with a new recording, and look up what it was at the baseline."""
        __tracebackhide__ = True
        path, frontend, spec = runner.cassette, runner.frontend, runner.passed[-1].spec
        result = CaseResult(case["test"], case["id"], passed, case["group"])
        try:
            if spec.options.record in ("missing", "all") or frontend.updates_outcomes:
                if (
                    not importers.is_foreign(path)
                    and (file := frontend.shared.recorded.get(path) or path).exists()
                ):
                    amend(file, path, lambda cassette: replace(cassette, case=result))
            elif spec.mode.cassette is not None:
                case["is_stored"] = spec.mode.cassette.case == result
            if self._revision is not None:
                before = self._revision.cassette(path, spec.options.redact)
                case["ref"] = self._revision.ref
                case["passed_before"] = before.case.passed if before and before.case else None
                case["tolerance"] = spec.options.tolerance.get("cases", case["tolerance"])
        except HarnessError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        case["result"] = "passed" if passed else "wrong"


def is_scored(item: pytest.Item) -> bool:
    """Return whether an item is a case that counts towards a score."""
    return _CASE in item.stash


def score_trials(item: pytest.Item, report: pytest.TestReport, trials: "Trials") -> None:
    """Put a case's trials on its report. With min_score, the pass rate over the whole set decides."""
    if not is_scored(item):
        return
    case = item.stash[_CASE].copy()
    case["trials"] = [trials.passed, trials.n]
    if len(trials.results) < trials.n or item.stash.get(_IS_BROKEN, False):
        case["result"] = "error"
    elif trials.passed == trials.n:
        case["result"] = "passed"
    else:
        case["result"], case["reason"] = "wrong", f"{trials.passed} of {trials.n} trials passed"
        if case["min_score"] is not None:
            _excuse(report, case["reason"])
    if case["min_score"] is not None and item.config.getoption("harness_min_pass_rate") is not None:
        case["min_score"] = max(case["min_score"], trials.min_pass_rate)
    vars(report)["harness_case"] = case


def _read_marker(mark: pytest.Mark) -> tuple[Path, float | None, str | None]:
    if unknown := mark.kwargs.keys() - {"min_score", "by"}:
        raise UsageError(f"The dataset marker has no option {min(unknown)!r}. Write it as {_EXAMPLE}.")
    if len(mark.args) != 1 or not isinstance(mark.args[0], str | os.PathLike):
        raise UsageError(f"The dataset marker takes one file, and then options by name, as in {_EXAMPLE}.")
    min_score, by = mark.kwargs.get("min_score"), mark.kwargs.get("by")
    if min_score is not None and (type(min_score) not in (int, float) or not 0 <= min_score <= 1):
        raise UsageError(f"min_score is a share from 0 to 1, such as 0.85, not {min_score!r}.")
    if by is not None and not (isinstance(by, str) and by):
        raise UsageError(f'`by` is the name of one field, such as "topic", not {by!r}.')
    return Path(mark.args[0]), min_score, by


def _new_report(item: pytest.Item, config: pytest.Config) -> CaseReport | None:
    """Return the report of a case that has no answer yet, or None for any other item."""
    mark = item.get_closest_marker(DATASET_CASE)
    if mark is None or item.get_closest_marker("sweep"):
        return None
    label, member = mark.args
    # Each set of the test's other parameters, such as a model, gets a score of its own.
    other_parameters = item.name.partition("[")[2][:-1].replace(label, "", 1).strip("-")
    test = node_id(item).removesuffix(item.name) + item.name.partition("[")[0]
    return CaseReport(
        test=f"{test}[{other_parameters}]" if other_parameters else test,
        id=member.id,
        total=member.total,
        min_score=member.min_score,
        by=member.by,
        group=member.group,
        result="error",
        reason="",
        trials=None,
        ref=None,
        passed_before=None,
        tolerance=DEFAULTS["cases"],
        is_stored=True,
    )


def _is_wrong_answer(error: BaseException, runner: "Runner") -> bool:
    """Return whether the test's own check failed, after runs and judges that all went as they should."""
    is_check = isinstance(error, AssertionError | pytest.fail.Exception)
    if not is_check or isinstance(error, Mismatch | Inconclusive | HarnessError | pytest.xfail.Exception):
        return False
    results = [*(run.result for run in runner.passed), *runner.frontend.judge_runs]
    # A runner keeps the redactor of every run, so a spare one belongs to a run that raised.
    has_all_runs = 0 < len(runner.passed) == len(runner.redactors)
    return has_all_runs and all(result.error is None for result in results)


def _excuse(report: pytest.TestReport, reason: str) -> None:
    """Turn a case's report into an expected failure, which fails neither the session nor the recording."""
    report.outcome, report.longrepr = "skipped", None
    report.wasxfail = f"wrong answer: {inert(reason)}"
    vars(report).update(harness_is_wrong_answer=True, harness_message=report.wasxfail)
