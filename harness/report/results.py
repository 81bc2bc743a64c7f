"""What a pytest invocation found, as a file. Those of several shards merge into one."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast

from pydantic import BaseModel, ConfigDict, ValidationError

from harness.core.errors import FileError, UsageError
from harness.core.text import clip, count, listed
from harness.report import sweep
from harness.report.spend import Summary, figures
from harness.store.lines import read_text, shown

Outcome = Literal["passed", "skipped", "failed"]
OUTCOMES: tuple[Outcome, ...] = ("passed", "skipped", "failed")
"""From the best to the worst."""


def _in_the_file(name: str) -> str:
    """An underscore marks what only `harness report` reads, and is no part of the public fields."""
    return f"_{name}" if name in ("scenario", "properties", "is_merged") else name


class _Stored(BaseModel):
    model_config = ConfigDict(alias_generator=_in_the_file, populate_by_name=True)


class Test(_Stored):
    id: str
    eval: str
    """The id, less the scenario if it is one of a sweep's."""
    outcome: Outcome = "passed"
    message: str = ""
    seconds: float = 0
    runs: list[dict[str, Any]] = []
    scenario: dict[str, Any] | None = None
    baseline: list[dict[str, Any]] = []
    trials: dict[str, Any] | None = None
    warnings: list[str] = []
    properties: list[tuple[str, str]] = []

    @property
    def summaries(self) -> list[Summary]:
        return cast(list[Summary], self.runs)


class Shard(BaseModel):
    number: int = 1
    of: int = 1
    exit_code: int


class Sweep(BaseModel):
    test: str
    size: int
    totals: dict[str, int]
    problems: list[str]
    record: str
    scenarios: list[dict[str, Any]]

    @property
    def rows(self) -> list[sweep.Row]:
        return cast(list[sweep.Row], self.scenarios)


class Results(_Stored):
    type: Literal["harness results"]
    version: Literal[1]
    shards: list[Shard]
    tests: list[Test]
    is_merged: bool = False
    """Whether it is meant to cover every shard."""

    @classmethod
    def of(cls, shards: list[Shard], tests: list[Test], *, is_merged: bool = False) -> "Results":
        ordered = sorted(
            tests, key=lambda one: (one.eval, one.scenario["number"] if one.scenario else 0, one.id)
        )
        return cls(type="harness results", version=1, shards=shards, tests=ordered, is_merged=is_merged)

    def sweeps(self) -> list[Sweep]:
        groups: dict[str, list[dict[str, Any]]] = {}
        for test in self.tests:
            if test.scenario and test.scenario["row"]:
                groups.setdefault(test.eval, []).append(test.scenario)
        found = []
        for name, group in groups.items():
            about, rows = group[0], [one["row"] for one in group]
            is_whole = len(rows) == about["size"] and not about["is_chosen"]
            problems = sweep.complaints(rows, about["waivers"]) if is_whole else []
            found.append(
                Sweep(
                    test=name,
                    size=about["size"],
                    totals=sweep.totals(rows),
                    problems=problems,
                    record=about["record"],
                    scenarios=rows,
                )
            )
        return found

    def problems(self) -> list[str]:
        """What fails the whole, apart from its failed tests."""
        lines = [f"{one.test}: {problem}" for one in self.sweeps() for problem in one.problems]
        size = max(one.of for one in self.shards)
        absent = sorted(set(range(1, size + 1)) - {one.number for one in self.shards if one.of == size})
        if absent and self.is_merged:
            lines.append(
                f"There are no results from shard {listed([*map(str, absent)])} of {size}. See its log."
            )
        is_explained = bool(lines) or any(test.outcome == "failed" for test in self.tests)
        for shard in self.shards:
            if shard.exit_code > 1 or (shard.exit_code and not is_explained):
                where = f" in shard {shard.number}" if shard.of > 1 else ""
                lines.append(f"pytest exited with {shard.exit_code}{where}. See its log.")
        has_run = any(test.outcome != "skipped" or test.runs for test in self.tests)
        if not lines and not has_run and (self.is_merged or size == 1):
            lines.append("No eval ran, so nothing is shown to work.")
        return lines

    def warnings(self) -> list[str]:
        return list(dict.fromkeys(line for test in self.tests for line in test.warnings))

    @property
    def passed(self) -> bool:
        return not self.problems() and all(test.outcome != "failed" for test in self.tests)

    def totals(self) -> dict[str, Any]:
        outcomes = Counter(test.outcome for test in self.tests)
        runs = [run for test in self.tests for run in test.summaries]
        return {"tests": len(self.tests), **{name: outcomes[name] for name in OUTCOMES}, **figures(runs)}

    def as_text(self) -> str:
        derived = {
            "passed": self.passed,
            "totals": self.totals(),
            "problems": self.problems(),
            "warnings": self.warnings(),
            "sweeps": [
                one.model_dump(exclude={"record"}) | {"scenarios": list(map(sweep.as_json, one.rows))}
                for one in self.sweeps()
            ],
        }
        whole = {"type": self.type, "version": self.version, **derived, **self.model_dump(by_alias=True)}
        return json.dumps(whole, indent=1) + "\n"


def load(path: Path) -> Results:
    try:
        results = Results.model_validate(json.loads(read_text(path)))
        results.as_text()  # What is derived reads every field that the models leave open.
    except (ValidationError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise FileError(
            f"{shown(path)} is not a file of results, or is damaged. "
            "Write it with pytest --harness-json, under this version of the harness."
        ) from None
    return results


def merge(paths: Sequence[Path]) -> Results:
    parts = [load(path) for path in paths]
    holders: dict[str, int] = {}
    for number, part in enumerate(parts):
        for test in part.tests:
            if holders.setdefault(test.id, number) != number:
                raise UsageError(
                    f"{shown(paths[holders[test.id]])} and {shown(paths[number])} both hold "
                    f"{clip(test.id, 200)}, "
                    "which would count twice. Give one file for each shard."
                )
    shards = sorted((shard for part in parts for shard in part.shards), key=lambda one: one.number)
    if len(sizes := {one.of for one in shards} - {1}) > 1:
        raise UsageError(
            f"The files come from {count(len(sizes), 'different split')}. Give those of one run."
        )
    return Results.of(shards, [test for part in parts for test in part.tests], is_merged=True)
