"""One change is reported once, however many evals it breaks."""

import json
import os
import subprocess
import sys

import pytest

from harness.core.exchange import FunctionRequest, HttpRequest
from harness.engine.matching.causes import cause_of
from harness.engine.matching.differences import Differ, word_diff
from harness.engine.matching.keys import KeyBuilder
from harness.engine.matching.volatile import Rules
from harness.engine.tool_registry import ToolRegistry

EVALS = """
import pytest
import clerk

@pytest.mark.replay(reads=[clerk.get_order], effects=[clerk.refund, clerk.charge])
@pytest.mark.parametrize("number", range(4))
def test_refund(replay, number):
    replay.run(lambda: clerk.ask({url!r}, f"Refund A{{number}}.") + {suffix!r})
"""


def request(text, **fields):
    body = {"messages": [{"role": "user", "content": text}], **fields}
    return HttpRequest("POST", "https://example.com/v1/chat/completions", (), "json", body)


@pytest.mark.parametrize(
    ("old", "new", "diff"),
    [
        ("1025", "102500", "[-1025-]{+102500+}"),
        ("Pay 10.25 now.", "Pay 11.25 now.", "Pay [-10.25-]{+11.25+} now."),
        ("Due 2025-01-02.", "Due 2025-01-03.", "Due [-2025-01-02-]{+2025-01-03+}."),
    ],
)
def test_a_word_diff_keeps_values_whole(old, new, diff):
    assert word_diff(old, new) == diff


def cause_between(kind, recorded, sent):
    old, new = (KeyBuilder(Rules(), ToolRegistry()) for _ in range(2))
    differ = Differ(old, new, kind == "model")
    return cause_of(kind, sent, list(differ.between(old.document(kind, recorded), new.document(kind, sent))))


def test_a_cause_has_the_same_key_whatever_surrounds_it():
    def key(name, new):
        return cause_between("model", request(f"{name}, be helpfull"), request(f"{name}, be {new}")).key

    assert key("A", "helpful") == key("B", "helpful") != key("A", "brief")


@pytest.mark.parametrize(
    ("kind", "old", "new", "remedy"),
    [
        ("model", request("Hi"), request("Hi", store=False), "accept"),
        ("model", request("Hi"), request("Hello"), "record"),
        ("model", request("Hi", model="m-2024-01-01"), request("Hi", model="m-2025-01-01"), "record"),
        ("model", request("Hi"), request("Hi", max_tokens=5), "record"),
        ("model", request("It is 2025-01-02."), request("It is 2025-01-03."), "volatile"),
        ("model", request("Session 9f86d081884c"), request("Session 60303ae22b99"), "volatile"),
        ("function", FunctionRequest("a:pay", {"cents": 1}), FunctionRequest("a:pay", {"cents": 2}), "check"),
    ],
)
def test_the_remedy_fits_the_cause(kind, old, new, remedy):
    assert cause_between(kind, old, new).remedy == remedy


@pytest.mark.slow
def test_a_typo_is_reported_once_and_can_be_accepted(project):
    def run(*flags, suffix=""):
        (project.folder / "test_evals.py").write_text(EVALS.format(url=project.server.url, suffix=suffix))
        command = [sys.executable, "-B", "-m", "pytest", "-p", "harness", "-p", "xdist", *flags]
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CI": "true"}
        return subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True).stdout

    assert "4 passed" in run("--harness-record=all")
    project.edit("helpfull", "helpful")
    printed = run("-n2", "--harness-json=out.json", "--harness-summary=out.md")
    assert "4 failed" in printed
    for text in (printed, (project.folder / "out.md").read_text()):
        assert text.count("[-helpfull-]{+helpful+}") == text.count("--harness-record") == 1, text
        assert "4 tests failed because the model request changed" in text
    [cause] = json.loads((project.folder / "out.json").read_text())["causes"]
    assert (cause["count"], cause["command"]) == (4, "pytest test_evals.py --harness-record=missing")

    assert "4 passed" in run("--harness-match=relaxed", "--harness-update")
    printed = run(suffix=" Goodbye")
    assert printed.count("Stale evidence") == 1
    assert "4 tests failed because the output changed" in printed
    assert "pytest test_evals.py --harness-update" in printed
    assert (len(project.server.seen), len(project.effects)) == (12, 4)
