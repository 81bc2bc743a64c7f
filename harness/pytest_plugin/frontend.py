"""The front end through which one pytest item makes its runs."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest

from harness.core.cassette import Outcome
from harness.core.changes import Accepted
from harness.core.errors import UsageError
from harness.pytest_plugin import compat
from harness.pytest_plugin.cassette_names import case_of, command_line_id, command_line_id_of_sweep
from harness.pytest_plugin.remote import CANNOT_WRITE, is_remote
from harness.runner.frontend import BaseFrontend, FrontendName
from harness.runner.verdict import RunResult


@dataclass(kw_only=True)
class PytestFrontend(BaseFrontend):
    """Hands results to the suite, which stores cassettes and reports late calls when the session ends."""

    item: pytest.Item
    on_result: Callable[[RunResult], None]
    on_outcome: Callable[[Path, Outcome, Accepted], None]
    name: FrontendName = "pytest"
    defers_storing: bool = True

    def record_command(self, mode: str) -> str:
        # A branch belongs to one scenario, but the cassette belongs to the whole sweep.
        if case_of(self.item) is None:
            return f"pytest {shlex.quote(command_line_id(self.item))} --harness-record={mode}"
        if mode == "branches":
            return f"{item_command(self.item)} --harness-record=branches"
        return f"pytest {shlex.quote(command_line_id_of_sweep(self.item))} --harness-record={mode}"

    def check_can_record(self) -> None:
        if is_remote(self.item.config):
            raise UsageError(CANNOT_WRITE)

    def patched_attributes(self) -> list[tuple[object, str]]:
        monkeypatch = getattr(self.item, "funcargs", {}).get("monkeypatch")
        if monkeypatch is None:
            return []
        patched = compat.monkeypatched(monkeypatch)
        return [(target, name) for target, name in patched if isinstance(target, ModuleType | type)]

    def store_outcome(self, cassette: Path, outcome: Outcome, accepted: Accepted) -> None:
        self.on_outcome(cassette, outcome, accepted)

    def run_finished(self, result: RunResult) -> None:
        self.on_result(result)

    def closed(self, results: Sequence[RunResult]) -> None:
        pass  # A late call may come after this test, so the suite looks for them at the end of the session.


def item_command(item: pytest.Item) -> str:
    """Return the command that runs just this item."""
    command, case = f"pytest {shlex.quote(command_line_id(item))}", case_of(item)
    if case is not None and item.config.getoption("harness_scenario"):  # Otherwise the plan may lack it.
        return f"{command} --harness-scenario={shlex.quote(case.scenario)}"
    return command
