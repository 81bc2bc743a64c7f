"""The score of a data set: from the reports of its cases, or from the results that its cassettes store."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

from harness.checks import rates
from harness.checks.regression import exceeds
from harness.core.cassette import Cassette
from harness.core.text import clip, count, listed

_MAX_GROUPS = 20
_MAX_WRONG = 10
_MAX_NAMED = 30


class CaseReport(TypedDict):
    """What became of one case. It holds only plain values, so that an xdist worker can send it."""

    test: str
    id: str
    total: int
    """How many cases the whole data set has."""
    min_score: float | None
    by: str | None
    group: str | None
    result: Literal["passed", "wrong", "error", "skipped"]
    reason: str
    trials: list[int] | None
    """How many trials passed, and how many were asked for."""
    ref: str | None
    """The git ref of the baseline, if there is one."""
    passed_before: bool | None
    """The result that the cassette stores at that ref, if it stores one."""
    tolerance: str
    is_stored: bool
    """False if the cassette stores another result than this, or none."""


@dataclass(frozen=True)
class Score:
    """The cases of one data set that ran, and what they add up to."""

    test: str
    cases: tuple[CaseReport, ...]

    @property
    def size(self) -> int:
        """How many cases the data set has, whether or not they ran."""
        return max(case["total"] for case in self.cases)

    @property
    def is_complete(self) -> bool:
        """Whether every case of the data set is here."""
        return len(self.cases) == self.size and all(case["total"] == self.size for case in self.cases)

    @property
    def passed(self) -> int:
        """How many cases passed, or under trials how many trials did."""
        return self._tally(self.cases)[0]

    @property
    def total(self) -> int:
        """How many cases the data set has, or under trials how many trials it needs."""
        return self.size * self._trials

    @property
    def score(self) -> float | None:
        """The share that passed, or None if only a part of the data set ran."""
        return self.passed / self.total if self.is_complete else None

    @property
    def worse(self) -> list[str]:
        """The ids of the cases that passed at the baseline and are wrong now."""
        return [case["id"] for case in self._with("wrong") if case["passed_before"]]

    @property
    def better(self) -> list[str]:
        """The ids of the cases that were wrong at the baseline and pass now."""
        return [case["id"] for case in self._with("passed") if case["passed_before"] is False]

    def groups(self) -> dict[str, tuple[int, int]]:
        """Return how many passed and how many ran, for each value of the `by` field, the lowest first."""
        members: dict[str, list[CaseReport]] = {}
        for case in self.cases:
            if case["group"] is not None:
                members.setdefault(case["group"], []).append(case)
        tallies = {name: self._tally(cases) for name, cases in sorted(members.items())}
        return dict(sorted(tallies.items(), key=lambda item: item[1][0] / item[1][1]))

    def problems(self, *, is_shard: bool = False, must_be_whole: bool = False) -> list[str]:
        """Return why the data set fails as a whole, besides any case that has failed by itself."""
        first, found = self.cases[0], []
        passed_before = sum(bool(case["passed_before"]) for case in self.cases)
        # A share of one shard is not a share of the whole.
        is_decided = not (is_shard and first["tolerance"].endswith("%"))
        if is_decided and exceeds(len(self.worse), passed_before, first["tolerance"]):
            found.append(
                f"{count(len(self.worse), 'case')} went from pass to fail since {first['ref']}: "
                f"{_named(self.worse)}. If that is intended, raise the `tolerance` of `cases`."
            )
        minimum, wrong = first["min_score"], self._with("wrong")
        if minimum is None or is_shard or len(self._with("skipped")) == len(self.cases):
            return found
        if self.score is None and (must_be_whole or wrong):
            line = f"Only {len(self.cases):,} of its {count(self.size, 'case')} ran, so it has no score."
            if wrong:
                line += f" Without one, a wrong answer fails: {_named([case['id'] for case in wrong])}."
            found.append(f"{line} Run every case to apply min_score.")
        elif self.score is not None and self.score < minimum - 1e-9 and not self._with("error"):
            found.append(
                f"The score, {_percent(self.score)} ({self.passed:,} of {self.total:,}), is under the "
                f"min_score of {100 * minimum:g}%. Fix the cases that did not pass: "
                f"{_named([case['id'] for case in self.cases if case['result'] != 'passed'])}."
            )
        return found

    def lines(self) -> list[str]:
        """Describe the score, its breakdown, the change since the baseline, and the wrong answers."""
        first, groups, wrong = self.cases[0], list(self.groups().items()), self._with("wrong")
        if len(self._with("error")) == len(self.cases):
            return [f"No score: {count(len(self.cases), 'case')} ran, and none could be judged"]
        lines = [self._headline()]
        for name, (passed, total) in groups[:_MAX_GROUPS]:
            label = f"{clip(first['by'] or '', 30)} {clip(name, 40) or '(blank)'}"
            lines.append(f"  {label}: {_percent(passed / total)} ({passed:,} of {total:,})")
        if len(groups) > _MAX_GROUPS:
            lines.append(f"  and {count(len(groups) - _MAX_GROUPS, 'more group')}")
        if first["ref"] is not None:
            lines += self._baseline_lines(first["ref"])
        for case in wrong[:_MAX_WRONG]:
            lines.append(f"  Wrong: {clip(case['id'], 60)}: {clip(case['reason'], 200)}")
        if len(wrong) > _MAX_WRONG:
            lines.append(f"  and {count(len(wrong) - _MAX_WRONG, 'more wrong answer')}")
        if unstored := sum(not case["is_stored"] for case in self.cases):
            lines.append(
                f"  The cassettes lack today's result of {count(unstored, 'case')}, which reviews and the "
                "baseline gate read. Store it with --harness-update."
            )
        return lines

    def as_json(self) -> dict[str, Any]:
        """Return the entry of `datasets` in the results' JSON."""
        groups = {
            name: {"score": passed / total, "passed": passed, "total": total}
            for name, (passed, total) in self.groups().items()
        }
        return {
            "test": self.test,
            "score": self.score,
            "passed": self.passed,
            "total": self.total,
            "min_score": self.cases[0]["min_score"],
            "complete": self.is_complete,
            "by": self.cases[0]["by"],
            "groups": groups,
            "worse": self.worse,
            "better": self.better,
            "cases": [{"id": case["id"], "result": case["result"]} for case in self.cases],
        }

    @property
    def _trials(self) -> int:
        return max(case["trials"][1] if case["trials"] else 1 for case in self.cases)

    def _with(self, result: str) -> list[CaseReport]:
        return [case for case in self.cases if case["result"] == result]

    def _tally(self, cases: Sequence[CaseReport]) -> tuple[int, int]:
        judged = [case for case in cases if case["result"] in ("passed", "wrong")]
        passed = sum(case["trials"][0] if case["trials"] else case["result"] == "passed" for case in judged)
        return passed, len(cases) * self._trials

    def _headline(self) -> str:
        has_trials = any(case["trials"] for case in self.cases)
        if self.score is None:
            right = len(self._with("passed"))
            line = f"No score: {len(self.cases):,} of {count(self.size, 'case')} ran, and {right:,} passed"
        elif has_trials:
            low, high = rates.interval(self.passed, self.total)
            line = (
                f"Pass rate {_percent(self.score)}: {self.passed:,} of {count(self.total, 'trial')} over "
                f"{count(self.size, 'case')} (95% interval {low:.0%} to {high:.0%})"
            )
        else:
            line = f"Score {_percent(self.score)}: {self.passed:,} of {count(self.total, 'case')} passed"
        for result, words in (("error", "could not be judged"), ("skipped", "skipped")):
            if cases := self._with(result):
                line += f", {len(cases):,} {words}"
        minimum = self.cases[0]["min_score"]
        return line if minimum is None else f"{line}; min_score is {100 * minimum:g}%"

    def _baseline_lines(self, ref: str) -> list[str]:
        known = [case["passed_before"] for case in self.cases if case["passed_before"] is not None]
        if not known:
            return [f"  No case has a result at {ref}, so none was compared"]
        line = f"  At {ref}: {_percent(sum(known) / len(known))} ({sum(known):,} of {len(known):,})"
        if len(known) < len(self.cases):
            line += f", and no result for {count(len(self.cases) - len(known), 'case')}"
        changes = (("From pass to fail", self.worse), ("From fail to pass", self.better))
        return [line, *(f"  {title}: {_named(ids)}" for title, ids in changes if ids)]


