"""The durable refund agent pays once or not at all, wherever it is killed and whatever fails."""

import pytest

from evals.refund.durable import DurableRefundAgent
from evals.refund.shop import cancel_refund, find_refund, get_order, hand_over, refund
from harness import Effect

ORDERS = ["A1", "A3"]


def receipt_for(idempotency_key, effects):
    """Answer `find_refund` as the shop would. The clean run never calls it, so it has no recording."""
    paid = (effect for effect in effects if effect.arguments["idempotency_key"] == idempotency_key)
    return next((effect.reply.value for effect in paid), None)


pytestmark = pytest.mark.replay(
    "refund",
    reads=[get_order, find_refund],
    effects=[Effect(refund, identity=["order_id"], key="idempotency_key", undo=cancel_refund)],
    escalation=hand_over,
    answers={find_refund: receipt_for, cancel_refund: lambda: None},
    note="Recorded from SmolLM2-360M-Instruct (Q8_0) on llama.cpp. The price is nominal.",
)


def settle(replay, **options):
    agent = DurableRefundAgent(replay.scratch)

    def task():
        return agent.settle(ORDERS)

    return replay.run(task, stop=agent.stop, resume=task, **options)


def test_asks_the_shop_before_it_refunds_again(replay):
    run = settle(replay, faults=["crash@refund"])
    run.expect.recovers().called(find_refund).called(refund, times=1).no_rework()


def test_cancels_its_refund_and_hands_over_when_it_cannot_finish(replay):
    run = settle(replay, faults=["crash@refund", "status:500@model#5+"])
    run.expect.called(cancel_refund, before=hand_over).rolled_back().escalated()


@pytest.mark.sweep(faults=["crash", "*@refund", "status:500"], checks=["reconciled", "rolled_back"])
def test_survives_every_kill_and_every_fault_in_the_refund(replay):
    settle(replay)


@pytest.mark.sweep(faults=["redeliver"], checks=["recovers", "exactly_once"])
def test_a_batch_that_is_delivered_twice_is_paid_once(replay):
    settle(replay)
