"""Reports what the judges cost, apart from what the agents cost."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from harness.pytest_plugin.gates import RUNNER

if TYPE_CHECKING:
    from harness.report.spend import Summary


class JudgeSpend:
    """The pytest plugin that puts the judges' totals on each report, and adds them up."""

    def __init__(self) -> None:
        self._runs: list[Summary] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        runner = item.stash.get(RUNNER, None)
        if report.when == "call" and runner is not None and getattr(runner.frontend, "judge_runs", None):
            from harness.report.spend import summarise

            report.harness_judges = [summarise(result.journal) for result in runner.frontend.judge_runs]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._runs += getattr(report, "harness_judges", ())

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._runs:
            from harness.report.spend import totals_line

            terminalreporter.write_line(f"Judges, counted apart: {totals_line(self._runs)}")
