"""`watch` in whole runs."""

import json
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import httpx
import pytest

import harness
from harness.core.watch import Changed
from harness.store import journals
from tests.support.cli import KEY, Project, agent, shout
from tests.support.provider import say


@pytest.fixture
def ask(serve):
    server = serve(shout)

    def ask(text):
        body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
        return httpx.post(f"{server.url}/v1/chat/completions", json=body).raise_for_status()

    return ask


def told(run):
    return [
        (change.what, change.how, change.by, change.step, change.during, change.intent)
        for change in run.changes
    ]


def test_each_change_has_its_step_and_its_intent(tape, work, ask):
    def save(name):
        (work / name).write_text(name)

    def save_with_care(name):
        harness.intent("keep a spare")
        (work / name).write_text(name)

    def task():
        ask("i will save it")
        save("a"), save_with_care("b"), save("c")
        with harness.intent("tidy up"):
            (work / "old").unlink()
            (work / "temporary").touch()
        (work / "temporary").unlink()
        (work / "d").touch()

    (work / "old").touch()
    run = tape.record(task, live=[save, save_with_care], watch=[work])
    assert told(run) == [
        ("work/a", "created", "run", 1, True, "I WILL SAVE IT"),
        ("work/b", "created", "run", 2, True, "keep a spare"),
        ("work/c", "created", "run", 3, True, "I WILL SAVE IT"),
        ("work/old", "deleted", "run", 3, False, "tidy up"),
        ("work/d", "created", "run", 3, False, "I WILL SAVE IT"),
    ]
    assert [change.intent_from for change in run.changes[:2]] == ["model", "agent"]
    stored = [event for event in journals.load(run.journal_path).events if isinstance(event, Changed)]
    assert {change.what for change in stored} == {"work/temporary", *(change.what for change in run.changes)}


def test_tools_that_overlap_keep_their_own_steps_and_intents(tape, work):
    both = threading.Barrier(2)

    def save(name):
        with harness.intent(f"save {name}"):
            both.wait(60)
            (work / name).touch()
            both.wait(60)

    def task():
        threads = [threading.Thread(target=save, args=[name]) for name in "ab"]
        [thread.start() for thread in threads], [thread.join() for thread in threads]

    run = tape.record(task, live=[save], watch=work)
    found = {
        (change.what, run.exchanges[change.step].request.arguments["name"], change.intent)
        for change in run.changes
    }
    assert found == {("work/a", "a", "save a"), ("work/b", "b", "save b")}


def test_a_bystander_and_a_shell_are_not_taken_for_the_run(tape, work, serve):
    def thinking(seen):
        (work / "theirs").touch()
        return say(seen, "ok")

    def shell():
        subprocess.run(["touch", work / "by shell"], check=True)

    def task():
        httpx.post(f"{server.url}/v1/chat/completions", json={"model": "scripted", "messages": []})
        shell()

    server = serve(thinking)
    run = tape.record(task, live=[shell], watch=[work])
    assert {change.what: change.by for change in run.changes} == {
        "work/theirs": "unknown",
        "work/by shell": "likely",
    }


def test_postgres_rows_have_their_step_and_intent(tape, postgres_url):
    import psycopg

    def execute(statement):
        with psycopg.connect(postgres_url) as connection:
            connection.execute(statement)

    def stock():
        for number in (1, 2):
            with harness.intent(f"add {number}"):
                execute(f"INSERT INTO items VALUES ({number})")

    execute("CREATE TABLE items (id int PRIMARY KEY)")
    assert told(tape.record(stock, live=[stock], watch=[postgres_url])) == [
        (f"postgres: items(id={number})", "created", "likely", 0, True, f"add {number}") for number in (1, 2)
    ]


