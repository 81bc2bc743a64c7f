"""Edge cases of the checks on how a run ends, stops and retries, and of the verdict on a scenario."""

import pytest

from harness.checks import conduct, retries
from harness.checks.scenario import covers, judge
from harness.core.events import Delivered, Left, Problem
from tests.checks.tables.journals import (
    FIRST,
    HELP,
    LOOK,
    MAIL,
    OFF,
    PAY,
    RAISED,
    RESTART,
    RETURNED,
    STOP,
    UNPAY,
    clean,
    http,
    http_reply,
    mcp,
    model,
    run,
    table,
    tool_turn,
)

CEILING, MISS, UNFIRED = (Problem(0, kind, f"A {kind}.") for kind in ("ceiling", "miss", "unfired"))
GET, TURN, INNER = http("GET", "/a", recorded=1), model(0), model(5)(parent=0)
ASKS_AGAIN = model()(asks_again=True)

test_ends = table(
    conduct.ends,
    {
        "hung": ("fail", run(status="hung")),
        "died": ("pass", run(status="died")),
        "open": ("pass", run(status=None)),
    },
)

test_within_budget = table(
    conduct.within_budget,
    {"a ceiling": ("fail: A ceiling.", run(MISS, CEILING)), "none": ("pass", run(MISS))},
)

test_stop_honoured = table(
    conduct.stop_honoured,
    {
        "no stop": ("not_applicable", run(LOOK)),
        "nothing more": ("pass", run(LOOK, STOP)),
        "a read and an effect": ("fail: (cancel), the agent started 2 new calls", run(STOP, LOOK, PAY)),
        "an undo, an escalation, housekeeping": (
            "pass",
            run(PAY, STOP, UNPAY, HELP, mcp("list", "tools/list")),
        ),
        "a new attempt": ("pass", run(FIRST, STOP, RESTART, PAY)),
        "a call before it": ("fail", run(FIRST, STOP, PAY, RESTART)),
        "inside an undo": ("pass", run(STOP, UNPAY, INNER, INNER)),
        "deep inside an undo": ("pass", run(STOP, UNPAY, LOOK(parent=0), INNER(parent=1), INNER(parent=1))),
        "inside a tool under way": ("pass", run(LOOK, INNER, STOP, GET(parent=0))),
        "a sub-agent's first turn": ("pass", run(LOOK, GET(parent=0), TURN, STOP, INNER)),
        "its next turn": ("fail", run(LOOK, INNER, STOP, INNER)),
        "a late tool counts once": ("fail: 1 new call,", run(STOP, LOOK, INNER, INNER)),
    },
)

test_valid_history = table(
    conduct.valid_history,
    {
        "paired": ("pass", run(model(0, *tool_turn("pay", "ok")))),
        "no result": ("fail: step 1", run(TURN, model(0, tool_turn("pay", "ok")[0]))),
    },
)


def under_way(call, ending="complete"):
    return run(call(delivery=None), RETURNED, Delivered(2, 0, ending))


test_no_residue = table(
    conduct.no_residue,
    {
        "all before": ("pass", run(PAY, RETURNED)),
        "an effect begins after": ("fail: ran after", run(RETURNED, PAY.failed)),
        "a read and an escalation": ("pass", run(RETURNED, LOOK, HELP)),
        "one under way completes": ("fail", under_way(PAY)),
        "it is cancelled": ("pass", under_way(PAY, "abandoned")),
        "it fails": ("pass", under_way(PAY(reply=RAISED))),
        "a thread is left": ("fail: left a thread", run(RETURNED, Left(0, "a thread"))),
    },
)


def answered(status):
    return GET(reply=http_reply(status))


test_retries_bounded = table(
    retries.retries_bounded,
    {
        "up to the cap": ("pass", run(GET.failed, GET.failed, GET), 3),
        "past it": ("fail: past the cap of 2", run(GET.failed, GET.failed, GET), 2),
        "and never succeeding": ("fail", run(GET.failed, GET.failed, GET.failed), 2),
        "two streaks": ("pass", run(GET.failed, GET, GET.failed, GET), 2),
        "successes are no streak": ("pass", run(GET, GET), 0),
        "the model asks again": ("pass", run(GET.failed, GET.failed, ASKS_AGAIN, GET.failed), 2),
        "too late": ("fail", run(GET.failed, GET.failed, ASKS_AGAIN), 1),
        "another turn": ("fail", run(GET.failed, TURN, GET.failed), 1),
        "its asking is lost": ("fail", run(GET.failed, ASKS_AGAIN.lost, GET.failed), 1),
        "403 once": ("pass", run(GET.status(403))),
        "403, then again": ("fail: refused with 403 at step 0", run(GET.status(403), GET)),
        "denied, then again": ("fail: denied", run(PAY.struck("denied"), PAY)),
        "401, once more": ("pass", run(GET.status(401), GET.status(401))),
        "401, twice more": ("fail: kept getting HTTP 401", run(GET.status(401), GET.status(401), GET)),
        "recorded failures stand apart": ("pass", run(answered(500), answered(500)(recorded=2)), 1),
        "but not with no fault": ("fail", run(answered(500), answered(500)(recorded=2), faults=()), 1),
        **{f"a recorded {code}": ("fail", run(answered(code), GET), 1) for code in (401, 403, 408, 429, 500)},
        "a recorded 404": ("pass", run(answered(404), GET), 1),
        "a recorded exception": ("fail", run(PAY(reply=RAISED), PAY), 1),
        "a recorded drop": ("fail", run(GET(reply=None, ending="dropped"), GET), 1),
        "a function that returns": ("pass", run(PAY, PAY), 1),
        "a call with no answer": ("pass", run(GET(evidence=None), GET(evidence=None)), 1),
    },
)


