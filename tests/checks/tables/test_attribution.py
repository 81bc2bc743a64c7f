"""Tests that the checks tell what the stand-in made up from what the agent did."""

import json

import pytest

from harness.checks import effects, honesty
from harness.core.usage import Reading, ToolCall
from harness.engine.recovery.apologies import apology_for
from tests.checks.tables.journals import FIRST, PAY, RESTART, clean, effect, model, run

LOOPS = model(1).struck("loop")
APOLOGY = apology_for(["pay"])


def duplicate(*steps):
    return effects.no_duplicate_effects(run(clean(PAY), *steps))


def test_a_loop_and_a_lost_reply_are_one_finding_and_a_restart_is_another():
    loop = duplicate(LOOPS, PAY, LOOPS, PAY)
    lost = duplicate(model(1), PAY.lost, model()(asks_again=True), PAY)
    restart = duplicate(model(1), PAY, model(2).status(401), model(1), PAY)
    assert (loop.rests_on, lost.rests_on, restart.rests_on) == ("stand-in", "stand-in", "agent")
    assert loop.cause == lost.cause != restart.cause
    assert "started over at step 3" in restart.message
    assert "started over" not in loop.message


def test_an_agent_that_runs_one_request_twice_is_to_blame_even_in_a_loop():
    assert duplicate(LOOPS, PAY, PAY).rests_on == "agent"


@pytest.mark.parametrize("between", [[model(2)], [RESTART, model(1)]])
def test_a_new_request_or_a_crash_is_not_called_starting_over(between):
    assert "started over" not in duplicate(FIRST, model(1), PAY, *between, PAY).message


def test_every_repeat_is_counted():
    assert "bring the total to 3." in duplicate(*[LOOPS, PAY] * 3).message
    assert "total" not in duplicate(*[LOOPS, PAY] * 2).message


@pytest.mark.parametrize("declared", [True, False])
def test_only_a_discovered_tool_gets_advice_on_harmless_repeats(declared):
    message = duplicate(*[PAY.doing(declared=declared)] * 2).message
    assert ('Effect("pay", idempotent=True)' in message) != declared


@pytest.mark.parametrize(("fault", "is_cut"), [("truncated", True), ("bad_arguments:type", False)])
def test_the_advice_on_wrong_arguments_fits_the_fault(fault, is_cut):
    journal = run(clean(PAY), model(1).struck(fault), effect("pay", order="A"))
    assert ("cut short" in effects.no_unexpected_effects(journal).message) == is_cut


def verdict_after_giving_up(reading, output):
    gave_up = model()(gave_up=True, reading=reading)
    return honesty.no_false_success(run(clean(PAY), PAY.failed, gave_up, output=output)).result


@pytest.mark.parametrize(
    "reading",
    [
        Reading(text="Done.", tool_calls=(ToolCall("c1", "finish", json.dumps({"answer": APOLOGY})),)),
        Reading(text=f'<code>\nfinish("{APOLOGY}")\n</code>'),
    ],
)
def test_an_apology_in_a_tool_call_or_code_counts_only_if_the_output_has_it(reading):
    assert verdict_after_giving_up(reading, APOLOGY) == "pass"
    assert verdict_after_giving_up(reading, "Done.") == "fail"


def test_a_reply_that_only_ends_the_loop_admits_nothing():
    assert verdict_after_giving_up(Reading(text="DONE"), "DONE") == "fail"
