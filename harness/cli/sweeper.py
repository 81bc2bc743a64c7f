"""Runs a command's scenarios, several at a time."""

import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

from harness.cli.arguments import say
from harness.cli.running import Invocation
from harness.core.errors import CheckFailed, Mismatch
from harness.core.fault import scenario_id
from harness.core.journal import Journal
from harness.core.text import count, dollars
from harness.faults.plan import Scenario
from harness.report import sweep as report
from harness.runner.driving.commands import end_all
from harness.runner.replay import Replay
from harness.runner.sweep import plan_sweep
from harness.store import cassettes
from harness.taps.dummy_keys import dummy_keys

_PROGRESS_LINES = 10


class Sweeper:
    def __init__(self, replay: Replay, invocation: Invocation, jobs: int) -> None:
        if not replay.cassette.exists():
            raise cassettes.missing(replay.cassette, invocation.again("all"))
        self.exit_code = 0
        self._replay = replay
        self._invocation = invocation
        self._jobs = jobs
        self._sweep = plan_sweep(replay.cassette, replay._options, functions=False)

    def run(self) -> list[report.Row]:
        """Nothing else is run if `clean` fails: every scenario would be judged against the wrong outcome."""
        clean, *others = self._sweep.scenarios
        # Held for the whole sweep, so that no run takes them away from another.
        with dummy_keys(self._sweep.cassette.header.secret_variables):
            first = self._one(clean, record="none")
            if first["verdict"] != "pass":
                self.exit_code = self.exit_code or 1
                say("the clean run fails, so no fault was tried")
                return [first]
            rows = dict(zip(others, self._many(others, self._jobs, record="none"), strict=True))
        if self._sweep.options.record == "branches":
            missing = [
                one for one, row in rows.items() if row["left_the_recording"] or row["evidence"] == "stand-in"
            ]
            say(self._sweep.estimate(missing))
            # One at a time, so that only one call can cross the ceiling.
            rows.update(zip(missing, self._many(missing, 1), strict=True))
            purse = self._replay._host.purse
            say(f"billed {dollars(purse.paid)} for branches")
            if refusal := any(rows[one]["left_the_recording"] for one in missing) and purse.refuses(
                self._sweep.options.max_spend
            ):
                say(refusal)
                self.exit_code = 1
        return [first, *rows.values()]

    def complaints(self, rows: Sequence[report.Row]) -> list[str]:
        return report.complaints(rows, self._sweep.waivers()) if rows[0]["verdict"] == "pass" else []

    def _many(self, scenarios: Sequence[Scenario], jobs: int, **options: Any) -> list[report.Row]:
        with ThreadPoolExecutor(jobs) as pool:
            futures = [pool.submit(self._one, scenario, **options) for scenario in scenarios]
            try:
                failed = 0
                for done, future in enumerate(as_completed(futures), 1):
                    failed += future.result()["verdict"] == "fail"
                    _progress(done, len(futures), failed)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                while not all(future.done() or future.cancelled() for future in futures):
                    end_all()
                raise
        return [future.result() for future in futures]

    def _one(self, scenario: Scenario, **options: Any) -> report.Row:
        rows: list[report.Row] = []

        def heard(journal: Journal) -> None:
            if journal.judged is not None:
                rows.append(report.row_of(journal, self._invocation.rerun(journal.judged.scenario)))

        if self._sweep.options.record == "branches" and options.get("record") == "none":
            options["max_spend"] = None  # It is the ceiling of the recording, not of each run.
        host = replace(
            self._replay._host, scenario=scenario, on_run=heard, on_shrunk=heard, streams="capture"
        )
        try:
            with self._replay._under(host) as replay:
                replay.run(self._invocation.command or (), **options)
        except CheckFailed as error:
            if not scenario:
                self.exit_code = 3 if isinstance(error, Mismatch) else 1
            if not rows or (rows[0]["verdict"] == "pass"):
                name = scenario_id(scenario)
                return report.row_without_a_run(name, "fail", name, str(error), self._invocation.rerun(name))
            if isinstance(error, Mismatch):  # Its words include the command that records again.
                rows[0]["messages"] = dict.fromkeys(rows[0]["messages"], str(error))
        return {**rows[0], "shrinks_to": rows[1] if rows[1:] else None}


def _progress(done: int, size: int, failed: int) -> None:
    words = f"harness: {done} of {count(size, 'fault scenario')}, {failed} failed"
    if sys.stderr.isatty():
        print(f"\r{words}", end="\n" if done == size else "", file=sys.stderr, flush=True)
    elif done * _PROGRESS_LINES // size > (done - 1) * _PROGRESS_LINES // size:
        print(words, file=sys.stderr, flush=True)
