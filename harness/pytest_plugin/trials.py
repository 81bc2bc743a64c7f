"""--harness-trials: each eval is run several times with a live model, and reported once."""

from collections.abc import Generator
from decimal import Decimal
from typing import Any

import pytest

from harness.core.errors import HarnessError
from harness.core.text import inert
from harness.pytest_plugin import compat
from harness.pytest_plugin.cassette_names import case_of
from harness.pytest_plugin.datasets import is_scored, score_trials
from harness.pytest_plugin.gates import set_junit_properties
from harness.pytest_plugin.remote import is_distributed
from harness.runner.frontend import SpendBudget
from harness.runner.modes import trial_request
from harness.runner.options import Options
from harness.runner.replay import Replay, runner_of
from harness.runner.trials import TrialSet, trials_as_json

_NO_CEILING = "--harness-trials calls a live model. Give the most that it may cost: --harness-max-spend=USD."


class TrialRuns:
    """The pytest plugin that repeats each eval, and replaces its result with the pass rate."""

    def __init__(self, config: pytest.Config) -> None:
        self._option = config.getoption
        if is_distributed(config):
            raise pytest.UsageError(
                "max_spend cannot be enforced across workers. Run trials without -n or --tx."
            )
        if self._option("harness_record") not in (None, "none"):
            raise pytest.UsageError(
                "Trials record nothing. Record first, and run --harness-trials separately."
            )
        if self._option("harness_baseline") is not None:
            raise pytest.UsageError("--harness-baseline compares replays, not trials. Run them separately.")
        self._budget = SpendBudget()
        self._current: TrialSet | None = None
        self._lines: list[str] = []
        self._has_tried = False
        try:
            given = {"max_spend": self._option("harness_max_spend")}
            if (ceiling := Options().with_(given, "The command line").max_spend) is None:
                raise pytest.UsageError(_NO_CEILING)
            self._ceiling: Decimal = ceiling
            self._new_set()
        except HarnessError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self) -> Generator[None, Any, Any]:
        value = yield
        if isinstance(value, Replay) and self._current is not None:
            runner = runner_of(value)
            if trial_request(runner.purpose) is None:
                runner.purpose = self._current.request()
                runner.options = runner.options.replace(record="none")
        return value

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if (
            "replay" not in getattr(item, "fixturenames", ())
            or case_of(item)
            or item.get_closest_marker("xfail")
        ):
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        self._current = self._new_set()
        try:
            reports = self._run_trials(item, nextitem, self._current)
        finally:
            self._current = None
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._lines if self._has_tried else ["No eval was tried with a live model."]:
            terminalreporter.write_line(line)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if (
            not self._has_tried
            and session.exitstatus == pytest.ExitCode.OK
            and not self._option("collectonly")
        ):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _new_set(self) -> TrialSet:
        min_pass_rate = self._option("harness_min_pass_rate")
        return TrialSet(
            self._option("harness_trials"),
            self._ceiling,
            1.0 if min_pass_rate is None else min_pass_rate,
            budget=self._budget,
        )

    def _run_trials(
        self, item: pytest.Item, nextitem: pytest.Item | None, trials: TrialSet
    ) -> list[pytest.TestReport]:
        """Run the test with fresh fixtures each time. With no money left it runs once, to report that."""
        runs, judges, seconds = [], [], 0.0
        while True:
            reports = compat.run_unreported(item, nextitem)
            runs += [run for report in reports for run in vars(report).pop("harness_runs", ())]
            judges += [run for report in reports for run in vars(report).pop("harness_judges", ())]
            seconds += sum(report.duration for report in reports if report.when == "call")
            main_report = reports[-2]
            if runs:
                vars(main_report).update(harness_runs=runs, harness_test=item.nodeid)
            if judges:
                vars(main_report).update(harness_judges=judges)
            failure = next((report for report in reports if not report.passed), None)
            message = None if failure is None else str(getattr(failure, "harness_message", "It failed."))
            if trials.journals and main_report.when == "call":
                is_inconclusive = main_report.skipped or getattr(failure, "harness_is_inconclusive", False)
                trials.end_trial(
                    f"The test was skipped: {message}" if main_report.skipped else message,
                    is_inconclusive=is_inconclusive,
                )
            elif trials.results:  # What the earlier trials showed must not be lost.
                trials.stop_reason = f"The next run of the test made no trial. {message or ''}".rstrip()
            else:
                return reports  # The test made no trial, for example because its run has faults.
            if not trials.wants_more():
                break
        figures = trials.figures()
        lines = str(figures).splitlines()
        self._has_tried = True
        if not is_scored(item) or figures.passed < figures.n:  # A data set has one line for all its cases.
            self._lines += [f"Trials of {inert(item.nodeid)}", *(f"  {line}" for line in lines)]
        message = "\n".join([figures.complaint, *lines]) if figures.complaint else None
        vars(main_report).pop("wasxfail", None)  # With it, pytest would not count a failure.
        main_report.outcome, main_report.longrepr, main_report.duration = (
            "failed" if message else "passed",
            message,
            seconds,
        )
        vars(main_report).update(
            harness_message=message or "", harness_trials={**trials_as_json(figures), "lines": lines}
        )
        score_trials(item, main_report, figures)
        set_junit_properties(item, main_report)
        reports[-1].user_properties = main_report.user_properties
        return reports