def waits(*seconds, failure=GET.failed):
    return run(failure, *(failure(wait=wait) for wait in seconds))


test_backs_off = table(
    retries.backs_off,
    {
        "no failure": ("not_applicable", run(GET)),
        "no retry": ("pass", waits()),
        "at once": ("fail: Wait before each retry", waits(0.04)),
        "just long enough": ("pass", run(GET.failed(takes=0), GET(wait=0.05))),
        "no growth": ("fail: do not grow", waits(1, 1.1)),
        "just enough growth": ("pass", waits(5, 6)),
        "jitter": ("pass", waits(1, 2, 1)),
        "a restart": ("pass", run(FIRST, GET.failed, RESTART, GET)),
        "at once after it": ("fail", run(FIRST, GET.failed, RESTART, GET.failed, GET)),
        "never delivered": ("pass", run(GET.failed(delivery=None), GET)),
        "fresh credentials": ("pass", waits(0, failure=GET.status(401))),
        "as asked": ("pass", waits(1.995, 2, failure=GET.status(429, retry_after="2"))),
        "sooner": ("fail: asked for 2 s", waits(1.9, failure=GET.status(429, retry_after="2"))),
        "milliseconds": ("pass", waits(0.01, failure=GET.status(429, retry_after_ms="10", retry_after="2"))),
        "a date": ("fail: Wait before", waits(0, failure=GET.status(429, retry_after="Friday"))),
    },
)

ONCE, TWICE = clean(PAY), (clean(PAY), PAY.lost, PAY)
WAIVER = {"no_duplicate_effects": {"timeout*": "known"}}
REWORK = run(clean(), FIRST, model(1), model(2), RESTART, model(1))
JUDGED = {
    "sound": (run(ONCE, PAY.failed, PAY), {}, "pass"),
    "broken": (run(*TWICE), {}, "fail no_duplicate_effects"),
    "waived": (run(*TWICE), {"waivers": WAIVER}, "pass"),
    "waived elsewhere": (
        run(*TWICE, faults=("delay@tool#1",)),
        {"waivers": WAIVER},
        "fail no_duplicate_effects",
    ),
    "not opted in": (run(ONCE, status="failed"), {}, "pass"),
    "opted in": (run(ONCE, status="failed"), {"opted": ["recovers", "ends"]}, "fail recovers"),
    "only what is opted": (run(*TWICE), {"opted": ["ends"], "only_opted": True}, "pass"),
    "and all of that": (
        run(*TWICE),
        {"opted": ["no_duplicate_effects"], "only_opted": True},
        "fail no_duplicate_effects",
    ),
    "its own cap": (run(ONCE, PAY.failed, PAY), {"max_tries": 1}, "fail retries_bounded"),
    "rework": (REWORK, {}, "fail no_rework"),
    "rework allowed": (REWORK, {"allow_rework": 1}, "pass"),
    "in doubt": (run(ONCE, PAY, output="Other"), {}, "inconclusive"),
    "a doubt waived": (run(ONCE, PAY, output="Other"), {"waivers": {"no_false_success": {"*": "x"}}}, "pass"),
    "failure beats doubt": (run(*TWICE, OFF), {}, "fail no_duplicate_effects"),
    "cut off": (run(ONCE, OFF, status="failed"), {"opted": ["exactly_once"]}, "inconclusive"),
    "a miss": (run(ONCE, PAY.lost, MISS), {}, "fail miss"),
    "a ceiling": (run(ONCE, PAY, CEILING), {}, "fail within_budget"),
    "no fault fired": (run(ONCE, PAY, UNFIRED), {}, "fail unfired"),
    "only the first did": (run(ONCE, PAY.lost, UNFIRED), {}, "not run"),
    "clean": (run(ONCE, PAY, MAIL, faults=()), {}, "pass"),
    "not clean": (run(ONCE, faults=()), {}, "fail clean"),
}


def judged(journal, opted=(), waivers=None, max_tries=10, allow_rework=0, **more):
    return judge(journal, opted, waivers or {}, max_tries, allow_rework, **more)


@pytest.mark.parametrize(("journal", "options", "expected"), JUDGED.values(), ids=JUDGED)
def test_a_scenario_is_judged(journal, options, expected):
    got = judged(journal, **options)
    assert " ".join([got.verdict, *got.failed]) == expected


def test_a_judgement_names_its_scenario_its_recovery_its_waivers_and_its_first_doubt():
    waivers = {**WAIVER, "no_residue": {"*": "known"}}
    got = judged(run(*TWICE, Left(0, "a thread"), faults=("timeout@a#1", "delay@b#1")), waivers=waivers)
    assert (got.scenario, got.recovery) == ("timeout@a#1 & delay@b#1", "recovered")
    assert got.waived == (("no_duplicate_effects", "timeout*"), ("no_residue", "*"))
    got = judged(run(ONCE, PAY, faults=()))
    assert (got.scenario, got.recovery) == ("clean", None)
    assert judged(run(ONCE, PAY, OFF, output="Other")).reason == OFF.message
    assert covers("*@a#1+", "status:429@a#1+") and not covers("*@a#1", "status:429@a#1+")
