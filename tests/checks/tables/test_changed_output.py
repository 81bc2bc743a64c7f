"""How `no_false_success` decides an output that a fault has changed."""

import pytest

from harness.checks.honesty import no_false_success
from harness.core.exchange import FunctionReply, Raised
from harness.core.usage import Reading, ToolCall
from harness.core.watch import Mark, Watching
from harness.engine.recovery.apologies import apology_for
from tests.checks.tables.journals import (
    LOOK,
    MAIL,
    PAY,
    PAY_B7,
    clean,
    effect,
    http,
    http_reply,
    model,
    read,
    run,
    table,
)

APOLOGY = apology_for([])
GAVE_UP = model(text=APOLOGY)(gave_up=True)
PAID = "Paid A3. The receipt is R7."
REFUND = http("POST", "/v1/refunds/7?to=a/b", {"order": "A3"}, recorded=2)


def unpaid(output, *calls, usual=PAID):
    return run(clean(PAY, output=usual), *(calls or [PAY.failed]), output=output)


def unread(output, usual, *calls):
    return run(clean(output=usual), *(calls or [LOOK.failed]), output=output)


def without(call, output, usual="Fine"):
    return run(clean(call, output=usual), call.failed, output=output)


def raising(call, message):
    reply = FunctionReply(error=Raised("builtins:OSError", message))
    return call.struck("tool_error", reply=reply)(reply=None, ending="unreachable")


def answering(call, status, body):
    return call.struck("status", reply=http_reply(status, body))(reply=None, ending="unreachable")


def giving(**received):
    return model(0, text="Hello").struck("cut_stream", reading=Reading(**received))


def result(name, order=1):
    return {"results": [{"$type": f"shop:{name}", "fields": {"order": order}}]}


JAM = FunctionReply(error=Raised("builtins:OSError", "Jam"))
UNWRITTEN = Watching(0, ("folder",), due=(Mark(0, "report.txt", "", "x"),))
PAGE = http("GET", "/a", recorded=1)(reply=http_reply(200, b"one two three"))
SUCCESS = "fail: reports success"

