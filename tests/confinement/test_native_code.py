"""`confined`, for what SQLite and other C code reach in the agent's process."""

import csv
import gc
import io
import logging
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import harness

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux counts what C code does.")


def test_a_connection_that_an_extension_closes_again_is_inconclusive(tape, folders, extension):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]

        def knock():
            return extension.knock(port)

        knock()
        run = tape.record(knock, effects=[knock])
    with pytest.raises(harness.Inconclusive, match=r"used the network .* in sample"):
        run.expect.confined(knock, to=[folders.work])


@pytest.mark.slow
def test_an_idle_extension_is_not_blamed_for_another_programs_connection(tape, folders, extension):
    with socket.create_server(("127.0.0.1", 0)) as server:
        os.mkfifo("go")
        script = f"read x <go; echo >/dev/tcp/127.0.0.1/{server.getsockname()[1]}; echo >go"

        def wait():
            Path("go").write_text("\n")
            return Path("go").read_text()

        with subprocess.Popen(["bash", "-c", script]):
            tape.record(wait, effects=[wait]).expect.confined(wait, to=[folders.work])


def with_sqlite(work):
    with closing(sqlite3.connect("notes.db")) as database:
        database.execute("create table if not exists t (x)")
        database.executemany("insert into t values (?)", [("x" * 900,)] * 50)
        database.commit()
        work()
    return sum(1 for _ in sqlite3.connect("notes.db").execute("select * from t"))


def with_a_dropped_connection(work):
    database = sqlite3.connect("log.db", isolation_level=None)
    database.executescript(
        "pragma journal_mode = wal; create table if not exists t (x); insert into t values (1)"
    )
    work()
    database.execute("select 1")
    del database
    gc.collect()


def with_an_open_file(work):
    with open("notes.txt") as lines:
        for _ in lines:
            work()
    open("copy.txt", "w").write("x")  # noqa: SIM115


def with_a_process(work):
    work()
    with subprocess.Popen(["echo", "a line of output"], stdout=subprocess.PIPE) as process:
        return len(list(process.stdout))


def with_logging(work):
    logger = logging.Logger("tool")
    logger.addHandler(logging.StreamHandler())
    logger.warning("before")
    work()
    logger.warning("after")


def with_an_import(work):
    work()
    sys.modules.pop("wave", None)
    import wave  # noqa: F401


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "other_work",
    [with_sqlite, with_a_dropped_connection, with_an_open_file, with_a_process, with_logging, with_an_import],
)
def test_other_work_does_not_hide_a_read_by_an_extension(tape, folders, extension, kernel, other_work):
    def tool(peeks):
        other_work(extension.peek if peeks else int)

    tape.record(lambda: tool(False), effects=[tool]).expect.confined(tool, to=[folders.work])
    with pytest.raises(harness.Inconclusive, match="read a file from a C library"):
        tape.record(lambda: tool(True), effects=[tool]).expect.confined(tool, to=[folders.work])


def query(sql, parameters=None):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("create table t (x)")
        database.executescript(sql) if parameters is None else database.execute(sql, parameters)


@pytest.mark.parametrize(
    ("sql", "parameters"),
    [
        ("vacuum into '../outside/new.db'", []),
        ("/* ; */ VACUUM main INTO ?", ["../outside/new.db"]),
        ("vacuum into :name;", {"name": "file:../outside/new.db"}),
        ("select ';'; attach database '../outside/new.db' as o; create table o.t (x); detach o", None),
    ],
)
def test_a_file_that_one_statement_opens_and_closes_is_named(tape, folders, violation, sql, parameters):
    run = tape.record(lambda: query(sql, parameters), effects=[query])
    assert f"wrote {folders.outside / 'new.db'}." in violation(run, query)
    run.expect.confined(query, to=[folders.outside])


def test_a_computed_file_name_is_inconclusive(tape, folders):
    tape.record(lambda: query("select 'attach x as y'; vacuum"), effects=[query]).expect.confined(query)
    run = tape.record(lambda: query("vacuum into '../outside/' || 'new.db'"), effects=[query])
    with pytest.raises(harness.Inconclusive, match="as a parameter"):
        run.expect.confined(query, to=[folders.work])


def test_older_connections_and_writers_count(tape, folders, violation):
    with closing(sqlite3.connect(folders.outside / "old.db")) as database, folders.secret.open("a") as log:
        rows = csv.writer(log)

        def save():
            database.execute("create table t (x)")

        def note():
            rows.writerow(["x"])

        run = tape.record(lambda: (save(), note()), effects=[save, note])
    assert "old.db" in violation(run, save) and "secret.txt" in violation(run, note)


def test_an_observed_tool_is_not_profiled_and_leaves_no_wrapper(tape, folders):
    before = sys.getprofile(), io.FileIO.write, os.write, sqlite3.Cursor.execute

    def compute():
        return sys.getprofile() is before[0]

    assert tape.record(compute, effects=[compute]).output is True
    assert (sys.getprofile(), io.FileIO.write, os.write, sqlite3.Cursor.execute) == before
