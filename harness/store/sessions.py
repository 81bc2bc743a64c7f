"""Keeps the results of the latest pytest sessions and sweeps, so that `harness view` knows what passed.

A journal cannot say that: a test may fail after its run has ended, or before it starts. Each session has one
JSON file in `.harness/results`. It is written when the session starts and again when it ends, so that a
session which is killed does not leave an older result standing. These files are a cache, not a lasting
format. One from another version is reported as unreadable.
"""

import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from harness.core.errors import FileError
from harness.core.fast_json import dumps, loads
from harness.store.lines import display_path, replace_file

FOLDER = "results"
MAX_SESSIONS = 30
_VERSION = 1

Status = Literal[
    "failed", "error", "inconclusive", "no result", "wrong answer", "accepted", "xfailed", "skipped", "passed"
]
"""How a test went, from worst to best. The first three fail its session."""
FAILING: tuple[Status, ...] = ("failed", "error", "inconclusive")


class Session(TypedDict):
    """One invocation of pytest, or of `harness sweep`."""

    version: int
    tool: Literal["pytest", "harness sweep"]
    command: str
    started: str
    ended: str | None
    exit_code: int | None
    """None until it has ended."""
    shard: list[int]
    """Its number, and the number of shards."""
    paths: list[str]
    """The folders, files and tests that it was to run, each as the beginning of a test's id."""
    selection: str | None
    """A digest of the flags that left out some of those. It is None if they select others every time."""
    deselected: list[str]
    """The tests that a conftest or a plugin left out, if no flag left out any."""
    tests: list[dict[str, Any]]
    """The fields of `harness.report.results.Test`, with a `status`, a `rerun` command, and `is_group`.

    A group is a file, a sweep or a data set that has failed as a whole.
    """


def new_session(tool: Literal["pytest", "harness sweep"], paths: list[str], selection: str | None) -> Session:
    """Return a session that starts now."""
    return Session(
        version=_VERSION,
        tool=tool,
        command=tool,
        started=now(),
        ended=None,
        exit_code=None,
        shard=[1, 1],
        paths=paths,
        selection=selection,
        deselected=[],
        tests=[],
    )


def new_test(name: str, eval_id: str = "", *, is_group: bool = False) -> dict[str, Any]:
    """Return a test that has no result yet. `eval_id` is empty unless it runs an agent."""
    test = {"id": name, "eval": eval_id, "is_group": is_group, "status": "no result", "outcome": "passed"}
    return test | {"message": "", "rerun": "", "seconds": 0.0, "runs": [], "judges": []}


def now() -> str:
    """Return the time, as a session stores it."""
    return time_text(time.time())


def time_text(seconds: float) -> str:
    """Return a time since the epoch in a form that sorts as text."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds")


def save(state_folder: Path, session: Session) -> None:
    """Store a session, and remove the oldest. If that fails, the page says that it has no result."""
    folder = state_folder / FOLDER
    name = f"{datetime.fromisoformat(session['started']):%Y%m%dT%H%M%S%f}-{os.getpid()}.json"
    with suppress(FileError, OSError):
        replace_file(folder / name, [dumps(session)])
        for old in sorted(folder.glob("[0-9]*.json"))[:-MAX_SESSIONS]:
            old.unlink(missing_ok=True)


def load_all(state_folder: Path) -> list[Session]:
    """Return the stored sessions, oldest first. An unreadable file gives a session that never ended."""
    return [_load(path) for path in sorted((state_folder / FOLDER).glob("[0-9]*.json"))]


def _load(path: Path) -> Session:
    with suppress(OSError, ValueError, RecursionError):
        found = loads(path.read_bytes())
        is_whole = isinstance(found, dict) and found.keys() == Session.__required_keys__
        if is_whole and found["version"] == _VERSION:
            return cast(Session, found)
    session = new_session("pytest", [], None)
    session["command"] = f"the session in {display_path(path)}, which cannot be read,"
    with suppress(ValueError):
        started = datetime.strptime(path.name.partition("-")[0], "%Y%m%dT%H%M%S%f").replace(tzinfo=UTC)
        session["started"] = time_text(started.timestamp())
    return session
