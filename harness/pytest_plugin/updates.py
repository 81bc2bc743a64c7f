"""--harness-update: a new outcome is stored when the tests are over, if those that gave it have passed."""

import json
from collections.abc import Generator
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import pytest

from harness.core.cassette import Outcome
from harness.core.errors import FileError
from harness.core.text import listed
from harness.core.watch import Footprint, Mark
from harness.runner.updates import in_place_of, store_outcome
from harness.store.lines import shown

_OFFERED = pytest.StashKey[list[tuple[str, str]]]()
_JUDGED = pytest.StashKey[list[str]]()


class Updates:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._offers: dict[str, dict[str, Outcome]] = {}
        """By cassette, then by test."""
        self._judges: dict[str, set[str]] = {}
        self._passed: set[str] = set()
        self._failed: set[str] = set()

    def offer(self, item: pytest.Item, cassette: Path, outcome: Outcome) -> None:
        item.stash.setdefault(_OFFERED, []).append((str(cassette), json.dumps(asdict(outcome))))

    def ran(self, item: pytest.Item, cassette: Path, *, has_faults: bool) -> None:
        """A test with faults judges the agent's recovery, not its clean outcome."""
        item.stash[_JUDGED] = [] if has_faults else [str(cassette)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        report.harness_update = item.stash.get(_OFFERED, []), item.stash.get(_JUDGED, [])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        offers, judged = getattr(report, "harness_update", ((), ()))
        for cassette, text in offers:
            self._offers.setdefault(cassette, {})[report.nodeid] = _outcome_in(text)
        for cassette in judged:
            self._judges.setdefault(cassette, set()).add(report.nodeid)
        if report.failed:
            self._failed.add(report.nodeid)
        elif report.passed and report.when == "call":
            self._passed.add(report.nodeid)

    def settle(self) -> bool:
        """Returns whether every file could be read and written."""
        is_well = True
        for name, offers in sorted(self._offers.items()):
            path, failed = Path(name), self._judges.get(name, set()) & self._failed
            good = [offers[test] for test in sorted(offers.keys() & self._passed - self._failed)]
            try:
                if failed or not good:
                    culprits = listed(sorted(failed or offers), 3)
                    self.lines.append(
                        f"Not updated: {shown(path)} is as it was, because {culprits} did not pass."
                    )
                elif store_outcome(path, reduce(in_place_of, good)):
                    self.lines.append(f"Updated the outcome in {shown(path)}.")
            except FileError as error:
                self.lines.append(str(error))
                is_well = False
        return is_well


def _outcome_in(text: str) -> Outcome:
    fields = json.loads(text)
    state = fields["footprint"]
    footprint = state and Footprint(tuple(state["watches"]), tuple(Mark(**one) for one in state["marks"]))
    return Outcome(fields["status"], fields["output"], footprint)
