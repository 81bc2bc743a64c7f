"""The runs behind one call of `run`: a clean one if the scenario needs it, the scenario, and smaller ones."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from harness.core.errors import CheckFailed, HarnessError
from harness.core.fault import scenario_id
from harness.core.journal import Journal
from harness.faults.plan import Scenario, simpler
from harness.runner.host import Host
from harness.runner.options import Options
from harness.runner.run import Run
from harness.store import cassettes

__tracebackhide__ = True


@dataclass
class Order:
    """One run to make."""

    options: Options
    host: Host
    scratch: Path
    holds_errors: bool = False
    run: Run | None = None
    error: Exception | None = None

    @contextmanager
    def judged(self) -> Iterator[None]:
        try:
            yield
        except (CheckFailed, HarnessError) as error:
            if not self.holds_errors:
                raise
            self.error = error


class Series:
    def __init__(self, path: Path, options: Options, host: Host, scratch: Path) -> None:
        self._path = path
        self._options = options
        self._host = host
        self._scratch = scratch
        self._journal: Journal | None = None
        self._copy: tempfile.TemporaryDirectory[str] | None = None
        self._is_shrunk = len(host.scenario or ()) > 1 and options.record != "branches"
        self._main = Order(options, replace(host, on_run=self._heard), scratch, self._is_shrunk)

    @property
    def main(self) -> Order:
        return self._main

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._copy is not None:
            self._copy.cleanup()

    def __iter__(self) -> Iterator[Order]:
        needs_clean = self._needs_a_clean_run()
        if needs_clean or self._is_shrunk:
            self._copy = tempfile.TemporaryDirectory(prefix="harness-")
            shutil.copytree(self._scratch, self._copy.name, symlinks=True, dirs_exist_ok=True)
        if needs_clean:
            yield from self._clean_run()
        yield self._main
        if self._main.error is not None:
            yield from self._shrink(self._main.error)

    def run(self) -> Run:
        if self._main.error is not None:
            raise self._main.error
        assert self._main.run is not None
        return self._main.run

    def _heard(self, journal: Journal) -> None:
        self._journal = journal
        self._host.on_run(journal)

    def _clean_run(self) -> Iterator[Order]:
        if self._path in self._host.unrecorded:
            raise CheckFailed(
                "This scenario needs a clean run first, and that has failed already. Mend it first."
            )
        self._host.unrecorded.add(self._path)
        plain = self._options.model_copy(update={"faults": ()})
        yield Order(plain, replace(self._host, scenario=None, streams="capture"), self._scratch)
        self._host.unrecorded.discard(self._path)
        self._reset_scratch()

    def _needs_a_clean_run(self) -> bool:
        """To record the trunk, to refresh its outcome, or to stand for an outcome that is not stored."""
        host = self._host
        if (host.scenario is None and not self._options.faults) or host.recorded.get(self._path):
            return False
        if self._options.record in ("missing", "all") or (host.update and host.scenario == ()):
            return True
        if not self._path.is_file() or self._path in host.outcomes:
            return False
        return host.on_update is not None or cassettes.load_shared(self._path).outcome is None

    def _shrink(self, error: Exception) -> Iterator[Order]:
        """The fewest and earliest faults that still fail one of the same checks."""
        first = smallest = self._journal
        if first is None or first.judged is None or first.judged.verdict != "fail":
            return
        scenario: Scenario = self._host.scenario or ()
        tried, candidates = {scenario}, list(simpler(scenario))
        while candidates:
            candidate = candidates.pop(0)
            if candidate in tried:
                continue
            tried.add(candidate)
            heard: list[Journal] = []
            self._reset_scratch()
            yield Order(
                self._options,
                replace(self._host, scenario=candidate, on_run=heard.append),
                self._scratch,
                True,
            )
            if heard and heard[0].judged and heard[0].judged.failed.keys() & first.judged.failed.keys():
                smallest, scenario, candidates = heard[0], candidate, list(simpler(candidate))
        if smallest is not None and smallest is not first:
            self._host.on_shrunk(smallest)
            rerun = f": {self._host.rerun(scenario_id(scenario))}" if self._host.rerun else ""
            error.args = (f"{error}\nIt shrinks to {scenario_id(scenario)}{rerun}",)

    def _reset_scratch(self) -> None:
        """The agent may have been built around this folder, so each run has it as the test left it."""
        assert self._copy is not None
        shutil.rmtree(self._scratch, ignore_errors=True)
        shutil.copytree(self._copy.name, self._scratch, symlinks=True, dirs_exist_ok=True)
