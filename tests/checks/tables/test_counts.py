"""Edge cases of the checks that count money, tokens and calls."""

from decimal import Decimal

import pytest

from harness import UsageError
from harness.checks import budget, called, rates, regression
from harness.core.events import UnreadTraffic
from harness.core.mcp import McpReply
from harness.core.usage import Reading, Stored, ToolCall, Usage
from tests.checks.tables.journals import LOOK, PAY, PAY_B7, http, http_reply, mcp, model, read, run, table

GET, POST, TURN = http("GET", "/a"), http("POST", "/generate"), model(0)
CENT = Decimal("0.01")


def used(read, written, **more):
    return TURN(reading=Reading(Usage("m", read, written), **more), cost=CENT)


test_spend_under = table(
    budget.spend_under,
    {
        "under": ("pass", run(used(1, 1)), CENT * 2),
        "at the limit": ("fail: cost $0.02", run(used(1, 1), used(1, 1)), CENT * 2),
        "the most expensive": ("fail: was step 1, at $0.02", run(used(1, 1), TURN(cost=CENT * 2)), CENT),
        "unread traffic": ("fail: model.example", run(TURN, UnreadTraffic(0, "model.example")), CENT),
        "unknown": ("fail: step 1", run(used(1, 1), used(1, 1)(cost=None)), CENT),
        "no model is known": ("fail: /generate", run(GET, POST, faults=()), CENT),
        "one is": ("pass", run(POST, TURN, faults=()), CENT),
        "a fault came first": ("pass", run(POST), CENT),
        "no POST": ("pass", run(GET, faults=()), CENT),
    },
)

FETCHED = used(3, 4, stored=Stored("r", fetched=True))

test_tokens_under = table(
    budget.tokens_under,
    {
        "under": ("pass", run(used(3, 4)), 8),
        "at the limit": ("fail: (4 in, 6 out)", run(used(3, 4, sub_calls=(Usage("m", 1, 2),))), 10),
        "two calls": ("fail: (4 in, 6 out)", run(used(3, 4), used(1, 2)), 10),
        "no price is needed": ("pass", run(used(3, 4)(cost=None)), 8),
        "a call in an unknown format": ("fail: Cannot check that", run(TURN, POST(cost=None)), 99),
        "no input count": ("fail: Cannot check that", run(used(None, 4)), 99),
        "no output count": ("fail: Cannot check that", run(used(3, None)), 99),
        "no model is known": ("fail: Cannot check that", run(POST, faults=()), 99),
        "turned away": ("pass", run(used(3, 4).status(429), TURN(evidence=None), TURN(reading=None)), 1),
        "estimated": ("fail", run(used(3, 4).status(429)(estimated=True)), 7),
        "fetched twice": ("pass", run(FETCHED, FETCHED), 8),
    },
)

NESTED = run(LOOK, GET(parent=0), TURN(parent=0), mcp("list", "tools/list"))
SEND = mcp("send")
ASKS_FIRST = SEND(reply=McpReply({"resultType": "input_required"}))
MOVED = [SEND(reply=http_reply(307)), SEND(reply=http_reply(308))]

test_calls_under = table(
    budget.calls_under,
    {
        "all": ("fail: 2 calls (1 to the model, 1 to tools)", NESTED, 2, None),
        "under": ("pass", NESTED, 3, None),
        "tools": ("fail: 1 call to tool", NESTED, 1, "tool"),
        "by its own route": ("fail: 1 call to GET", NESTED, 1, "GET /a"),
        "an MCP call that is repeated": ("fail: 1 call", run(ASKS_FIRST, *MOVED, SEND), 1, None),
        "a redirect is a call": ("fail: 2 calls", run(GET(reply=http_reply(307)), GET), 2, None),
    },
)


def replayed(began, duration=0, **more):
    return GET(recorded_at=began, duration=duration, **{"takes": 0, **more})


