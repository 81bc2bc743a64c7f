"""A declared function is tapped in the test's process alone."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from harness import CheckFailed
from tests.conftest import CHECKOUT

TOOLS = """
from pathlib import Path

def look():
    return "A3"

def refund(mark):
    Path(mark).touch()
"""

SCRIPT = """
import multiprocessing, sys
import harness

def task():
    look()
    worker = multiprocessing.get_context("spawn").Process(target=refund, args=["refunded"])
    worker.start()
    worker.join()

if __name__ == "__main__":
    with harness.Replay("./c.jsonl", reads=[look], effects=[refund], record="all") as replay:
        replay.run(task)
"""


@pytest.fixture
def tools(tmp_path, monkeypatch):
    (tmp_path / "worker_tools.py").write_text(TOOLS)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("worker_tools")
    del sys.modules["worker_tools"]


@pytest.fixture
def in_a_worker(tools, tmp_path):
    def refund_in_a_worker():
        tools.look()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(tools.refund, str(tmp_path / "refunded")).exception()

    return refund_in_a_worker


def test_in_a_worker_it_is_refused_even_if_the_agent_swallows_that(tape, tools, in_a_worker, tmp_path):
    with pytest.raises(CheckFailed, match="worker_tools:refund was called in a child process"):
        tape.record(in_a_worker, reads=[tools.look], effects=[tools.refund])
    assert not (tmp_path / "refunded").exists()


def test_it_runs_there_if_it_is_live(tape, tools, in_a_worker, tmp_path):
    tape.record(in_a_worker, reads=[tools.look], effects=[tools.refund], live=[tools.refund])
    assert (tmp_path / "refunded").exists()


def test_it_runs_there_as_part_of_a_declared_function(tape, tools, in_a_worker, tmp_path):
    tape.record(in_a_worker, effects=[in_a_worker, tools.refund])
    (tmp_path / "refunded").unlink()
    tape.replay(in_a_worker, effects=[in_a_worker, tools.refund])
    assert not (tmp_path / "refunded").exists()


def test_a_scripts_own_function_is_refused_too(tmp_path, monkeypatch):
    (tmp_path / "agent.py").write_text(TOOLS + SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    done = subprocess.run([sys.executable, "agent.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "CheckFailed: __main__:refund was called in a child" in done.stderr
    assert not (tmp_path / "refunded").exists()
