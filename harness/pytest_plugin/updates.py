"""--harness-update: a new outcome is stored when the tests are over, if those that gave it have passed."""

import json
from collections.abc import Generator
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from typing import Any

import pytest

from harness.core.cassette import Outcome
from harness.core.changes import Accepted
from harness.core.errors import FileError
from harness.core.text import listed
from harness.core.watch import Footprint, Mark
from harness.runner.change_advice import describe_accepted
from harness.store.lines import display_path
from harness.store.outcomes import merge_outcomes, store_outcome

_OFFERED = pytest.StashKey[list[tuple[str, str, str]]]()
_RAN_CLEAN = pytest.StashKey[list[str]]()


class Updates:
    """The pytest plugin that collects new outcomes from the tests' reports."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._offers: dict[str, dict[str, Outcome]] = {}
        """The new outcomes, by cassette and then by test."""
        self._accepted: dict[str, dict[str, Accepted]] = {}
        self._clean_tests: dict[str, set[str]] = {}
        self._passed: set[str] = set()
        self._failed: set[str] = set()

    def offer(self, item: pytest.Item, cassette: Path, outcome: Outcome, accepted: Accepted) -> None:
        """Note the outcome that a test's replay had, and the changes that it accepted."""
        offer = str(cassette), json.dumps(asdict(outcome)), json.dumps(asdict(accepted))
        item.stash.setdefault(_OFFERED, []).append(offer)

    def ran(self, item: pytest.Item, cassette: Path, *, has_faults: bool) -> None:
        """Note that a test ran a cassette. A failing test with faults says nothing about its outcome."""
        item.stash[_RAN_CLEAN] = [] if has_faults else [str(cassette)]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        report.harness_update = item.stash.get(_OFFERED, []), item.stash.get(_RAN_CLEAN, [])
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        offers, ran_clean = getattr(report, "harness_update", ((), ()))
        for cassette, text, accepted in offers:
            self._accepted.setdefault(cassette, {})[report.nodeid] = Accepted(**json.loads(accepted))
            self._offers.setdefault(cassette, {})[report.nodeid] = _parse_outcome(text)
        for cassette in ran_clean:
            self._clean_tests.setdefault(cassette, set()).add(report.nodeid)
        if report.failed:
            self._failed.add(report.nodeid)
        elif report.when == "call" and (report.passed or hasattr(report, "harness_is_wrong_answer")):
            self._passed.add(report.nodeid)

    def store(self) -> bool:
        """Store the outcomes whose tests passed. Return whether every file could be read and written."""
        is_stored = True
        for name, offers in sorted(self._offers.items()):
            path, failed = Path(name), self._clean_tests.get(name, set()) & self._failed
            passed = sorted(offers.keys() & self._passed - self._failed)
            good = [offers[test] for test in passed]
            accepted = _merge_accepted([self._accepted[name][test] for test in passed])
            try:
                if failed or not good:
                    culprits = listed(sorted(failed or offers), 3)
                    self.lines.append(
                        f"Not updated: {display_path(path)} is as it was, because {culprits} did not pass."
                    )
                elif store_outcome(path, reduce(merge_outcomes, good), accepted):
                    lines = describe_accepted(accepted, display_path(path))
                    self.lines += lines or [f"Updated the outcome in {display_path(path)}."]
            except FileError as error:
                self.lines.append(str(error))
                is_stored = False
        return is_stored


def _merge_accepted(offers: list[Accepted]) -> Accepted:
    requests = {request["index"]: request for offer in offers for request in offer.requests}
    return Accepted(
        list(requests.values()), {old: new for offer in offers for old, new in offer.names.items()}
    )


def _parse_outcome(text: str) -> Outcome:
    fields = json.loads(text)
    state = fields["footprint"]
    footprint = state and Footprint(tuple(state["watches"]), tuple(Mark(**mark) for mark in state["marks"]))
    return Outcome(fields["status"], fields["output"], footprint)
