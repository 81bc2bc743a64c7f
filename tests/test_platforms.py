"""What works without POSIX, and that the rest is refused. The system is this one, with parts taken away."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support import no_posix
from tests.support.cli import Project, shout
from tests.support.server import Server

USER_TESTS = """
import asyncio, os, pkgutil, importlib, sqlite3, sys

import httpx
import pytest

import harness
from client import ask
from harness.cli import main

AGENT = [sys.executable, "agent.py", "one"]


@pytest.fixture
def cli(monkeypatch, capfd):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["harness", *words])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, "".join(capfd.readouterr())

    return call


def task():
    return ask("one")


def through_httpx(text="one"):
    body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
    reply = httpx.post(os.environ["MODEL_URL"] + "/v1/chat/completions", json=body)
    return reply.json()["choices"][0]["message"]["content"]


async def in_a_loop():
    return await asyncio.to_thread(task)


def run(agent, cassette="c.jsonl", **options):
    with harness.Replay(cassette, **options) as replay:
        return replay.run(agent)


def test_every_module_imports():
    assert not hasattr(os, "fork")
    for module in pkgutil.walk_packages(harness.__path__, "harness."):
        if not module.name.endswith(("__main__", "sitecustomize")):
            importlib.import_module(module.name)


@pytest.mark.parametrize("agent", [through_httpx, in_a_loop, AGENT, task])
def test_record_and_replay(agent):
    run(agent, record="all")
    assert run(agent).output.strip() == "ONE"


def test_a_change_is_caught():
    with pytest.raises(harness.Mismatch):
        run(lambda: through_httpx("two"))


@pytest.mark.parametrize(
    "words",
    [
        "show c.jsonl",
        "verify c.jsonl",
        "diff c.jsonl c.jsonl",
        "view c.jsonl -o page.html",
        "export c.jsonl -o c.yaml",
        "import c.yaml -o back.jsonl",
        "runs",
    ],
)
def test_file_commands(cli, words):
    code, output = cli(*words.split())
    assert code == 0, output


def test_a_database_is_watched():
    def write():
        with sqlite3.connect("a.db") as db:
            db.execute("create table t (id integer primary key)")
        db.close()
        return task()

    assert run(write, watch=["sqlite:a.db"]).changes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"faults": ["timeout@model"]}, "A run with a fault"),
        ({"faults": ["crash@model"], "resume": task}, "A run with `crash`"),
        ({"watch": ["."]}, "Watching a folder"),
    ],
)
def test_refused(options, words):
    with pytest.raises(harness.UsageError, match=words + ".* needs a POSIX system.* Run this on Linux"):
        run(task, **options)


@pytest.mark.parametrize(
    "words",
    [["sweep", "c.jsonl", "--", *AGENT], ["state", "snapshot", "--watch", "."]],
)
def test_refused_commands(cli, words):
    code, output = cli(*words)
    assert code == 2, output
    assert "needs a POSIX system" in output
"""


@pytest.mark.slow
def test_without_posix(tmp_path):
    with Server(shout) as server:
        project = Project(tmp_path, server)
        project.write("test_user.py", USER_TESTS)
        words = [
            "pytest",
            "-q",
            "--tb=short",
            "--assert=plain",
            "-p",
            "harness",
            "-W",
            "error",
            "test_user.py",
        ]
        env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = project.run(sys.executable, Path(no_posix.__file__), *words, key=True, env=env)
    assert " passed" in done.exits(0).out


def test_a_child_whose_environment_says_nothing_is_still_found(tape):
    """macOS hides the environment of its own programs."""
    started = []

    def agent():
        started.append(subprocess.Popen(["env", "-i", "/bin/sleep", "100"]))
        while psutil.Process(started[0].pid).name() != "sleep":
            pass
        return lookup()

    try:
        run = tape.record(agent, reads=[lookup])
        with pytest.raises(AssertionError, match="left the process `sleep 100` behind"):
            run.expect.no_residue()
    finally:
        started[0].kill()
        started[0].wait()


def lookup():
    return "found"
