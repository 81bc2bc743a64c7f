"""Revert tells the run's work from other people's, and watching leaves the agent as it is."""

import csv
import gzip
import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import zipfile
from contextlib import closing

import pytest

from harness.core.errors import FileError
from harness.core.watch import Folder
from harness.report.changes import undo_line
from harness.state.revert import remaining
from tests.state.parts import Watched, tree
from tests.support.cli import KEY


@pytest.fixture
def db(tmp_path):
    def execute(script):
        with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
            if script.startswith("SELECT"):
                return connection.execute(script).fetchall()
            connection.executescript(script)

    execute.connect = lambda **options: closing(sqlite3.connect(tmp_path / "shop.db", **options))
    execute(
        "CREATE TABLE orders (id INTEGER PRIMARY KEY, status, note);INSERT INTO orders VALUES (1, 'open', '')"
    )
    return execute


def told(run):
    return [undo_line(undo, dry_run=False) for undo in run.reverted.undos]


def test_a_log_that_the_run_only_opened_keeps_the_bystanders_lines(tmp_path, work):
    (work / "log").write_text("old\n")
    run = Watched(tmp_path, work)
    with run.own(), (work / "log").open("a"):
        subprocess.run(["sh", "-c", "echo theirs >> log"], cwd=work, check=True)
        assert run.end() == {"log": "unknown"}
    assert "log" in run.revert(likely=True)
    assert (work / "log").read_text() == "old\ntheirs\n"


def test_a_file_with_two_writers_is_left_and_the_reason_is_given(tmp_path, work):
    (work / "log").write_text("old\n")
    run = Watched(tmp_path, work)
    with run.own():
        (work / "log").write_text("run\n")
    (work / "log").write_text("BYS\n")
    run.end(acting=True)
    assert "cannot be separated" in run.revert(likely=True)["log"]
    assert (work / "log").read_text() == "BYS\n"
    assert run.revert(also=["work/log"]) == {} and (work / "log").read_text() == "old\n"


def with_descriptor(path):
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    os.write(descriptor, b"more")
    os.close(descriptor)


def atomically(path):
    with tempfile.NamedTemporaryFile(dir=path.parent.parent, delete=False) as file:
        file.write(b"new")
    os.replace(file.name, path)


def as_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", "text" * 9000)


def as_gzip(path):
    with gzip.open(path, "wt") as file:
        csv.writer(file).writerows([range(50)] * 900)


def in_place(path):
    with path.open("r+") as file:
        file.write("ab"), file.seek(9), file.write("past the end"), file.truncate(12)


def by_logging(path):
    with closing(logging.FileHandler(path)) as handler:
        handler.emit(logging.makeLogRecord({"msg": "hello"}))


def never_closed(path):
    with pytest.warns(ResourceWarning):
        path.open("w").write("left to the collector")


@pytest.mark.parametrize(
    "write",
    [with_descriptor, atomically, as_zip, as_gzip, in_place, by_logging, never_closed, shutil.copy2],
    ids=lambda write: write.__name__,
)
def test_the_runs_own_writes_are_reverted_however_it_makes_them(write, tmp_path, work):
    (work / "file").write_text("first")
    first, run = tree(work), Watched(tmp_path, work)
    with run.own():
        write(__file__, work / "file") if write is shutil.copy2 else write(work / "file")
    assert run.end() == {"file": "run"}
    assert run.revert() == {} and tree(work) == first
    assert sorted(os.listdir(tmp_path)) == [".harness", "work"]


def test_a_file_that_stays_open_across_scans_is_still_the_runs(tmp_path, work):
    run = Watched(tmp_path, work)
    with run.own(), (work / "log").open("w", buffering=1) as file:
        for line in "ab":
            print(line, file=file)
            assert run.scan() == {"log": "run"}


def test_what_a_child_writes_to_the_runs_file_is_only_likely(tmp_path, work):
    run = Watched(tmp_path, work)
    with run.own(), (work / "out").open("w") as file:
        subprocess.run(["echo", "hello"], stdout=file, check=True)
    assert run.end() == {"out": "likely"}


def copy_and_remove(source, target):
    shutil.copytree(source, target)
    shutil.rmtree(source)


