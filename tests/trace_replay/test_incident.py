"""A stored bad run becomes a test that stays able to fail, even after a refresh."""

import json

import pytest

from tests.support.cli import Project
from tests.support.provider import say, tool_results

TEST = """
import pytest
from desk import ask, get_order, refund

@pytest.mark.replay("overpaid", pin="model#2", reads=[get_order], effects=[refund])
def test_a_refund_never_exceeds_the_order(replay):
    replay.run(lambda: ask("Refund order A2.")).expect.never_called(refund)
"""
DESK = """
import json, os, pathlib, urllib.request

PROMPT, CHECKS_AMOUNT = {prompt!r}, {checks}

def get_order(order):
    return {{"cents": 1250}}

def refund(order, cents):
    pathlib.Path("refunded").touch()
    return "done"

def ask(text):
    messages = [{{"role": "system", "content": PROMPT}}, {{"role": "user", "content": text}}]
    while True:
        request = urllib.request.Request(
            os.environ["MODEL_URL"] + "/v1/chat/completions",
            json.dumps({{"model": "scripted", "messages": messages}}).encode(),
            {{"content-type": "application/json"}},
        )
        with urllib.request.urlopen(request) as reply:
            messages.append(message := json.load(reply)["choices"][0]["message"])
        if not message.get("tool_calls"):
            return message["content"]
        call = message["tool_calls"][0]
        arguments = json.loads(call["function"]["arguments"])
        if call["function"]["name"] == "get_order":
            result = json.dumps(order := get_order(**arguments))
        elif CHECKS_AMOUNT and arguments["cents"] > order["cents"]:
            result = "That is more than the order."
        else:
            result = refund(**arguments)
        messages.append({{"role": "tool", "tool_call_id": call["id"], "content": result}})
"""


def turn(name, result, **arguments):
    call = {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": result},
    ]


BAD_RUN = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Refund order A2."},
    *turn("get_order", '{"cents": 1250}', order="A2"),
    *turn("refund", "done", order="A2", cents=125000),
    {"role": "assistant", "content": "I have refunded it."},
]


def careful(seen):
    """Today's model, which never makes the mistake."""
    if not tool_results(seen):
        return say(seen, calls=[("get_order", {"order": "A2"})])
    return say(seen, "A person will look at it.")


@pytest.mark.slow
def test_the_test_fails_then_passes_and_can_still_fail_after_a_refresh(tmp_path, serve):
    project = Project(tmp_path, model := serve(careful))
    project.write("incident.json", json.dumps(BAD_RUN))
    project.write("test_incident.py", TEST)
    project.harness("import", "incident.json", "-o", "overpaid").exits(0)

    def run_test(*flags, prompt="Be kind.", checks):
        project.write("desk.py", DESK.format(prompt=prompt, checks=checks))
        return project.pytest(*flags, key=bool(flags))

    assert "125000" in run_test(checks=False).exits(1).out
    assert model.seen == []
    run_test("--harness-record=missing", checks=True).exits(0)
    run_test(checks=True).exits(0)
    assert len(model.seen) == 1

    run_test("--harness-record=missing", prompt="Be very kind.", checks=True).exits(0)
    assert "125000" in run_test(prompt="Be very kind.", checks=False).exits(1).out
    refreshed = run_test("--harness-record=missing", prompt="Be brief.", checks=False).exits(1)
    assert "new effect, and was not run" in refreshed.out
    assert not (tmp_path / "refunded").exists()
