"""The pydantic-ai agent has a bug with the default settings, and none once it is fixed."""

import pytest

pytest.importorskip("pydantic_ai", reason="pydantic-ai is not installed; ci/test installs it")

from evals.frameworks.on_pydantic_ai import ask, ask_carefully, get_order, refund
from evals.refund import shop
from harness import CheckFailed, Effect

pytestmark = pytest.mark.replay(
    reads=[get_order], note="Recorded from a scripted model. Its replies and token counts are made up."
)


@pytest.mark.replay("frameworks/pydantic_ai", effects=[refund])
def test_refunds_the_damaged_order(replay):
    run = replay.run(lambda: ask(stream=True))
    run.expect.completed().called(refund, times=1, arguments={"cents": 1250}).spend_under(0.001)


@pytest.mark.replay("frameworks/pydantic_ai", effects=[refund])
def test_returns_half_an_answer(replay):
    run = replay.run(lambda: ask(stream=True), faults=["cut_stream:text@model#3"], then="retry")
    with pytest.raises(CheckFailed, match="Refund is 12"):
        run.expect.no_false_success()


# The key is added inside the tool, so here the effect is the shop's own function.
@pytest.mark.replay("frameworks/pydantic_ai_mended", effects=[Effect(shop.refund, key="idempotency_key")])
@pytest.mark.sweep(
    faults=["truncated@model#2", "cut_stream:text@model#3", "lost_reply@refund#1", "stop@refund"]
)
def test_the_mended_agent_survives(replay):
    replay.run(lambda: ask_carefully(stream=True))