@pytest.mark.parametrize("move", [os.rename, shutil.move, copy_and_remove])
def test_what_the_run_moved_in_is_moved_back(move, tmp_path, work):
    (tmp_path / "inbox/case/deep").mkdir(parents=True)
    (tmp_path / "inbox/case/deep/contract").write_text("the only copy")
    first, run = tree(tmp_path / "inbox"), Watched(tmp_path, work)
    with run.own():
        move(tmp_path / "inbox/case", work / "new")
        run.scan()
        (work / "new").rename(work / "filed")
    run.end()
    assert run.revert() == {}
    assert (tree(tmp_path / "inbox"), tree(work)) == (first, {})
    assert "back to " + str(tmp_path / "inbox/case/deep/contract") in told(run)[-1]


def test_a_file_is_not_moved_back_over_a_newer_one(tmp_path, work):
    (work / "draft.tmp").write_text("the only copy")
    (work / "report").write_text("replaced")
    run = Watched(tmp_path, Folder(work, exclude=["*.tmp"]))
    with run.own():
        (work / "draft.tmp").replace(work / "report")
    run.end()
    (work / "draft.tmp").write_text("newer")
    assert "something else is there now" in run.revert()["report"]
    (work / "draft.tmp").unlink()
    assert run.revert() == {}
    assert [(work / name).read_text() for name in ("draft.tmp", "report")] == ["the only copy", "replaced"]


def roll_back(connection):
    connection.execute("UPDATE orders SET status = 'paid'")
    connection.rollback()


def roll_back_to_a_savepoint(connection):
    for statement in ("SAVEPOINT a", "UPDATE orders SET status = 'paid'", "ROLLBACK TO a", "RELEASE a"):
        connection.execute(statement)


def fail_in_a_block(connection):
    with pytest.raises(sqlite3.IntegrityError), connection:
        connection.execute("UPDATE orders SET status = 'paid'")
        connection.execute("INSERT INTO orders (id) VALUES (1)")


def never_commit(connection):
    connection.execute("UPDATE orders SET status = 'paid'")


@pytest.mark.parametrize("attempt", [roll_back, roll_back_to_a_savepoint, fail_in_a_block, never_commit])
def test_a_write_that_was_never_committed_is_not_the_runs(attempt, tmp_path, db):
    run = Watched(tmp_path, "shop.db")
    with run.own(), db.connect() as connection:
        attempt(connection)
    db("UPDATE orders SET status = 'paid'")
    assert run.end() == {"orders(id=1)": "unknown"}
    run.revert()
    assert db("SELECT status FROM orders") == [("paid",)]


@pytest.mark.parametrize("when", ["before", "after", "after the run"])
@pytest.mark.parametrize(
    "statement",
    ["UPDATE orders SET status = 'done'", "REPLACE INTO orders SELECT id, 'done', note FROM orders"],
    ids=["update", "replace"],
)
def test_only_the_runs_column_of_a_shared_row_is_restored(statement, when, tmp_path, db):
    def bystander(now):
        if now == when:
            db("UPDATE orders SET note = 'theirs'")

    run = Watched(tmp_path, "shop.db")
    bystander("before")
    with run.own():
        db(statement)
    bystander("after"), run.end(), bystander("after the run")
    assert run.revert() == {}
    assert told(run) == ["restored shop.db: orders(id=1), except for what somebody else wrote in note"]
    assert db("SELECT status, note FROM orders") == [("open", "theirs")]
    assert [history.changed_only_after_run for history in remaining(run.load())] == [when == "after the run"]
    run.revert()
    assert db("SELECT status, note FROM orders") == [("open", "theirs")]


def test_a_new_row_that_a_bystander_has_edited_stays(tmp_path, db):
    run = Watched(tmp_path, "shop.db")
    with run.own():
        db("INSERT INTO orders VALUES (2, 'new', '')")
    db("UPDATE orders SET note = 'theirs' WHERE id = 2")
    run.end()
    assert "cannot be separated" in run.revert()["orders(id=2)"]


