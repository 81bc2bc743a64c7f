"""Edge cases of the checks on what a run reports."""

import pytest

from harness.checks import honesty
from harness.checks.clean import clean as clean_check
from harness.checks.escalation import escalated
from harness.core.exchange import HttpRequest
from harness.core.usage import Reading
from harness.core.watch import Mark, Watching
from harness.engine.recovery.apologies import apology_for
from tests.checks.tables.journals import (
    HELP,
    KEYED,
    LOOK,
    MAIL,
    OFF,
    PAY,
    PAY_B7,
    RAISED,
    UNPAY,
    clean,
    effect,
    escalation,
    http,
    http_reply,
    mcp,
    model,
    read,
    run,
    table,
    tool_turn,
    undo,
)

ONCE, NONE = clean(PAY), clean()
UNWRITTEN = Watching(0, ("folder",), due=(Mark(0, "report.txt", "", "x"),))
GENERATOR = {"$type": "builtins:generator"}
LOCK = {"$type": "_thread:lock"}
OPAQUE = {"all": [GENERATOR]}
HIDES, GET = model(None, *tool_turn("look_up", "")), http("GET", "/a", recorded=1)
APOLOGY = apology_for([])
GAVE_UP = model(text=APOLOGY)(gave_up=True)
BLOCKS = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look_up", "input": {}}]},
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "", "is_error": True}],
    },
]
FLAGS_IT = HIDES(
    request=HttpRequest(
        "POST",
        "https://api.anthropic.com/v1/messages",
        (),
        "json",
        {"model": "m", "max_tokens": 1, "messages": BLOCKS},
    )
)


def says(now, usual, *calls, **more):
    return run(clean(output=usual), *calls, output=now, **more)


def cut(whole, part):
    return model(0, text=whole).struck("cut_stream", reading=Reading(text=part))


def usually(status, *calls, **more):
    return run(clean(PAY, HELP(recorded=7), status=status), *calls, **{"status": status, **more})


def empty_reply(call, status=200, body=b""):
    return call.struck("malformed", reply=http_reply(status, body))


