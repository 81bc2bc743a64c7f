"""Groups the failures of a sweep into findings: one for each root cause, the most harmful first."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from harness.checks.causes import HARMS, harm_of
from harness.core.fault import CLEAN
from harness.runner.sweep_policy import Failure, Row


class Finding(TypedDict):
    """One root cause. These fields are public, in the JSON of a sweep."""

    check: str
    cause: str
    harm: str
    rests_on: str
    assumed_effect: str | None
    accepted: bool
    """Whether it is accepted in every one of its scenarios."""
    scenario: str
    """The simplest scenario that shows it, preferring one in which it is not accepted."""
    message: str
    rerun: str
    scenarios: list[str]
    new_scenarios: list[str]


class _Occurrence(NamedTuple):
    row: Row
    failure: Failure


def findings_of(rows: Sequence[Row]) -> list[Finding]:
    """Return the findings of these scenarios, ranked by harm."""
    groups: dict[tuple[str, str], list[_Occurrence]] = defaultdict(list)
    for row in rows:
        for failure in row["failures"]:
            groups[failure["check"], failure["cause"]].append(_Occurrence(row, failure))
    return sorted(map(_finding, groups.values()), key=_rank)


def _finding(group: Sequence[_Occurrence]) -> Finding:
    new = [occurrence for occurrence in group if not occurrence.failure["accepted"]]
    row, failure = min(map(_shrunk, new or group), key=_complexity)
    return Finding(
        check=failure["check"],
        cause=failure["cause"],
        harm=harm_of(CLEAN if row["id"] == CLEAN else failure["check"]),
        rests_on=failure["rests_on"],
        assumed_effect=failure["assumed_effect"],
        accepted=not new,
        scenario=row["id"],
        message=failure["message"],
        rerun=row["rerun"],
        scenarios=list(dict.fromkeys(occurrence.row["id"] for occurrence in group)),
        new_scenarios=list(dict.fromkeys(occurrence.row["id"] for occurrence in new)),
    )


def _shrunk(occurrence: _Occurrence) -> _Occurrence:
    """Return the same failure in the scenario that this one shrinks to, if it is there too."""
    smaller, original = occurrence.row["shrinks_to"], occurrence.failure
    if smaller is not None:
        for failure in smaller["failures"]:
            if (failure["check"], failure["cause"]) == (original["check"], original["cause"]):
                return _Occurrence(smaller, failure)
    return occurrence


def _complexity(occurrence: _Occurrence) -> tuple[bool, int, int, bool]:
    """Prefer the agent's own choice, fewer faults, faults that fire once, and recorded evidence."""
    row, failure = occurrence
    name = row["id"]
    return failure["rests_on"] != "agent", name.count(" & "), name.count("+"), row["evidence"] != "recorded"


def _rank(finding: Finding) -> tuple[int, bool, int, str, str]:
    harm, rests_on_stand_in = list(HARMS).index(finding["harm"]), finding["rests_on"] != "agent"
    return harm, rests_on_stand_in, -len(finding["scenarios"]), finding["check"], finding["cause"]
