import os
import time

import pytest

import harness
from harness.state import snapshots
from harness.state.retention import RETENTION_DAYS
from harness.store import journals
from tests.state.parts import Watched, take


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def taken(project, work, text, days, run_id):
    (work / "file").write_text(text)
    snapshot = take(project, work, run_id=run_id)
    snapshot.sources[0].copies.release()
    os.utime(snapshot.path, (then := time.time() - days * 86_400, then))
    return snapshot


def stored(project):
    copies = snapshots.copies_in(project)
    return {b"".join(copies.read(path.stem)).decode() for path in (copies.folder / "contents").iterdir()}


def test_only_an_old_runs_snapshot_goes_and_only_the_copies_that_no_other_needs(project, work):
    (work / "shared").write_text("in all of them")
    old = taken(project, work, "old", RETENTION_DAYS + 2, "old")
    by_hand = taken(project, work, "by hand", 900, None)
    recent = taken(project, work, "recent", RETENTION_DAYS - 1, "recent")
    run = Watched(project, work)
    with run.own():
        (work / "file").write_text("the run's")
    run.end()
    run.tracker.snapshot.sources[0].copies.release()

    harness.Replay("any")

    assert not old.path.exists() and "old" not in stored(project)
    assert {"in all of them", "by hand", "recent", "the run's"} <= stored(project)
    assert all(snapshots.load(kept.path).initial_items == kept.initial_items for kept in (by_hand, recent))
    run.revert()
    assert (work / "file").read_text() == "recent"


def test_nothing_is_removed_while_the_copies_are_in_use(project, work):
    old = taken(project, work, "old", RETENTION_DAYS + 2, "old")
    copies = snapshots.copies_in(project)
    copies.prepare()
    copies.add_small(b"named by no snapshot yet")
    harness.Replay("any")
    assert old.path.exists() and "named by no snapshot yet" in stored(project)
    copies.release()
    harness.Replay("any")
    assert stored(project) == set()


def test_journals_are_removed_even_if_no_replay_is_ever_closed(project, monkeypatch):
    monkeypatch.setattr(journals, "MAX_JOURNALS", 1)
    for _ in range(4):
        with pytest.raises(harness.FileError):
            harness.Replay("absent").run(lambda: None)
    assert len(list((project / ".harness/runs").iterdir())) == 2
