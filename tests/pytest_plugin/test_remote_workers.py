"""Two of xdist's socket workers, each with a copy of the project that the controller cannot see."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.cli import Project, shout
from tests.support.server import Server

# execnet's own server, on loopback and on a free port.
WORKER = """
import os
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("main_thread_only")
listener = socketserver.bind_and_listen("127.0.0.1:0", socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
socketserver.startserver(listener)
"""
EVALS = """
import pytest
from client import ask

pytestmark = pytest.mark.replay("chat")

@pytest.mark.parametrize("number", range(4))
def test_replays(replay, number):
    replay.run(lambda: ask("one")).expect.found(["ONE"])

@pytest.mark.sweep(faults=["status:500", "disconnect"])
def test_sweep(replay):
    def hopeful():
        try:
            return ask("one")
        except OSError:
            return ""

    replay.run(hopeful)
"""
GONE = """
from client import ask

def test_gone(replay):
    replay.run(lambda: ask("two"))
"""
RECORDS = """
def test_records(replay):
    replay.run(lambda: ask("three"), record="all")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    with Server(shout) as model:
        project = Project(tmp_path_factory.mktemp("controller") / "shop", model)
        project.write("test_chat.py", EVALS)
        project.write("test_gone.py", GONE)
        project.pytest("--harness-record=all", "-k", "gone or replays", key=True).exits(0)
    (project / "test_gone.py").unlink()
    shutil.rmtree(project / ".harness")
    project.write("test_chat.py", EVALS + RECORDS)
    return project


@pytest.fixture
def workers(project, tmp_path):
    """Starts two, and gives the flags that reach them."""
    environment = {**project.env, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    flags = ["--dist=load"]
    with ExitStack() as stack:
        for name in ("north", "south"):
            (tmp_path / name).mkdir()
            command = [sys.executable, "-c", WORKER]
            worker = subprocess.Popen(command, cwd=tmp_path / name, env=environment, stdout=subprocess.PIPE)
            stack.enter_context(worker)
            stack.callback(worker.kill)
            flags.append(f"--tx=socket=127.0.0.1:{int(worker.stdout.readline())}//chdir=copy")
        yield flags


@pytest.mark.slow
def test_the_controller_reports_on_what_both_workers_ran(project, workers, tmp_path):
    # The harder way to give them a copy: each starts in the folder above its own.
    workers += [f"--rsyncdir={project.root}", project.root]
    files = {"json": "all.json", "summary": "all.md", "report": "all.html"}
    reports = [f"--harness-{kind}={tmp_path / name}" for kind, name in files.items()]
    done = project.pytest(*workers, *reports, plugins=["xdist"]).exits(1)

    results = json.loads((tmp_path / "all.json").read_text())
    outcomes = {test["id"].partition("::")[2]: test for test in results["tests"]}
    assert {name for name, test in outcomes.items() if test["outcome"] != "passed"} == {
        "test_sweep[status:500@model#1]",
        "test_sweep[status:500@model#1+]",
        "test_sweep[disconnect@model#1]",
        "test_sweep[disconnect@model#1+]",
        "test_records",
    }
    assert "Record and update without --tx" in outcomes["test_records"]["message"]
    assert [(one["size"], len(one["scenarios"])) for one in results["sweeps"]] == [(5, 5)]
    assert "no_false_success" in (tmp_path / "all.md").read_text()
    assert "Sweep of test_chat.py::test_sweep" in done.out
    assert "pytest 'test_chat.py::test_sweep[disconnect@model#1]'" in done.out
    assert "Wrote 9 runs" in done.out
    assert "leaves out" not in done.out
    ran = [len(list((tmp_path / name).rglob("runs/*.jsonl"))) for name in ("north", "south")]
    assert all(ran)
    assert sum(ran) - 9 in (0, 1)  # A worker that has only fault scenarios first runs `clean`, unreported.

    assert "Orphaned cassettes" in done.out
    assert list(json.loads((project / ".harness/orphans.json").read_text())) == [
        "cassettes/test_gone.test_gone.jsonl"
    ]


@pytest.mark.slow
def test_a_worker_without_the_baseline_says_so(project, tmp_path):
    for words in ("init -q -b main", "-c user.name=a -c user.email=a@a.invalid commit -q --allow-empty -m a"):
        project.run("git", *words.split()).exits(0)
    worker = ["--dist=load", f"--tx=popen//chdir={tmp_path}", f"--rsyncdir={project.root}", project.root]
    done = project.pytest(*worker, "--harness-baseline=main", "-k", "replays and 0", plugins=["xdist"])
    assert "in this worker's copy of the project: A baseline comes from git" in done.exits(1).out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--tx=popen//chdir=copy", "--harness-update"], "Record and update without --tx"),
        (["--tx=2*popen", "--harness-record=branches"], "max_spend cannot be enforced"),
        (["--tx=2*popen", "--harness-trials=2", "--harness-max-spend=1"], "max_spend cannot be enforced"),
    ],
)
def test_what_workers_cannot_do_is_refused(project, flags, words):
    assert words in project.pytest("--dist=load", *flags, plugins=["xdist"]).exits(4).err
