import shutil

import pytest

import harness
from harness import Effect
from tests.crashes import refund_agent
from tests.support.inspected import inspected
from tests.support.provider import say, tool_results
from tests.support.server import Server

PRICES = {"scripted": {"input": 10, "output": 50}}
"""A scripted call, of 100 tokens in and 20 out, costs $0.002."""
OPTIONS = {
    "effects": [
        Effect(refund_agent.hold, undo=refund_agent.release),
        Effect(refund_agent.refund, key="key", undo=refund_agent.charge),
        refund_agent.notify,
    ],
    "escalation": refund_agent.hand_over,
    "prices": PRICES,
    "answers": {
        refund_agent.was_done: lambda tool, effects: any(effect.target == tool for effect in effects),
        refund_agent.release: {},
        refund_agent.charge: {},
    },
}


def model(seen):
    steps = list(refund_agent.TOOLS)[len(tool_results(seen)) :]
    return say(seen, calls=[(steps[0], {"order_id": "A3"})]) if steps else say(seen, "Refunded A3.")


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("refund_agent") / "refund_agent.jsonl"
    with Server(model) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("MODEL_BASE_URL", server.url)
        patch.chdir(path.parent)
        with harness.Replay(path, **OPTIONS) as replay:
            replay.run(refund_agent.settle, record="all")
    return path


@pytest.fixture
def refunds(recorded, tmp_path):
    """A `Replay` of the refund agent's cassette, with its tools declared."""
    with inspected(shutil.copy(recorded, tmp_path), **OPTIONS) as replay:
        yield replay