SLOW = replayed(0, 10)
GAPS = {
    "live calls": (run(GET(takes=0), GET(wait=7, evidence="live", recorded_at=0)), 7),
    "a reply takes its recorded time": (run(SLOW, replayed(10)), 10),
    "the cassette's times are rounded": (run(replayed(0, 10.001), replayed(10)), 10),
    "a pause is kept": (run(SLOW, replayed(13, wait=3)), 13),
    "a pause is taken out": (run(SLOW, replayed(13)), 10),
    "a pause is added": (run(SLOW, replayed(10, wait=3)), 10),
    "a delayed reply counts once": (run(SLOW(wait=2, takes=4, recorded_at=2), replayed(20)), 10),
    "one that never came": (run(SLOW(delivery=None), replayed(20)), 10),
    "one later than recorded": (run(SLOW(takes=12), replayed(20)), 12),
    "one that nearly did not": (run(SLOW, replayed(9.5, wait=1)), 1),
    "late in a recording": (run(replayed(100, 10), replayed(101, request=POST.request), replayed(120)), 10),
    "a call that overlapped": (run(SLOW, replayed(5, wait=1)), 1),
    "one made up after a slow reply": (run(SLOW, replayed(10, request=POST.request), GET(wait=2)), 12),
    "one with no answer": (run(SLOW, replayed(10, request=POST.request), GET(evidence=None)), 10),
    "two slow replies": (run(SLOW, replayed(10, 5, request=POST.request), replayed(20)), 15),
    "a slow reply is outlasted": (run(SLOW, replayed(1, request=POST.request), replayed(20)), 10),
    "inside a skipped tool": (run(LOOK(takes=0), replayed(0, parent=0), replayed(6, parent=0)), 6),
    "inside a live one": (
        run(LOOK(takes=0, evidence="live"), replayed(0, parent=0), replayed(6, parent=0, wait=2)),
        2,
    ),
}


@pytest.mark.parametrize(("journal", "gap"), GAPS.values(), ids=GAPS)
def test_rate_under_takes_two_calls_to_be_so_far_apart(journal, gap):
    assert budget.rate_under(journal, 2, gap, "GET *").result == "pass"
    assert budget.rate_under(journal, 2, gap + 0.1, "GET *").result == "fail"


def test_rate_under_names_the_first_of_the_busiest_stretches():
    journal = run(GET, GET(wait=9), GET, GET(wait=9), GET)
    assert "2 calls within 5 s from step 1" in budget.rate_under(journal, 2, 5, None).message
    assert budget.rate_under(run(), 1, 5, None).result == "pass"


def calls(journal, target, times=None, arguments=None, before=None):
    return called.called(journal, target, times, arguments, before)


def asks(name, arguments):
    return TURN(reading=Reading(tool_calls=(ToolCall("c1", name, arguments),)))


ORDERS, A3 = run(LOOK, PAY, PAY_B7), {"order": "A3"}
LISTS = mcp("tools/list", "tools/list")(reply=McpReply({"tools": [{"name": "send"}]}))
OFFERS = model(0, tools=[{"type": "function", "function": {"name": "wipe"}}])

test_called = table(
    calls,
    {
        "not at all": ("fail: The run called: look_up, pay", ORDERS, "model"),
        "not so": ("fail: only with", ORDERS, "pay", None, {"order": "C1"}),
        "no times so": ("pass", ORDERS, "pay", 0, {"order": "C1"}, "look_up"),
        "no times, but called": ("fail: 2 times, not 0", ORDERS, "pay", 0),
        "too few": ("fail: 2 times, not 3", ORDERS, "pay", 3),
        "before itself": ("fail: did not come before", ORDERS, "look_up", None, None, "look_up"),
        "of a name that is unknown": ("fail: never called", ORDERS, "wipe"),
        "declared, so asking is not calling": (
            "fail",
            run(asks("pay", "{}"), functions=("shop:pay",)),
            "pay",
        ),
        "asked for in broken JSON": (
            "fail: only with",
            run(TURN(reading=None), asks("pay", "{")),
            "pay",
            None,
            A3,
        ),
    },
)

test_never_called = table(
    called.never_called,
    {
        "no tool": ("pass", run(TURN), "tool", None),
        "no model": ("pass", run(LOOK), "model", None),
        "a tool that a server lists": ("pass", run(LISTS), "send", None),
        "a method that the run itself uses": ("pass", run(http("POSTS", "/a b")), "POSTS /b", None),
        "another is asked for": ("pass", run(OFFERS, asks("pay", "{}")), "wipe", None),
        "no MCP tool": ("pass", run(TURN(evidence=None)), "mcp:send", None),
        "offered, and not asked for": ("pass", run(OFFERS), "wipe", None),
        "a query": ("fail", run(http("GET", "/a?order=A3&next=/b?c")), "GET /a", A3),
        "a query beside a list": ("fail", run(http("POST", "/a?order=A3", [1])), "POST /a", A3),
        "a list": ("fail: with [1]", run(http("POST", "/a", [1])), "POST /a", None),
        "a list has no fields": ("pass", run(http("POST", "/a", ["order"])), "POST /a", A3),
        "the first of two in a query": ("fail", run(http("GET", "/a?order=A3&order=B7")), "GET /a", A3),
        "neither of them": ("pass", run(http("GET", "/a?order=A4&order=B7")), "GET /a", A3),
        "one of two in a form": (
            "fail",
            run(http("POST", "/a", {"n": ["1", "2"]}, "form")),
            "POST /a",
            {"n": 1},
        ),
        "both": ("fail", run(http("POST", "/a", {"n": ["1", "2"]}, "form")), "POST /a", {"n": ["1", "2"]}),
        "in JSON, text is no number": ("pass", run(http("POST", "/a", {"n": "1.0"})), "POST /a", {"n": 1}),
        "and a list is no item": ("pass", run(read("pay", order=["A3"])), "pay", A3),
    },
)