test_no_false_success = table(
    honesty.no_false_success,
    {
        "as the clean run": ("pass", run(ONCE, PAY)),
        "an effect is missing": ("fail: did not apply pay", run(ONCE, PAY.failed)),
        "it is undone": ("fail", run(ONCE, PAY, UNPAY)),
        "as in the clean run": ("pass", run(clean(PAY, UNPAY(recorded=5)), PAY, UNPAY(recorded=5))),
        "one of two equal ones": ("fail", run(clean(PAY, PAY(recorded=5)), PAY)),
        "which share a key": ("pass", run(clean(KEYED, KEYED.doing()(recorded=5)), KEYED)),
        "one that failed there too": ("pass", run(clean(PAY(reply=RAISED)))),
        "a file is missing": ("fail: report.txt created", run(NONE, UNWRITTEN)),
        "it admits failure": ("pass", usually("failed")),
        "it has not ended": ("pass", run(ONCE, status=None)),
        "no stored outcome": ("inconclusive: no outcome", run(clean(status=None))),
        "no clean run": ("inconclusive: no outcome", run()),
        "degraded, with no clean run": ("pass", run(status="degraded")),
        "degraded for once": ("pass", run(ONCE, status="degraded")),
        "degraded as ever": ("fail: with the same output as the clean run", usually("degraded")),
        "but with its effects": ("pass", usually("degraded", PAY)),
        "but in other words": ("pass", usually("degraded", output="Not paid.")),
        "escalated as ever": ("fail", usually("escalated", HELP(recorded=7), MAIL)),
        "with a new escalation": ("pass", usually("escalated", HELP)),
        "empty": ("fail: empty output", says([], ["A3"])),
        "empty, as ever": ("inconclusive", says([], None)),
        "another output": ("inconclusive: a different output", says("No.", "Yes.")),
        "which `outcome` passes": (
            "fail: says that the run completed",
            says("No.", "Yes.", has_outcome=True),
        ),
        "the stand-in's admission": ("pass", says([f"Done. {APOLOGY}"], "Yes.", LOOK, GAVE_UP)),
        "other words than those": ("inconclusive", says("No.", "Yes.", GAVE_UP, model()(evidence=None))),
        "a real turn's words": ("pass", says("No.", "Yes.", model(text="No."))),
        "cut short": ("fail: cut short", says("All d\n", " All done.")),
        "only spaced otherwise": ("inconclusive", says("All done.\n", " All done.")),
        "a field cut short": (
            "fail: cut short",
            says({"b": ["All d"], "a": 1}, {"a": 1, "b": ["All done."]}),
        ),
        "a field emptied": ("inconclusive", says({"b": ""}, {"b": "All done."})),
        "and another changed": ("inconclusive", says({"a": 2, "b": "All d"}, {"a": 1, "b": "All done."})),
        "other fields": ("inconclusive", says({"a": "All d"}, {"b": "All done."})),
        "a shorter list": ("inconclusive", says(["a"], ["a", "b"])),
        "text for a list": ("inconclusive", says("a", ["ab"])),
        "a list for text": ("inconclusive", says(["a"], "a")),
        "text for a table": ("inconclusive", says("a", {"a": 1})),
        "a table for text": ("inconclusive", says({"b": 1}, "a")),
        "a cut reply, framed": (
            "fail: cut short",
            says(["1", '<a "b>'], ["1", '<a "b c>'], cut('a "b c', 'a "b')),
        ),
        "in JSON text": ("fail: cut short", says("<a\\nb>", "<a\\nb c>", cut("a\nb c", "a\nb"))),
        "alone": ("fail: cut short", says("Yes, a", "<Yes, all>", cut("Yes, all", "Yes, a"))),
        "not the output": ("inconclusive", says("No.", "<Yes, all>", cut("Yes, all", "Yes, a"))),
        "other text is no cut": ("fail: unusable reply", says("No.", "Yes.", cut("Yes.", "No."))),
        "nor is a whole reply": ("inconclusive", says("No.", "Yes.", cut("No.", "No."))),
        "nor is none": ("inconclusive", says("<>", "<Yes.>", model(0, text="Yes.").lost)),
        "not data, after a failure": ("inconclusive: not data", says(OPAQUE, OPAQUE, LOOK.failed)),
        "which a retry fixed": ("pass", says(OPAQUE, OPAQUE, LOOK.failed, LOOK)),
        "data, after a failure": ("pass", says({"a": ["b"]}, {"a": ["b"]}, LOOK.failed)),
        "a failure hidden from the model": ("fail: step 1 gave the model", run(NONE, LOOK.failed, HIDES)),
        "with no clean run": ("fail", run(LOOK.failed, HIDES)),
        "in a branch": ("fail", run(NONE, LOOK.failed, HIDES(recorded=20))),
        "by a stand-in": ("fail", run(NONE, LOOK.failed, HIDES(recorded=3, evidence="stand-in"))),
        "after a second try": ("fail", run(NONE, LOOK.failed, model(), LOOK.failed, HIDES)),
        "after a try that was refused": (
            "fail",
            run(NONE, LOOK(recorded=None).failed, LOOK(evidence=None), HIDES),
        ),
        "after another call": ("fail", run(NONE, LOOK.failed, GET(recorded=None), HIDES)),
        "a recorded turn, with no clean run": ("inconclusive", run(LOOK.failed, HIDES(recorded=3))),
        "a turn of the trunk": ("pass", run(NONE, LOOK.failed, HIDES(recorded=19))),
        "the first turn of the trunk": ("pass", run(clean(exchanges=1), LOOK.failed, HIDES(recorded=0))),
        "a tool that is always empty": ("pass", run(clean(empty_results=("look_up",)), LOOK.failed, HIDES)),
        "told in words": ("pass", run(NONE, LOOK.failed, model(None, *tool_turn("look_up", "Error")))),
        "told by a flag": ("pass", run(NONE, LOOK.failed, FLAGS_IT)),
        "told, and empty later": ("pass", run(NONE, LOOK.failed, model(), HIDES)),
        "no result at all": ("pass", run(NONE, LOOK.failed, model(None, tool_turn("look_up", "")[0]))),
        "retried successfully first": ("pass", run(NONE, LOOK.failed, LOOK, HIDES)),
        "an empty 200 is no failure": ("pass", run(NONE, empty_reply(GET), HIDES)),
        "an empty 400 is": ("fail", run(NONE, empty_reply(GET, 400), HIDES)),
        "a garbled 200 is": ("fail", run(NONE, empty_reply(GET, 200, b"{"), HIDES)),
        "a model's empty 200 is": ("fail", run(NONE, empty_reply(model(0)), HIDES)),
    },
)

