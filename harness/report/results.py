"""The results of a pytest session, as stored in a JSON file. Results of several shards can be merged."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, cast, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from harness.core.errors import FileError, UsageError
from harness.core.text import clip, count, listed
from harness.report import sweep
from harness.report.causes import Group, group_by_cause
from harness.report.scores import CaseReport, Score, scores
from harness.report.spend import Summary, usage_totals
from harness.runner.findings import findings_of
from harness.runner.sweep_policy import Row, sweep_problems
from harness.store.lines import display_path, read_text

Outcome = Literal["passed", "skipped", "failed"]
Tally = Literal["passed", "skipped", "failed", "wrong_answers", "accepted"]
"""The totals that a test can count towards."""


def _json_key(name: str) -> str:
    """Prefix an underscore to the fields that only `harness report` reads. They are not public."""
    return f"_{name}" if name in ("scenario", "case", "properties", "cause", "is_merged") else name


class _FileModel(BaseModel):
    model_config = ConfigDict(alias_generator=_json_key, populate_by_name=True)


class Test(_FileModel):
    """The outcome of one pytest test, with summaries of the runs that it made."""

    id: str
    eval: str
    """The test's id without its sweep scenario, so that all scenarios of a sweep share it."""
    outcome: Outcome = "passed"
    message: str = ""
    seconds: float = 0
    runs: list[dict[str, Any]] = []
    scenario: dict[str, Any] | None = None
    baseline: list[dict[str, Any]] = []
    trials: dict[str, Any] | None = None
    judges: list[dict[str, Any]] = []
    """Summaries of the judges' runs, which `runs` leaves out."""
    case: dict[str, Any] | None = None
    warnings: list[str] = []
    cause: dict[str, Any] | None = None
    properties: list[tuple[str, str]] = []

    @property
    def summaries(self) -> list[Summary]:
        """The test's runs, typed as summaries."""
        return cast(list[Summary], self.runs)

    @property
    def tally(self) -> Tally:
        """The total that it counts towards. pytest reports a failure that is excused as a skip."""
        if self.outcome == "skipped":
            if self.case and self.case["result"] == "wrong":
                return "wrong_answers"
            if self.scenario and self.scenario["row"] and self.scenario["row"]["accepted"]:
                return "accepted"
        return self.outcome


class Shard(BaseModel):
    """One part of a test suite that was split across several pytest sessions."""

    number: int = 1
    of: int = 1
    exit_code: int


class Sweep(BaseModel):
    """The scenarios of one sweep, collected from its tests."""

    test: str
    size: int
    totals: dict[str, int]
    problems: list[str]
    record: str
    accept: str
    scenarios: list[dict[str, Any]]

    @property
    def rows(self) -> list[Row]:
        """The sweep's scenarios, typed as rows."""
        return cast(list[Row], self.scenarios)

    def as_json(self) -> dict[str, Any]:
        """Return the public fields."""
        derived = {"findings": findings_of(self.rows), "scenarios": list(map(sweep.as_json, self.rows))}
        return self.model_dump(exclude={"record", "accept", "scenarios"}) | derived


