"""@pytest.mark.sweep: makes one item for each scenario, and applies the sweep policy to them."""

import os
import shlex
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from harness.core.errors import CheckFailed, HarnessError, UsageError
from harness.pytest_plugin import compat
from harness.pytest_plugin.cassette_names import (
    Case,
    case_of,
    command_line_id_of_sweep,
    default_name,
    verdict_flags,
)
from harness.pytest_plugin.frontend import item_command
from harness.pytest_plugin.gates import RUNNER
from harness.pytest_plugin.redacted_reports import redacted
from harness.pytest_plugin.resume_detection import passes_resume
from harness.report import sweep as report
from harness.runner import sweep_policy as policy
from harness.runner.acceptance import Acceptance, update_file
from harness.runner.options import Options
from harness.runner.request import SweepScenario
from harness.runner.sweep import plan_sweep
from harness.runner.sweep_policy import Row, ScenarioLog
from harness.store import cassettes

Resolve = Callable[[str, Sequence[pytest.Mark]], tuple[Path, Options]]
"""Returns the cassette and the options of a test with these markers."""

_LOG = pytest.StashKey[ScenarioLog]()
_ROW = pytest.StashKey[Row]()
_LAST_FAILED = "cache/lastfailed"


@dataclass
class _Tally:
    """What has been reported about one sweep, by any worker."""

    about: dict[str, Any]
    rows: dict[int, Row] = field(default_factory=dict)
    waivers: set[tuple[str, ...]] = field(default_factory=set)
    expected: list[list[str]] = field(default_factory=list)
    """The accepted entries that the sweep must need. Only the report of `clean` carries them."""

    @property
    def ordered_rows(self) -> list[Row]:
        return [row for _, row in sorted(self.rows.items())]

    @property
    def is_complete(self) -> bool:
        return len(self.rows) == self.about["size"] and not self.about["is_chosen"]


