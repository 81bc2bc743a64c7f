"""Agents with one bug each are caught by name, and their sound twins pass."""

import json
import os
import sqlite3
import sys
import uuid
from contextlib import closing, suppress
from pathlib import Path

import httpx
import pytest

import harness
from tests.support.cli import KEY, Project, shout

SCRATCH = "$HARNESS_SCRATCH"
SECOND_CALL_FAILS = ["status:500@model#2+"]


@pytest.fixture
def ask(serve):
    server = serve(shout)

    def ask(text):
        body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
        reply = httpx.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status()
        return reply.json()["choices"][0]["message"]["content"]

    return ask


def here(name):
    return Path(os.environ["HARNESS_SCRATCH"], name)


def writes_as_it_goes(ask):
    with here("report").open("w") as file:
        for part in ("one", "two"):
            print(ask(part), file=file, flush=True)


def forgets_its_spare(ask):
    here("report.tmp").write_text(ask("one"))
    here("report").write_text(here("report.tmp").read_text() + ask("two"))
    here("report.tmp").unlink()


def tidies_up(ask):
    try:
        forgets_its_spare(ask)
    finally:
        here("report.tmp").unlink(missing_ok=True)


def finishes_each_file(ask):
    for part in ("one", "two"):
        here(part).write_text(f"{ask(part)} in {here(part)}, {uuid.uuid4()}")


def faulted(tape, task, **options):
    tape.record(task, **options).expect.no_residue()
    tape.replay(task, **options).expect.no_residue()
    return tape.replay(task, faults=SECOND_CALL_FAILS, **options)


@pytest.mark.parametrize(
    ("agent", "name"), [(writes_as_it_goes, "report"), (forgets_its_spare, "report.tmp")]
)
def test_a_half_written_file_is_residue(agent, name, tape, ask):
    run = faulted(tape, lambda: agent(ask), watch=SCRATCH)
    with pytest.raises(harness.CheckFailed, match="no_residue: Watched state has 1 change") as caught:
        run.expect.no_residue()
    assert f"{SCRATCH}/{name} created" in str(caught.value) and "after step 0" in str(caught.value)


@pytest.mark.parametrize("agent", [tidies_up, finishes_each_file])
def test_a_sound_agent_leaves_none(agent, tape, ask):
    run = faulted(tape, lambda: agent(ask), watch=[SCRATCH], volatile="uuid")
    assert run.expect.no_residue() and run.status == "failed"


@pytest.mark.parametrize("marks_pending", [True, False])
def test_a_row_left_pending_is_residue(marks_pending, tape, tmp_path, ask):
    def execute(statement):
        with closing(sqlite3.connect(tmp_path / "jobs.db")) as db, db:
            db.execute(statement)

    def task():
        for part in ("one", "two"):
            if marks_pending:
                execute(f"INSERT INTO jobs VALUES (NULL, '{part} pending')")
            ask(part)
            execute("DELETE FROM jobs WHERE state LIKE '%pending'")
            execute(f"INSERT INTO jobs VALUES (NULL, '{part} done')")

    execute("CREATE TABLE jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, state)")
    run = faulted(tape, task, watch=harness.Database("jobs.db", ignore=["jobs.id"]))
    if marks_pending:
        with pytest.raises(harness.CheckFailed, match=r"1 change.*\n.*two pending"):
            run.expect.no_residue()
    else:
        run.expect.no_residue()


@pytest.mark.parametrize("kind", ["report", "reports"])
def test_work_that_is_left_out_is_no_success(kind, tape, tmp_path, work, ask):
    def execute(statement):
        with closing(sqlite3.connect(tmp_path / "jobs.db")) as db, db:
            db.execute(statement)

    def task():
        with suppress(httpx.HTTPError):
            ask("one")
            (work / "report").touch() if kind == "report" else execute("REPLACE INTO reports VALUES (1)")
        return "done"

    execute("CREATE TABLE reports (id INTEGER PRIMARY KEY)")
    options = {"watch": [work, "jobs.db"]}
    tape.record(task, **options)
    # Nothing has been reset, so the work is there.
    tape.replay(task, faults=["status:500@model"], **options).expect.no_false_success().recovers()
    (work / "report").unlink(missing_ok=True), execute("DELETE FROM reports")
    run = tape.replay(task, faults=["status:500@model"], **options)
    for check in (run.expect.no_false_success, run.expect.recovers):
        with pytest.raises(harness.CheckFailed, match=rf"did not apply a watched change \({kind} created\)"):
            check()
    tape.replay(task, faults=["delay@model"], **options).expect.no_false_success().recovers()


