import shutil

import pytest

import harness
from harness import Effect
from tests.crashes import teller
from tests.support.provider import say, tool_results
from tests.support.server import Server

PRICES = {"scripted": {"input": 10, "output": 50}}
"""A scripted call, of 100 tokens in and 20 out, costs $0.002."""
OPTIONS = {
    "effects": [
        Effect(teller.hold, undo=teller.release),
        Effect(teller.refund, key="key", undo=teller.charge),
        teller.notify,
    ],
    "escalation": teller.hand_over,
    "prices": PRICES,
    "answers": {
        teller.was_done: lambda tool, effects: any(one.target == tool for one in effects),
        teller.release: {},
        teller.charge: {},
    },
}


def model(seen):
    steps = list(teller.TOOLS)[len(tool_results(seen)) :]
    return say(seen, calls=[(steps[0], {"order_id": "A3"})]) if steps else say(seen, "Refunded A3.")


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("teller") / "teller.jsonl"
    with Server(model) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TELLER_URL", server.url)
        patch.chdir(path.parent)
        with harness.Replay(path, **OPTIONS) as replay:
            replay.run(teller.settle, record="all")
    return path


@pytest.fixture
def desk(recorded, tmp_path):
    """The teller's cassette, with its tools declared."""
    with harness.Replay(shutil.copy(recorded, tmp_path), **OPTIONS) as replay:
        yield replay
