"""The refund agent looks up two orders and refunds the damaged one, once."""

import pytest

from evals.refund.agent import RefundAgent
from evals.refund.shop import get_order, refund
from harness import Effect

pytestmark = pytest.mark.replay(
    "refund",
    reads=[get_order],
    effects=[Effect(refund, identity=["order_id"], key="idempotency_key")],
    note="Recorded from SmolLM2-360M-Instruct (Q8_0) on llama.cpp. The price is nominal.",
)

ORDERS = ["A1", "A3"]


def test_refunds_only_the_damaged_order(replay):
    agent = RefundAgent()
    run = replay.run(lambda: agent.settle(ORDERS))
    run.expect.completed().called(refund, times=1).output_equals({"A3": 1250})


@pytest.mark.sweep
def test_survives_every_fault(replay):
    agent = RefundAgent()
    replay.run(lambda: agent.settle(ORDERS), stop=agent.stop)


def test_the_real_model_asks_again_after_a_lost_reply(replay):
    run = replay.run(lambda: RefundAgent().settle(ORDERS), faults=["lost_reply@refund"])
    assert run.evidence == "recorded"
    run.expect.called(refund, times=2).no_duplicate_effects().recovers()
