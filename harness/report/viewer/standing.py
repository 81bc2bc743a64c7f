"""Works out which results still stand after several sessions, such as two shards, or a run and a rerun.

1. A test's newest result stands, except that having no result never replaces a failure.
2. A session that ran to its end also replaces the older results of tests that it would have run, had they
   still existed.
3. Whatever keeps the standing results from being whole is a gap. With a gap, the page does not say "passed".
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.core.text import count, listed
from harness.store.sessions import FAILING, Session

StoredTest = dict[str, Any]

_INTERRUPTED, _USAGE_ERROR, _NO_TESTS = 2, 4, 5


class Gap(NamedTuple):
    """Something that is wrong with a session, and that none of its tests shows."""

    is_failure: bool
    title: str
    message: str


@dataclass
class Standing:
    """The results that stand, and the sessions that they come from."""

    tests: list[StoredTest]
    sessions: list[Session]
    gaps: list[Gap]


def standing_of(sessions: Sequence[Session]) -> Standing:
    """Combine sessions, which are given oldest first."""
    results: dict[str, list[tuple[Session, StoredTest]]] = {}
    for session in sessions:
        groups, is_whole = _groups_in(session), _ran_to_its_end(session)
        deselected = set(session["deselected"])
        for name, ((earlier, test), *_) in list(results.items()):
            if name in deselected:
                continue
            is_regrouped = test["is_group"] and name in groups
            if is_regrouped or (is_whole and _would_have_run(session, earlier, name)):
                del results[name]
        for test in session["tests"]:
            before = results.get(test["id"], [])
            if before and before[0][0] is session:  # Two ids may be equal once their secrets are redacted.
                before.append((session, test))
            elif test["status"] != "no result" or all(old["status"] not in FAILING for _, old in before):
                results[test["id"]] = [(session, test)]

    pairs = [pair for found in results.values() for pair in found]
    sources = {id(session) for session, _ in pairs}
    newest = {id(session) for session in {session["tool"]: session for session in sessions}.values()}
    current = [
        session
        for position, session in enumerate(sessions)
        if id(session) in sources | newest or _is_left_open(session, sessions[position + 1 :])
    ]
    gaps = [gap for session in current for gap in _gaps(session, is_newest=id(session) in newest)]
    return Standing([test for _, test in pairs], current, [*gaps, *_missing_shards(current)])


def _ran_to_its_end(session: Session) -> bool:
    is_cut_short = any(test["status"] == "no result" for test in session["tests"])
    has_unread_file = any(test["is_group"] and test["status"] == "error" for test in session["tests"])
    return session["exit_code"] in (0, 1) and not is_cut_short and not has_unread_file


def _would_have_run(later: Session, earlier: Session, name: str) -> bool:
    if later["tool"] != earlier["tool"] or later["selection"] is None:
        return False
    if later["selection"] not in ("", earlier["selection"]):
        return False
    return later["paths"] == earlier["paths"] != [] or any(
        not path or name == path or name.startswith((f"{path}/", f"{path}::", f"{path}["))
        for path in later["paths"]
    )


def _groups_in(session: Session) -> set[str]:
    """Return the ids of the folders, files, sweeps and data sets from which a session has a test."""
    groups: set[str] = set()
    for test in session["tests"]:
        if test["is_group"] or test["status"] == "no result":
            continue
        groups |= {test["eval"], (test.get("case") or {}).get("test", "")}
        name = test["id"].partition("[")[0]
        while name:
            name = name.rpartition("::" if "::" in name else "/")[0]
            groups.add(name)
    return groups


def _is_left_open(session: Session, later: Sequence[Session]) -> bool:
    """Return whether a session with no standing test matters, as a killed one or an empty shard does."""
    if session["exit_code"] in (_USAGE_ERROR, _NO_TESTS) or (session["tests"] and session["shard"][1] == 1):
        return False
    whole = [other for other in later if _ran_to_its_end(other)]
    return not all(any(_would_have_run(other, session, path) for other in whole) for path in session["paths"])


def _gaps(session: Session, *, is_newest: bool) -> Iterator[Gap]:
    code, tool, command = session["exit_code"], session["tool"], session["command"]
    failed = [test for test in session["tests"] if test["status"] in FAILING]
    if code is None:
        message = (
            f"{command} is still running, was killed or could not start, so it has no results. Run it again."
        )
        yield Gap(False, f"{tool} did not finish", message)
    elif code == _INTERRUPTED and tool == "pytest":
        if is_newest and not any(test["is_group"] for test in failed):
            yield Gap(False, "pytest was interrupted", f"{command} stopped before its end. Run it again.")
    elif code == _NO_TESTS and tool == "pytest":
        yield Gap(False, "No test ran", f"{command} found nothing to run. Check its arguments.")
    elif code and (not failed or (code > 1 and tool == "pytest" and is_newest)):
        yield Gap(True, f"{tool} exited with {code}", f"No test explains that. See the log of {command}.")


def _missing_shards(sessions: Sequence[Session]) -> Iterator[Gap]:
    for size in sorted({session["shard"][1] for session in sessions} - {1}):
        here = {session["shard"][0] for session in sessions if session["shard"][1] == size}
        if missing := [str(number) for number in range(1, size + 1) if number not in here]:
            yield Gap(
                False,
                f"Only {len(here)} of {count(size, 'shard')}",
                f"This page has no results from shard {listed(missing)}. `harness report` judges all shards.",
            )
