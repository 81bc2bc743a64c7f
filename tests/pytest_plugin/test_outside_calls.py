"""A test that takes `replay` cannot call a model outside a run."""

import re

import pytest

from tests.support.cli import prompts

EVALS = """
import contextlib, os, threading
import harness, pytest
from client import ask

def swallowed(word):
    with contextlib.suppress(Exception):
        ask(word)

@pytest.fixture
def persona():
    swallowed("paid")

@pytest.fixture
def graded():
    yield
    swallowed("paid")

def test_judge_after(replay):
    ask("paid " + replay.run(lambda: ask("agent")).output)

def test_swallowed_before(replay):
    swallowed("paid")
    replay.run(lambda: ask("agent"))

def test_thread(replay):
    replay.run(lambda: ask("agent"))
    thread = threading.Thread(target=swallowed, args=["paid"])
    thread.start()
    thread.join()

def test_skipping(replay):
    swallowed("paid")
    pytest.skip("The judge is down.")

def test_setup(persona, replay):
    replay.run(lambda: ask("agent"))

def test_teardown(graded, replay):
    replay.run(lambda: ask("agent"))

def test_sound_judge_inside(replay):
    replay.run(lambda: ask(ask("agent")))

def test_sound_judge_in_its_own_run(replay):
    answer = replay.run(lambda: ask("agent")).output
    harness.Replay("judge", record=os.environ["JUDGE"]).run(lambda: ask(answer))

def test_sound_without_the_fixture():
    ask("plain")
"""


def outcomes(done):
    return {name: outcome for outcome, name in re.findall(r"^(FAILED|ERROR) \S+::(\w+)", done.out, re.M)}


@pytest.mark.slow
def test_it_fails_with_the_remedy_while_recording_and_replaying(project, model):
    project.write("test_evals.py", EVALS)
    expected = {
        **dict.fromkeys(
            ["test_judge_after", "test_swallowed_before", "test_thread", "test_skipping"], "FAILED"
        ),
        **dict.fromkeys(["test_setup", "test_teardown"], "ERROR"),
    }
    recorded = project.pytest("--harness-record=all", key=True, env={"JUDGE": "all"}).exits(1)
    assert outcomes(recorded) == expected
    assert recorded.out.count("Make the call inside the function that you give to replay.run") >= len(
        expected
    )
    assert not [prompt for prompt in prompts(model) if prompt.startswith("paid")]

    model.seen.clear()
    replayed = project.pytest(key=True, env={"JUDGE": "none"}).exits(1)
    assert outcomes(replayed).keys() == expected.keys()
    assert prompts(model) == ["plain"]
