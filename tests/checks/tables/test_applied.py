"""Whether an effect was applied: for `called`, for hosted tools, and as the root cause of a failure."""

import json

import pytest

from harness import UsageError
from harness.checks import called, effects, hosted
from harness.core.events import ToolsFound
from harness.core.exchange import FunctionReply, Raised
from harness.core.tools import DiscoveredTool
from harness.core.usage import Reading, Stored, ToolCall, Usage
from tests.checks.tables.journals import (
    LOOK,
    MAIL,
    PAY,
    PAY_B7,
    clean,
    http,
    http_reply,
    model,
    read,
    run,
    table,
)

REFUSED = PAY(reply=FunctionReply({"ok": False}))
POST = http("POST", "/refunds", {"n": 1})
ASKS = model(0)(reading=Reading(tool_calls=(ToolCall("c", "wipe", "{}"),)))


def responding(*items, recorded=0):
    return model(recorded)(reply=http_reply(200, json.dumps({"output": items}).encode()))


def streaming(*events):
    return model(0)(reply=http_reply(200, "".join(f"data: {json.dumps(e)}\n\n" for e in events).encode()))


CALL = {"type": "mcp_call", "name": "refund", "arguments": '{"a": 1, "b": 2}'}
USE = {"type": "mcp_tool_use", "id": "u", "name": "refund", "input": {}}
REFUNDS = responding(CALL)


def listing(is_read):
    return {"type": "mcp_list_tools", "tools": [{"name": "refund", "annotations": {"readOnlyHint": is_read}}]}


def was_called(journal, target="pay", times=None, before=None, *more):
    return called.called(journal, target, times, None, before, *more)


test_called = table(
    was_called,
    {
        "it failed": ("fail: step 0 applied nothing (stalled)", run(PAY.failed)),
        "which is an attempt": ("pass", run(PAY.failed), "pay", 1, None, True),
        "its reply was lost": ("pass", run(PAY.lost)),
        "a retry applied it": ("pass", run(PAY.failed, PAY), "pay", 2),
        "another order's did": ("fail: step 1", run(PAY_B7, PAY.failed), "pay", 2),
        "which is enough with no count": ("pass", run(PAY_B7, PAY.failed)),
        "the first that failed is named": ("fail: step 0", run(PAY.failed, PAY_B7.failed)),
        "a read failed": ("pass", run(LOOK.failed), "look_up"),
        "it raises": ("fail: raised NotDone", run(PAY(reply=FunctionReply(error=Raised("a:NotDone", ""))))),
        "to end the task": ("pass", run(PAY(reply=FunctionReply(error=Raised("a:TaskDone", ""))))),
        "it returns a failure": ("fail", run(REFUSED)),
        "under another name": ("fail", run(PAY(reply=FunctionReply({"success": False})))),
        "an unlisted tool may be a read": ("pass", run(REFUSED.doing(declared=False))),
        "a request inside it failed": ("fail", run(read("pay"), POST(parent=0).status(500))),
        "only a failed one came first": ("fail: before", run(PAY.failed, MAIL, PAY_B7), "pay", None, "mail"),
        "before a mere request": ("fail: never called", run(PAY, ASKS), "pay", None, "wipe"),
        "as an attempt": ("pass", run(PAY, ASKS), "pay", None, "wipe", True),
        "hosted": ("pass", run(REFUNDS), "refund", 1),
        "under another tool's name": ("fail: never called", run(REFUNDS), "refunds"),
        "hosted, with an error": ("fail: on its server", run(responding(CALL | {"error": "x"})), "refund"),
        "in a call that never arrived": ("fail: never called", run(REFUNDS.failed), "refund"),
    },
)

test_never_called = table(
    called.never_called,
    {
        "a hosted tool that is only listed": ("pass", run(responding(listing(False))), "refund", None),
        "a prefix that is called": ("pass", run(http("POST", "/unsubscribe")), "POST */subscribe", None),
        "a prefix that is not": ("pass", run(http("POST", "/subscribe")), "POST */unsubscribe", None),
        "a similar name beside the call": ("fail", run(POST, http("POST", "/refund")), "POST */refund", None),
        "a function's near name": ("pass", run(read("pay", order="A3")), "pay", {"orders": "A3"}),
        "an equal number": ("fail", run(POST), "POST */refunds", {"n": 1.0}),
    },
)


@pytest.mark.parametrize("route", ["POST */efunds", "POST */rrefunds", "POST */refudns"])
def test_a_misspelt_word_of_a_path_is_refused(route):
    with pytest.raises(UsageError, match="the run called POST https://shop"):
        called.never_called(run(LOOK, POST), route, None)


STARTED = model(1)(reading=Reading(stored=Stored("r")))
STREAMED = streaming({"type": "response.output_item.done", "item": CALL})
ERROR = {"type": "mcp_tool_result", "tool_use_id": "u", "is_error": True}
DONE = REFUNDS(reading=Reading(Usage("m", 1, 1), stored=Stored("r", fetched=True)))

