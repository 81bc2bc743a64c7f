"""--harness-report: writes the viewer's page, with every test and run that any worker reported."""

from collections.abc import Iterable
from pathlib import Path

import pytest

from harness.core.errors import HarnessError
from harness.core.text import count
from harness.report.viewer import page
from harness.report.viewer.runs import RunCollection
from harness.runner.options import project_options
from harness.store.journals import runs_folder
from harness.store.lines import display_path
from harness.store.sessions import Session


class HtmlReport:
    """The page of one session. It is also written at the start, so that no older one outlives a kill."""

    def __init__(self, config: pytest.Config, file: str) -> None:
        self.lines: list[str] = []
        """What the terminal summary says."""
        self._root = config.rootpath
        self._path = config.invocation_params.dir / Path(file).expanduser()
        self._runs = RunCollection()
        self._unreadable: list[str] = []
        try:
            page.check_destination(self._path)
        except HarnessError as error:
            raise pytest.UsageError(f"--harness-report: {error}") from None

    def read_runs(self, reports: Iterable[object]) -> None:
        """Read the journals that these reports name. Do that before the suite deletes the old ones."""
        ids = {run["run_id"] for report in reports for run in getattr(report, "harness_runs", ())}
        if ids:  # Otherwise, bad settings may be what kept the tests from running.
            self._runs = RunCollection(project_options(self._root).volatile)
            self._unreadable = self._runs.add_journals(runs_folder(self._root), sorted(ids))

    def write(self, session: Session) -> bool:
        """Write the page. Return whether that worked."""
        try:
            page.write(self._path, self._runs, [session])
        except HarnessError as error:
            self.lines = [f"--harness-report: {error}"]
            return False
        wrote = f"Wrote {count(len(self._runs.runs), 'run')} to {display_path(self._path)}"
        self.lines = [*self._unreadable, wrote]
        return True
