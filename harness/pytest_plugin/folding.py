"""Keeps failures out of pytest's own sections where one report sums them up.

That is so for a sweep's failed scenarios, and for the tests that one change has broken. They still count, and
still reach JUnit and `--lf`. A test that is run alone, or under `-vv`, is shown whole.
"""

import copy
from collections import Counter
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from harness.core.fault import CLEAN

if TYPE_CHECKING:
    from harness.report.causes import Group


class Folding:
    """The pytest plugin that hides those reports from the terminal reporter, and from no other plugin."""

    def __init__(self) -> None:
        self._all: dict[str, list[Any]] = {}
        self._short_summary: dict[str, list[Any]] = {}

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_outside(
        self, terminalreporter: Any, config: pytest.Config
    ) -> Generator[None]:
        """Wrap the reporter's own hook, which prints tracebacks first and the short summary last."""
        stats = terminalreporter.stats
        self._all = {outcome: stats[outcome] for outcome in ("failed", "xfailed") if outcome in stats}
        folded = _folded_reports(stats) if config.getoption("verbose") < 2 else {}
        groups = shared_causes(stats) if config.getoption("verbose") < 2 else []
        by_test = {test: group for group in groups for test in group["tests"]}
        explained = [
            report
            for report in self._all.get("failed", ())
            if hasattr(report, "harness_cause") and report.nodeid in by_test
        ]
        hidden = {*folded, *map(id, explained)}
        stats.update(_without(self._all, hidden))
        # One line for each sweep stays in the short summary, which is where people look for what failed.
        failed = [id(report) for report in self._all.get("failed", ()) if id(report) in folded]
        first_failures = {folded[report_id]: report_id for report_id in reversed(failed)}
        self._short_summary = _without(self._all, hidden - set(first_failures.values()))
        for report in explained:
            if report.nodeid == (group := by_test[report.nodeid])["tests"][0]:
                self._short_summary["failed"].append(_on_behalf_of(group, report))
        try:
            return (yield)
        finally:
            stats.update(self._all)

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_terminal_summary")
    def pytest_terminal_summary_inside(self, terminalreporter: Any) -> Generator[None]:
        """Wrap the hooks of the other plugins."""
        terminalreporter.stats.update(self._all)
        try:
            return (yield)
        finally:
            terminalreporter.stats.update(self._short_summary)


def shared_causes(stats: dict[str, list[Any]]) -> list["Group"]:
    """Return the changes that have each broken more than one test."""
    failed = (report for report in stats.get("failed", ()) if hasattr(report, "harness_cause"))
    if not (failures := [(report.nodeid, report.harness_cause) for report in failed]):
        return []
    from harness.report.causes import group_by_cause

    return [group for group in group_by_cause(failures) if group["count"] > 1]


def _on_behalf_of(group: "Group", report: Any) -> Any:
    summary = copy.copy(report)
    summary.longrepr = f"and {group['count'] - 1} more, because {group['subject']} changed"
    return summary


def _folded_reports(stats: dict[str, list[Any]]) -> dict[int, str]:
    """Return the sweep of each report to hide, by the report's identity."""
    scenarios = [
        (id(report), about["test"], about["row"])
        for reports in stats.values()
        for report in reports
        if (about := getattr(report, "harness_scenario", None)) and about["row"]
        if about["row"]["id"] != CLEAN
    ]
    if not scenarios:
        return {}
    from harness.runner.sweep_policy import fails_the_sweep

    sizes = Counter(test for _, test, _ in scenarios)
    return {
        report_id: test
        for report_id, test, row in scenarios
        if sizes[test] > 1 and (row["accepted"] or fails_the_sweep(row))
    }


def _without(stats: dict[str, list[Any]], hidden: set[int]) -> dict[str, list[Any]]:
    return {
        outcome: [report for report in reports if id(report) not in hidden]
        for outcome, reports in stats.items()
    }