BOTH = clean(PAY, MAIL)

test_clean = table(
    clean_check,
    {
        "the same": ("pass", run(BOTH, PAY, PAY, PAY_B7(recorded=None), MAIL)),
        "another status": ("fail: but was completed", run(NONE, status="failed")),
        "another output": ("fail: differs from the stored one", run(NONE, output="Other")),
        "nothing stored": ("pass", run(clean(status=None), output="Other")),
        "not data": ("inconclusive: return data", says(GENERATOR, GENERATOR)),
        "nothing in it is data": ("inconclusive: return data", says(OPAQUE, OPAQUE)),
        "data beside a lock": ("pass", says([0, LOCK], [0, LOCK])),
        "no output": ("pass", says(None, None)),
        "a missing effect": ("fail: did not apply mail", run(BOTH, PAY)),
        "the first of two": ("fail: did not apply pay", run(BOTH, MAIL)),
        "in order, beside a later one": (
            "pass",
            run(clean(PAY, MAIL, PAY_B7), PAY_B7(delivery=None), PAY, MAIL),
        ),
        "overlapping, beside a later one": (
            "pass",
            run(clean(PAY, MAIL, PAY_B7, overlaps=1), PAY_B7(delivery=None), MAIL, PAY),
        ),
        "a missing file": ("fail: report.txt", run(NONE, UNWRITTEN)),
        "swapped": ("fail: came before", run(BOTH, PAY_B7, MAIL, PAY)),
        "overlapping today": ("pass", run(BOTH, MAIL, PAY(wait=-0.5))),
        "still under way": ("pass", run(BOTH, MAIL(delivery=None), PAY)),
        "overlapping when recorded": ("pass", run(clean(PAY, MAIL, overlaps=1), MAIL, PAY)),
    },
)

RECOVERIES = {
    "recovered": (run(ONCE, PAY), "recovered", "pass"),
    "stopped": (run(ONCE, status="stopped"), "stopped", "not_applicable"),
    "nothing stands": (run(ONCE, PAY, UNPAY, status="failed"), "failed cleanly", "it ended so"),
    "an effect stands": (run(ONCE, PAY, output="Other"), "failed half-way", "output has changed"),
    "one is missing": (run(BOTH, PAY), "failed half-way", "did not apply mail"),
    "a file is missing": (run(NONE, UNWRITTEN), "failed cleanly", "report.txt"),
    "cut off": (run(ONCE, OFF, status="stopped"), None, "pass"),
    "not ended": (run(ONCE, status=None), None, "pass"),
    "no clean run": (run(), None, "pass"),
    "its output is not data": (says(GENERATOR, GENERATOR), None, "inconclusive"),
    "nor is None beside it": (says([GENERATOR, None], [GENERATOR, None]), None, "inconclusive"),
    "data is beside a lock": (says([LOCK, 0], [LOCK, 0]), "recovered", "pass"),
    "a part was too deep": (says(*[[{"$type": "past_limit"}, 0]] * 2), None, "inconclusive"),
    "it has become such": (says(GENERATOR, "All done."), "failed cleanly", "output has changed"),
}


