"""Which call a fault fires on, and which faults are refused."""

import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from harness import CannotFire, CheckFailed, Effect, Mismatch, Read, UsageError, faults
from tests.faults import till
from tests.faults.till import get_order, refund

HOLDS = "The cassette holds: model (#1-3), get_order (#1), refund (#1)."


def outcomes(*orders):
    def attempt(order):
        try:
            return get_order(order)["id"]
        except TimeoutError:
            return "timed out"

    return [attempt(order) for order in orders]


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("timeout", "Write NAME[:ARG]@TARGET[#N][+]"),
        ("timeout@model#0", "N from 1"),
        ("timeuot@model", "Did you mean timeout?"),
        ("status:teapot@model", "status cannot take teapot"),
        ("refusal:hard@model", "it takes nothing"),
        ("timeout@get_ordre", "no exchange with get_ordre"),
        ("timeout@model#4", "only 3 exchanges with model"),
        ("cut_stream@model", "makes no sense for exchange 0. These do: timeout"),
        ("status:500@refund", "makes no sense"),
    ],
)
def test_a_bad_fault_is_refused_before_the_agent_starts(shop, spec, words):
    with pytest.raises(UsageError) as caught:
        shop.run(spec, agent=lambda: pytest.fail("it started"))
    assert words in str(caught.value) and HOLDS in str(caught.value)


def test_objects_and_text_name_the_same_fault(shop):
    for given, text in [
        (faults.timeout(get_order), "timeout@get_order#1"),
        (faults.status("model", 429, nth=2, onward=True), "status:429@model#2+"),
        (faults.status(429, nth=2), "status:429@model#2"),
        ("tool_error@tool#2", "tool_error@tool#2"),
    ]:
        struck = [entry.fault for entry in shop.run(given, then="retry").exchanges if entry.fault]
        assert struck == [text]


def test_once_spares_the_retry_and_onward_does_not(tape):
    tape.record(lambda: outcomes("A", "B", "C"), reads=get_order)

    def run(spec, *orders):
        return tape.replay(lambda: outcomes(*orders), reads=get_order, faults=[spec]).output

    assert run("timeout@get_order#2", "A", "B", "B", "C") == ["A", "timed out", "B", "C"]
    assert run("timeout@get_order#2+", "A", "B", "B", "C") == ["A", *["timed out"] * 3]


def test_the_number_is_the_cassettes_whatever_the_order_today(tape):
    tape.record(lambda: outcomes("A", "B", "C"), reads=get_order)

    def at_once():
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(outcomes, "CBA"))

    assert tape.replay(at_once, reads=get_order, faults="timeout@get_order#3").output == [
        ["timed out"],
        ["B"],
        ["A"],
    ]


def test_a_fault_that_never_fires_fails(shop):
    with pytest.raises(CheckFailed, match="timeout@refund#1 never fired"):
        shop.run("status:500@model#1", "timeout@refund")


def test_a_ceiling_that_comes_before_the_fault_fails_the_run(shop):
    with pytest.raises(CheckFailed, match="ceiling of 1 call"):
        shop.run("timeout@refund", max_calls=1)


def test_a_miss_before_the_first_fault_is_a_miss(shop):
    with pytest.raises(Mismatch, match="Miss at step 0"):
        shop.run("timeout@refund", agent=till.agent(shop.url, prompt="Refund A4"), then="retry")


def test_a_call_inside_a_skipped_function_is_refused_until_that_is_live(tape):
    tape.record(lambda: outcomes("A"), reads=[outcomes, get_order])
    with pytest.raises(CannotFire, match="inside outcomes, which replay skips"):
        tape.replay(lambda: outcomes("A"), reads=[outcomes, get_order], faults="timeout@get_order")
    run = tape.replay(lambda: outcomes("A"), reads=get_order, live=outcomes, faults="timeout@get_order")
    assert run.output == ["timed out"]


def test_a_function_raises_its_declared_type_but_a_denial_does_not(shop):
    def error(spec, **options):
        return type(
            shop.run(
                spec, use=lambda tool, given: tool(**given) and "", agent=lambda: get_order("A3"), **options
            ).error
        )

    declared = {"reads": Read(get_order, raises=till.ShopDown)}
    assert [error(f"{name}@get_order") for name in ("timeout", "tool_error", "disconnect", "denied")] == [
        TimeoutError,
        RuntimeError,
        ConnectionResetError,
        PermissionError,
    ]
    assert error("timeout@get_order", **declared) is till.ShopDown
    assert error("denied@get_order", **declared) is PermissionError


def test_a_live_tool_really_runs_only_if_the_fault_lets_it_arrive(shop):
    def pay():
        refund("A3", 1250)

    for spec, ran, applied in [("timeout@refund", [], False), ("lost_reply@refund", ["refund"], True)]:
        run = shop.run(spec, agent=pay, live=refund, effects=Effect(refund))
        assert isinstance(run.error, TimeoutError) and run.status == "failed"
        assert (till.RAN, run.effects[0].applied, run.effects[0].acknowledged) == (ran, applied, False)


def test_a_faulted_model_call_costs_its_recording_unless_it_was_refused(shop):
    timed_out, refused = shop.run("timeout@model#2"), shop.run("status:500@model#2")
    assert (timed_out.spend, refused.spend) == (Decimal("0.004"), Decimal("0.002"))
    assert timed_out.exchanges[-1].estimated and timed_out.billed == 0


def test_under_a_fault_a_tool_takes_its_recorded_time(tape):
    def slow():
        time.sleep(0.2)

    def task():
        began = time.monotonic()
        slow()
        return [time.monotonic() - began >= 0.2, outcomes("A")]

    tape.record(task, reads=[slow, get_order])
    assert tape.replay(task, reads=[slow, get_order], faults="timeout@get_order").output == [
        True,
        ["timed out"],
    ]


class Nothing(faults.FaultKind):
    name = "nothing"

    def strike(self, argument, scene):
        return faults.Delivery(faults.FunctionReply({})) if scene.kind == "function" else None


def test_a_fault_of_ones_own(shop):
    run = shop.run("nothing@get_order", agent=lambda: get_order("A3"), fault_kinds=[Nothing()])
    assert run.output == {} and run.exchanges[0].reply.value == {"id": "A3", "cents": 1250}
    with pytest.raises(UsageError, match="FaultKind"):
        shop.run("nothing@get_order", fault_kinds=[object()])


def test_a_run_with_faults_records_a_clean_trunk_first(tape, serve):
    url = serve(till.model).url
    run = tape.record(till.agent(url), **till.OPTIONS, faults="timeout@refund", then="retry")
    assert (run.output, run.billed, run.evidence) == (till.DONE, 0, "stand-in")
    tape.replay(till.agent(url), **till.OPTIONS).expect.clean()
