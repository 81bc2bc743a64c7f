import pytest

import harness
from tests.trace_replay import desk

DECLARED = {"reads": [desk.look_up], "effects": [desk.pay_back]}
PRICES = {"small-model": {"input": 1, "output": 5}}


@pytest.fixture
def trace(tmp_path):
    desk.REALLY_RAN.clear()
    return desk.save(tmp_path / "trace.jsonl")


@pytest.fixture
def run(trace):
    """Replays the desk's trace, with its tools declared unless `tools` says otherwise."""

    def make(agent=desk.chat, tools=DECLARED, **options):
        with harness.Replay(trace, prices=PRICES, **tools, **options) as replay:
            return replay.run(agent)

    return make
