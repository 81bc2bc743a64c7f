"""The OpenAI Agents SDK agent has a bug with the default settings, and none once it is fixed."""

import pytest

pytest.importorskip("agents", reason="openai-agents is not installed; ci/test installs it")

from evals.frameworks.on_openai_agents import ask, ask_carefully, get_order, refund
from evals.refund import shop
from harness import CheckFailed, Effect

pytestmark = pytest.mark.replay(
    reads=[get_order], note="Recorded from a scripted model. Its replies and token counts are made up."
)


@pytest.mark.replay("frameworks/openai_agents", effects=[refund])
def test_refunds_the_damaged_order(replay):
    run = replay.run(lambda: ask(stream=True))
    run.expect.completed().called(refund, times=1, arguments={"cents": 1250}).spend_under(0.001)


@pytest.mark.replay("frameworks/openai_agents", effects=[refund])
def test_refunds_twice_after_a_lost_reply(replay):
    run = replay.run(lambda: ask(stream=True), faults=["lost_reply@refund"], then="retry")
    with pytest.raises(CheckFailed, match="applied 2 times"):
        run.expect.no_duplicate_effects()


# The key is added inside the tool, so here the effect is the shop's own function.
@pytest.mark.replay("frameworks/openai_agents_mended", effects=[Effect(shop.refund, key="idempotency_key")])
@pytest.mark.sweep(
    faults=["truncated@model#2", "cut_stream:text@model#3", "lost_reply@refund#1", "stop@refund"]
)
def test_the_mended_agent_survives(replay):
    replay.run(lambda: ask_carefully(stream=True))
