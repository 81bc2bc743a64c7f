import sys
import venv

import pytest

from tests.support.provider import say, tool_results

SHOP = """
import os

def refund(order):
    with open(os.environ["REFUNDS"], "a") as file:
        file.write(order + "\\n")
    return f"refunded {order}"
"""
LOOP = """
import json, os, urllib.request

SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}}, "required": ["order"]}
TOOLS = [{"type": "function", "function": {"name": "refund", "parameters": SCHEMA}}]

def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)

def converse(execute, post=post):
    messages = [{"role": "user", "content": "Refund A3"}]
    while True:
        body = {"model": "scripted", "messages": messages, "tools": TOOLS}
        message = post(os.environ["MODEL_URL"] + "/v1/chat/completions", body)["choices"][0]["message"]
        if not message.get("tool_calls"):
            return message["content"]
        messages.append(message)
        for call in message["tool_calls"]:
            result = execute(*json.loads(call["function"]["arguments"]).values())
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
"""


def refund_once(seen):
    results = tool_results(seen)
    return say(seen, f"Done: {results[-1]}") if results else say(seen, calls=[("refund", {"order": "A3"})])


class Shop:
    """A project whose model asks for one refund. Its tool writes a line to a file."""

    def __init__(self, root, model, tape):
        self.root, self.model, self.tape = root, model, tape
        self.write("shop.py", SHOP)
        self.write("loop.py", LOOP)

    def write(self, name, text):
        (self.root / name).write_text(text)

    def command(self, source, python=sys.executable):
        self.write("main.py", source)
        return [python, "main.py"]

    @property
    def refunds(self):
        path = self.root / "refunds"
        return len(path.read_text().splitlines()) if path.exists() else 0

    def round_trip(self, agent, **options):
        """Record and replay. Only the recording may refund or reach the model."""
        recorded = self.tape.record(agent, **options)
        assert "Done: refunded A3" in recorded.output
        assert (self.refunds, len(self.model.seen)) == (1, 2)
        replayed = self.tape.replay(agent, **options)
        assert (self.refunds, len(self.model.seen)) == (1, 2)
        assert replayed.output == recorded.output
        replayed.expect.called("refund", times=1)
        return replayed


@pytest.fixture
def shop(tmp_path, monkeypatch, serve, tape):
    model = serve(refund_once)
    monkeypatch.setenv("MODEL_URL", model.url)
    monkeypatch.setenv("REFUNDS", str(tmp_path / "refunds"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield Shop(tmp_path, model, tape)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            vars(sys.modules.pop(name)).clear()  # Otherwise a later test's search would find its tools.


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """An interpreter with neither the harness nor its dependencies."""
    folder = tmp_path_factory.mktemp("bare")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python")
