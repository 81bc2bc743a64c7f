"""Crashes in a user's own project: under pytest, and from the command line."""

import json
import shlex
import signal
import sys

import psutil
import pytest

import harness
from tests.support.cli import KEY, Project, finish, shout, wait_until

DOCUMENTS = """
import os
from pathlib import Path
from client import ask

FOLDER = None

def summarise(size, checkpoints=True):
    file = Path(FOLDER or os.environ["HARNESS_SCRATCH"], "done")
    done = file.read_text().split() if checkpoints and file.exists() else []
    for number in range(len(done), size):
        done.append(ask(f"document{number}"))
        with file.open("a") as out:
            print(done[-1], file=out)
    return len(done)

if __name__ == "__main__":
    import sys
    print(summarise(3, "forgetful" not in sys.argv))
"""
TESTS = """
import pytest, documents

pytestmark = pytest.mark.replay("documents")

def task():
    return documents.summarise(3)

@pytest.mark.sweep(faults=["crash", "disconnect@model#1"])
def test_without_resume(replay):
    replay.run(task)

def durably(replay, agent):
    return replay.run(agent, resume=agent)

@pytest.mark.sweep(faults=["crash"])
def test_patched(replay, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "FOLDER", tmp_path)
    durably(replay, lambda: documents.summarise(3)).expect.completed()
    assert (tmp_path / "done").read_text().split() == ["DOCUMENT0", "DOCUMENT1", "DOCUMENT2"]

@pytest.mark.sweep(faults=["crash"])
def test_forgetful(replay):
    durably(replay, lambda: documents.summarise(3, checkpoints=False))
"""


@pytest.fixture
def project(tmp_path, serve, monkeypatch):
    made = Project(tmp_path, serve(shout))
    made.write("documents.py", DOCUMENTS)
    monkeypatch.chdir(made.root)
    monkeypatch.setenv("MODEL_URL", made.env["MODEL_URL"])
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    return made


@pytest.fixture
def documents(project, monkeypatch):
    monkeypatch.syspath_prepend(project.root)
    yield __import__("documents")
    del sys.modules["documents"], sys.modules["client"]


def record(agent):
    with harness.Replay("documents", record="all") as replay:
        replay.run(agent)


@pytest.mark.slow
def test_a_sweep_kills_at_every_boundary_under_xdist_and_importlib(project, documents):
    record(lambda: documents.summarise(3))
    project.write("checks-1/test_documents.py", TESTS)
    words = ("--import-mode=importlib", "-n1", "-rfs", "-vvv")
    out = project.pytest(*words, plugins=["xdist"]).exits(1).out
    assert "9 failed, 13 passed" in out
    assert "not run: There is no way to start the agent again" in out
    for scenario in ("crash:after@model#2", "crash:before@model#3", "crash:after@model#3"):
        assert f"FAILED checks-1/test_documents.py::test_forgetful[{scenario}]" in out
    assert "1. no_rework: " in out and "(3 scenarios, " in out
    assert "The most expensive restart pays again for 3 model calls, $0.006" in out


@pytest.mark.slow
def test_crashes_are_planned_only_for_a_test_that_can_resume(project, documents):
    record(lambda: documents.summarise(3))
    project.write(
        "test_plans.py",
        """
        import pytest
        pytestmark = pytest.mark.replay("documents")
        def helper(replay): replay.run(print, resume=print)

        @pytest.mark.sweep
        def test_direct(replay): replay.run(print, stop=print, resume=print)
        @pytest.mark.sweep
        def test_helper(replay): helper(replay)
        @pytest.mark.sweep(resume=print)
        def test_marker(replay): replay.run(print)
        @pytest.mark.sweep
        def test_plain(replay): replay.run(print)
        @pytest.mark.sweep(crash=False)
        def test_declined(replay): helper(replay)

        @pytest.mark.sweep
        def test_hidden(replay): replay.run(print, **{"".join(["re", "sume"]): print})
        """,
    )
    out = project.pytest("--co", "-q").exits(0).out
    crashing = {line.split("::")[1].split("[")[0] for line in out.splitlines() if "[crash" in line}
    assert crashing == {"test_direct", "test_helper", "test_marker"}
    assert out.count("test_direct[crash") == 6
    assert "sweep(crash=True)" in project.pytest("test_plans.py::test_hidden[clean]").exits(1).out


@pytest.mark.slow
def test_a_command_is_run_again_after_each_kill(project):
    command = [sys.executable, "documents.py"]
    record(command)
    sweep = ("sweep", "documents", "--crash", "--json", "--fault=crash:*@model#3", "--")
    sound = json.loads(project.harness(*sweep, *command).exits(0).out)
    assert [(scenario["id"], scenario["verdict"]) for scenario in sound["scenarios"]] == [
        ("clean", "pass"),
        ("crash:before@model#3", "pass"),
        ("crash:after@model#3", "pass"),
    ]
    resume = f"--resume={shlex.join([*command, 'forgetful'])}"
    stderr = project.replay("documents", command, "--fault=crash@model#3", resume).exits(1).err
    assert "no_rework: After the restart the agent paid again for 1 model call" in stderr
    assert "($0.006 of it rework)" in stderr
    with harness.Replay("documents") as replay:
        replay.run(command, faults=["redeliver:during@model#2"]).expect.completed()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_process_that_is_ended_in_the_middle_of_a_scenario(
    project, documents, signal_number
):
    record(lambda: documents.summarise(3))
    project.write(
        "main.py",
        """
        import subprocess, harness, documents

        def resume():
            subprocess.run(["sh", "-c", "touch resumed; sleep 100"], start_new_session=True)

        with harness.Replay("documents") as replay:
            replay.run(lambda: documents.summarise(3), faults=["crash@model#2"], resume=resume)
        """,
    )
    default_sigint = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = project.start(sys.executable, "main.py", **default_sigint)
    wait_until(lambda: (project / "resumed").exists() or process.poll() is not None)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 3
    process.send_signal(signal_number)
    assert finish(process).code == -signal_number
    wait_until(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
