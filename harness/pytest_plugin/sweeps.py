"""@pytest.mark.sweep: one item for each scenario, and what is said of them all at the end."""

import inspect
import shlex
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import pytest

from harness.core.errors import CannotFire, CheckFailed, HarnessError, Inconclusive, NotRun
from harness.core.fault import scenario_id
from harness.core.journal import Journal
from harness.pytest_plugin.cassette_names import Case, case_of, from_here
from harness.pytest_plugin.gates import REPLAY
from harness.report import sweep as report
from harness.runner.host import Host
from harness.runner.options import Options
from harness.runner.sweep import plan_sweep, sweeps_crashes
from harness.store import cassettes

Resolve = Callable[[str, Sequence[pytest.Mark]], tuple[Path, Options]]
_ROW = pytest.StashKey[report.Row]()


@dataclass
class _Tally:
    about: dict[str, Any]
    rows: dict[int, report.Row] = field(default_factory=dict)
    waivers: set[tuple[str, ...]] = field(default_factory=set)


class Sweeps:
    def __init__(self, config: pytest.Config, resolve: Resolve) -> None:
        self._config = config
        self._resolve = resolve
        self._tallies: dict[str, _Tally] = {}
        self._unplanned: dict[str, str] = {}

    def generate(self, metafunc: pytest.Metafunc) -> None:
        """Each set of the test's own parameters may have a cassette of its own, and so its own plan."""
        definition, calls = metafunc.definition, []
        own: list[Any] = list(metafunc._calls)
        for call in own or [None]:
            test = f"{definition.nodeid}[{call.id}]" if call else definition.nodeid
            marks = [*(call.marks if call else ()), *definition.iter_markers()]
            cases = self._cases(test, marks, _speaks_of_resume(metafunc.function))
            metafunc._calls = [call] if call else []
            metafunc.parametrize(
                "replay", cases, indirect=True, ids=[scenario_id(one.faults) for one in cases]
            )
            calls += metafunc._calls
        metafunc._calls = calls

    def hosted(self, host: Host, item: pytest.Item, case: Case) -> Host:
        if case.error is not None:
            raise case.error

        def on_run(journal: Journal) -> None:
            host.on_run(journal)
            if journal.judged is not None:
                row = report.row_of(journal, rerun(journal.judged.scenario))
                if _ROW in item.stash:  # The test's earlier run may be the one that needs a waiver.
                    row["waived"] += item.stash[_ROW]["waived"]
                item.stash[_ROW] = row

        def on_shrunk(journal: Journal) -> None:
            assert journal.judged is not None
            item.stash[_ROW]["shrinks_to"] = report.row_of(journal, rerun(journal.judged.scenario))

        def rerun(scenario: str) -> str:
            if scenario == scenario_id(case.faults):
                return f"pytest {shlex.quote(from_here(item))}{self._flag(scenario)}"
            return f"pytest {shlex.quote(_whole_test(item))} --harness-scenario={shlex.quote(scenario)}"

        def again(record: str) -> str:
            if record == "branches":
                return f"{rerun(scenario_id(case.faults))} --harness-record=branches"
            return f"pytest {shlex.quote(_whole_test(item))} --harness-record={record}"

        return replace(
            host, scenario=case.faults, on_run=on_run, on_shrunk=on_shrunk, rerun=rerun, again=again
        )

    def settled(self, case: Case) -> dict[str, Any]:
        """`crash` stays unset only if the plan left crashes out for want of knowing about a `resume`."""
        sweep = case.sweep
        is_open = sweep and sweep.is_whole and sweep.options.crash is None and sweep.options.resume is None
        return {} if is_open else {"crash": bool(sweep and sweeps_crashes(sweep.options))}

    def pytest_report_collectionfinish(self, items: Sequence[pytest.Item]) -> list[str]:
        chosen: dict[str, list[Case]] = {}
        for case in filter(None, map(case_of, items)):
            chosen.setdefault(case.test, []).append(case)
        return [
            f"{test}: {sweep.estimate(case.faults for case in cases)}"
            for test, cases in chosen.items()
            if (sweep := cases[0].sweep) and sweep.options.record == "branches"
        ]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        __tracebackhide__ = True
        case = case_of(item)
        try:
            yield
        except (CheckFailed, HarnessError) as error:
            if case is None:
                raise
            row = item.stash.get(_ROW, None)
            # A new recording may no longer hold the call at which a scenario of the old one was aimed.
            is_outdated = isinstance(error, CannotFire) and case.is_recording
            if is_outdated or isinstance(error, NotRun) or (row and row["verdict"] == "not run"):
                raise pytest.skip.Exception(f"not run: {error}", _use_item_location=True) from None
            if isinstance(error, Inconclusive) and not self._config.getoption("harness_require_conclusive"):
                raise pytest.skip.Exception(str(error), _use_item_location=True) from None
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if case is not None:
            self._heed_what_was_caught(item.stash.get(_ROW, None))

    def _heed_what_was_caught(self, row: report.Row | None) -> None:
        """A test that has passed may have caught what its run raised."""
        __tracebackhide__ = True
        if row is None:
            pytest.fail("The scenario was never judged. Call replay.run, and let its errors out.", False)
        if row["verdict"] == "fail":
            lines = [f"{name}: {message}" for name, message in row["messages"].items()]
            pytest.fail("\n".join([*lines, "The test caught this failure. Only `waive` excuses one."]), False)
        if row["verdict"] == "inconclusive" and self._config.getoption("harness_require_conclusive"):
            pytest.fail(f"inconclusive: {row['reason']}", False)
        if row["verdict"] != "pass":
            raise pytest.skip.Exception(f"{row['verdict']}: {row['reason']}", _use_item_location=True)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        made = yield
        case = case_of(item)
        if case and case.sweep is None and call.when == "call" and made.passed:
            again = f"pytest {shlex.quote(_whole_test(item))}"
            made.harness_scenario = {"test": case.test, "number": 0, "row": None, "unplanned": again}
        if case is None or case.sweep is None or call.when != "call":
            return made
        row, name = item.stash.get(_ROW, None), scenario_id(case.faults)
        rerun = f"pytest {shlex.quote(from_here(item))}"
        words = str(call.excinfo.value) if call.excinfo else ""
        if made.failed and (row is None or row["verdict"] == "pass"):
            row = report.row_without_a_run(name, "fail", report.OWN_FAILURE, words, rerun)
        elif made.skipped and (row is None or row["verdict"] == "pass"):
            row = report.row_without_a_run(name, "not run", "", words, rerun)
        runs = item.stash[REPLAY]._finished if REPLAY in item.stash else []
        made.harness_scenario = {
            "test": case.test,
            "number": case.number,
            "row": row,
            "size": len(case.sweep.scenarios),
            "is_chosen": bool(self._config.getoption("harness_scenario")),
            "waivers": case.sweep.waivers(*(plan.options for _, plan in runs)),
            "record": (
                f"pytest {shlex.quote(_whole_test(item))} --harness-record=branches --harness-max-spend=USD"
            ),
        }
        return made

    def add(self, made: pytest.TestReport) -> None:
        about = made.harness_scenario
        if "unplanned" in about:
            self._unplanned[about["test"]] = about["unplanned"]
        if about["row"] is not None:
            tally = self._tallies.setdefault(about["test"], _Tally(about))
            tally.rows[about["number"]] = about["row"]
            tally.waivers.update(map(tuple, about["waivers"]))

    def complaints(self) -> dict[str, str]:
        """By test. Only a sweep that has run from end to end can be judged as a whole."""
        return {
            test: "\n".join(lines)
            for test, tally in self._tallies.items()
            if len(tally.rows) == tally.about["size"] and not tally.about["is_chosen"]
            if (lines := report.complaints(list(tally.rows.values()), sorted(tally.waivers)))
        }

    def lines(self) -> list[str]:
        lines = [
            f"No fault was tried in {test}, whose cassette has only just been recorded. Sweep it: {again}"
            for test, again in sorted(self._unplanned.items())
        ]
        for test, tally in sorted(self._tallies.items()):
            rows = [row for _, row in sorted(tally.rows.items())]
            lines += [
                "",
                f"Sweep of {test}",
                *report.summary(rows),
                *report.findings(rows, tally.about["record"]),
            ]
        return lines

    def _flag(self, scenario: str) -> str:
        return (
            f" --harness-scenario={shlex.quote(scenario)}"
            if self._config.getoption("harness_scenario")
            else ""
        )

    def _cases(self, test: str, marks: Sequence[pytest.Mark], may_resume: bool) -> list[Case]:
        try:
            path, options = self._resolve(test, marks)
            if may_resume and options.crash is None:
                options = options.with_({"crash": True}, "The sweep")
            is_recording = options.record in ("missing", "all")
            if not path.exists() and is_recording:
                return [Case(test, (), is_recording=True)]
            if not path.exists():
                raise cassettes.missing(path, f"pytest {shlex.quote(test)} --harness-record=all")
            sweep = plan_sweep(path, options, functions=True, only=self._config.getoption("harness_scenario"))
        except HarnessError as error:
            return [Case(test, (), error=error)]
        return [
            Case(test, faults, number, sweep, is_recording) for number, faults in enumerate(sweep.scenarios)
        ]


def _speaks_of_resume(test: Any) -> bool:
    """What a test passes to `run` is unknown at collection, but the names of its keywords are in its code."""
    test = inspect.unwrap(test)
    known = getattr(test, "__globals__", {})
    found = [getattr(test, "__code__", None)]
    for one in found:
        if isinstance(one, CodeType):
            helpers = (known.get(name) for name in one.co_names)
            codes = [helper.__code__ for helper in helpers if type(helper) is FunctionType]
            found += [
                *one.co_consts,
                *(code for code in codes if code.co_filename == one.co_filename and code not in found),
            ]
        elif isinstance(one, tuple):
            found += one
    return any(isinstance(one, str) and one == "resume" for one in found)


def _whole_test(item: pytest.Item) -> str:
    return from_here(item).removesuffix(item.name) + getattr(item, "originalname", item.name)
