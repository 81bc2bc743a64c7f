"""A crash is a real kill, after which the same run goes on."""

from decimal import Decimal

import pytest

from harness import faults
from tests.crashes import refund_agent
from tests.crashes.refund_agent import settle


@pytest.mark.parametrize(
    ("fault", "applied", "acknowledged"),
    [
        ("crash:before@refund", False, False),
        ("crash@refund", True, False),
        ("crash:applied@refund", True, False),
        ("crash:after@refund", True, True),
        (faults.crash(refund_agent.refund), True, False),
    ],
)
def test_kills_at_the_point_that_is_named_and_resumes(refunds, fault, applied, acknowledged):
    run = refunds.run(settle, faults=[fault], resume=settle)
    first, second = (effect for effect in run.effects if effect.target == "refund")
    assert (first.attempt, first.applied, first.acknowledged) == (1, applied, acknowledged)
    assert (second.attempt, second.acknowledged) == (2, True)
    assert (run.status, run.output, run.spend) == ("completed", "Refunded A3.", Decimal("0.008"))
    run.expect.recovers().no_duplicate_effects().no_residue()


def test_without_a_way_to_resume_the_run_has_died(refunds):
    run = refunds.run(settle, faults=["crash@refund"])
    assert run.status == "died"
    assert "no `resume` was given" in str(run.error)
    assert [effect.target for effect in run.effects] == ["hold", "refund"]


def test_an_agent_that_is_always_killed_is_given_up(refunds):
    run = refunds.run(settle, faults=["crash@refund+"], resume=settle, max_tries=3)
    assert run.status == "died"
    assert [effect.attempt for effect in run.effects if effect.target == "refund"] == [1, 2, 3]


@pytest.mark.slow
def test_a_model_call_that_is_asked_again_has_new_call_ids_and_is_paid_for(refunds):
    def task():
        return settle("saves only results")

    run = refunds.run(task, faults=["crash@refund"], resume=task)
    first, second = (exchange for exchange in run.exchanges if exchange.recorded == 2)
    assert first.tool_calls[0].id != second.tool_calls[0].id
    assert run.spend == Decimal("0.010")
    run.expect.recovers()