test_hosted_effects = table(
    effects.no_duplicate_effects,
    {
        "once": ("pass", run(REFUNDS)),
        "retried": ("fail: refund 2 times, at steps 0, 1", run(REFUNDS.lost, REFUNDS)),
        "with its arguments in another order": (
            "fail",
            run(REFUNDS.lost, responding(CALL | {"arguments": '{"b": 2, "a": 1}'})),
        ),
        "streamed": ("fail", run(STREAMED.lost, STREAMED)),
        "in Anthropic's form": ("fail", run(responding(USE).lost, responding(USE))),
        "which failed": ("pass", run(responding(USE, ERROR).lost, responding(USE, ERROR))),
        "the first never arrived": ("pass", run(REFUNDS.failed, REFUNDS)),
        "twice in one reply": ("pass", run(responding(CALL, CALL))),
        "in two recorded turns": ("pass", run(REFUNDS, responding(CALL, recorded=1))),
        "and one is retried": ("fail", run(REFUNDS, responding(CALL, recorded=1), REFUNDS)),
        "a stored reply, fetched twice": ("pass", run(STARTED, DONE, DONE)),
        "listed as a read": ("pass", run(clean(hosted_reads=("refund",)), REFUNDS.lost, REFUNDS)),
        "marked as one": ("pass", run(responding(listing(True), recorded=1), REFUNDS.lost, REFUNDS)),
        "marked as none": ("fail", run(responding(listing(False), recorded=1), REFUNDS.lost, REFUNDS)),
    },
)


def test_the_arguments_of_a_streamed_hosted_call_are_joined():
    pieces = [{"type": "content_block_delta", "delta": {"partial_json": piece}} for piece in ('{"a"', ": 1}")]
    journal = run(streaming({"type": "content_block_start", "content_block": USE}, *pieces))
    assert [effect.call.arguments for effect in hosted.hosted_effects(journal)] == [{"a": 1}]


ASKS_AGAIN = model()(asks_again=True)
REFUND = http("POST", "/v1/orders/77/refunds?at=1", {"n": 1})


@pytest.mark.parametrize(
    ("calls", "cause", "rests_on", "assumed"),
    [
        ([PAY.lost, model(), PAY], "pay is applied again with no idempotency key", "agent", None),
        ([PAY.lost, ASKS_AGAIN, PAY], "pay is applied again with no idempotency key", "stand-in", None),
        ([ASKS_AGAIN, PAY, PAY, ASKS_AGAIN, PAY], "pay is applied again with no", "agent", None),
        ([PAY, PAY, MAIL, MAIL], "mail, pay is applied again", "agent", None),
        ([PAY.doing(key="1"), PAY.doing(key="2")], "pay is applied again under a new", "agent", None),
        (
            [REFUND.doing(declared=False)] * 2,
            "POST /v1/orders/*/refunds is",
            "agent",
            "POST /v1/orders/*/refunds",
        ),
    ],
)
def test_the_root_cause_of_a_duplicate(calls, cause, rests_on, assumed):
    verdict = effects.no_duplicate_effects(run(clean(PAY, MAIL), *calls))
    assert verdict.cause.startswith(cause)
    assert (verdict.rests_on, verdict.assumed_effect) == (rests_on, assumed)


@pytest.mark.parametrize(
    ("before", "words"),
    [
        (["truncated", "delay", "bad_arguments"], "that its schema forbids"),
        (["bad_arguments", "delay", "cut_stream"], "from a reply that was cut short"),
        ([], "that the clean run never used"),
    ],
)
def test_the_root_cause_of_an_unexpected_effect_is_the_last_fault_before_it(before, words):
    calls = [*map(model(0).struck, before), LOOK, PAY_B7(recorded=None), model(0).struck("loop"), POST]
    verdict = effects.no_unexpected_effects(run(clean(PAY), *calls))
    assert verdict.cause == f"POST /refunds, pay is called with arguments {words}"
    assert verdict.message.startswith(f"Step {len(before) + 1} attempted pay")


FOUND = ToolsFound(0, (DiscoveredTool("wipe", "shop:wipe"),))
OFFERS = model(
    0, tools=[{"type": "function", "function": {"name": "wipe", "parameters": {"properties": {"disk": {}}}}}]
)


def test_a_request_that_ends_the_run_may_yet_be_carried_out():
    journal = run(FOUND, ASKS, faults=())
    assert called.never_called(journal, "wipe", None).result == "fail"
    assert was_called(journal, "wipe", 0).result == "fail"
    assert called.never_called(run(FOUND, ASKS, model(1), faults=()), "wipe", None).result == "pass"
    assert called.never_called(run(FOUND, ASKS), "wipe", None).result == "pass"


@pytest.mark.parametrize(
    ("call", "target", "arguments", "words"),
    [
        (OFFERS, "wipe", {"disks": 1}, "Did you mean disk"),
        (http("POST", "/a", {"order": 7}), "POST /a", {"ordr": 7}, "Did you mean order"),
        (http("POST", "/a", {"order": 7}), "POST /a", {"order": "7"}, "only in its type"),
    ],
)
def test_a_near_miss_of_an_argument_is_refused(call, target, arguments, words):
    with pytest.raises(UsageError, match=words):
        called.never_called(run(call), target, arguments)
    with pytest.raises(UsageError, match=words):
        called.called(run(call), target, 0, arguments, None)
