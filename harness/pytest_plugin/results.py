"""Implements --harness-shard, and writes the results of a shard for --harness-json and --harness-summary."""

import re
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from harness.core.errors import HarnessError
from harness.pytest_plugin.cassette_names import node_id
from harness.report import outputs
from harness.report.results import OUTCOMES, Outcome, Results, Shard, Test


def shard_of(config: pytest.Config) -> tuple[int, int]:
    """Return this shard's number, and the number of shards."""
    text = config.getoption("harness_shard") or "1/1"
    found = re.fullmatch(r"(\d+)/(\d+)", text)
    if found is None or not 1 <= int(found[1]) <= int(found[2]):
        raise pytest.UsageError(
            f"--harness-shard takes a number from 1 and the total, such as 2/4, not {text!r}."
        )
    return int(found[1]), int(found[2])


class Sharding:
    """The pytest plugin that deselects the tests of other shards."""

    def __init__(self, config: pytest.Config) -> None:
        self._number, self._size = shard_of(config)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        """Choose by the id alone, so that shards agree whatever order each collects in."""
        kept: dict[bool, list[pytest.Item]] = {True: [], False: []}
        for item in items:
            place = zlib.crc32(node_id(item).encode(errors="backslashreplace")) % self._size
            kept[place == self._number - 1].append(item)
        config.hook.pytest_deselected(items=kept[False])
        items[:] = kept[True]

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """A shard may get no test. If none gets any, merging them says so."""
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._size > 1:
            session.exitstatus = pytest.ExitCode.OK


class ResultsWriter:
    """The pytest plugin that collects every worker's reports, and writes the files when the session ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._shard = shard_of(config)
        named = {kind: config.getoption(f"harness_{kind}") for kind in ("json", "summary")}
        folder = config.invocation_params.dir
        self._paths = {
            kind: folder / Path(name).expanduser() for kind, name in named.items() if name is not None
        }
        self._tests: dict[str, Test] = {}
        self._errors: list[str] = []
        for kind, path in self._paths.items():
            try:
                outputs.check_destination(kind, path)
            except HarnessError as error:
                raise pytest.UsageError(f"--harness-{kind}: {error}") from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.nodeid not in self._tests and not hasattr(report, "harness_eval"):
            return
        if hasattr(report, "harness_eval") and report.when == "setup":
            self._tests.pop(report.nodeid, None)  # If a test is run again, only its last result counts.
        test = self._tests.setdefault(
            report.nodeid, Test(id=report.nodeid, eval=getattr(report, "harness_eval", ""))
        )
        outcome: Outcome = next((name for name in OUTCOMES if name == report.outcome), "failed")
        if OUTCOMES.index(outcome) > OUTCOMES.index(test.outcome):
            own = report.longrepr if isinstance(report.longrepr, str) else "See pytest's log."
            test.outcome, test.message = outcome, getattr(report, "harness_message", own)
            test.cause = getattr(report, "harness_cause", None)
        test.seconds += report.duration
        test.runs += getattr(report, "harness_runs", ())
        test.judges += getattr(report, "harness_judges", ())
        test.case = getattr(report, "harness_case", test.case)
        if report.when == "call":
            test.baseline = getattr(report, "harness_baseline", [])
            test.warnings = getattr(report, "harness_warnings", [])
            test.trials = getattr(report, "harness_trials", None)
            test.scenario = getattr(report, "harness_scenario", None)
            test.properties = getattr(report, "harness_properties", [])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        """Write last, since other hooks may still fail the session."""
        yield
        shard = Shard(number=self._shard[0], of=self._shard[1], exit_code=int(session.exitstatus))
        results = Results.of([shard], list(self._tests.values()))
        for kind, path in self._paths.items():
            try:
                outputs.write(kind, path, results)
            except HarnessError as error:
                self._errors.append(f"--harness-{kind}: {error}")
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for line in self._errors:
            terminalreporter.write_line(line, red=True)
