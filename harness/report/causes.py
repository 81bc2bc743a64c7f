"""Groups the tests that one change has broken, so that it is reported once, with one command."""

import posixpath
import shlex
from collections.abc import Iterable
from typing import Any, TypedDict

from harness.core.text import clip, count, listed
from harness.engine.matching.causes import changed_words
from harness.report.spend import Summary

_MAX_DIFFS = 3
_MAX_DIFF_LINES = 3
_MAX_FILES = 3
_ADVICE = {
    "accept": (
        "The model does not read this, so no key is needed. If the change is meant, accept it:",
        "--harness-match=relaxed --harness-update",
    ),
    "volatile": ("Then replay:", ""),
    "record": (
        "If the change is meant, refresh the cassettes. That pays only for the changed model calls, and "
        "repeats no effect:",
        "--harness-record=missing",
    ),
    "check": (
        "Check that the new request is right. If it is, refresh the cassettes, which runs no effect unless "
        "you allow it:",
        "--harness-record=missing",
    ),
    "update": ("If the change is meant, store it, which needs no key:", "--harness-update"),
}


class Group(TypedDict):
    """One cause, and the tests that it broke."""

    key: str
    subject: str
    diffs: list[str]
    """The distinct word diffs, up to three."""
    remedy: str
    advice: str
    command: str
    count: int
    tests: list[str]


def group_by_cause(failures: Iterable[tuple[str, dict[str, Any]]]) -> list[Group]:
    """Group pairs of a test and its cause, which is a `ChangeCause` as a dict plus the test's `file`."""
    by_key: dict[str, dict[str, dict[str, Any]]] = {}
    for test, cause in sorted(failures, key=lambda failure: failure[0]):
        by_key.setdefault(cause["key"], {})[test] = cause
    return sorted(map(_group, by_key.values()), key=lambda group: -group["count"])


def group_lines(group: Group) -> list[str]:
    """Return the report of one cause."""
    failed = f"{count(group['count'], 'test')} failed because {clip(group['subject'])} changed"
    lines = [f"{failed}, as [-recorded-]{{+now+}}:"]
    for diff in group["diffs"]:
        places = diff.split("\n")
        lines += [f"  {clip(place, 400)}" for place in places[:_MAX_DIFF_LINES]]
        if len(places) > _MAX_DIFF_LINES:
            lines.append(f"  and in {count(len(places) - _MAX_DIFF_LINES, 'more place')}")
    tests = listed([clip(test, 90) for test in group["tests"]], 2)
    return [*lines, f"They are {tests}.", clip(group["advice"], 400), f"  {clip(group['command'], 1000)}"]


def stale_reports(evals: dict[str, list[Summary]]) -> list[list[str]]:
    """Return a heading and its lines for each change that has left the evidence of some evals stale."""
    groups: dict[frozenset[str], list[str]] = {}
    for test, runs in sorted(evals.items()):
        if changes := frozenset(changed_words(line) for run in runs for line in run["drift"]):
            groups.setdefault(changes, []).append(test)
    reports = []
    for tests in groups.values():
        names = listed([clip(test, 200) for test in tests], 2)
        # Every later request of a conversation repeats the change, so only its first step is shown.
        drift = [line for run in evals[tests[0]] for line in run["drift"]]
        firsts = {line.split(" ", 2)[2]: line for line in reversed(drift)}
        lines = [f"  {line}" for line in dict.fromkeys(drift) if line in firsts.values()][:_MAX_DIFF_LINES]
        reports.append([f"Stale evidence in {names}, whose requests have drifted from the cassette:", *lines])
    if any(map(any, groups)):  # A pinned reply has no diff, and is meant to stay.
        reports[-1].append("To renew those calls and no others, run with --harness-record=missing.")
    return reports


def _group(causes: dict[str, dict[str, Any]]) -> Group:
    first = next(iter(causes.values()))
    advice, flags = _ADVICE[first["remedy"]]
    if first["remedy"] == "volatile":
        rule = f'"{first["rule"]}"' if first["rule"] else "a regex for it"
        advice = (
            f"If that value changes from run to run, no key is needed: add {rule} to `volatile`. {advice}"
        )
    diffs = list(dict.fromkeys(cause["diff"] for cause in causes.values()))
    files = sorted({cause["file"] for cause in causes.values()})
    if len(files) > _MAX_FILES:
        files = [posixpath.commonpath(files) or "."]
    return Group(
        key=first["key"],
        subject=first["subject"],
        diffs=diffs[: _MAX_DIFFS if first["remedy"] == "check" else 1],
        remedy=first["remedy"],
        advice=advice,
        command=f"pytest {shlex.join(files)} {flags}".strip(),
        count=len(causes),
        tests=list(causes),
    )