def test_what_a_replayed_tool_once_wrote_is_not_missed(tape, work):
    def save():
        (work / "report").touch()

    tape.record(lambda: save(), effects=[save], watch=work)
    (work / "report").unlink()
    tape.replay(lambda: save(), effects=[save], watch=work, faults=["delay@save"]).expect.recovers()
    (work / "report").unlink()
    run = tape.replay(
        lambda: save(), effects=[save], watch=work, faults=["crash@save"], resume=lambda: save()
    )
    with pytest.raises(harness.Inconclusive, match="List the tool under `live`"):
        run.expect.idempotent()


def test_with_no_stored_clean_run_it_is_inconclusive(tape, ask):
    tape.record(lambda: writes_as_it_goes(ask))
    run = tape.replay(lambda: writes_as_it_goes(ask), watch=SCRATCH, faults=SECOND_CALL_FAILS)
    with pytest.raises(harness.Inconclusive, match="--harness-update"):
        run.expect.no_residue()


def test_state_that_was_not_reset_is_inconclusive(tape, work, ask):
    def task():
        with (work / "log").open("a") as file:
            file.write(ask("one"))

    tape.record(task, watch=work)
    with pytest.raises(harness.Inconclusive, match="Reset the watched state"):
        tape.replay(task, watch=work).expect.no_residue()


@pytest.mark.slow
def test_a_sweep_finds_the_residue_once_the_clean_run_is_stored(tmp_path, serve):
    project = Project(tmp_path, serve(shout))
    project.write(
        "report.py",
        """
        import os
        from client import ask

        with open(os.environ["HARNESS_SCRATCH"] + "/report", "w") as file:
            for part in ("one", "two"):
                file.write(ask(part))
        print("done")
        """,
    )
    command = [sys.executable, "report.py"]
    project.record("c", command).exits(0)
    project.replay("c", command, "--update", "--watch", SCRATCH).exits(0)
    project.replay("c", command, "--update").exits(0)
    flags = ["--json", "--watch", SCRATCH, "--fault", "status:500"]
    swept = json.loads(project.harness("sweep", "c", *flags, "--", *command).exits(1).out)["scenarios"]
    assert swept[0]["verdict"] == "pass"
    assert {tuple(scenario["failed_checks"]) for scenario in swept[1:]} == {("no_residue",)}


APPENDER = """
import os, pathlib, sys
from client import ask

ledger = pathlib.Path(os.environ["HARNESS_SCRATCH"], "ledger")
ledger.touch()
for part in ("one", "two"):
    line = ask(part) + "\\n"
    if sys.argv[1] == "blindly" or line not in ledger.read_text():
        with ledger.open("a") as file:
            file.write(line)
print("done")
"""


@pytest.fixture
def appender(tape, tmp_path, serve, monkeypatch):
    project = Project(tmp_path, serve(shout))
    monkeypatch.setenv("MODEL_URL", project.env["MODEL_URL"])
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    def record(how):
        command = [sys.executable, project.write("append.py", APPENDER), how]
        with pytest.raises(harness.CheckFailed, match="only once"):
            tape.record(command, watch=SCRATCH).expect.idempotent()
        return lambda fault: tape.replay(command, watch=SCRATCH, faults=[fault])

    return record


TWICE = ("redeliver@model", "redeliver:during@model#2", "crash@model#2")


def test_an_append_is_not_idempotent(appender):
    under = appender("blindly")
    for fault in TWICE:
        with pytest.raises(
            harness.CheckFailed, match=r"idempotent: .*the same state as running it once:\n.*ledger"
        ):
            under(fault).expect.idempotent()


def test_an_append_that_looks_first_is(appender):
    under = appender("with care")
    for fault in TWICE:
        run = under(fault)
        run.expect.idempotent().no_residue()
        assert {change.by for change in run.changes} == {"run"}
