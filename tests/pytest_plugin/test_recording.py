"""When a recording becomes the cassette."""

import pytest

from tests.support.cli import prompts

EVAL = """
import pytest
from client import ask

pytestmark = pytest.mark.replay("chat")

def task():
    return [ask(word) for word in {words!r}.split()]

def test_ends(replay):
    replay.run(task).expect.completed()

def test_finds(replay):
    replay.run(task).expect.found({targets!r}.split())
"""


def write(project, words, targets):
    project.write("test_chat.py", EVAL.format(words=words, targets=targets))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "words", "workers"), [("missing", "one", "0"), ("all", "one six", "2")], ids=["shrunk", "xdist"]
)
def test_a_failed_eval_leaves_the_cassette_as_it_was(project, model, mode, words, workers):
    def run(record):
        return project.pytest(f"--harness-record={record}", "-n", workers, plugins=["xdist"], key=True)

    write(project, "one two", "ONE TWO")
    project.pytest("--harness-record=all", key=True).exits(0)
    before = (project / "cassettes/chat.jsonl").read_bytes()

    write(project, words, "ONE TWO")
    failed = run(mode).exits(1)
    assert "1 failed, 1 passed" in failed.out
    assert "cassettes/chat.jsonl is as it was, because test_chat.py::test_finds did not pass" in failed.out
    assert (project / "cassettes/chat.jsonl").read_bytes() == before
    assert project.cassettes() == ["chat.jsonl", "chat.jsonl.draft"]
    # Both tests used one recording.
    paid = ["one", "two", *(words.split() if mode == "all" else [])]
    assert prompts(model) == paid

    write(project, words, words.upper())
    said = "1 exchange (it had 2)." if mode == "missing" else "2 exchanges."
    assert f"Recorded cassettes/chat.jsonl: {said}" in run("missing").exits(0).out
    assert prompts(model) == paid
    assert project.cassettes() == ["chat.jsonl"]
    assert project.lines("cassettes/chat.jsonl")[-1]["output"] == words.upper().split()


@pytest.mark.slow
def test_a_first_recording_is_written_although_a_check_fails(project, model):
    write(project, "one", "TWO")
    project.pytest("--harness-record=missing", key=True).exits(1)
    assert project.cassettes() == ["chat.jsonl"]
    before = (project / "cassettes/chat.jsonl").read_bytes()

    write(project, "one", "ONE")
    project.pytest("--harness-record=missing", key=True).exits(0)
    assert (project / "cassettes/chat.jsonl").read_bytes() == before
    assert project.cassettes() == ["chat.jsonl"]
    assert prompts(model) == ["one"]


@pytest.mark.slow
def test_an_interrupted_eval_leaves_the_cassette_as_it_was(project):
    write(project, "one", "ONE")
    project.pytest("--harness-record=all", key=True).exits(0)
    before = (project / "cassettes/chat.jsonl").read_bytes()
    source = (project / "test_chat.py").read_text()
    project.write("test_chat.py", source.replace(".expect.completed()", "; raise KeyboardInterrupt"))
    project.pytest("--harness-record=all", key=True).exits(2)
    assert (project / "cassettes/chat.jsonl").read_bytes() == before
    assert project.cassettes() == ["chat.jsonl", "chat.jsonl.draft"]


RIVAL = """
def test_another_pytest_records_meanwhile():
    import subprocess, sys

    rival = [sys.executable, "-m", "pytest", "-p", "harness", "--harness-record=all", "rival.py"]
    assert "keeps the new recording" in subprocess.run(rival, capture_output=True, text=True).stdout

def test_still_replays_its_own(replay):
    replay.run(task).expect.found(["TWO"])
"""


@pytest.mark.slow
def test_a_recording_is_not_mixed_up_with_that_of_another_pytest(project):
    write(project, "one", "ONE")
    project.pytest("--harness-record=all", key=True).exits(0)
    project.write("rival.py", EVAL.format(words="bad", targets="GOOD"))
    project.write("test_chat.py", EVAL.format(words="two", targets="TWO") + RIVAL)
    assert "Recorded cassettes/chat.jsonl" in project.pytest("--harness-record=all", key=True).exits(0).out
    assert project.lines("cassettes/chat.jsonl")[-1]["output"] == ["TWO"]
    assert project.lines("cassettes/chat.jsonl.draft2")[-1]["output"] == ["BAD"]
