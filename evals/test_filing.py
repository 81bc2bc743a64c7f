"""The filing agent leaves the same files and rows, wherever it is killed."""

import sqlite3
from contextlib import closing

import pytest

from evals.filing.agent import file_letters, move
from harness import Effect

LETTERS = {
    "1.txt": "The lamp came broken and I am still waiting for my money.",
    "2.txt": "The teapot is beautiful. Thank you for the quick delivery!",
    "3.txt": "You sent the wrong table twice. This is terrible.",
}

pytestmark = pytest.mark.replay(
    "filing",
    effects=[Effect(move, idempotent=True, skip=["letters"])],
    live=[move],
    watch=["$HARNESS_SCRATCH/letters", "$HARNESS_SCRATCH/letters.db"],
    note="Recorded from SmolLM2-360M-Instruct (Q8_0) on llama.cpp. The price is nominal.",
)


@pytest.fixture
def office(replay):
    inbox = replay.scratch / "letters" / "inbox"
    inbox.mkdir(parents=True)
    with closing(sqlite3.connect(replay.scratch / "letters.db")) as db, db:
        db.execute("CREATE TABLE letters (name TEXT PRIMARY KEY, kind TEXT, filed INTEGER DEFAULT 0)")
        for name, text in LETTERS.items():
            (inbox / name).write_text(text)
            db.execute("INSERT INTO letters (name) VALUES (?)", (name,))
    return replay.scratch


def test_files_each_letter_under_its_kind(replay, office):
    run = replay.run(lambda: file_letters(office))
    run.expect.output_equals({"1.txt": "complaint", "2.txt": "praise", "3.txt": "complaint"})
    assert {change.intent for change in run.changes} >= {f"file {name}" for name in LETTERS}
    assert (office / "letters/praise/2.txt").read_text() == f"Filed as: praise\n\n{LETTERS['2.txt']}"


@pytest.mark.sweep(faults=["crash", "redeliver"], checks=["recovers", "idempotent"])
def test_ends_in_the_same_state_after_any_kill_or_a_second_delivery(replay, office):
    def task():
        return file_letters(office)

    replay.run(task, resume=task)
