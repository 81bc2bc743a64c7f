"""--harness-trials: each eval is run several times with a live model, and reported once."""

from collections.abc import Generator
from decimal import Decimal
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from harness.core.errors import HarnessError
from harness.core.text import inert
from harness.pytest_plugin.cassette_names import case_of
from harness.pytest_plugin.gates import put_properties
from harness.pytest_plugin.remote import is_distributed
from harness.runner.host import Purse
from harness.runner.options import Options
from harness.runner.replay import Replay
from harness.runner.trials import TrialSet

_NO_CEILING = "--harness-trials calls a live model. Give the most that it may cost: --harness-max-spend=USD."


class TrialRuns:
    def __init__(self, config: pytest.Config) -> None:
        self._option = config.getoption
        if is_distributed(config):
            raise pytest.UsageError("One ceiling cannot hold across workers. Run trials without -n or --tx.")
        if self._option("harness_record") not in (None, "none"):
            raise pytest.UsageError("Trials record nothing. Record first, and run --harness-trials apart.")
        if self._option("harness_baseline") is not None:
            raise pytest.UsageError("--harness-baseline compares replays, not trials. Run the two apart.")
        self._purse = Purse()
        self._current: TrialSet | None = None
        self._lines: list[str] = []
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
        made = yield
        if isinstance(made, Replay) and self._current is not None and made._host.departure is None:
            made._host = self._current.hosted(made._host)
            made._options = made._options.with_({"record": "none"}, "Trials")
        return made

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
            reports = self._tried(item, nextitem, self._current)
        finally:
            self._current = None
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._lines or ["No eval was tried with a live model."]:
            terminalreporter.write_line(line)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if not self._lines and session.exitstatus == pytest.ExitCode.OK and not self._option("collectonly"):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def _new_set(self) -> TrialSet:
        least = self._option("harness_min_pass_rate")
        return TrialSet(
            self._option("harness_trials"), self._ceiling, 1.0 if least is None else least, purse=self._purse
        )

    def _tried(
        self, item: pytest.Item, nextitem: pytest.Item | None, trials: TrialSet
    ) -> list[pytest.TestReport]:
        """With fresh fixtures each time. Even with no money left it runs once, to be refused and reported."""
        runs, seconds = [], 0.0
        while True:
            if getattr(item, "cls", None) is not None:  # Or the trials would share one instance.
                vars(item).pop("_instance", None)
                item._obj = None  # type: ignore[attr-defined]
            reports = runtestprotocol(item, log=False, nextitem=nextitem)
            runs += [run for one in reports for run in vars(one).pop("harness_runs", ())]
            seconds += sum(one.duration for one in reports if one.when == "call")
            told = reports[-2]
            if runs:
                vars(told).update(harness_runs=runs, harness_test=item.nodeid)
            bad = next((one for one in reports if not one.passed), None)
            words = None if bad is None else str(getattr(bad, "harness_message", "It failed."))
            if trials.journals and told.when == "call":
                is_open = told.skipped or getattr(bad, "harness_is_open", False)
                trials.judge(f"The test was skipped: {words}" if told.skipped else words, is_open=is_open)
            elif trials.results:  # What the earlier trials showed must not be lost.
                trials.stopped = f"The next run of the test made no trial. {words or ''}".rstrip()
            else:
                return reports  # It was no trial, as a run with faults is not.
            if not trials.wants_more():
                break
        figures = trials.figures()
        lines = figures._lines()
        self._lines += [f"Trials of {inert(item.nodeid)}", *(f"  {line}" for line in lines)]
        message = "\n".join([figures.complaint, *lines]) if figures.complaint else None
        vars(told).pop("wasxfail", None)  # With it, pytest would not count a failure.
        told.outcome, told.longrepr, told.duration = "failed" if message else "passed", message, seconds
        vars(told).update(
            harness_message=message or "", harness_trials={**figures._as_json(), "lines": lines}
        )
        put_properties(item, told)
        reports[-1].user_properties = told.user_properties
        return reports
