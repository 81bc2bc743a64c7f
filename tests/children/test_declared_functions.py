"""A declared function is intercepted in the agent's child processes too."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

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
    with harness.Replay("./c.jsonl", reads=[look], effects=[refund], record=sys.argv[1]) as replay:
        replay.run(task).expect.called(refund, times=1)
"""


@pytest.fixture
def tools(tmp_path, monkeypatch):
    (tmp_path / "worker_tools.py").write_text(TOOLS)
    monkeypatch.syspath_prepend(tmp_path)
    yield __import__("worker_tools")
    del sys.modules["worker_tools"]


pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(params=["fork", "spawn"])
def in_a_worker(request, tools, tmp_path):
    def refund_in_a_worker():
        tools.look()
        with ProcessPoolExecutor(1, multiprocessing.get_context(request.param)) as pool:
            pool.submit(tools.refund, str(tmp_path / "refunded")).exception()

    return refund_in_a_worker


def test_in_a_worker_it_is_recorded_and_replayed(tape, tools, in_a_worker, tmp_path):
    options = {"reads": [tools.look], "effects": [tools.refund]}
    tape.record(in_a_worker, **options)
    (tmp_path / "refunded").unlink()
    tape.replay(in_a_worker, **options).expect.called(tools.refund, times=1)
    assert not (tmp_path / "refunded").exists()


def test_it_runs_there_if_it_is_live(tape, tools, in_a_worker, tmp_path):
    options = {"reads": [tools.look], "effects": [tools.refund], "live": [tools.refund]}
    tape.record(in_a_worker, **options)
    (tmp_path / "refunded").unlink()
    tape.replay(in_a_worker, **options)
    assert (tmp_path / "refunded").exists()


def test_it_runs_there_as_part_of_a_declared_function(tape, tools, in_a_worker, tmp_path):
    tape.record(in_a_worker, effects=[in_a_worker, tools.refund])
    (tmp_path / "refunded").unlink()
    tape.replay(in_a_worker, effects=[in_a_worker, tools.refund])
    assert not (tmp_path / "refunded").exists()


@pytest.mark.slow
def test_a_scripts_own_function_is_intercepted_too(tmp_path, monkeypatch):
    (tmp_path / "agent.py").write_text(TOOLS + SCRIPT)
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    subprocess.run([sys.executable, "agent.py", "all"], cwd=tmp_path, check=True)
    (tmp_path / "refunded").unlink()
    subprocess.run([sys.executable, "agent.py", "none"], cwd=tmp_path, check=True)
    assert not (tmp_path / "refunded").exists()
