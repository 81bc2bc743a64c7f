import json
import os
import signal
import sqlite3
from contextlib import closing

import psutil
import pytest

from harness.store.runs import state_of
from tests.support.cli import Project, agent, shout, wait_until


@pytest.fixture
def project(tmp_path, serve):
    project = Project(tmp_path, server := serve(shout))
    project.server = server
    project.write("out/notes", "first")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.executescript(
            "CREATE TABLE orders (id INTEGER PRIMARY KEY, status); INSERT INTO orders VALUES (1, 'open')"
        )
    return project


def runs(project):
    return json.loads(project.harness("runs", "--json").exits(0).out)["runs"]


def test_a_snapshot_with_no_run_reverts_only_what_is_named(project):
    project.harness("state", "changes").refuses("no snapshot", "--watch")
    taken = project.harness("state", "snapshot", "--watch", ".", "--watch", "cmd:ls out", cwd="out").exits(0)
    project.write("out/notes", "second")
    project.write("out/\x1b[31m", "")
    listed = project.harness("state", "changes", taken.out.strip()[-6:]).exits(0).out
    assert "\x1b" not in listed and "`ls out`: \\x1b[31m" in listed and listed.count("unknown") == 3
    refused = project.harness("state", "revert").exits(1)
    assert "left alone out/notes" in refused.out and "not back" in refused.err
    failed = project.harness("state", "revert", "--also", "out/*", "--check", "exit 3").exits(1)
    assert "status 3" in failed.err and "not back" not in failed.err
    assert (project / "out/notes").read_text() == "first"


def test_runs_tells_running_from_died(project):
    with project.start(
        "harness", "record", "c", "--", *agent("a", "wait"), key=True, process_group=0
    ) as process:
        try:
            wait_until(lambda: project.server.seen)
            assert [(run["status"], run["steps"]) for run in runs(project)] == [("running", 1)]
        finally:
            os.killpg(process.pid, signal.SIGKILL)
        # It is not reaped yet: a zombie must not count as running.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert [run["status"] for run in runs(project)] == ["died"]


def test_a_process_that_has_inherited_the_number_is_not_the_run(project):
    project.record("c", agent("a")).exits(0)
    [journal] = project.journals()
    assert state_of(journal).status == "completed"
    lines = journal.read_text().splitlines()
    journal.write_text(json.dumps({**json.loads(lines[0]), "pid": os.getpid()}) + "\n" + lines[-1][:25])
    assert state_of(journal).status == "running"
    os.utime(journal, (0, psutil.Process().create_time() - 60))
    assert state_of(journal).status == "died"
    journal.write_text("")
    assert "unreadable" in project.harness("runs").exits(0).out
