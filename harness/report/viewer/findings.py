"""Turns the results that stand into the findings that open the page: each cause once, with what to do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from harness.core.exchange import Json, set_only
from harness.core.text import count
from harness.report import sweep as sweep_report
from harness.report.results import Results, Shard, Test
from harness.report.scores import Score
from harness.report.viewer import grids
from harness.report.viewer.runs import Run
from harness.report.viewer.standing import Standing, StoredTest
from harness.runner.findings import findings_of
from harness.runner.sweep_policy import fails_the_sweep
from harness.store.sessions import FAILING

Finding = dict[str, Json]
"""`state`, `title`, `about`, `notes`, `message`, `commands`, the `run` that shows it, and its `members`."""


class TestResults:
    """The findings, sweeps and data sets of the tests whose results stand."""

    def __init__(self, standing: Standing, runs: Mapping[str, Run]) -> None:
        self._runs = runs
        self._tests = sorted(standing.tests, key=_order)
        self._by_id = {test["id"]: test for test in self._tests}
        self._sweeps: dict[str, list[StoredTest]] = defaultdict(list)
        for test in self._tests:
            if test.get("scenario") and test["scenario"]["row"]:
                self._sweeps[test["eval"]].append(test)
        numbers = {tuple(session["shard"]) for session in standing.sessions}
        shards = [Shard(number=number, of=size, exit_code=0) for number, size in numbers]
        size = max((shard.of for shard in shards), default=1)
        is_merged = size > 1 and sum(shard.of == size for shard in shards) == size
        evals = [Test.model_validate(test) for test in self._tests if test["eval"]]
        self._results = Results.of(shards, evals, is_merged=is_merged)

    def findings(self) -> list[Finding]:
        """Return the findings. Every test that has failed is in one of them."""
        explained: set[str] = set()
        findings = list(self._shared_causes(explained))
        for name, tests in self._sweeps.items():
            findings += self._of_sweep(
                name, [test for test in tests if test["id"] not in explained], explained
            )
        findings += self._of_tests([test for test in self._tests if test["id"] not in explained])
        # Shards and reruns are judged together only here.
        wholes = [(sweep.test, sweep.problems) for sweep in self._results.sweeps()]
        wholes += [(score.test, self._results.problems_of(score)) for score in self._results.datasets()]
        for name, problems in wholes:
            if problems and name not in self._by_id:
                findings.append({"state": "failed", "title": name, "message": "\n".join(problems)})
        return findings

    def grids(self) -> list[dict[str, Json]]:
        """Return the grid of each sweep."""
        failed = {test["eval"] or test["id"] for test in self._tests if test["status"] in FAILING}
        failed |= {sweep.test for sweep in self._results.sweeps() if sweep.problems}
        return [
            grids.from_tests(name, tests, self._runs) | {"failed": name in failed}
            for name, tests in self._sweeps.items()
        ]

    def datasets(self) -> list[dict[str, Json]]:
        """Return each data set with its score and its cases."""
        tests = {(test["case"]["test"], test["case"]["id"]): test for test in self._tests if test.get("case")}
        return [self._dataset(score, tests) for score in self._results.datasets()]

    def warnings(self) -> list[str]:
        """Return what fails nothing, but should be known."""
        return self._results.warnings()

    def _dataset(self, score: Score, tests: Mapping[tuple[str, str], StoredTest]) -> dict[str, Json]:
        cases = []
        for case in score.cases:
            test = tests[score.test, case["id"]]
            is_wrong = case["result"] == "wrong"
            cases.append(
                set_only(
                    id=case["id"],
                    group=case["group"],
                    state="wrong answer" if is_wrong and test["status"] != "error" else test["status"],
                    reason=case["reason"] if is_wrong else test["message"],
                    before=case["passed_before"],
                    run=self._run_of(test),
                )
            )
        state = "passed" if score.is_complete else "no result"
        members = [tests[score.test, case["id"]]["status"] for case in score.cases]
        if self._results.problems_of(score) or score.test in self._by_id or set(members) & set(FAILING):
            state = "failed"
        elif "no result" in members or set(members) == {"skipped"}:
            state = "no result"
        return score.as_json() | {"state": state, "headline": score.lines()[0], "cases": cases}

    def _shared_causes(self, explained: set[str]) -> Iterator[Finding]:
        for group in self._results.causes():
            tests = [self._by_id[name] for name in group["tests"] if self._by_id[name]["status"] in FAILING]
            if len(tests) > 1:
                explained.update(test["id"] for test in tests)
                yield {
                    "state": "failed",
                    "title": f"{count(len(tests), 'test')} failed because {group['subject']} changed",
                    "message": "\n".join([*group["diffs"], group["advice"]]),
                    "commands": [["Then", group["command"]]],
                    "run": self._run_of(tests[0]),
                    "members": self._members(tests),
                }

    def _of_sweep(self, name: str, tests: Sequence[StoredTest], explained: set[str]) -> Iterator[Finding]:
        by_scenario = {test["scenario"]["row"]["id"]: test for test in tests}
        rows = [test["scenario"]["row"] for test in tests]
        explained.update(test["id"] for test, row in zip(tests, rows, strict=True) if fails_the_sweep(row))
        for finding in findings_of(rows):
            members = [by_scenario[scenario] for scenario in finding["scenarios"]]
            # The simplest scenario may be one that a search found, and that the sweep does not have.
            shown = by_scenario.get(finding["scenario"], members[0])
            row = shown["scenario"]["row"]
            state = "failed"
            if finding["accepted"]:
                state = "accepted"
            elif not any(test["status"] in FAILING for test in members):
                state = "xfailed"
            failures = (failure for failure in row["failures"] if failure["check"] == finding["check"])
            yield {
                "state": state,
                "title": f"{finding['check']}: {sweep_report.headline(finding)}",
                "about": name,
                "notes": [
                    finding["scenario"],
                    *sweep_report.notes_on(finding),
                    f"evidence: {row['evidence']}",
                ],
                "message": next((failure["message"] for failure in failures), finding["message"]),
                "commands": self._commands(shown, finding["rerun"]),
                "run": self._run_of(shown),
                "members": self._members(members),
            }
        undecided: dict[tuple[bool, str], list[StoredTest]] = defaultdict(list)
        for test, row in zip(tests, rows, strict=True):
            if row["is_undecided"]:
                undecided[row["accepts_undecided"], sweep_report.why_undecided(row)].append(test)
        for (is_accepted, why), members in undecided.items():
            scenario = members[0]["scenario"]
            commands = self._commands(members[0], scenario["row"]["rerun"])
            if scenario["row"]["left_the_recording"]:
                commands.append(["Record what follows", scenario["record"]])
            yield {
                "state": "accepted" if is_accepted else "inconclusive",
                "title": f"{count(len(members), 'scenario')} {why}",
                "about": name,
                "notes": [scenario["row"]["id"]],
                "message": scenario["row"]["reason"],
                "commands": commands,
                "run": self._run_of(members[0]),
                "members": self._members(members),
            }

    def _of_tests(self, tests: Sequence[StoredTest]) -> Iterator[Finding]:
        alike: dict[tuple[str, str], list[StoredTest]] = defaultdict(list)
        for test in tests:
            if test["status"] in (*FAILING, "no result"):
                alike[test["status"], test["message"]].append(test)
        for (status, message), members in alike.items():
            first, title = members[0], members[0]["id"]
            if status == "no result":
                title = f"{count(len(members), 'test')} did not run, or did not finish"
            elif len(members) > 1:
                title += f" and {len(members) - 1:,} more"
            yield {
                "state": status,
                "title": title,
                "message": message,
                "commands": self._commands(first, first["rerun"]) if status != "no result" else [],
                "run": self._run_of(first),
                "members": self._members(members),
            }

    def _commands(self, test: StoredTest, rerun: str) -> list[list[str]]:
        commands = [["Run it again", rerun]] if rerun else []
        if (run := self._run_of(test)) and (record := self._runs[run].get("record")):
            commands.append(["Record it again", record])
        return commands

    def _members(self, tests: Sequence[StoredTest]) -> list[list[str | None]]:
        return [[test["id"], self._run_of(test)] for test in tests]

    def _run_of(self, test: StoredTest) -> str | None:
        return main_run(test, self._runs)


def main_run(test: StoredTest, runs: Mapping[str, Run]) -> str | None:
    """Return the id of the run that best shows how a test went: its last with a finding, or else its last."""
    own = [run["run_id"] for run in test["runs"] if run["run_id"] in runs]
    with_findings = [run for run in own if runs[run]["findings"]]
    return next(reversed(with_findings or own), None)


def _order(test: StoredTest) -> tuple[str, int, str]:
    """The order does not depend on which xdist worker was faster."""
    return test["eval"] or test["id"], test["scenario"]["number"] if test.get("scenario") else 0, test["id"]