def scores(cases: Iterable[CaseReport]) -> list[Score]:
    """Group the reports of cases by data set."""
    by_test: dict[str, list[CaseReport]] = {}
    for case in cases:
        by_test.setdefault(case["test"], []).append(case)
    return [
        Score(test, tuple(sorted(members, key=lambda case: case["id"])))
        for test, members in sorted(by_test.items())
    ]


@dataclass(frozen=True)
class StoredScore:
    """The score of a data set, as its cassettes store it."""

    results: dict[str, bool]
    """Whether each case passed, by its id."""

    @property
    def passed(self) -> int:
        """How many cases passed."""
        return sum(self.results.values())

    @property
    def total(self) -> int:
        """How many cases have a stored result."""
        return len(self.results)

    @property
    def score(self) -> float:
        """The share of those cases that passed."""
        return self.passed / self.total

    def worse_than(self, before: "StoredScore") -> list[str]:
        """Return the ids of the cases that passed in `before` and do not pass here."""
        return sorted(
            name for name, passed in self.results.items() if before.results.get(name) and not passed
        )

    def better_than(self, before: "StoredScore") -> list[str]:
        """Return the ids of the cases that did not pass in `before` and pass here."""
        return before.worse_than(self)


def stored_scores(cassettes: Iterable[Cassette]) -> dict[str, StoredScore]:
    """Return the score of each data set that these cassettes belong to, by its test."""
    found: dict[str, StoredScore] = {}
    for cassette in cassettes:
        if case := cassette.case:
            found.setdefault(case.test, StoredScore({})).results[case.id] = case.passed
    return dict(sorted(found.items()))


def _percent(share: float) -> str:
    """Round down, so that a score never looks as if it had reached a threshold that it missed."""
    return f"{int(1000 * share + 1e-9) / 10:g}%"


def _named(ids: list[str]) -> str:
    return listed([clip(name, 60) for name in ids], _MAX_NAMED)
