"""Reports what the judges cost, apart from what the agents cost."""

from collections.abc import Generator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import pytest

from harness.pytest_plugin.cassette_names import command_line_id
from harness.pytest_plugin.gates import RUNNER

if TYPE_CHECKING:
    from harness.report.spend import Summary


class JudgeSpend:
    """The pytest plugin that puts the judges' totals on each report, and adds them up."""

    def __init__(self) -> None:
        self._runs: list[Summary] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        runner = item.stash.get(RUNNER, None)
        if report.when == "call" and runner is not None and runner.frontend.judge_runs:
            from harness.report.spend import summarise
            from harness.runner.change_advice import failure_cause

            report.harness_judges = [summarise(result.journal) for result in runner.frontend.judge_runs]
            latest = runner.frontend.judge_runs[-1]
            if call.excinfo and call.excinfo.value is latest.error and (cause := failure_cause(latest)):
                # A rubric that many tests share is then reported once.
                report.harness_cause = asdict(cause) | {"file": command_line_id(item).partition("::")[0]}
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._runs += getattr(report, "harness_judges", ())

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._runs:
            from harness.report.spend import totals_line

            terminalreporter.write_line(f"Judges, counted apart: {totals_line(self._runs)}")
