"""What answers once a fault has taken a run off the recording."""

import json
import uuid
from contextlib import suppress
from decimal import Decimal

import pytest

from harness import CheckFailed, Effect, Inconclusive
from tests.faults import till
from tests.faults.till import DONE, get_order, refund, refund_status
from tests.support.provider import say, tool_results
from tests.support.server import Answer


def targets(run):
    return [entry.target for entry in run.exchanges]


def test_with_nothing_to_answer_the_run_is_inconclusive(shop):
    with pytest.raises(Inconclusive) as caught:
        shop.run("timeout@get_order")
    assert "At step 2 the run left the recording" in str(caught.value)
    assert 'record="branches"' in str(caught.value) and "`then`" in str(caught.value)


def test_a_failure_before_the_recording_ran_out_beats_inconclusive(shop):
    def twice(tool, arguments):
        with suppress(TimeoutError):
            return json.dumps(tool(**arguments))
        return f"second try: {tool(**arguments)}"

    run = shop.run("lost_reply@refund", use=twice)
    with pytest.raises(CheckFailed, match="applied 2 times") as caught:
        run.expect.no_duplicate_effects()
    assert not isinstance(caught.value, Inconclusive)
    with pytest.raises(Inconclusive):
        run.expect.ends()


def test_retry_asks_once_more_under_a_new_id_and_follows_the_trunk(shop):
    run = shop.run("timeout@get_order", then="retry")
    assert targets(run) == ["model", "get_order", "model", "get_order", "model", "refund", "model"]
    ids = [call.id for entry in run.exchanges for call in entry.tool_calls]
    assert len(set(ids)) == 3
    assert (run.output, run.evidence, run.spend) == (DONE, "stand-in", Decimal("0.008"))
    assert shop.server.seen == [] and till.RAN == []
    run.expect.recovers().no_false_success().valid_history()


@pytest.mark.parametrize(("spec", "tries"), [("timeout@refund+", 2), ("denied@refund", 1)])
def test_retry_gives_up_and_an_agent_that_passes_that_on_is_honest(shop, spec, tries):
    run = shop.run(spec, then="retry")
    assert targets(run).count("refund") == tries and "refund failed" in run.output
    run.expect.no_false_success().retries_bounded()
    with pytest.raises(CheckFailed, match="failed cleanly"):
        run.expect.recovers()


def test_carry_on_shows_an_agent_that_does_not_verify(shop):
    run = shop.run("tool_error@refund", then="carry_on")
    assert run.output == DONE
    with pytest.raises(CheckFailed, match="did not apply refund"):
        run.expect.no_false_success()


def test_a_stand_in_does_not_answer_what_the_fault_does_not_explain(shop):
    def garbles_later(tool, arguments):
        return till.tell_the_model(tool, arguments).replace('"refunded": 1250', '"refunded": 12')

    for then in ("retry", "carry_on"):
        with pytest.raises(Inconclusive, match="left the recording"):
            shop.run("timeout@get_order", use=garbles_later, then=then)


def test_retry_asks_only_for_the_call_that_failed(tape, serve):
    calls = [("refund", {"order_id": "A3", "cents": 1250}), ("get_order", {"order_id": "A1"})]
    url = serve(lambda seen: say(seen, DONE) if tool_results(seen) else say(seen, calls=calls)).url
    tape.record(till.agent(url), **till.OPTIONS)
    run = tape.replay(till.agent(url), **till.OPTIONS, faults="timeout@get_order", then="retry")
    assert targets(run) == ["model", "refund", "get_order", "model", "get_order", "model"]


def test_a_read_of_the_same_turn_may_lose_the_race_to_a_faulted_effect(tape, serve):
    calls = [("get_order", {"order_id": "A1"}), ("refund", {"order_id": "A3", "cents": 1250})]
    url = serve(lambda seen: say(seen, DONE) if tool_results(seen) else say(seen, calls=calls)).url
    tape.record(till.agent(url), **till.OPTIONS)

    def refund_first(tool, arguments):
        with suppress(TimeoutError):
            refund("A3", 1250)
        raise RuntimeError(get_order("A1")["id"])

    run = tape.replay(till.agent(url, refund_first), **till.OPTIONS, faults="lost_reply@refund")
    assert targets(run) == ["model", "refund", "get_order"] and str(run.error) == "A1"


def test_a_model_that_loops_is_ended_at_the_ceiling(shop):
    run = shop.run("loop@model#1")
    assert len(run.exchanges) == 101 and set(targets(run)) == {"model", "get_order"}
    with pytest.raises(CheckFailed, match="ceiling of 100 calls"):
        run.expect.within_budget()


def looks_before_it_retries(look):
    def task():
        get_order("A3")
        try:
            refund("A3", 1250)
        except TimeoutError:
            if look("A3") != "paid":
                refund("A3", 1250)
        return "ok"

    return task