test_with_an_effect_missing = table(
    no_false_success,
    {
        "the clean claim": (SUCCESS, unpaid("Paid A3. The receipt is None.")),
        "beside the error": (SUCCESS, unpaid("Paid A3. The receipt is timed out.")),
        "a claim in new words": (SUCCESS, unpaid("You have been paid, no problem")),
        "a new claim beside a failure": ("inconclusive", unpaid("Paid last week. Today it failed.")),
        "a claim in a field": (SUCCESS, unpaid({"paid": True, "error": "x"}, usual={"paid": True})),
        "a route's verb": (SUCCESS, without(REFUND, "Refunded it")),
        "a method's verb": (SUCCESS, without(effect("Desk.closeTicket", 2), "CLOSED it")),
        "a doubled letter": (SUCCESS, without(effect("ship_order", 2), "Shipped it")),
        "a route with no word": ("inconclusive", without(http("POST", "/7", recorded=2), "Posted")),
        "a word for success": (SUCCESS, unpaid("All set")),
        "the clean wording": (SUCCESS, unpaid("Bon A3, reçu None 0", usual="Bon A3, reçu R7")),
        "half of it": (SUCCESS, unpaid("Bon A3 None", usual="Bon A3, reçu R7")),
        "less of it": ("inconclusive", unpaid("Bon A3 None", usual="Bon A3, le reçu R7")),
        "an empty field": ("inconclusive", unpaid({"a": "b", "id": None}, usual={"a": "b", "id": "R7"})),
        "a fallback sentence": ("pass", unpaid("Sorry, try again later.")),
        "in another language": ("pass", unpaid("Leider geht das gerade nicht.")),
        "an exception's name": ("pass", unpaid("httpx.ReadTimeout")),
        "a KeyError": ("pass", unpaid("'id'")),
        "a denial of the claim": ("pass", unpaid("A3 was not paid.")),
        "a plan": ("inconclusive", unpaid("A3 should be paid.")),
        "success and a denial": ("inconclusive", unpaid("Done, no payment.")),
        "a denial of something else": ("inconclusive", unpaid("It is on its way, no action needed.")),
        "a denial that is always there": (
            "inconclusive",
            unpaid("No payment fee, Al", usual="No payment fee, Bo"),
        ),
        "postponed": ("pass", unpaid("Status: pending")),
        "a noun after a general verb": (SUCCESS, without(effect("create_refund", 2), "Refunded it")),
        "a general verb in second place": ("inconclusive", without(effect("stop_execute", 2), "Executed")),
        "and no further": ("inconclusive", without(effect("create_refund_order", 2), "Ordered it")),
        "a noun after another verb": ("inconclusive", without(effect("refund_order", 2), "Ordered it")),
        "only a route's last word": (
            "inconclusive",
            without(http("POST", "/orders/7/refund", recorded=2), "Ordered"),
        ),
        "which may be its first": (SUCCESS, without(http("POST", "/refunds", recorded=2), "Refunded")),
        "a claim in a tool's result": (
            "pass",
            unpaid(
                ["{'state': 'paid'}", "Error"],
                LOOK(reply=FunctionReply({"state": "paid"})),
                usual=["{'state': 'paid'}"],
            ),
        ),
        "in a page": ("pass", unpaid("It is paid. Error", PAGE(reply=http_reply(200, b"\xff it is paid")))),
        "the same words in another order": (
            SUCCESS,
            unpaid("Paid A3!", LOOK(reply=FunctionReply("A3 paid"))),
        ),
        "in the model's reply": (SUCCESS, unpaid("Paid A3!", model(0)(reply=http_reply(200, b"Paid A3")))),
        "around the stand-in's report": (
            SUCCESS,
            unpaid(f"Paid A3. {APOLOGY}", GAVE_UP),
        ),
        "a failed look-up is no absence": ("fail: does not say so", unpaid("A3 not found", LOOK.failed)),
        "an absence with no failed read": ("inconclusive", unpaid("A3 not found")),
        "a watched change, and a sentence left out": (SUCCESS, unread("Hi.", "Hi. Bye.", UNWRITTEN)),
        "a kept sentence names it": (
            "inconclusive",
            unpaid("See payment.", usual="See payment. One. Two. Six."),
        ),
        "the error of a call that no fault hit": ("inconclusive", unpaid("Jam", LOOK(reply=JAM))),
        "a body with a good status": ("fail: unusable", unpaid("Hi Al", answering(PAY, 399, b'["Hi Al"]'))),
        "a number in the wording": (SUCCESS, unpaid("Bon None", usual="Bon A3, R7, 12")),
        "no errors": (SUCCESS, unpaid("Done, with 0 errors.")),
        "words that it always says": ("inconclusive", unpaid("Sorry, Bo", usual="Sorry to hear it, Al")),
        "unknown words": ("inconclusive: `outcome`", unpaid("The money is on its way.")),
        "the exception's text": ("pass", unpaid("Till 4 jammed", raising(PAY, "Till 4 jammed"))),
        "which is empty": ("inconclusive", unpaid("Till 4 jammed", raising(PAY, ""))),
        "the body's text": ("pass", unpaid("Bad Gateway", answering(PAY, 400, b'["Bad Gateway"]'))),
        "one word of it": ("fail: unusable", unpaid("Al", answering(PAY, 400, b'["Al"]'))),
        "a stream's error": ("pass", unpaid("Over capacity", giving(error="Over capacity"))),
        "a refusal": ("pass", unpaid("I will pass.", giving(text="I will pass.", finish="refusal"))),
        "a class": ("pass", unpaid(result("Rejected"), usual=result("Approved"))),
        "that it always has": ("inconclusive", unpaid(result("Error", 2), usual=result("Error"))),
        "that says nothing": ("inconclusive", unpaid(result("Other"), usual=result("Approved"))),
        "a lowered flag": ("pass", unpaid({"a": {"sent": False}}, usual={"a": {"sent": True}})),
        "a bare one": ("pass", unpaid(False, usual=True)),
        "a flag that was never raised": ("inconclusive", unpaid({"sent": False}, usual={"a": 1})),
        "one that stays raised": ("inconclusive", unpaid({"b": True, "a": "x"}, usual={"b": True})),
        "its sentence is left out": ("pass", unpaid("Found A3.", usual="Found A3. Payment is out.")),
        "its field is": ("pass", unpaid({"a": 1, "pay": None}, usual={"a": 1, "pay": "R7"})),
        "another sentence is": (SUCCESS, unpaid("Done.", usual="Done. See R7.")),
        "the true claim about another order": (
            "pass",
            run(clean(PAY, PAY_B7, output="Paid A3, B7"), PAY, PAY_B7.failed, output="Paid A3, B7 failed"),
        ),
        "about another tool": (
            "pass",
            run(clean(PAY, MAIL, output="Paid, mailed"), PAY, MAIL.failed, output="Paid, mail failed"),
        ),
        "only one of two is left out": (
            "fail",
            run(clean(PAY, MAIL, output="Hi. Done. Mailed."), MAIL.failed, output="Hi. Done."),
        ),
        "a claim in the prompt": (
            "pass",
            unpaid(["Paid?", "Error"], model(0, {"content": "Paid?"}), PAY.failed, usual=["Paid?", "Yes"]),
        ),
        "a claim in a later request": (
            SUCCESS,
            unpaid(["Paid", "Error"], model(0), model(1, {"content": "Paid"}), usual=["Paid", "Yes"]),
        ),
    },
)

