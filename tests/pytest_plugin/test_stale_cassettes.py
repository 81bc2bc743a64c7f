"""What pytest says about a cassette that does not fit its test, and which `Replay` its flags reach."""

import pytest

pytestmark = pytest.mark.slow

TESTS = """
import functools, os, pytest, harness
from client import ask

CHANGED = os.environ.get("CHANGED", "")

@pytest.fixture(scope="session")
def persona():
    with harness.Replay("persona") as own:
        return own.run(lambda: ask("persona")).output

def test_fixture(replay, persona):
    replay.run(lambda: ask(persona))

@pytest.mark.xfail(raises=harness.CheckFailed)
def test_known_and_stale(replay):
    replay.run(lambda: ask("known" + CHANGED)).expect.found(["absent"])

@pytest.mark.xfail(raises=harness.CheckFailed)
def test_known(replay):
    replay.run(lambda: ask("known")).expect.found(["absent"])

plan = functools.cache(lambda: ask("plan"))

@pytest.mark.skipif(bool(CHANGED), reason="so that the cache stays empty")
def test_first(replay):
    replay.run(lambda: ask("one " + plan()))

def test_second(replay):
    replay.run(lambda: ask("two " + plan()))

@pytest.mark.parametrize("words", ["dutch-warm" if CHANGED else "warm-dutch"])
def test_greet(replay, words):
    replay.run(lambda: ask("hello"))
"""


def test_each_stale_cassette_fails_with_its_cause(project, model):
    project.write("test_it.py", TESTS)
    project.pytest("--harness-record=all", key=True).exits(0)
    paid = len(model.seen)
    out = project.pytest("-rf", "--tb=short", env={"CHANGED": "!"}).exits(1).out
    assert "3 failed, 1 passed, 1 skipped, 1 xfailed" in out and len(model.seen) == paid
    assert "FAILED test_it.py::test_known_and_stale - harness.Mismatch" in out
    assert "has this very call, from test_it.py::test_first" in out
    assert "similar name, and was recorded by test_it.py::test_greet[warm-dutch]" in out
