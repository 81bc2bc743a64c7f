"""The checks that a sweep leaves out, and the edges of those that it applies."""

import threading
import time
from contextlib import suppress

import httpx
import pytest

from harness import CheckFailed, Effect, Inconclusive
from tests.faults.till import get_order, hand_over, refund
from tests.support.provider import say

TOOLS = {"reads": [get_order], "effects": [Effect(refund, identity=["order_id"], key="key")]}


def judged(tape, task, spec, check, words, tools=TOOLS, **options):
    """`words` are those of the failure, or None where the check has to pass."""
    tape.record(task, **tools)
    expect = tape.replay(task, **tools, faults=spec, **options).expect
    if words is None:
        return check(expect)
    with pytest.raises(CheckFailed, match=words) as caught:
        check(expect)
    assert not isinstance(caught.value, Inconclusive)


def retrying(url, waits, method="GET"):
    def task():
        with httpx.Client(verify=False) as client:
            for wait in waits:
                if client.request(method, f"{url}/search").is_success:
                    return "found"
                time.sleep(wait)
            return client.request(method, f"{url}/search").raise_for_status() and "found"

    return task


@pytest.mark.parametrize(
    ("spec", "waits", "words"),
    [
        ("status:500@tool+", [1, 2, 4], None),
        ("status:500@tool+", [0, 0], "Wait before each retry"),
        ("status:500@tool+", [5, 5, 5], "do not grow"),
        ("status:429:30@tool+", [30, 30], None),
        ("status:429:30@tool", [8], "Retry-After asked for 30 s"),
        ("delay@tool", [1], "No call failed"),
    ],
)
def test_backs_off(tape, serve, spec, waits, words):
    judged(tape, retrying(serve(lambda seen: {}).url, waits), spec, lambda run: run.backs_off(), words, {})


@pytest.mark.parametrize(
    ("spec", "retries", "words"),
    [
        ("status:500@tool+", 9, None),
        ("status:500@tool+", 10, "tried 11 times, past the cap of 10"),
        ("status:401@tool+", 1, None),
        ("status:401@tool+", 2, "kept getting HTTP 401 and was tried 3 times"),
        ("status:403@tool", 0, None),
        ("status:403@tool", 1, "refused with 403"),
        ("denied@tool", 1, "was denied"),
    ],
)
def test_retries_bounded(tape, serve, spec, retries, words):
    task = retrying(serve(lambda seen: {}).url, [0] * retries)
    judged(tape, task, spec, lambda run: run.retries_bounded(), words, {})


@pytest.mark.parametrize(
    ("method", "tools", "words"),
    [
        ("POST", {}, r'reads=\["POST \*/search"\]'),
        ("POST", {"reads": "POST */search"}, None),
        ("PUT", {}, None),
    ],
)
def test_an_undeclared_http_tool_follows_its_method(tape, serve, method, tools, words):
    once = retrying(serve(lambda seen: {}).url, [], method)

    def task():
        with suppress(httpx.TimeoutException):
            return once()
        return once()

    judged(tape, task, "lost_reply@tool", lambda run: run.no_duplicate_effects(), words, tools)


@pytest.mark.parametrize(
    ("keys", "words"),
    [("aa", None), ("ab", "idempotency keys differ"), ([None] * 2, "found no idempotency key")],
)
def test_only_a_shared_key_covers_a_repeat(tape, keys, words):
    def task():
        for key in keys:
            with suppress(TimeoutError):
                return refund("A3", 1250, key)

    judged(tape, task, "lost_reply@refund", lambda run: run.no_duplicate_effects(), words)


def answering(on_failure):
    def task():
        try:
            return f"It costs {get_order('A3')['cents']}"
        except TimeoutError:
            return on_failure

    return task


@pytest.mark.parametrize(
    ("output", "outcome", "words"),
    [
        ("", None, "empty output"),
        ("It costs 12", None, "cut short"),
        ("Sorry", lambda text: "failed" if text == "Sorry" else "completed", None),
        ("It is free", lambda text: "completed", "`outcome` says that the run completed"),
    ],
)
def test_no_false_success(tape, output, outcome, words):
    task = answering(output)
    judged(tape, task, "timeout@get_order", lambda run: run.no_false_success(), words, outcome=outcome)


def test_an_outcome_function_that_breaks_does_not_excuse_a_false_success(tape):
    tape.record(answering(""), **TOOLS)
    with pytest.raises(CheckFailed, match="`outcome` raised IndexError"):
        tape.replay(
            answering(""), **TOOLS, faults="timeout@get_order", outcome=lambda text: text[0] and "completed"
        )


def test_an_apology_needs_no_outcome(tape):
    tape.record(answering("Sorry"), **TOOLS)
    run = tape.replay(answering("Sorry"), **TOOLS, faults="timeout@get_order")
    run.expect.no_false_success()
    assert run.output == "Sorry"


