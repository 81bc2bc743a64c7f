"""`harness sweep --report`."""

from collections.abc import Sequence
from pathlib import Path

from harness.cli.arguments import say
from harness.core.text import count
from harness.report.sweep import Row
from harness.report.viewer import grids, page
from harness.report.viewer.runs import Runs
from harness.runner.replay import Replay
from harness.store.journals import runs_folder
from harness.store.lines import shown


class SweepPage:
    """Read before old journals are forgotten, and written once the verdicts are safely printed."""

    def __init__(self, path: Path) -> None:
        page.check_destination(path)
        self._path = path
        self._runs = Runs()

    def read(self, replay: Replay, rows: Sequence[Row]) -> None:
        self._runs = Runs(replay._options.volatile)
        run_ids = filter(None, (row["run_id"] for row in rows))
        for line in self._runs.add_journals(runs_folder(replay._host.root), run_ids):
            say(line)

    def write(self, title: str, rows: Sequence[Row]) -> None:
        page.write(self._path, self._runs, [grids.of_rows(title, rows, self._runs.runs)])
        say(f"wrote {count(len(self._runs.runs), 'run')} to {shown(self._path)}")