class Results(_FileModel):
    """The results of one pytest session, or of several merged shards."""

    type: Literal["harness results"]
    version: Literal[1]
    shards: list[Shard]
    tests: list[Test]
    is_merged: bool = False
    """Whether these results were merged from files, and so should cover every shard."""

    @classmethod
    def of(cls, shards: list[Shard], tests: list[Test], *, is_merged: bool = False) -> "Results":
        """Build results with the tests sorted by eval and scenario."""
        ordered = sorted(
            tests, key=lambda test: (test.eval, test.scenario["number"] if test.scenario else 0, test.id)
        )
        return cls(type="harness results", version=1, shards=shards, tests=ordered, is_merged=is_merged)

    def sweeps(self) -> list[Sweep]:
        """Group the scenario tests by sweep. A sweep is judged as a whole only if all of it ran."""
        groups: dict[str, list[dict[str, Any]]] = {}
        for test in self.tests:
            if test.scenario and test.scenario["row"]:
                groups.setdefault(test.eval, []).append(test.scenario)
        found = []
        for name, group in groups.items():
            first, rows = group[0], [scenario["row"] for scenario in group]
            is_complete = len(rows) == first["size"] and not first["is_chosen"]
            problems = []
            if is_complete:
                expected = [] if first["is_accepting"] else first["expected"]
                problems = sweep_problems(rows, first["waivers"], expected, first["accept"])
            found.append(
                Sweep(
                    test=name,
                    size=first["size"],
                    totals=sweep.totals(rows),
                    problems=problems,
                    record=first["record"],
                    accept=first["accept"],
                    scenarios=rows,
                )
            )
        return found

    def datasets(self) -> list[Score]:
        """Return the score of each data set."""
        return scores(cast(CaseReport, test.case) for test in self.tests if test.case)

    def problems_of(self, score: Score) -> list[str]:
        """Return why a data set fails as a whole. One shard leaves its score to the merged results."""
        is_shard = not self.is_merged and any(shard.of > 1 for shard in self.shards)
        return score.problems(is_shard=is_shard, must_be_whole=self.is_merged)

    def problems(self) -> list[str]:
        """Return the reasons, other than failed tests, why the results fail as a whole."""
        lines = [f"{result.test}: {problem}" for result in self.sweeps() for problem in result.problems]
        size = max(shard.of for shard in self.shards)
        lines += [f"{score.test}: {line}" for score in self.datasets() for line in self.problems_of(score)]
        missing = sorted(
            set(range(1, size + 1)) - {shard.number for shard in self.shards if shard.of == size}
        )
        if missing and self.is_merged:
            lines.append(
                f"There are no results from shard {listed([*map(str, missing)])} of {size}. See its log."
            )
        is_explained = bool(lines) or any(test.outcome == "failed" for test in self.tests)
        for shard in self.shards:
            if shard.exit_code > 1 or (shard.exit_code and not is_explained):
                where = f" in shard {shard.number}" if shard.of > 1 else ""
                lines.append(f"pytest exited with {shard.exit_code}{where}. See its log.")
        has_run = any(test.outcome != "skipped" or test.runs for test in self.tests)
        if not lines and not has_run and (self.is_merged or size == 1):
            lines.append("No eval ran, so nothing was tested.")
        return lines

    def causes(self) -> list[Group]:
        """Return each change that broke some tests, with those tests."""
        return group_by_cause((test.id, test.cause) for test in self.tests if test.cause)

    def warnings(self) -> list[str]:
        """Return the warnings of all tests, without duplicates."""
        return list(dict.fromkeys(line for test in self.tests for line in test.warnings))

    @property
    def passed(self) -> bool:
        """Whether no test failed and there are no other problems."""
        return not self.problems() and all(test.outcome != "failed" for test in self.tests)

    def totals(self) -> dict[str, Any]:
        """Return the number of tests by outcome, and the total calls, tokens and spend."""
        tallies = Counter(test.tally for test in self.tests)
        runs = [run for test in self.tests for run in test.summaries]
        counts: dict[str, int] = {name: tallies[name] for name in get_args(Tally)}
        return {
            "tests": len(self.tests),
            **counts,
            **usage_totals(runs),
            "judges": usage_totals(self.judge_runs()),
        }

    def excused_counts(self) -> list[str]:
        """Describe how many tests failed without failing the results, such as "2 wrong answers"."""
        tallies = Counter(test.tally for test in self.tests)
        parts = []
        if tallies["wrong_answers"]:
            parts.append(count(tallies["wrong_answers"], "wrong answer"))
        if tallies["accepted"]:
            parts.append(count(tallies["accepted"], "accepted scenario"))
        return parts

    def judge_runs(self) -> list[Summary]:
        """Return the summary of each judge's run."""
        return [cast(Summary, run) for test in self.tests for run in test.judges]

    def as_text(self) -> str:
        """Return the contents of the JSON file, including the derived totals, problems and sweeps."""
        derived = {
            "passed": self.passed,
            "totals": self.totals(),
            "problems": self.problems(),
            "warnings": self.warnings(),
            "causes": self.causes(),
            "datasets": [score.as_json() for score in self.datasets()],
            "sweeps": [result.as_json() for result in self.sweeps()],
        }
        document = {"type": self.type, "version": self.version, **derived, **self.model_dump(by_alias=True)}
        return json.dumps(document, indent=1) + "\n"


def load(path: Path) -> Results:
    """Read a results file, or raise `FileError` if it is not valid."""
    try:
        results = Results.model_validate(json.loads(read_text(path)))
        results.as_text()  # This reads the loosely typed fields, which validation does not check.
    except (ValidationError, ValueError, LookupError, TypeError, ArithmeticError, RecursionError):
        raise FileError(
            f"{display_path(path)} is not a file of results, or is damaged. "
            "Write it with pytest --harness-json, under this version of the harness."
        ) from None
    return results


def merge(paths: Sequence[Path]) -> Results:
    """Merge the results files of the shards of one run. Raise `UsageError` if they do not fit together."""
    parts = [load(path) for path in paths]
    file_of_test: dict[str, int] = {}
    for number, part in enumerate(parts):
        for test in part.tests:
            if file_of_test.setdefault(test.id, number) != number:
                raise UsageError(
                    f"{display_path(paths[file_of_test[test.id]])} and {display_path(paths[number])} "
                    f"both hold {clip(test.id, 200)}, "
                    "which would count twice. Give one file for each shard."
                )
    shards = sorted((shard for part in parts for shard in part.shards), key=lambda shard: shard.number)
    if len(sizes := {shard.of for shard in shards} - {1}) > 1:
        raise UsageError(
            f"The files come from {count(len(sizes), 'different split')}. Give the files of a single run."
        )
    return Results.of(shards, [test for part in parts for test in part.tests], is_merged=True)
