import os
import subprocess
import sys
import threading

import pytest

from harness.core.errors import UsageError
from harness.core.watch import Folder
from harness.state import revert_files
from tests.state.parts import Watched, tree


@pytest.fixture
def notes(work):
    (work / "notes").write_text("first")
    return work / "notes"


def test_a_file_that_somebody_changed_after_the_run_did_is_left_alone(tmp_path, work, notes):
    run = Watched(tmp_path, work)
    with run.own():
        notes.write_text("run")
    run.end()
    notes.write_text("theirs")
    assert "changed again since" in run.revert(likely=True, also=["*"])["notes"]
    assert notes.read_text() == "theirs"


def test_two_writers_between_two_scans_make_a_change_unknown(tmp_path, work, notes):
    run = Watched(tmp_path, work)
    notes.write_text("theirs")
    (work / "new").write_text("theirs too")
    with run.own():
        notes.write_text("theirs, run")
        (work / "new").rename(work / "moved")
    assert run.end(acting=True) == {"notes": "unknown", "moved": "unknown"}
    assert set(run.revert(likely=True)) == {"notes", "moved"}


def test_a_thread_that_the_run_did_not_start_is_a_bystander(tmp_path, work, notes):
    run = Watched(tmp_path, work)
    with run.own():
        thread = threading.Thread(target=notes.write_text, args=["theirs"])
        thread.start(), thread.join()
    assert run.end() == {"notes": "unknown"}


def test_an_unseen_writer_is_reverted_only_on_request(tmp_path, work):
    run = Watched(tmp_path, work)
    subprocess.run(["touch", work / "in a step"], check=True)
    run.scan(acting=True)
    subprocess.run(["touch", work / "between[1]"], check=True)
    run.end()
    left = run.revert()
    assert "--likely" in left["in a step"] and "--also" in left["between[1]"]
    assert list(run.revert(likely=True)) == ["between[1]"]
    assert run.revert(also=["work/between[1]"]) == {} == tree(work)


def test_a_file_that_stays_open_stays_the_runs(tmp_path, work):
    run = Watched(tmp_path, work)
    with run.own():
        log = (work / "log").open("w")
    run.scan()
    with log:
        log.write("more")
    assert run.end() == {"log": "run"}


def test_a_folder_of_the_runs_stays_if_somebody_put_a_file_in_it(tmp_path, work):
    run = Watched(tmp_path, work)
    with run.own():
        (work / "out").mkdir()
        (work / "out" / "mine").touch()
    run.end()
    (work / "out" / "theirs").touch()
    assert run.revert()["out"] == "it contains theirs, which is not being removed"
    assert set(tree(work)) == {"out", "out/theirs"}


def test_a_link_that_the_run_made_is_replaced_and_not_written_through(tmp_path, work, notes):
    outside = tmp_path / "outside"
    outside.write_text("precious")
    run = Watched(tmp_path, work)
    with run.own():
        notes.unlink()
        notes.symlink_to(outside)
    run.end()
    assert run.revert() == {}
    assert (notes.is_symlink(), notes.read_text(), outside.read_text()) == (False, "first", "precious")


@pytest.mark.parametrize("moment", ["before revert", "during revert"])
def test_a_folder_swapped_for_a_link_is_not_followed(moment, tmp_path, work, monkeypatch):
    (work / "sub").mkdir()
    (work / "sub" / "deleted").write_text("first")
    run = Watched(tmp_path, work)
    with run.own():
        (work / "sub" / "deleted").unlink()
        (work / "sub" / "made").write_text("run")
    run.end()

    def swap():
        (work / "sub").rename(tmp_path / "outside")
        (work / "sub").symlink_to(tmp_path / "outside")

    if moment == "before revert":
        swap()
    else:
        real = revert_files.revert_files
        monkeypatch.setattr("harness.state.revert.revert_files", lambda *args: (swap(), real(*args)))
    assert "sub/deleted" in run.revert()
    assert os.listdir(tmp_path / "outside") == ["made"]


def test_a_write_between_planning_and_reverting_is_kept(tmp_path, work, notes, monkeypatch):
    run = Watched(tmp_path, work)
    with run.own():
        notes.write_text("run")
    run.end()
    real = revert_files.revert_files
    monkeypatch.setattr("harness.state.revert.revert_files", lambda *a: (notes.write_text("new"), real(*a)))
    assert "while revert was running" in run.revert()["notes"]
    assert notes.read_text() == "new" and os.listdir(work) == ["notes"]


@pytest.mark.parametrize("trouble", ["too large", "damaged"])
def test_a_moved_file_is_not_removed_unless_it_can_be_brought_back(trouble, tmp_path, work, notes):
    run = Watched(tmp_path, Folder(work, max_copy=2 if trouble == "too large" else 99))
    with run.own():
        notes.rename(work / "moved")
    run.end()
    if trouble == "damaged":
        digest = run.tracker.snapshot.initial_items[0]["notes"]["sha256"]
        (tmp_path / ".harness/state/contents" / digest).write_text("rot")
    assert set(run.revert()) == {"notes", "moved"}
    assert os.listdir(work) == ["moved"]


def test_nothing_is_overwritten_unless_its_copy_could_be_kept(tmp_path, work, notes, monkeypatch):
    run = Watched(tmp_path, work)
    with run.own():
        notes.write_text("run")
    run.end()
    real = revert_files.revert_files

    def with_no_room(source, undos, backup):
        (backup.folder / "0").touch()
        real(source, undos, backup)

    monkeypatch.setattr("harness.state.revert.revert_files", with_no_room)
    assert "Cannot write" in run.revert()["notes"]
    assert notes.read_text() == "run"


def test_a_second_revert_does_not_undo_what_somebody_has_redone(tmp_path, work, notes):
    run = Watched(tmp_path, work)
    with run.own():
        notes.write_text("run")
    run.end()
    assert run.revert() == {} == run.revert()
    notes.write_text("run")
    assert "since it was reverted" in run.revert()["notes"]


def test_a_watched_file_and_a_watched_folder_come_back_themselves(tmp_path, work, notes):
    (single := tmp_path / "single").write_text("one")
    run = Watched(tmp_path, work, single)
    with run.own():
        notes.unlink(), work.rmdir(), single.write_text("two")
    run.end()
    assert run.revert() == {}
    assert (notes.read_text(), single.read_text()) == ("first", "one")


def test_a_run_that_is_still_going_is_refused(tmp_path, work):
    with pytest.raises(UsageError, match="still going"):
        Watched(tmp_path, work).revert()


def test_a_scan_keeps_the_locks_that_the_agent_holds(tmp_path, work, notes):
    import fcntl

    take_lock = f"import fcntl; fcntl.lockf(open({str(notes)!r}, 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    run = Watched(tmp_path, work)
    with notes.open("a") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        file.write("!"), file.flush()
        assert list(run.scan()) == ["notes"]
        assert subprocess.run([sys.executable, "-c", take_lock], capture_output=True).returncode == 1
