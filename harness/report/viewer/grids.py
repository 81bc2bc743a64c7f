"""Lay out a sweep as a grid for the viewer, with a row for each step and a column for each fault."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from harness.core.errors import UsageError
from harness.core.exchange import Json
from harness.core.fault import CLEAN, parse_fault
from harness.core.text import count
from harness.report.viewer.runs import Run
from harness.report.viewer.standing import StoredTest

Cell = dict[str, Json]

_JOURNAL_MISSING = "Its journal is no longer there."


def from_tests(title: str, tests: Sequence[StoredTest], runs: Mapping[str, Run]) -> dict[str, Json]:
    """Build the grid of a sweep from the tests of its scenarios.

    A cell's state comes from its test and not from its run, because a test can fail although its run passed
    every check.
    """
    cells = []
    for test in tests:
        row, state = test["scenario"]["row"], test["status"]
        run = runs.get(row["run_id"] or "")
        note = ", ".join(row["failed_checks"]) or row["reason"] or test["message"].partition("\n")[0]
        if state == "passed":
            state = row["recovery"] or state
        elif row["verdict"] == "not run":
            state = "not run"
        if row["run_id"] and not run:
            note = f"{note}. {_JOURNAL_MISSING}".removeprefix(". ")
        cells.append(_cell(row["id"], state, note, row["evidence"], run))
    size = tests[0]["scenario"]["size"]
    note = f"Only {len(tests):,} of its {count(size, 'scenario')} ran." if len(tests) < size else ""
    return _grid(title, cells, note)


def from_runs(runs: Iterable[Run]) -> Iterator[dict[str, Json]]:
    """Yield a grid for each task that has runs of several scenarios, whose tests are not known."""
    groups: dict[tuple[str, str], dict[str, Run]] = defaultdict(dict)
    for run in sorted(runs, key=lambda run: run["started"]):
        if "scenario" in run:
            groups[run["task"], run["cassette"]][run["scenario"]] = run
    for (task, _), newest in groups.items():
        if len(newest.keys() - {CLEAN}) > 1:
            cells = [
                _cell(name, run["state"], _run_note(run), run["evidence"], run)
                for name, run in newest.items()
            ]
            yield _grid(
                task, cells, "Each cell is the newest run of its scenario. No test's result is known."
            )


def _run_note(run: Run) -> str:
    failed = [finding["title"] for finding in run["findings"] if finding["tone"] == "bad"]
    return ", ".join(failed) or run.get("recovery") or str(run["reason"])


def _cell(scenario: str, state: str, note: str, evidence: str, run: Run | None) -> Cell:
    faulted_step = next((step for step in run["steps"] if "fault" in step), None) if run else None
    return {
        "scenario": scenario,
        "state": state,
        "note": note,
        "evidence": evidence,
        "run": run and run["id"],
        "step": faulted_step and faulted_step.get("recorded", faulted_step["index"]),
    }


def _grid(title: str, cells: list[Cell], note: str) -> dict[str, Json]:
    rows: dict[tuple[str, str], dict[str, Cell]] = defaultdict(dict)
    steps: dict[str, int] = {}
    for cell in cells:
        first, _, then = cell["scenario"].partition(" & ")
        with suppress(UsageError):  # `clean` is not a fault, so it gets no cell.
            fault = parse_fault(first)
            site = f"{fault.target}#{fault.nth}"
            column = first.partition("@")[0]
            if fault.onward:
                column += "+"
            rows[site, then][column] = cell
            if cell["step"] is not None:
                steps.setdefault(site, cell["step"])
    order = sorted(rows, key=lambda key: (bool(key[1]), steps.get(key[0], float("inf"))))
    return {
        "title": title,
        "note": note,
        "clean": next((cell for cell in cells if cell["scenario"] == CLEAN), None),
        "columns": sorted({column for row in rows.values() for column in row}),
        "rows": [
            {"step": steps.get(site), "site": site, "then": then, "cells": rows[site, then]}
            for site, then in order
        ],
    }