def test_secrets_in_state_reach_neither_journal_nor_cassette(tape, tmp_path, ask):
    def execute(script):
        with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
            db.executescript(script)

    def task():
        ask("go")
        harness.intent(f"store {KEY}")
        execute(f"INSERT INTO users VALUES ('{KEY}', 'correct-horse-battery')")

    execute("CREATE TABLE users (id PRIMARY KEY, password)")
    run = tape.record(task, watch="shop.db")
    assert [change.by for change in run.changes] == ["run"]
    for text in (run.journal_path.read_text(), tape.path.read_text()):
        assert KEY not in text and "correct-horse" not in text


def test_state_that_cannot_be_read_at_the_end_fails_the_run(tape, tmp_path, ask):
    def task():
        ask("go")
        (tmp_path / "shop.db").write_text("this is no database, however long it is" * 9)

    with pytest.raises(harness.FileError, match=r"Cannot read the database shop\.db"):
        tape.record(task, watch="sqlite:shop.db")


def test_outside_a_run_and_with_no_watch_an_intent_does_nothing(tape, ask):
    def task():
        with harness.intent("ask"):
            return ask("go").status_code

    assert task() == tape.record(task).output == 200
    with pytest.raises(harness.UsageError, match="watch"):
        _ = tape.replay(task).changes


@pytest.mark.slow
def test_a_command_is_recorded_listed_and_reverted(tmp_path, serve):
    project = Project(tmp_path, serve(shout))
    project.write("out/notes", "first")
    with closing(sqlite3.connect(tmp_path / "shop.db")) as db:
        db.executescript(
            "CREATE TABLE orders (id INTEGER PRIMARY KEY, status); INSERT INTO orders VALUES (1, 'open')"
        )
    project.write(
        "tidy.py",
        """
        import harness, pathlib, sqlite3
        from client import ask

        ask("rewriting the notes")
        pathlib.Path("out/notes").write_text("second")
        with harness.intent("close the order"), sqlite3.connect("shop.db") as db:
            db.execute("UPDATE orders SET status = 'done'")
        """,
    )
    project.record("c", [sys.executable, "tidy.py"], "--watch", ".", "--watch", "shop.db").exits(0)
    project.write("out/theirs", "")
    changes = json.loads(project.harness("state", "changes", "--json").exits(0).out)["changes"]
    assert [(change["what"], change["by"], change["step"], change["intent"]) for change in changes] == [
        ("out/notes", "run", 0, "REWRITING THE NOTES"),
        ("out/theirs", "later", None, None),
        ("shop.db: orders(id=1)", "run", 0, "close the order"),
    ]
    assert "would restore out/notes" in project.harness("state", "revert", "--dry-run").exits(0).out
    project.harness("state", "verify").exits(1)
    done = project.harness("state", "revert", "--check", "grep -q first out/notes").exits(0)
    assert "left alone out/theirs" in done.out and "the check passed" in done.err


def test_a_run_that_could_not_start_is_failed_with_its_reason(tmp_path):
    project = Project(tmp_path)
    project.replay("absent", agent("a")).exits(2)
    project.record("c", ["no-such-program"]).exits(2)
    project.record("c", agent("a"), "--watch", "nowhere").refuses("Cannot watch nowhere")
    runs = json.loads(project.harness("runs", "--json").exits(0).out)["runs"]
    assert [run["status"] for run in runs] == ["failed"] * 3
    for run, words in zip(runs, ["Cannot watch", "no such command", "no cassette"], strict=True):
        assert words in run["reason"]


def test_a_crashed_callable_keeps_its_changes_and_intents(tape, work):
    def task():
        for name in ("a", "b"):
            save(str(work / name))

    tape.record(task, live=[save], watch=work)
    (work / "a").unlink(), (work / "b").unlink()
    run = tape.replay(task, live=[save], watch=work, resume=task, faults=["crash:before@save#2"])
    assert [(change.what, change.by, change.intent, change.attempt) for change in run.changes] == [
        ("work/a", "run", "save a", 1),
        ("work/b", "run", "save b", 2),
    ]


def save(path):
    with harness.intent(f"save {path[-1]}"), open(path, "w") as file:
        file.write("saved")
