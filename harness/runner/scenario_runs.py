"""The runs behind one scenario: a clean run if it needs one, the scenario, and simpler ones if it fails."""

import shutil
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from harness.core.errors import CheckFailed, HarnessError, NotRun
from harness.core.fault import scenario_id
from harness.core.lazy import dataclass
from harness.faults.plan import simpler
from harness.runner.modes import needs_clean_run_first, requested_faults, sweep_scenario
from harness.runner.request import RESTARTING_FAULTS, Ordinary, RunRequest, SweepScenario, fault_name
from harness.runner.spec import FinishedRun
from harness.runner.verdict import RunResult
from harness.taps.inside.scope import OUTSIDE, entered
from harness.taps.platforms import need_posix

if TYPE_CHECKING:
    from harness.runner.crash.launcher import AgentLauncher

__tracebackhide__ = True


@dataclass
class Step:
    """One run for the caller to make, inside `with step.running():`. The caller sets `finished`."""

    request: RunRequest
    is_optional: bool = False
    """Whether the series goes on if this run cannot start."""
    finished: FinishedRun | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        except HarnessError:
            if not self.is_optional:
                raise


class Series:
    """Yields the runs to make, so that the synchronous and the asynchronous runner can share this logic."""

    def __init__(self, request: RunRequest, report: Callable[[FinishedRun], None], replay: object) -> None:
        """`report` receives each run that counts. `replay` is the `Replay` that the agent may refer to."""
        self.finished: FinishedRun | None = None
        """The run whose verdict stands: the scenario, or else the clean run that failed ahead of it."""
        self._request = request
        self._report = report
        self._sweep = sweep_scenario(request.purpose)
        self._cleanup = ExitStack()
        self._scratch_copy = ""
        self._latest: FinishedRun | None = None
        # This comes before any run, which might leave state in the objects that the agent holds.
        self.launcher = self._prepare_restarts(replay)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def __iter__(self) -> Iterator[Step]:
        request, sweep = self._request, self._sweep
        needs_clean_run = needs_clean_run_first(request)
        may_shrink = sweep is not None and len(sweep.faults) > 1 and request.options.record != "branches"
        if needs_clean_run or may_shrink:
            self._scratch_copy = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="harness-"))
            shutil.copytree(request.scratch, self._scratch_copy, symlinks=True, dirs_exist_ok=True)
        if needs_clean_run:
            result = yield from self._clean_run()
            if result.error is not None:
                return
        result = yield from self._reported(request)
        # The runs of a search are not reported, so they must be free.
        if sweep is not None and may_shrink and result.error is not None and result.journal.billed == 0:
            yield from self._shrink(sweep, result)

    def _prepare_restarts(self, replay: object) -> "AgentLauncher | None":
        request = self._request
        names = {fault_name(fault) for fault in requested_faults(request)}
        if "crash" in names and self._sweep and callable(request.agent) and request.options.resume is None:
            raise NotRun("There is no way to start the agent again. Give one: run(task, resume=resume).")
        if not names & RESTARTING_FAULTS:
            return None
        need_posix("A run with `crash` or `redeliver`", "forks and signals")
        from harness.runner.crash.launcher import AgentLauncher

        with entered(OUTSIDE):
            launcher = AgentLauncher(
                request.agent,
                request.options,
                streams="pass" if request.shows_output else "capture",
                patches=request.frontend.patched_attributes(),
                replay=replay,
            )
        self._cleanup.callback(launcher.close)
        return launcher

    def _reported(self, request: RunRequest) -> Generator[Step, None, RunResult]:
        step = Step(request)
        yield step
        assert step.finished is not None
        finished = self._latest = step.finished
        if self._sweep is not None and self._sweep.on_result(finished.result):
            # An accepted finding must not keep the test's own assertions from running.
            finished = replace(finished, result=replace(finished.result, verdict="pass", error=None))
        self.finished = finished
        self._report(finished)
        return finished.result

    def _clean_run(self) -> Generator[Step, None, RunResult]:
        request = self._request
        failed_before = request.frontend.shared.failed_clean_runs
        if request.cassette in failed_before:
            raise CheckFailed(
                "This scenario needs a clean run first, and that has already failed. Fix it first."
            )
        failed_before.add(request.cassette)  # Until it passes, which covers a run that cannot start.
        options = request.options.replace(faults=())
        result = yield from self._reported(
            replace(request, options=options, purpose=Ordinary(), shows_output=False)
        )
        if result.error is None:
            failed_before.discard(request.cassette)
            self._reset_scratch()
        return result

    def _shrink(self, sweep: SweepScenario, failure: RunResult) -> Iterator[Step]:
        """Look for the fewest and earliest faults that still fail one of the same checks."""
        judged = failure.journal.judged
        if judged is None or judged.verdict != "fail" or not isinstance(failure.error, CheckFailed):
            return
        smallest, faults = failure, sweep.faults
        tried, candidates = {faults}, list(simpler(faults))
        while candidates:
            candidate = candidates.pop(0)
            if candidate in tried:
                continue
            tried.add(candidate)
            self._reset_scratch()
            step = Step(replace(self._request, purpose=replace(sweep, faults=candidate)), is_optional=True)
            yield step
            if step.finished is None:
                continue
            self._latest, result = step.finished, step.finished.result
            if result.error is not None and not isinstance(result.error, Exception):
                self.finished = step.finished  # An interrupt ends the search.
                return
            if result.journal.judged and result.journal.judged.failed.keys() & judged.failed.keys():
                smallest, faults, candidates = result, candidate, list(simpler(candidate))
        self._reset_workspace()
        if smallest is not failure:
            sweep.on_shrunk(smallest)
            name = scenario_id(faults)
            failure.error.args = (f"{failure.error}\nIt shrinks to {name}: {sweep.rerun(name)}",)

    def _reset_workspace(self) -> None:
        if self._latest is not None:
            self._latest.reset_workspace()

    def _reset_scratch(self) -> None:
        """Put the scratch folder and any workspace back as the test left them, at the same paths."""
        self._reset_workspace()
        shutil.rmtree(self._request.scratch, ignore_errors=True)
        shutil.copytree(self._scratch_copy, self._request.scratch, symlinks=True, dirs_exist_ok=True)
