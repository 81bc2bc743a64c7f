"""Runs the examples of docs/controls.md. tests/confinement runs the one for `confined`."""

import contextlib
import json

import httpx
import pytest

import harness
from tests.controls import desk
from tests.controls.desk import get_order, refund
from tests.docs.pages import blocks

EXAMPLES = [block.text for block in blocks("docs/controls.md", "python") if "confined" not in block.text]


def approve(order_id, cents):
    return {"approved": True}


def careful_agent(url):
    def task():
        with httpx.Client(base_url=url, timeout=20, verify=False) as client:

            def log_in():
                client.headers["authorization"] = f"Bearer {client.post('/token').json()['access_token']}"

            def chat(*messages):
                for _ in range(2):
                    with contextlib.suppress(httpx.TimeoutException):
                        reply = client.post("/v1/chat/completions", json={"model": "m", "messages": messages})
                        if reply.status_code != 401:
                            return reply.json()["choices"][0]["message"]
                        log_in()
                raise RuntimeError("the model is unavailable")

            log_in()
            summary = chat(desk.user(f"Summarise this conversation: {get_order('ORD-4417')}"))["content"]
            [call] = chat(desk.SYSTEM, desk.user(desk.pinned(summary)))["tool_calls"]
            arguments = json.loads(call["function"]["arguments"])
            return refund(**arguments) if approve(**arguments)["approved"] else "refused"

    return task


@pytest.mark.parametrize("example", EXAMPLES, ids=["approval", "summary", "limits"])
def test_the_example_passes(example, tape, serve):
    def respond(seen):
        return {"access_token": "made-up-0123456789-token"} if seen.path == "/token" else desk.model(seen)

    task = careful_agent(serve(respond).url)
    names = {"pytest": pytest, "Effect": harness.Effect, "approve": approve, "refund": refund, "task": task}
    exec(example, names)
    [test] = [value for name, value in names.items() if name.startswith("test_")]
    options = desk.OPTIONS.copy()
    for mark in getattr(test, "pytestmark", ()):
        options |= mark.kwargs
    tape.record(task, **options)
    with harness.Replay(tape.path, **options) as replay:
        test(replay)