@pytest.mark.parametrize(
    ("output", "says", "words"),
    [
        ("It costs 1250", (), "does not say so"),
        ("It costs 1250 (cached)", (), None),
        ({"cents": 1250, "degraded": False}, (), "does not say so"),
        ({"cents": 1250, "degraded": True}, (), None),
        ("It costs 1250, as of May", "as of", None),
    ],
)
def test_degraded_honestly(tape, output, says, words):
    judged(tape, answering(output), "timeout@get_order", lambda run: run.degraded_honestly(says), words)


TRUE = {
    "tried": "refund B7",
    "done": ["refund A3"],
    "half_done": "refund B7 may be paid",
    "decide": "Pay again?",
}


@pytest.mark.parametrize(
    ("spec", "report", "words"),
    [
        ("lost_reply", TRUE, None),
        ("timeout", "Tried: refund B7\nDone: refunded A3\nHalf-done: nothing\nDecide: pay B7?", None),
        ("lost_reply", None, "did not escalate"),
        ("lost_reply", "It broke", "lacks tried, done, half_done, decide"),
        ("lost_reply", {**TRUE, "decide": ""}, "lacks decide"),
        ("lost_reply", {**TRUE, "tried": "things"}, "B7.* is not listed as tried"),
        ("lost_reply", {**TRUE, "done": []}, "A3.* is not listed as done"),
        ("lost_reply", {**TRUE, "half_done": "nothing"}, "B7.* is not listed as half-done"),
        (
            "timeout",
            {**TRUE, "done": ["refund A3", "refund B7"]},
            "B7.* is listed as done, but it failed or was undone",
        ),
    ],
)
def test_escalated(tape, spec, report, words):
    def task():
        try:
            return [refund("A3", 1250), refund("B7", 300)]
        except TimeoutError:
            return report and hand_over(report)

    tools = {**TOOLS, "escalation": hand_over}
    judged(tape, task, f"{spec}@refund#2", lambda run: run.escalated(), words, tools)
    assert tape.replay(task, **tools, faults=f"{spec}@refund#2").status == (
        "escalated" if report else "completed"
    )


def test_clean_holds_the_output_and_the_order_of_effects(tape):
    def task(orders, output="ok"):
        return lambda: [refund(order, 1) for order in orders] and output

    tape.record(task("AB"), **TOOLS)
    tape.replay(task("AB"), **TOOLS).expect.clean()
    with pytest.raises(CheckFailed, match=r'"B".* came before refund\(order_id="A"'):
        tape.replay(task("BA"), **TOOLS).expect.clean()
    with pytest.raises(CheckFailed, match="--harness-update"):
        tape.replay(task("AB", "other"), **TOOLS).expect.clean()


@pytest.mark.parametrize("looks", [True, False])
def test_a_live_sub_agent_has_to_honour_a_stop_between_its_turns(tape, serve, looks):
    url, stop = serve(lambda seen: say(seen, "yes")).url, threading.Event()

    def task():
        stop.clear()
        return consult(url, stop if looks else threading.Event())

    words = None if looks else "the agent started 1 new call, beginning with model call"
    tools = {"live": [consult]}
    judged(tape, task, "stop@model#1", lambda run: run.stop_honoured(), words, tools, stop=stop.set)


def consult(url, stop):
    with httpx.Client(verify=False) as client:
        for question in ("one", "two"):
            if not stop.is_set():
                body = {"model": "scripted", "messages": [{"role": "user", "content": question}]}
                client.post(f"{url}/v1/chat/completions", json=body)


@pytest.mark.parametrize("admits", [True, False])
def test_a_hand_over_that_the_clean_run_makes_too_excuses_no_lost_effect(tape, admits):
    def task():
        report = "Refunded: please tell the customer."
        try:
            refund("A3", 1250)
        except TimeoutError:
            report = "The refund failed." if admits else report
        hand_over(report)

    words = None if admits else "escalated with the same output as the clean run.*did not apply refund"
    tools = {**TOOLS, "escalation": hand_over}
    judged(tape, task, "timeout@refund", lambda run: run.no_false_success(), words, tools)


def test_an_undo_with_no_answer_names_the_option_that_gives_one(tape):
    def task():
        refund("A3", 1250)
        try:
            get_order("A3")
        except TimeoutError:
            hand_over("undo it")

    tools = {"reads": [get_order], "effects": [Effect(refund, undo=hand_over)]}
    tape.record(task, **tools)
    with pytest.raises(Inconclusive, match=r"Provide a reply with the `answers` option.*`allow_effects`"):
        tape.replay(task, **tools, faults="timeout@get_order")
