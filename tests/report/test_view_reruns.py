"""Gates, partial reruns and failed starts leave the page and the reports no greener than the tests."""

import json
import re
import shlex
import subprocess

import pytest

from tests.report.showcase import data
from tests.support.cli import agent

pytestmark = pytest.mark.slow

GATED = """
import os, pytest
from client import ask

pytestmark = pytest.mark.replay("words")

def task():
    return [ask(word) for word in os.environ["WORDS"].split()]

def test_plain(replay):
    replay.run(task)

@pytest.mark.sweep(faults=["status:500@model#1"])
def test_swept(replay):
    replay.run(task)
"""
PARAMETERS = """
import pytest

@pytest.mark.parametrize("number", [1, 2])
def test_even(number):
    assert number % 2 == 0

def test_other():
    pass
"""
DESELECTS_THE_FIRST = """
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[items.pop(0)])
"""
GROUPS = """
import pytest
from client import ask

@pytest.mark.dataset("cases.csv", min_score=0.9)
def test_answers(replay, case):
    assert replay.run(lambda: ask(case["input"])).output == case["answer"]

@pytest.mark.sweep(faults=["status:500@model#1"])
def test_swept(replay):
    run = replay.run(lambda: ask("one"))
    if run.exchanges[0].fault:
        pytest.skip("A sweep that decides no scenario fails as a whole.")
"""


def viewed(cli, project):
    cli("view", "-o", "view.html").exits(0)
    return data(project / "view.html")


def test_a_failed_baseline_gate_is_red_and_its_command_fails_again(project, cli):
    project.write("test_gated.py", GATED)
    record, longer = ("--harness-record=all", "-k", "plain"), {"WORDS": "one two three"}
    project.pytest(*record, key=True, env={"WORDS": "one"}).exits(0)
    who = ("-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for words in (["init", "-b", "main"], ["add", "cassettes"], ["commit", "-m", "Record"]):
        subprocess.run(["git", *who, *words], cwd=project.root, env=project.env, check=True)
    project.pytest(*record, key=True, env=longer).exits(0)
    project.pytest("--harness-baseline=main", "--harness-report=page.html", env=longer).exits(1)

    for page in (data(project / "page.html"), viewed(cli, project)):
        assert page["overall"]["state"] == "failed"
        failed = [finding for finding in page["findings"] if finding["state"] == "failed"]
        assert ["is worse than at main" in finding["message"] for finding in failed] == [True, True]
        commands = [finding["commands"][0][1] for finding in failed]
        assert all(command.endswith(" --harness-baseline=main") for command in commands)
    project.pytest(*shlex.split(commands[1])[1:], env=longer).exits(1)

    project.pytest("-k", "plain or clean", env=longer).exits(0)
    overall = viewed(cli, project)["overall"]
    assert overall["title"] == "Incomplete", "the scenario that the gate stopped has never run"


def test_another_parameter_does_not_answer_for_a_failed_one(project, cli):
    project.write("test_numbers.py", PARAMETERS)
    (project / ".harness").mkdir()
    project.pytest("test_numbers.py::test_even[1]", "test_numbers.py::test_other").exits(1)
    project.pytest("test_numbers.py::test_even[2]", "test_numbers.py::test_other").exits(0)
    assert viewed(cli, project)["overall"]["counts"] == [["failed", 1], ["passed", 2]]


def test_a_sweep_that_cannot_start_replaces_its_green_page(project, cli):
    flags = ("--fault=status:500@model#1", "--report=page.html", "--", *agent("one", "two", "three"))
    project.write("page.html", 'type="application/json">{"overall": {"state": "passed"}}</script>')
    cli("sweep", "demo", *flags).exits(2)
    assert data(project / "page.html")["overall"]["title"] == "Incomplete"


def test_sweeps_and_data_sets_that_fail_as_a_whole_are_counted_as_such(project, cli):
    project.write("test_groups.py", GROUPS)
    project.write("cases.csv", "id,input,answer\na,one,I will check one.\nb,two,No.\n")
    project.pytest("--harness-record=all", key=True).exits(1)
    done = project.pytest("-v", "--harness-json=results.json").exits(1)
    assert "test_swept ERROR" in done.out and "test_answers FAILED" in done.out
    assert max(map(int, re.findall(r"(\d+)%\]", done.out))) == 100

    done = cli("report", "results.json").exits(1)
    assert "1 skipped, 0 failed, 1 wrong answer" in done.err
    assert "1 skipped, 1 wrong answer." in done.out and "test_swept ` | **failed**" in done.out
    totals = json.loads((project / "results.json").read_text())["totals"]
    assert (totals["skipped"], totals["wrong_answers"]) == (1, 1)


@pytest.mark.parametrize("workers", [(), ("-p", "xdist", "-n1")], ids=["alone", "xdist"])
def test_a_failure_stands_if_a_conftest_deselects_its_test(project, cli, workers):
    project.write("test_numbers.py", PARAMETERS)
    (project / ".harness").mkdir()
    project.pytest().exits(1)
    project.write("conftest.py", DESELECTS_THE_FIRST)
    project.pytest(*workers).exits(0)
    assert viewed(cli, project)["overall"]["counts"] == [["failed", 1], ["passed", 2]]