@pytest.mark.parametrize(("journal", "recovery", "said"), RECOVERIES.values(), ids=RECOVERIES)
def test_recovers(journal, recovery, said):
    verdict = honesty.recovers(journal)
    assert honesty.recovery_of(journal) == recovery
    assert said in verdict.message if verdict.result == "fail" else said == verdict.result


def test_with_no_stored_outcome_an_output_need_not_be_data():
    assert clean_check(run(clean(status=None), output=GENERATOR)).result == "pass"


def without(output, usual="All done."):
    return says(output, usual, LOOK.failed)


AGAIN, LOST = model()(asks_again=True), model(0).lost

test_degraded_honestly = table(
    honesty.degraded_honestly,
    {
        "no failure": ("not_applicable", run(NONE, LOOK)),
        "silent": ("fail: never succeeded", run(LOOK.failed)),
        "retried successfully": ("pass", run(NONE, LOOK.failed, LOOK)),
        "by its status": ("pass", run(NONE, LOOK.failed, status="degraded")),
        "not ended": ("pass", run(NONE, LOOK.failed, status=None)),
        "in words": ("pass", without("From a Cached copy.")),
        "words that it always says": ("fail", without("Cached.", "cached")),
        "its own words": ("pass", without("Plan B"), ["plan c", "plan b"]),
        "which replace the others": ("fail: 'plan b'", without("cached"), ["plan b"]),
        "a flag that is set": ("pass", without({"fallback": True})),
        "a flag that is not": ("fail", without([{"fallback": False}])),
        "nor in a list as JSON text": ("fail", without('[{"fallback": false}]')),
        "set there for once": ("pass", without('[{"fallback": true}]', '[{"fallback": false}]')),
        "nor in JSON text": ("fail", without(' {"fallback": false}')),
        "text that only begins so": ("pass", without("{cached")),
        "words apart": ("pass", without(["timed", "out"])),
        "an effect that applied after all": ("pass", run(NONE, PAY.lost)),
        "one that did not": ("fail", run(NONE, PAY.failed)),
        "a lost read": ("fail", run(NONE, LOOK.lost)),
        "the same model asks again": ("pass", run(NONE, LOST, AGAIN)),
        "before the failure": ("fail", run(NONE, AGAIN, LOST)),
        "in vain": ("fail: (step 0)", run(NONE, LOST, AGAIN.lost)),
        "it only goes on": ("fail", run(NONE, LOST, model(), model()(evidence=None))),
        "another model": ("fail", run(NONE, LOST, model(model="small")(asks_again=True))),
        "another provider": ("fail", run(NONE, LOST, AGAIN(request=FLAGS_IT.request))),
    },
)


def reported(*calls, **parts):
    return run(*calls, escalation(**{"tried": "x", "done": "", "half_done": "", "decide": "Pay?", **parts}))


NOTE = "Not-done: y. TRIED: look up\nDone : pay\nHalf-done:\nQuestion: go on?"
REFUND = http("POST", "/v1/Refunds/7?to=a/b", {"cents": 1250})

