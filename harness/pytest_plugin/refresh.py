"""--harness-record=missing and all: an estimate first, one ceiling for the suite, and a line of progress.

Under xdist only the workers collect tests, so the first of them leaves the estimate in a shared folder.
"""

import shutil
import tempfile
from collections.abc import Generator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest

from harness.core.errors import HarnessError
from harness.core.journal import total
from harness.core.text import dollars, inert
from harness.pytest_plugin.cassette_names import eval_id, read_markers
from harness.report.numbers import as_decimal
from harness.runner.options import Options
from harness.runner.suite_budget import SUITE_BUDGETS, SuiteBudget

_FLAG = "--harness-max-spend"
_SHARED = "harness_refresh"


class RecordingProgress:
    """The pytest plugin of an invocation that records."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._is_worker = hasattr(config, "workerinput")
        if self._is_worker:
            self._folder, given = config.workerinput[_SHARED]  # type: ignore[attr-defined]
        else:
            self._folder, given = tempfile.mkdtemp(prefix="harness-"), config.getoption("harness_max_spend")
            config.add_cleanup(lambda: shutil.rmtree(self._folder, ignore_errors=True))
        try:
            self._limit = Options().with_({"max_spend": given}, "The command line").max_spend
        except HarnessError as error:
            raise pytest.UsageError(str(error)) from None
        if self._limit is not None:
            # The flag now limits the suite, so each run keeps the `max_spend` of its marker or project.
            config.option.harness_max_spend = None
            budget = SuiteBudget(Path(self._folder, "budget.json"), self._limit, _FLAG)
            SUITE_BUDGETS.append(budget)
            config.add_cleanup(lambda: SUITE_BUDGETS.remove(budget))
        self._estimate = Path(self._folder, "estimate.txt")
        self._tests = 0
        self._finished = 0
        self._paid: Decimal | None = Decimal(0)
        self._bills: dict[str, Decimal | None] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SHARED] = self._folder, None if self._limit is None else str(self._limit)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None]:
        if self._is_worker and self._config.workerinput["workerid"] == "gw0":  # type: ignore[attr-defined]
            self._estimate.write_text("\n".join(self._estimate_lines(session.items)), "utf-8")
        yield
        if not self._is_worker:
            self._tests = len(session.items)
            self._say(self._estimate_lines(session.items))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        self._tests = len(ids)
        if node.gateway.id == "gw0" and self._estimate.exists():
            self._say(self._estimate.read_text("utf-8").splitlines())

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        runs = [*getattr(report, "harness_runs", ()), *getattr(report, "harness_judges", ())]
        if live := [run for run in runs if run["evidence"] == "live" or run["billed_usd"] != 0]:
            bills = [as_decimal(run["billed_usd"]) for run in live]
            self._bills[report.nodeid] = total([self._bills.get(report.nodeid, Decimal(0)), *bills])

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._finished += 1
        if nodeid in self._bills and not self._is_worker:
            bill = self._bills.pop(nodeid)
            self._paid = total([self._paid, bill])
            ceiling = "" if self._limit is None else f" of {dollars(self._limit)}"
            self._say(
                [
                    f"[{self._finished}/{self._tests}] {inert(nodeid)}: paid {dollars(bill)}, "
                    f"{dollars(self._paid)}{ceiling} so far"
                ]
            )

    def _say(self, lines: Sequence[str]) -> None:
        if lines and (terminal := self._config.pluginmanager.get_plugin("terminalreporter")):
            terminal.ensure_newline()
            for line in lines:
                terminal.write_line(line)

    def _resolve(self, item: pytest.Item) -> tuple[Path, Options]:
        """Return a test's cassette, and the options that decide how it is recorded."""
        from harness.runner.replay import Layer, resolve

        name, markers = read_markers(eval_id(item), list(item.iter_markers()))
        flags = {name: self._config.getoption(f"harness_{name}") for name in ("record", "allow_effects")}
        layers: list[Layer] = [(marker, "The replay marker") for marker in markers]
        layers.append(({name: value for name, value in flags.items() if value}, "The command line"))
        return resolve(name, self._config.rootpath, self._config.rootpath, layers)

    def _estimate_lines(self, items: Sequence[pytest.Item]) -> list[str]:
        cassettes: dict[Path, Options] = {}
        for item in items:
            if "replay" in getattr(item, "fixturenames", ()):
                try:
                    path, options = self._resolve(item)
                except HarnessError:
                    continue  # The test reports this itself.
                cassettes.setdefault(path, options)
        if not cassettes:
            return []
        from harness.runner.estimate import estimate_recording

        lines = estimate_recording(cassettes, "--harness-allow-effects")
        if self._limit is None:
            return [*lines, f"There is no ceiling for the suite: {_FLAG}=USD sets one."]
        return [*lines, f"The ceiling for the suite is {dollars(self._limit)}."]