class Sweeps:
    """The pytest plugin for every sweep of one invocation."""

    def __init__(self, config: pytest.Config, resolve: Resolve) -> None:
        self._config = config
        self._resolve = resolve
        self._tallies: dict[str, _Tally] = {}
        self._just_recorded: dict[str, str] = {}
        """For each sweep that had no cassette to plan from, the command that runs it now."""
        self._stopped: dict[str, str] = {}
        """For each sweep with skipped scenarios, why `clean` failed in the process that skipped them."""
        self._stopped_items: list[str] = []
        self._clean_failures: dict[str, str | None] = {}
        """For each sweep whose `clean` has run in this process, why it failed, or None."""
        self._clean_items: dict[str, pytest.Item] | None = None
        self._is_accepting: bool = config.getoption("harness_accept")
        self._accept_lines: dict[str, str] = {}
        """For each sweep, what happened to its file of accepted findings."""

    def generate(self, metafunc: pytest.Metafunc) -> None:
        """Parametrise a sweep. Each set of its own parameters may have its own cassette, and its own plan."""
        definition, all_calls = metafunc.definition, []
        has_resume = passes_resume(metafunc.function, metafunc.cls)
        for call in compat.parameter_sets(metafunc) or [None]:
            test = f"{definition.nodeid}[{call.id}]" if call else definition.nodeid
            cases = self._cases(test, [*(call.marks if call else ()), *definition.iter_markers()], has_resume)
            compat.set_parameter_sets(metafunc, [call] if call else [])
            metafunc.parametrize("replay", cases, indirect=True, ids=[case.scenario for case in cases])
            all_calls += compat.parameter_sets(metafunc)
        compat.set_parameter_sets(metafunc, all_calls)

    def purpose(self, item: pytest.Item, case: Case) -> SweepScenario:
        """Return what this item's runner is to run."""
        if case.error is not None:
            raise case.error

        flags = verdict_flags(self._config)

        def rerun(scenario: str) -> str:
            if scenario == case.scenario:
                return item_command(item) + flags
            return f"{_sweep_command(item)} --harness-scenario={shlex.quote(scenario)}{flags}"

        acceptance = Acceptance(
            case.sweep.accepted if case.sweep else frozenset(),
            self._is_accepting,
            self._config.getoption("harness_require_conclusive"),
        )
        item.stash[_LOG] = ScenarioLog(case.faults, rerun, acceptance, is_rerecording=case.is_recording)
        return item.stash[_LOG].purpose(partial(self._refuse_unplanned_resume, item, case))

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        selected: dict[str, list[Case]] = {}
        for case in filter(None, map(case_of, items)):
            selected.setdefault(case.test, []).append(case)
        return [
            f"{test}: {sweep.estimate(case.faults for case in cases)}"
            for test, cases in selected.items()
            if (sweep := cases[0].sweep) and sweep.options.record == "branches"
        ]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Learn the result of `clean` first, if another xdist worker has it or it would run later."""
        case = case_of(item)
        if case and case.sweep and case.faults and case.test not in self._clean_failures:
            self._clean_failures[case.test] = None
            # While recording or updating, each scenario starts with a clean run anyway.
            is_writing = case.is_recording or self._config.getoption("harness_update")
            if not is_writing and (clean := self._clean_item(item.session, case.test)):
                compat.run_unreported(clean, item)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        case = case_of(item)
        if case and case.faults and self._clean_failures.get(case.test):
            raise compat.skip_at_test(f"not run: {policy.CLEAN_FAILED}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        if _LOG not in item.stash:
            return (yield)
        log, redact = item.stash[_LOG], partial(redacted, item=item)
        try:
            yield
        except pytest.skip.Exception as skip:
            item.stash[_ROW] = log.skipped_row(redact(str(skip)))
            raise
        except pytest.xfail.Exception as error:
            item.stash[_ROW] = log.skipped_row(redact(str(error)))
            raise
        except (CheckFailed, HarnessError) as error:
            self._end_test(item, log.row(error, redact), str(error))
        except BaseException as error:
            row = item.stash[_ROW] = log.row(error, redact)
            is_failure = isinstance(error, Exception | pytest.fail.Exception)
            if not (row["accepted"] and is_failure) or isinstance(error, pytest.exit.Exception):
                raise
            self._end_test(item, row, None)
        else:
            self._end_test(item, log.row(None), None)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        test_report = yield
        case = case_of(item)
        if case is None:
            return test_report
        if call.when == "setup" and case.faults and (cause := self._clean_failures.get(case.test)):
            test_report.harness_scenario = {
                "test": case.test,
                "number": case.number,
                "row": None,
                "stopped": cause,
            }
        elif call.when == "call" and case.sweep is not None:
            test_report.harness_scenario = self._about(item, case, call, test_report)
        elif call.when == "call" and test_report.passed:
            command = _sweep_command(item)
            test_report.harness_scenario = {"test": case.test, "number": 0, "row": None, "unplanned": command}
        return test_report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        """Make `--lf` run the skipped scenarios. pytest forgets that a test has failed once it is skipped."""
        cache = getattr(self._config, "cache", None)
        if cache is not None and self._stopped_items and not hasattr(self._config, "workerinput"):
            cache.set(_LAST_FAILED, cache.get(_LAST_FAILED, {}) | dict.fromkeys(self._stopped_items, True))

    def add(self, test_report: pytest.TestReport) -> None:
        """Take in the report of a scenario, from this process or from a worker."""
        about = test_report.harness_scenario
        if "unplanned" in about:
            self._just_recorded[about["test"]] = about["unplanned"]
        if "stopped" in about:
            self._stopped[about["test"]] = about["stopped"]
            self._stopped_items.append(test_report.nodeid)
        if about["row"] is not None:
            tally = self._tallies.setdefault(about["test"], _Tally(about))
            tally.rows[about["number"]] = about["row"]
            tally.waivers.update(map(tuple, about["waivers"]))
            tally.expected += about["expected"]

    def failures(self) -> dict[str, str]:
        """Return why each sweep fails as a whole, by test. Under --harness-accept, write its file first."""
        failures = {}
        for test, tally in self._tallies.items():
            problems = self._write_accepted(test, tally) if self._is_accepting else []
            if tally.is_complete:
                expected = [] if self._is_accepting else tally.expected
                problems += policy.sweep_problems(
                    tally.ordered_rows, sorted(tally.waivers), expected, tally.about["accept"]
                )
            if problems:
                failures[test] = "\n".join(problems)
        for test, cause in self._stopped.items():
            if not self._has_failed_clean(test):  # Otherwise the skipped scenarios would look like a pass.
                failures[test] = (
                    "Scenarios were skipped because `clean` failed once, although it passed another time. "
                    f"Make the test independent of other tests. It failed with:\n{cause}"
                )
        return failures

    def lines(self) -> list[str]:
        """Return what the terminal summary says about the sweeps."""
        lines = [
            f"No fault was tried in {test}, whose cassette has only just been recorded. Sweep it: {command}"
            for test, command in sorted(self._just_recorded.items())
        ]
        for test, tally in sorted(self._tallies.items()):
            rows = tally.ordered_rows
            lines += ["", f"Sweep of {test}", *report.summary(rows)]
            if test in self._stopped:
                lines.append(f"{policy.CLEAN_FAILED.capitalize()}.")
            lines += report.findings(rows, tally.about["record"], tally.about["accept"])
            if test in self._accept_lines:
                lines.append(self._accept_lines[test])
        return lines

    def _write_accepted(self, test: str, tally: _Tally) -> list[str]:
        """Write a sweep's accepted findings. Return what went wrong, if anything."""
        if test in self._stopped or self._has_failed_clean(test):
            self._accept_lines[test] = "Nothing was accepted: fix the clean run first."
            return []
        rows, path = tally.ordered_rows, self._config.rootpath / tally.about["accepted_path"]
        unneeded = policy.unneeded_entries(rows, tally.expected) if tally.is_complete else []
        try:
            self._accept_lines[test] = update_file(path, test, policy.entries_of(rows), unneeded)
        except HarnessError as error:
            return [str(error)]
        return []

    def _cases(self, test: str, marks: Sequence[pytest.Mark], has_resume: bool) -> list[Case]:
        try:
            path, options = self._resolve(test, marks)
            if has_resume and options.crash is None:
                options = options.replace(crash=True)
            is_recording = options.record in ("missing", "all")
            if not path.exists() and is_recording:
                return [Case(test, is_recording=True)]
            if not path.exists():
                raise cassettes.missing(path, f"pytest {shlex.quote(test)} --harness-record=all")
            only = self._config.getoption("harness_scenario")
            sweep = plan_sweep(path, options, functions=True, only=only, name=default_name(test))
        except HarnessError as error:
            return [Case(test, error=error)]
        return [
            Case(test, faults, number, sweep, is_recording) for number, faults in enumerate(sweep.scenarios)
        ]

    def _refuse_unplanned_resume(self, item: pytest.Item, case: Case, options: Options) -> None:
        """Fail `clean` if `run` has a `resume` that would have added scenarios, had collection seen it."""
        sweep = case.sweep
        if sweep is None or case.faults or self._config.getoption("harness_scenario"):
            return
        if options.resume is None or options.crash is False or sweep.options.crash is not None:
            return
        cassette, with_crashes = item.stash[RUNNER].cassette, sweep.options.replace(crash=True)
        plan = plan_sweep(cassette, with_crashes, functions=True, name=default_name(case.test))
        if plan.scenarios != sweep.scenarios:
            raise UsageError(
                "This sweep has no crash scenarios, because its `resume` could not be seen when it was "
                "planned. Mark it sweep(crash=True), or sweep(crash=False) to do without them."
            )

    def _end_test(self, item: pytest.Item, row: Row, error: str | None) -> None:
        """Give the item the outcome that the policy gives its row. `error` is what the test raised."""
        __tracebackhide__ = True
        item.stash[_ROW] = row
        if row["verdict"] == "pass":
            return
        if row["accepted"]:
            what = ", ".join(row["failed_checks"]) or row["verdict"]
            raise pytest.xfail.Exception(f"accepted: {what}") from None
        if error is not None:
            message = f"not run: {error}" if row["verdict"] == "not run" else error
        elif row["verdict"] != "fail":
            message = f"{row['verdict']}: {row['reason']}"
        elif row["run_id"] is None:
            message = row["messages"][policy.TEST_FAILED]
        else:
            failures = [f"{check}: {text}" for check, text in row["messages"].items()]
            message = "\n".join([*failures, "The test caught this failure. Waive or accept it instead."])
        if policy.fails_the_sweep(row):
            raise pytest.fail.Exception(message, pytrace=False) from None
        raise compat.skip_at_test(message) from None

    def _about(
        self, item: pytest.Item, case: Case, call: pytest.CallInfo[None], test_report: pytest.TestReport
    ) -> dict[str, Any]:
        """Describe a scenario that has run, in plain values that an xdist worker can send."""
        assert case.sweep is not None
        row, log, redact = item.stash[_ROW], item.stash[_LOG], partial(redacted, item=item)
        error = call.excinfo.value if call.excinfo else AssertionError(test_report.longreprtext)
        if row["verdict"] == "pass" and test_report.failed:  # A later hook, such as a gate, has failed it.
            row = log.row(error, redact, can_be_accepted=False)
        is_own_failure = row["failed_checks"] == [policy.TEST_FAILED] or row["run_id"] is None
        if hasattr(test_report, "wasxfail") and call.excinfo and is_own_failure and not row["accepted"]:
            row = log.skipped_row(redact(str(error)))
        # An expected failure stops nothing, or pytest would report a sweep with no failure in it.
        if not case.faults and test_report.failed and policy.stops_the_sweep(row):
            self._clean_failures[case.test] = (
                "\n".join(row["messages"].values()) or "an error with no message"
            )
        elif not case.faults:
            self._clean_failures[case.test] = None
        runs = item.stash[RUNNER].passed if RUNNER in item.stash else []
        return {
            "test": case.test,
            "number": case.number,
            "row": row,
            "size": len(case.sweep.scenarios),
            "is_chosen": bool(self._config.getoption("harness_scenario")),
            "waivers": case.sweep.waivers(*(run.spec.options for run in runs)),
            "record": f"{_sweep_command(item)} --harness-record=branches --harness-max-spend=USD",
            "accept": f"{_sweep_command(item)} --harness-accept",
            "accepted_path": os.path.relpath(case.sweep.accepted_path, self._config.rootpath),
            "expected": [] if case.faults else [list(entry) for entry in case.sweep.expected],
            "is_accepting": self._is_accepting,
        }

    def _clean_item(self, session: pytest.Session, test: str) -> pytest.Item | None:
        """Return the sweep's `clean` item, unless it has been deselected."""
        if self._clean_items is None:
            cases = ((item, case_of(item)) for item in session.items)
            self._clean_items = {case.test: item for item, case in cases if case and not case.faults}
        return self._clean_items.get(test)

    def _has_failed_clean(self, test: str) -> bool:
        tally = self._tallies.get(test)
        return tally is not None and any(map(policy.stops_the_sweep, tally.rows.values()))


def _sweep_command(item: pytest.Item) -> str:
    return f"pytest {shlex.quote(command_line_id_of_sweep(item))}"