def test_rows_are_the_runs_in_a_new_table_and_in_a_transaction_that_spans_a_scan(tmp_path, db):
    run = Watched(tmp_path, "shop.db")
    with run.own(), db.connect() as connection:
        connection.execute("CREATE TABLE t (a REAL, b)")
        connection.executemany("INSERT INTO t VALUES (?, ?)", iter([(5, b"\xff"), (0.5, "ü")]))
        assert run.scan() == {"table t": "unknown"}
        connection.commit()
    assert run.end() == {"t(_rowid_=1)": "run", "t(_rowid_=2)": "run"}


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the option autocommit")
def test_a_connection_that_is_always_in_a_transaction(tmp_path, db):
    run = Watched(tmp_path, "shop.db")
    with run.own(), db.connect(autocommit=False) as connection:
        connection.execute("SELECT * FROM orders").fetchall()
        connection.execute("INSERT INTO orders (id) VALUES (2)"), connection.commit()
        connection.execute("INSERT INTO orders (id) VALUES (3)"), connection.rollback()
    db("INSERT INTO orders (id) VALUES (3)")
    assert run.end() == {"orders(id=2)": "run", "orders(id=3)": "unknown"}


@pytest.mark.parametrize("is_in_transaction", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "DROP TABLE staging",
        "ALTER TABLE staging RENAME TO staged",
        "ALTER TABLE orders RENAME COLUMN id TO number",
        "ALTER TABLE orders DROP COLUMN note",
    ],
)
def test_a_change_of_schema_on_one_connection_breaks_no_other(change, is_in_transaction, tmp_path, db):
    db("CREATE TABLE staging (id INTEGER PRIMARY KEY)")
    with Watched(tmp_path, "shop.db").own(), db.connect() as connection:
        connection.execute("UPDATE orders SET status = ?", ["seen"]), connection.commit()
        if is_in_transaction:
            connection.execute("BEGIN")
        db(change)
        connection.executemany("UPDATE orders SET status = ?", iter([["done"]]))
        connection.execute("INSERT INTO orders (status) VALUES ('new')"), connection.commit()
        connection.execute("ALTER TABLE orders ADD COLUMN extra")
        connection.execute("ALTER TABLE orders RENAME TO archive")
        assert not connection.in_transaction
    assert db("SELECT status FROM archive") == [("done",), ("new",)]


def test_the_agents_own_connection_class_and_factories_still_apply(tmp_path, db):
    class Counting(sqlite3.Connection):
        count = 0

        def execute(self, *arguments):
            self.count += 1
            return super().execute(*arguments)

    run = Watched(tmp_path, "shop.db")
    with run.own(), db.connect(factory=Counting) as connection, connection:
        connection.row_factory, connection.text_factory = sqlite3.Row, bytes
        connection.execute("UPDATE orders SET note = CAST(x'ff' AS TEXT)")
        assert connection.execute("SELECT * FROM orders").fetchone()["status"] == b"open"
        assert isinstance(connection, Counting) and connection.count == 2
    assert run.end() == {"orders(id=1)": "run"}


def test_no_file_in_the_project_holds_a_watched_secret(tmp_path, work, db):
    def holders():
        files = (path for path in (tmp_path / ".harness").rglob("*") if path.is_file())
        return [path for path in files if KEY.encode() in path.read_bytes()]

    for name in ("untouched", "edited"):
        (work / name).write_text(f"OPENAI_API_KEY={KEY}")
    db(f"CREATE TABLE keys (key PRIMARY KEY); INSERT INTO keys VALUES ('{KEY}'), ('old {KEY}')")
    run = Watched(tmp_path, work, "shop.db")
    with run.own():
        (work / "edited").write_text(f"new {KEY}")
        db("DELETE FROM keys WHERE key LIKE 'old%'")
    assert holders() == []
    run.end()
    assert holders() == []
    assert run.revert() == {} and (work / "edited").read_text() == f"OPENAI_API_KEY={KEY}"


def test_a_snapshot_needs_the_key_that_it_was_taken_with(tmp_path, work, monkeypatch):
    (work / "file").write_text("first")
    run = Watched(tmp_path, work)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(FileError, match="encrypted with another key"):
        run.load()
    monkeypatch.setenv("XDG_STATE_HOME", str(work / "file"))
    with pytest.raises(FileError, match="Set XDG_STATE_HOME"):
        Watched(tmp_path, work)
