"""Decides the page's overall result, and gives each run the result of its test."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from harness.core.exchange import Json, set_only
from harness.core.text import count
from harness.report.viewer import grids
from harness.report.viewer.runs import Run, RunCollection
from harness.report.viewer.standing import Standing, StoredTest, standing_of
from harness.store.sessions import FAILING, Session, Status

_WORST_FIRST = [*FAILING, "died", "running", *get_args(Status)[len(FAILING) :]]


def overview(collection: RunCollection, sessions: Sequence[Session]) -> dict[str, Json]:
    """Return the page's `overall`, `findings`, `tests`, `sweeps` and `datasets`, and mark each run."""
    runs, standing = collection.runs, standing_of(sessions)
    _mark_runs(runs, sessions, standing)
    untested = _newest_untested(runs, sessions)
    findings: list[dict[str, Json]] = [
        {"state": "failed" if gap.is_failure else "no result", "title": gap.title, "message": gap.message}
        for gap in standing.gaps
    ]
    # A run from before these sessions may be left over from a test that is gone, so it decides nothing.
    earliest = min((session["started"] for session in standing.sessions), default="")
    findings += _of_untested([run for run in untested if run["started"] > earliest])
    older = sum(run["started"] <= earliest and run["state"] != "no result" for run in untested)
    data: dict[str, Json] = {"tests": [], "sweeps": [], "datasets": [], "warnings": []}
    if standing.tests:
        from harness.report.viewer.findings import TestResults, main_run

        results = TestResults(standing, runs)
        findings += results.findings()
        tests = sorted(standing.tests, key=lambda test: (_WORST_FIRST.index(test["status"]), test["id"]))
        data = {
            "tests": [[test["id"], test["status"], test["message"], main_run(test, runs)] for test in tests],
            "sweeps": results.grids(),
            "datasets": results.datasets(),
            "warnings": results.warnings(),
        }
    findings.sort(key=lambda finding: _rank(finding["state"]))
    data["sweeps"] += grids.from_runs(untested)
    data["warnings"] += [f"A run is left out: {error}" for error in collection.unreadable]
    if older:
        data["warnings"].append(f"{count(older, 'older run')} did not pass. The list of runs has them.")
    return data | {"overall": _overall(standing, findings, untested), "findings": findings}


def _rank(state: str) -> int:
    """Failures of every kind rank the same, since a sweep has already ordered its own by harm."""
    return 0 if state in ("failed", "error") else _WORST_FIRST.index(state)


def _mark_runs(runs: dict[str, Run], sessions: Sequence[Session], standing: Standing) -> None:
    """Set each run's `state`, and its `test` if that is known."""
    for run in runs.values():
        run["state"] = _own_state(run)
    current = set(map(id, standing.tests))
    for test in (test for session in sessions for test in session["tests"]):
        for summary in (*test["runs"], *test.get("judges", ())):
            if summary["run_id"] in runs:
                run = runs[summary["run_id"]]
                run["state"], run["test"] = test["status"], _about_test(test, id(test) in current)


def _about_test(test: StoredTest, is_current: bool) -> dict[str, Json]:
    row = (test.get("scenario") or {}).get("row")
    rerun = row["rerun"] if row else test["rerun"]
    return set_only(id=test["id"], message=test["message"], rerun=rerun, earlier=not is_current or None)


def _own_state(run: Run) -> str:
    """Return what the journal alone allows to be said, which is never that the run's test passed."""
    tones = {finding["tone"] for finding in run["findings"]}
    if "bad" in tones or run["reason"].startswith("it could not start"):
        return "failed"
    if "odd" in tones:
        return "inconclusive"
    return str(run["status"]) if run["status"] in ("died", "running") else "no result"


def _newest_untested(runs: dict[str, Run], sessions: Sequence[Session]) -> list[Run]:
    """Return the runs that no session answers for, unless a later run has repeated them.

    A test may make runs that it does not report, such as those of its own `Replay`. It answers for them too.
    """
    newest: dict[tuple[str, str], Run] = {}
    for run in sorted(runs.values(), key=lambda run: run["started"]):
        if run["mode"] != "judge":
            newest[run["cassette"], run.get("scenario", "clean")] = run
    spans = [(session["started"], session["ended"]) for session in sessions if session["ended"]]
    return [
        run
        for run in newest.values()
        if "test" not in run and not any(start <= run["started"] <= end for start, end in spans)
    ]


def _of_untested(runs: Sequence[Run]) -> Iterator[dict[str, Json]]:
    for run in runs:
        if run["state"] == "no result":
            continue
        lines = [f"{finding['title']}: {finding['message']}" for finding in run["findings"]]
        commands = [["Run it again", run.get("rerun")], ["Record it again", run.get("record")]]
        yield {
            "state": run["state"],
            "title": run["task"],
            "about": run["cassette"],
            "notes": [
                run.get("scenario", "clean"),
                "no test's result is known",
                f"evidence: {run['evidence']}",
            ],
            "message": "\n".join(lines[:1]) or run["reason"],
            "commands": [command for command in commands if command[1]],
            "run": run["id"],
        }


def _overall(standing: Standing, findings: Sequence[Json], untested: Sequence[Run]) -> dict[str, Json]:
    states = {finding["state"] for finding in findings}
    counts = Counter(test["status"] for test in standing.tests)
    latest = max((session["started"] for session in standing.sessions), default="")
    later = [run for run in untested if run["mode"] != "cassette" and run["started"] > latest]
    if states & {*FAILING, "died"} or counts.keys() & set(FAILING):
        state, title, note = "failed", "Failed", ""
    elif not standing.sessions:
        state, title = "no result", "No test result"
        note = "These files say what the runs did, but not whether a test passed. Nothing in them failed."
    elif states & {"no result", "running"}:
        state, title, note = "no result", "Incomplete", "Nothing has failed, but some results are unknown."
    elif not counts["passed"] + counts["wrong answer"]:
        state, title, note = "no result", "Nothing passed", "Nothing failed either, so nothing was tested."
    elif later:
        state, title = "no result", "Incomplete"
        note = f"The tests passed, but no test's result is known for {count(len(later), 'later run')}."
    else:
        state, title, note = "passed", "Passed", ""
    return {
        "state": state,
        "title": title,
        "note": note,
        "counts": [[status, counts[status]] for status in get_args(Status) if counts[status]],
        "sessions": [
            [session["command"], session["started"], session["exit_code"]] for session in standing.sessions
        ],
    }