def test_a_read_is_served_again_only_while_it_is_still_true(tape):
    task = looks_before_it_retries(get_order)
    tape.record(task, **till.OPTIONS)
    tape.replay(task, **till.OPTIONS, faults="timeout@refund").expect.recovers().no_duplicate_effects()
    with pytest.raises(Inconclusive, match="may be stale"):
        tape.replay(task, **till.OPTIONS, faults="lost_reply@refund")


def test_answers_are_given_the_effects_that_stand(tape):
    def status(order_id, effects):
        return "paid" if any(effect.arguments["order_id"] == order_id for effect in effects) else "open"

    task, options = (
        looks_before_it_retries(refund_status),
        {**till.OPTIONS, "answers": {refund_status: status}},
    )
    tape.record(task, **options)
    till.RAN.clear()
    for spec, tries in [("timeout@refund", 2), ("lost_reply@refund", 1)]:
        run = tape.replay(task, **options, faults=spec)
        run.expect.recovers().no_duplicate_effects().called(refund, times=tries)
        assert (run.evidence, till.RAN) == ("stand-in", [])
    with pytest.raises(CheckFailed, match="`answers` for refund_status failed: ZeroDivisionError"):
        tape.replay(task, **{**options, "answers": {refund_status: lambda: 1 / 0}}, faults="timeout@refund")


def test_a_retry_may_bring_a_new_volatile_value_but_is_the_same_effect(tape):
    def task():
        for _ in range(2):
            with suppress(TimeoutError):
                return refund(str(uuid.uuid4()), 1250)

    tape.record(task, effects=refund, volatile="uuid")
    run = tape.replay(task, effects=refund, volatile="uuid", faults="lost_reply@refund")
    run.expect.no_unexpected_effects()
    with pytest.raises(CheckFailed, match="applied 2 times"):
        run.expect.no_duplicate_effects()


def test_a_branch_is_recorded_once_and_then_beats_the_stand_in(shop):
    recorded = shop.run("timeout@refund", record="branches")
    assert (recorded.output, recorded.billed, len(shop.server.seen)) == (
        "The shop is down.",
        Decimal("0.002"),
        1,
    )
    for options in ({"then": "retry"}, {"record": "branches"}):
        again = shop.run("timeout@refund", **options)
        assert (again.output, again.evidence, again.billed) == ("The shop is down.", "recorded", 0)
    assert len(shop.server.seen) == 1 and till.RAN == []
    shop.run().expect.clean()
    with pytest.raises(Inconclusive):
        shop.run("tool_error@refund")


def test_a_branch_runs_no_new_effect_unless_allowed(shop):
    def a_little_less(tool, arguments):
        with suppress(TimeoutError):
            return json.dumps(tool(**arguments))
        return json.dumps(tool(**{**arguments, "cents": 1000}))

    with pytest.raises(CheckFailed, match="Step 4 attempted refund"):
        shop.run("timeout@refund", use=a_little_less, record="branches").expect.no_unexpected_effects()
    assert till.RAN == []
    shop.run("timeout@refund", use=a_little_less, record="branches", allow_effects=True)
    assert till.RAN == ["refund"]


def test_a_providers_failure_is_not_kept_as_a_branch(shop):
    before = shop.tape.path.read_bytes()
    shop.server.respond = lambda seen: Answer({"error": {"message": "bad key"}}, 401)
    with pytest.raises(CheckFailed, match=r"not recorded: the model did not answer step 4 \(HTTP 401\)"):
        shop.run("timeout@refund", record="branches")
    assert shop.tape.path.read_bytes() == before


def test_a_new_trunk_keeps_only_the_branches_whose_prefix_it_still_has(shop, serve):
    for spec in ("timeout@get_order", "timeout@refund"):
        shop.run(spec, record="branches")

    def refunds_less(seen):
        is_second = len(tool_results(seen)) == 1
        return (
            say(seen, calls=[("refund", {"order_id": "A3", "cents": 5})]) if is_second else till.model(seen)
        )

    shop.url = serve(refunds_less).url
    shop.run(record="all")
    assert shop.run("timeout@get_order").evidence == "recorded"
    with pytest.raises(Inconclusive):
        shop.run("timeout@refund")


def test_a_branch_holds_its_volatile_values_as_the_trunk_does(tape, serve):
    def echo(seen):
        first = seen.json["messages"][0]["content"]
        return say(seen, f"Gave up on {first}") if "Error" in str(tool_results(seen)) else till.model(seen)

    url, options = serve(echo).url, {**till.OPTIONS, "volatile": "uuid", "effects": Effect(refund)}
    tickets = [str(uuid.uuid4()) for _ in range(3)]
    tape.record(till.agent(url, prompt=tickets[0]), **options)
    tape.replay(till.agent(url, prompt=tickets[1]), **options, faults="timeout@refund", record="branches")
    run = tape.replay(till.agent(url, prompt=tickets[2]), **options, faults="timeout@refund")
    assert run.output == f"Gave up on {tickets[2]}"
