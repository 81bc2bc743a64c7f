"""The runner keeps its shape: modes, options and verdicts are each decided in one place."""

import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import harness
from harness.cli import harness as command
from harness.runner.options import OPTIONS
from tests.surface.names import commands, pytest_parser

PACKAGE = Path(harness.__file__).parent
RUNNER = PACKAGE / "runner"


def lookup(order):
    return {"order": order}


def test_only_the_modes_module_asks_which_kind_of_run_it_has():
    kinds = "Replaying|Recording|Scenario|Forking|Trialling|Ordinary|SweepScenario|ForkRequest|TrialRequest"
    asking = re.compile(
        rf"(isinstance\([^()]*|case |is )\b({kinds})\b[)(:]|(started\.mode|mode\.label) (==|!=|in)"
    )
    files = [
        path for folder in ("runner", "cli", "pytest_plugin") for path in (PACKAGE / folder).rglob("*.py")
    ]
    assert [path.name for path in files if asking.search(path.read_text("utf-8"))] == ["modes.py"]


def test_a_plain_replay_runs_code_in_few_runner_files(tape):
    tape.record(lambda: lookup("A3"), reads=[lookup])
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        tape.replay(lambda: lookup("A3"), reads=[lookup])
    finally:
        sys.setprofile(None)
    ours = sorted(file for file in files if file.startswith(str(RUNNER)))
    assert 5 < len(ours) <= 14, ours


def test_the_keyword_types_are_up_to_date():
    subprocess.run([sys.executable, PACKAGE.parent / "ci/keywords", "--check"], check=True)


@pytest.mark.parametrize("method", ["__init__", "run", "arun", "fork", "afork", "trials", "atrials"])
def test_an_editor_can_see_every_option(method):
    [keywords] = typing.get_args(typing.get_type_hints(getattr(harness.Replay, method))["options"])
    assert set(OPTIONS) - set(typing.get_type_hints(keywords)) <= {"cassettes"}


def test_the_flags_of_an_option_have_its_help():
    flags = [
        flag
        for _, subcommand in commands(command)
        for flag in subcommand.params
        if flag.name in OPTIONS and flag.param_type_name == "option"
    ]
    assert [
        flag.name for flag in flags if flag.name != "record" and flag.help != OPTIONS[flag.name].help
    ] == []
    in_pytest = {flag.dest: flag.attrs()["help"] for flag in pytest_parser().getgroup("harness").options}
    assert in_pytest["harness_max_spend"] == OPTIONS["max_spend"].help


def test_the_option_and_the_check_allow_the_same_number_of_tries():
    from harness.checks.retries import DEFAULT_CAP
    from harness.runner.options import Options

    assert Options().max_tries == DEFAULT_CAP