def test_a_name_that_is_not_among_those_offered_is_refused():
    with pytest.raises(UsageError, match="neither declared nor offered"):
        called.never_called(run(OFFERS), "wpie", None)


@pytest.mark.parametrize(
    ("passed", "trials", "low", "high"),
    [(0, 0, 0, 1), (0, 10, 0, 0.2775), (10, 10, 0.7225, 1), (8, 10, 0.4902, 0.9433)],
)
def test_wilsons_interval(passed, trials, low, high):
    got = rates.interval(passed, trials)
    assert got == pytest.approx((low, high), abs=1e-4)
    assert (got[0] == 0, got[1] == 1) == (passed == 0, passed == trials)


def test_no_pass_at_all_leaves_the_low_end_at_exactly_0():
    assert {rates.interval(0, trials)[0] for trials in range(50)} == {0}


def test_the_chance_that_k_trials_all_pass():
    assert rates.pass_hat(3, 4, 2) == 0.5


BEFORE = regression.Figures(Decimal(2), 10, ["a", "b"])


@pytest.mark.parametrize(
    ("before", "after", "tolerance", "failed"),
    [
        ({}, {"spend": Decimal("2.2")}, {}, ""),
        ({}, {"spend": Decimal("2.201")}, {}, "spend went"),
        ({}, {"spend": Decimal(3)}, "spend=50%", ""),
        ({"spend": None}, {}, {"spend": 0}, "spend cannot be compared"),
        ({}, {"spend": None}, {}, "spend cannot be compared"),
        ({}, {"spend": None, "calls": 99}, ["spend=any", "calls = any"], ""),
        ({}, {"calls": 12}, "spend=1,calls=2", ""),
        ({}, {"calls": 13}, "calls=2", "calls went"),
        ({}, {"targets": ["b"]}, {}, "Lost: a."),
        ({}, {"targets": None}, {}, ""),
        ({"targets": None}, {"targets": []}, {}, ""),
    ],
)
def test_each_side_of_a_gate(before, after, tolerance, failed):
    gates = regression.gates(
        BEFORE._replace(**before), BEFORE._replace(**after), regression.tolerances(tolerance)
    )
    assert [gate["verdict"] for gate in gates if gate["message"]] == ["fail"] * bool(failed)
    assert [gate["verdict"] for gate in gates].count("pass") == len(gates) - bool(failed)
    assert failed in "".join(gate["message"] for gate in gates)
    assert [gate["name"] for gate in gates] == ["spend", "calls", "targets"][: len(gates)]


@pytest.mark.parametrize("given", [3, "speed=1", "calls=-1", "calls=inf", "calls=many", "calls=1=2"])
def test_a_tolerance_that_means_nothing_is_refused(given):
    with pytest.raises(ValueError, match=r"table|no gate called 'speed'|calls takes"):
        regression.tolerances(given)


@pytest.mark.parametrize(
    ("changes", "tolerance", "after", "message"),
    [
        ([], {}, "4", ""),
        (["pay"], {"effects": "25%"}, "4 with 1 change", ""),
        (["pay"], {}, "4 with 1 change", "effects differ, beyond the tolerance of 0:\n    pay"),
    ],
)
def test_the_gate_on_effects_counts_changes(changes, tolerance, after, message):
    gate = regression.effects_gate(4, 4, changes, tolerance)
    assert (gate["name"], gate["after"], gate["message"]) == ("effects", after, message)
    assert gate["verdict"] == ("fail" if message else "pass")


@pytest.mark.parametrize(
    ("before", "after", "tolerance", "verdict"),
    [
        ({"in": 100}, {"in": 110}, "10%", "pass"),
        ({"in": 100}, {"in": 111}, "10%", "fail"),
        ({"in": 100}, {"in": 100}, "5", "pass"),
        ({"in": 100}, {"in": 101}, "5", "fail"),
        ({"in": 100}, {"out": 1}, "100%", "fail"),
        ({"in": 100}, None, "10%", "fail"),
        (None, {}, "10%", "fail"),
    ],
)
def test_spend_with_no_prices_passes_only_if_it_would_at_any_price(before, after, tolerance, verdict):
    old, new = (regression.Figures(None, 1, billed_units=units) for units in (before, after))
    assert regression.gates(old, new, {"spend": tolerance})[0]["verdict"] == verdict
