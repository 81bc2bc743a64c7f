"""Runs the scenarios of `harness sweep`, several at a time if they do not disturb each other."""

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from harness.cli.arguments import say
from harness.cli.frontend import Invocation
from harness.cli.interference import FolderWatch
from harness.core.errors import CheckFailed, Mismatch
from harness.core.text import clip, count, dollars
from harness.faults.plan import Scenario
from harness.runner.acceptance import Acceptance
from harness.runner.drivers.commands import end_all
from harness.runner.options import Options
from harness.runner.replay import Runner
from harness.runner.sweep import plan_sweep
from harness.runner.sweep_policy import CLEAN_FAILED, Row, ScenarioLog, stops_the_sweep
from harness.store import cassettes
from harness.taps.dummy_keys import dummy_keys

_PROGRESS_LINES = 10


class SweepRunner:
    """Plans a command's sweep, and runs it."""

    def __init__(
        self,
        runner: Runner,
        invocation: Invocation,
        jobs: int | None,
        *,
        accept: bool,
        require_conclusive: bool,
    ) -> None:
        if not runner.cassette.exists():
            raise cassettes.missing(runner.cassette, invocation.record_command("all"))
        self.sweep = plan_sweep(runner.cassette, runner.options, functions=False)
        self.exit_code = 0
        """Set for the failures that the rows do not show."""
        self._acceptance = Acceptance(self.sweep.accepted, accept, require_conclusive)
        self._runner = runner
        self._invocation = invocation
        self._jobs = jobs or _default_jobs(runner.options)
        if _shares_watched_state(runner.options) and any(step.files for step in self.sweep.cassette.trunk):
            self._jobs = 1  # Each scenario writes the tools' changes to the same folder.

    def run(self) -> list[Row]:
        """Return a row for each scenario that was run, in the order of the plan."""
        clean, *scenarios = self.sweep.scenarios
        options = self.sweep.options
        replay_options = options
        if options.record == "branches":  # `max_spend` is then the limit of the recording, not of each run.
            replay_options = options.replace(record="none", max_spend=None)
        # The keys are held for the whole sweep, so that no run takes them away from another.
        with dummy_keys(self.sweep.cassette.header.secret_variables):
            # With anything live, running a scenario again would repeat real calls, so -j is taken on trust.
            may_interfere = self._jobs > 1 and len(scenarios) > 1 and not options.live
            folder = FolderWatch(Path.cwd()) if may_interfere else None
            clean_row = self._run_scenario(clean, replay_options)
            if stops_the_sweep(clean_row):
                say(CLEAN_FAILED)
                return [clean_row]
            if folder is None:
                rows = self._run_scenarios(scenarios, replay_options, self._jobs)
            else:
                rows = self._run_together_if_safe(scenarios, replay_options, folder)
        if options.record == "branches":
            rows |= self._record_branches(rows)
        return [clean_row, *rows.values()]

    def _run_together_if_safe(
        self, scenarios: Sequence[Scenario], options: Options, folder: FolderWatch
    ) -> dict[Scenario, Row]:
        """Run the scenarios in parallel, unless there is a sign that one at a time gives other verdicts."""
        written = folder.changed_path()
        if written is not None:  # A first run may only have filled caches, such as Python's bytecode.
            self._run_scenario((), options)
            written = folder.changed_path()
        if written is None:
            rows = self._run_scenarios(scenarios, options, self._jobs)
            written = folder.changed_path()
            if written is None and (disturbed := self._first_disturbed(rows, options)) is None:
                return rows
        if written is not None:
            sign = f"The working directory changes while the agent runs (at {clip(written)})"
        else:
            sign = f"{disturbed} has another result when it runs alone"
        remedy = "Keep the agent's files in $HARNESS_SCRATCH, or give -j 1."
        say(f"{sign}, so the scenarios run one at a time. {remedy}")
        return self._run_scenarios(scenarios, options, jobs=1)

    def _first_disturbed(self, rows: dict[Scenario, Row], options: Options) -> str | None:
        """Run alone each scenario that did not pass, and return the first whose result is then different."""
        for faults, row in rows.items():
            is_known = row["verdict"] == "pass" or (row["accepted"] and not self._acceptance.accepts_new)
            if not is_known and _result(self._run_scenario(faults, options)) != _result(row):
                return clip(row["id"], 200)
        return None

    def _record_branches(self, rows: dict[Scenario, Row]) -> dict[Scenario, Row]:
        missing = [
            faults
            for faults, row in rows.items()
            if row["left_the_recording"] or row["evidence"] == "stand-in"
        ]
        say(self.sweep.estimate(missing))
        # One at a time, so that only one call can cross the spend limit.
        recorded = self._run_scenarios(missing, self.sweep.options, jobs=1)
        budget = self._runner.frontend.shared.branch_budget
        say(f"billed {dollars(budget.spent)} for branches")
        refusal = budget.refusal(self.sweep.options.max_spend)
        if refusal and any(row["left_the_recording"] for row in recorded.values()):
            say(refusal)
            self.exit_code = 1
        return recorded

    def _run_scenarios(
        self, scenarios: Sequence[Scenario], options: Options, jobs: int
    ) -> dict[Scenario, Row]:
        with ThreadPoolExecutor(jobs) as pool:
            futures = [pool.submit(self._run_scenario, faults, options) for faults in scenarios]
            try:
                failed = 0
                for done, future in enumerate(as_completed(futures), 1):
                    failed += future.result()["verdict"] == "fail"
                    _print_progress(done, len(futures), failed)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                while not all(future.done() or future.cancelled() for future in futures):
                    end_all()
                raise
        return {faults: future.result() for faults, future in zip(scenarios, futures, strict=True)}

    def _run_scenario(self, faults: Scenario, options: Options) -> Row:
        log = ScenarioLog(faults, self._invocation.scenario_command, self._acceptance)
        try:
            with Runner(self._runner.cassette, options, self._runner.frontend, log.purpose()) as runner:
                runner.run(self._invocation.command or (), {})
        except CheckFailed as error:
            if not faults and isinstance(error, Mismatch):
                self.exit_code = 3
            return log.row(error)
        return log.row(None)


def _result(row: Row) -> tuple[str, list[tuple[str, str]]]:
    return row["verdict"], [(failure["check"], failure["cause"]) for failure in row["failures"]]


def _shares_watched_state(options: Options) -> bool:
    return not all("$HARNESS_SCRATCH" in str(getattr(watch, "path", watch)) for watch in options.watch)


def _default_jobs(options: Options) -> int:
    """Run one scenario at a time if they share anything real, and otherwise one on each core."""
    if options.live or _shares_watched_state(options):
        return 1
    return os.cpu_count() or 1


def _print_progress(done: int, size: int, failed: int) -> None:
    line = f"harness: {done} of {count(size, 'fault scenario')}, {failed} failed"
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if done == size else "", file=sys.stderr, flush=True)
    elif done * _PROGRESS_LINES // size > (done - 1) * _PROGRESS_LINES // size:
        print(line, file=sys.stderr, flush=True)