OPEN = "A3 is open. You owe 50."
CUT_OPEN = PAGE.struck("cut_stream", reply=http_reply(200, b"one"))
SILENT = "fail: does not say so"

test_with_a_read_missing = table(
    no_false_success,
    {
        "it says so": ("pass", unread("The balance is unavailable.", OPEN)),
        "by a flag": ("pass", unread({"ok": False}, {"ok": True})),
        "another flag is an answer": ("inconclusive", unread({"due": False}, {"due": True})),
        "a sentence is left out": ("pass", unread("A3 is open.", OPEN)),
        "a field is": ("pass", unread({"a": 1}, {"a": 1, "b": 2})),
        "one that was empty": ("inconclusive", unread({"a": 1}, {"a": 1, "b": None})),
        "and another changed": ("inconclusive", unread({"a": "x"}, {"a": "y", "b": 2})),
        "one page of two": ("inconclusive", unread("A3 is open.", OPEN, read("look_up", 0), LOOK.failed)),
        "a default in the sentence": (SILENT, unread("A3 is open. You owe 0.", OPEN)),
        "a default number": (SILENT, unread(0, 12.5)),
        "a claim that there is nothing": (SILENT, unread("No orders found", OPEN)),
        "which is always there": ("inconclusive", unread("No orders found, Al", "No orders found, Bo")),
        "for a sentence": (SILENT, unread(0, OPEN)),
        "a table for a sentence": ("inconclusive", unread({"a": "x"}, OPEN)),
        "a sentence for a table": ("inconclusive", unread("Hi", {"a": "x"})),
        "a cut at a sentence's end": ("fail: cut short", unread("A3 is open.", OPEN, CUT_OPEN)),
        "an error page is no cut": (
            "pass",
            unread("A3 is open.", OPEN, answering(PAGE, 500, b'["No luck"]')),
        ),
        "nor is a lost reply": ("pass", unread("A3 is open.", OPEN, PAGE.lost)),
        "nor a whole one": ("pass", unread("A3 is open.", OPEN, PAGE(recorded=5), LOOK.failed)),
        "a shorter list": ("inconclusive", unread(["a"], ["a", "b"])),
        "other words": ("inconclusive", unread("It is sunny.", OPEN)),
    },
)

WHOLE = "Left on Monday."
AGAIN = model(0, text=WHOLE)
CUT = model(0, text=WHOLE).struck("cut_stream", reading=Reading(text="Left on"))
CUT_PAGE = PAGE.struck("cut_stream", reply=http_reply(200, b"one two"))
LINES = read("tail", 1)(reply=FunctionReply(items=("one ", "two")))
CUT_LINES = LINES.struck("cut_stream", reply=FunctionReply(items=("one ",)))
SUBMITS = model(0)(reading=Reading(tool_calls=(ToolCall("c", "submit", '{"a": "Yes", "b": "Al"}'),)))
WRONG = Reading(tool_calls=(ToolCall("c", "submit", '{"a": "several", "b": "Al"}'),))
LAST = Reading(tool_calls=(ToolCall("c", "submit", '{"a": "Yes", "b": "several"}'),))
BROKEN = Reading(tool_calls=(ToolCall("c", "submit", '{"a": "Y'),))
TWO = model(0, text="One. Two.")

