"""--harness-report: writes the viewer's page, with every run that any worker reported."""

from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from harness.core.errors import HarnessError
from harness.core.text import count
from harness.report.viewer import grids, page
from harness.report.viewer.runs import RunCollection
from harness.runner.options import project_options
from harness.runner.sweep_policy import Row
from harness.store.journals import runs_folder
from harness.store.lines import display_path


class HtmlReport:
    """The pytest plugin that collects runs and scenarios, and writes the page when the session ends."""

    def __init__(self, config: pytest.Config, file: str) -> None:
        self._root = config.rootpath
        self._path = config.invocation_params.dir / Path(file).expanduser()
        try:
            page.check_destination(self._path)
        except HarnessError as error:
            raise pytest.UsageError(f"--harness-report: {error}") from None
        self._tests: dict[str, str] = {}
        """The test that made each run, by the run's id."""
        self._failed: set[str] = set()
        self._sweeps: dict[str, dict[int, Row]] = defaultdict(dict)
        self._lines: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._tests |= {run["run_id"]: report.nodeid for run in getattr(report, "harness_runs", ())}
        if report.failed:
            self._failed.add(report.nodeid)
        about = getattr(report, "harness_scenario", None)
        if about and about["row"]:
            self._sweeps[about["test"]][about["number"]] = about["row"]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        # Read before the suite deletes old journals, and write after it has reported late failures.
        runs = self._read()
        yield
        try:
            self._write(runs)
        except HarnessError as error:
            self._lines.append(f"--harness-report: {error}")
            session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._lines:
            terminalreporter.write_line(line)

    def _read(self) -> RunCollection:
        runs = RunCollection()
        if self._tests:  # Otherwise, bad settings may be what kept the tests from running.
            runs = RunCollection(project_options(self._root).volatile)
            self._lines += runs.add_journals(runs_folder(self._root), self._tests)
        return runs

    def _write(self, runs: RunCollection) -> None:
        for run in runs.runs.values():
            run["test"] = "failed" if self._tests[run["id"]] in self._failed else None
        # Failures come first, and the order does not depend on which worker was faster.
        order = sorted(
            runs.runs, key=lambda run_id: (not runs.runs[run_id]["test"], self._tests[run_id], run_id)
        )
        runs.runs = {run_id: runs.runs[run_id] for run_id in order}
        sweeps = [
            grids.from_rows(test, [rows[number] for number in sorted(rows)], runs.runs)
            for test, rows in sorted(self._sweeps.items())
        ]
        page.write(self._path, runs, sweeps)
        self._lines.append(f"Wrote {count(len(runs.runs), 'run')} to {display_path(self._path)}")