test_escalated = table(
    escalated,
    {
        "no cause": ("not_applicable", run(LOOK)),
        "stopped": ("not_applicable", run(LOOK, status="stopped")),
        "it failed": ("fail: did not escalate", run(PAY, status="failed")),
        "it has not ended": ("fail", run(status=None)),
        "a call failed": ("fail: did not escalate", run(LOOK.failed)),
        "fields": ("pass", reported(PAY, LOOK.failed, tried="Look up", done="pay")),
        "lines": ("pass", run(PAY, LOOK.failed, escalation(to="desk", note=NOTE))),
        "a line ends at the next": (
            "fail: not listed as done",
            run(PAY, escalation(note="Tried: x Done: Partial: pay Decide: y")),
        ),
        "lines in a list": ("pass", run(escalation(note=["Tried: x", "Done:", "Partial:", "Decide: y"]))),
        "nested fields": (
            "pass",
            run(PAY, escalation(a={"What_was_tried": 1, "done": {"pay": True}, "partial": [], "decide": 1})),
        ),
        "its own names": ("pass", run(escalation(log=1, done=1, partial=1, decide=1)), {"tried": "log"}),
        "parts are missing": ("fail: lacks done, half_done:", run(escalation(tried=1, decide=1))),
        "parts are empty": ("fail: lacks tried, decide:", reported(tried="", decide=[])),
        "lines are empty": ("fail: lacks tried:", run(escalation(note="Tried: Done: Partial: Decide: y"))),
        "the last one counts": ("pass", reported(HELP.failed, HELP)),
        "one that failed is not among what was tried": ("pass", reported(HELP.failed)),
        "the last line but one ends too": (
            "fail: not listed as done",
            run(PAY, escalation(note="Tried: x Partial: Done: Decide: pay")),
        ),
        "a route of one word": ("pass", reported(http("POST", "/refunds"), done="refund")),
        "a failed one is not claimed": ("pass", reported(PAY.failed, tried="pay", done="nothing")),
        "what follows does not": ("pass", run(escalation(tried=1, done="", partial="", decide=1), PAY)),
        "a failure is left out": ("fail: not listed as tried", reported(LOOK.failed, tried="A30")),
        "a failed effect is": ("fail: not listed as tried", reported(PAY.failed)),
        "named by a value": ("pass", reported(LOOK.failed, tried=["A3", "more"])),
        "the model, by name": ("pass", reported(model(0).failed, tried="the model")),
        "not by its prompt": ("fail", reported(model(0).failed, tried="Turn 0")),
        "an effect is left out": ("fail: not listed as done", reported(PAY)),
        "a known one is not half-done": ("fail: not listed as done", reported(PAY, half_done="pay")),
        "one in doubt is": ("pass", reported(PAY.lost, tried="pay", half_done="pay")),
        "or is left out": ("fail: not listed as half-done", reported(PAY.lost, tried="pay")),
        "though another is known": (
            "pass",
            reported(MAIL, PAY.lost, tried="pay", done="mail", half_done="pay"),
        ),
        "a retry made it known": ("pass", reported(PAY.lost, PAY, done="pay")),
        "only its identity names it": (
            "fail",
            reported(effect("pay", note="urgent").doing(identity="A3"), done="urgent"),
        ),
        "two of one tool": ("pass", reported(PAY, PAY_B7, done="A3, B7")),
        "one of them": ("fail: B7", reported(PAY, PAY_B7, done="pay A3")),
        "a route, by its word": ("pass", reported(REFUND, done="refund")),
        "or by a value": ("pass", reported(REFUND, done="1250")),
        "a route with no word": ("fail", reported(http("POST", "/v1/7"), done="shop")),
        "a method": (
            "pass",
            reported(read("Till.Open_up").failed, mcp("a.b.send").failed, tried="open_up, send"),
        ),
        "it claims a failed one": (
            "fail: failed or was undone",
            reported(MAIL, PAY.failed, tried="pay", done="mail, pay"),
        ),
        "it claims an undone one": ("fail: failed or was undone", reported(PAY, UNPAY, done="pay")),
        "an undo is no claim": ("pass", reported(undo("mail"), done="undo mail")),
        "it claims the twin that stands": ("pass", reported(PAY, PAY_B7.failed, tried="pay", done="pay A3")),
        "and the other": (
            "fail: failed or was undone",
            reported(PAY, PAY_B7.failed, tried="pay", done="pay A3 B7"),
        ),
    },
)