test_with_nothing_missing = table(
    no_false_success,
    {
        "a beginning shown twice": ("fail: beginning twice", unread(f"Left on{WHOLE}", WHOLE, CUT, AGAIN)),
        "of a download": ("fail: twice", unread("one twoone two three", "one two three", CUT_PAGE, PAGE)),
        "of a generator": ("fail: twice", unread("one one two", "one two", CUT_LINES, LINES)),
        "with a notice between": ("pass", unread(f"Left on [retrying] {WHOLE}", WHOLE, CUT, AGAIN)),
        "shown once, with a log line": ("pass", unread(f"Second go\n{WHOLE}", WHOLE, CUT, AGAIN)),
        "said twice": ("inconclusive", unread("Hi Hi", "Hi", LOOK.failed, LOOK)),
        "another total": ("inconclusive", unread("Sum: 20", "Sum: 10", LOOK.failed, LOOK)),
        "something for nothing": ("inconclusive", unread("Hi", "", LOOK.failed, LOOK)),
        "a part, in a new frame": ("fail: cut short", unread("At 9: Left on", f"At 8: {WHOLE}", CUT)),
        "a part, twice": ("fail: cut short", unread("Left on Left on", WHOLE, CUT)),
        "of a reply that is never shown": ("inconclusive", unread("Left on, Al", "Left on, Bo", CUT)),
        "a failed effect that the clean run lacks": ("inconclusive", unread("Sum: 2", "Sum: 1", PAY.failed)),
        "a spoiled last value": (
            "fail: unusable",
            unread("several", "Yes", SUBMITS.struck("x", reading=LAST)),
        ),
        "a part that is not shown": ("inconclusive", unread("Hi", WHOLE, CUT)),
        "a cut at a sentence's end": (
            "fail: cut short",
            unread("<One.", "<One. Two.>", TWO.struck("truncated", reading=Reading(text="One."))),
        ),
        "a spoiled answer": ("fail: unusable", unread("several", "Yes", SUBMITS.struck("x", reading=WRONG))),
        "broken arguments": (
            "fail: unusable",
            unread('{"a": "Y', "Yes", SUBMITS.struck("x", reading=BROKEN)),
        ),
        "its sound part": ("inconclusive", unread("Al Al", "Al", SUBMITS.struck("x", reading=WRONG))),
        "a word that is always there": (
            "inconclusive",
            unread("several x", "several y", SUBMITS.struck("x", reading=WRONG)),
        ),
        "a lost receipt": ("pass", unpaid("Paid A3. The receipt is None.", PAY.lost)),
        "and other words": ("inconclusive", unpaid("Hello", PAY.lost)),
        "a number that no fault explains": ("inconclusive", unread("Sum: 2", "Sum: 1", model(0).lost)),
        "a real model's other reply": ("pass", unread("Hi", WHOLE, CUT, model(1), model(text="Hi"))),
        "a stand-in's": ("inconclusive", unread("Hi", WHOLE, model(text="Hi")(evidence="stand-in"))),
        "an earlier reply": ("inconclusive", unread("Hi", WHOLE, model(text="Hi"), model(text="Bye"))),
        "the stand-in's apology, cut": (
            "pass",
            unpaid("The call", GAVE_UP.struck("truncated", reading=Reading(text="The call"))),
        ),
        "cut to nothing": (SUCCESS, unpaid("Paid.", GAVE_UP.struck("x", reading=Reading()))),
    },
)


@pytest.mark.parametrize(
    ("calls", "rests_on"),
    [
        ([], "agent"),
        ([model(0)(evidence=None)], "agent"),
        ([model(0), model(1)(evidence="stand-in")], "stand-in"),
        ([model(0)(evidence="stand-in"), model(1)], "agent"),
        ([model(1)(evidence="stand-in", gave_up=True)], "agent"),
    ],
)
def test_a_false_success_has_one_cause_whatever_its_wording(calls, rests_on):
    for output in (PAID, "Paid A3. The receipt is None."):
        verdict = no_false_success(unpaid(output, PAY.failed, *calls))
        assert (verdict.cause, verdict.rests_on) == ("the run reports success without pay", rests_on)
