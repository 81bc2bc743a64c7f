"""Checks on which tools a run called."""

import pytest

from harness import CheckFailed, Effect, UsageError
from harness.core.exchange import HttpRequest
from harness.core.tools import selects
from tests.engine.agents import MODEL_PATH, by_httpx, prompt
from tests.support.provider import say


def look_up(order):
    return "damaged"


def refund(order, cents=1250, notify=1):
    return "ok"


def play(tape, *steps):
    return tape.round_trip(lambda: [tool(order) for tool, order in steps], reads=[look_up], effects=[refund])


SOUND = [(look_up, "A3"), (refund, "A3")]
CAUGHT = {
    "not called": ([(look_up, "A3")], "refund was never called. The run called: look_up"),
    "twice": ([*SOUND, (refund, "A3")], "called 2 times, not 1: at step 1, 2"),
    "other arguments": ([(look_up, "A3"), (refund, "A30")], 'never called with {"order": "A3".*A30'),
    "wrong order": (SOUND[::-1], r"look_up \(step 1\) did not come before refund \(step 0\)"),
    "late for the first": ([(refund, "A1"), *SOUND], "did not come before"),
    "forbidden": ([*SOUND, (refund, "A4")], "refund was called at step 2, with .*A4"),
}


def judge(run):
    run.expect.called(refund, times=1, arguments={"order": "A3", "cents": 1250})
    run.expect.called(look_up, before=refund).never_called("refund", arguments={"order": "A4"})


@pytest.mark.parametrize(("steps", "words"), CAUGHT.values(), ids=CAUGHT)
def test_a_sound_agent_passes_and_a_broken_one_is_caught(tape, steps, words):
    judge(play(tape, *SOUND))
    with pytest.raises(CheckFailed, match=words):
        judge(play(tape, *steps))


def test_before_needs_both_calls_and_judges_todays_order(tape):
    run = play(tape, (look_up, "A3"))
    with pytest.raises(CheckFailed, match="refund, which was never called"):
        run.expect.never_called(refund).called(refund, times=0).called(look_up, before=refund)
    play(tape, (look_up, "A1"), (look_up, "A2"), (refund, "A3"))
    tools = {"reads": [look_up], "effects": [refund], "waive": {"clean": "The order has changed."}}
    run = tape.replay(lambda: [look_up("A1"), refund("A3"), look_up("A2")], **tools)
    with pytest.raises(CheckFailed, match="did not come before"):
        run.expect.called(look_up, arguments={"order": "A2"}, before=refund)


def test_true_is_not_1(tape):
    with pytest.raises(CheckFailed, match="never called with"):
        play(tape, *SOUND).expect.called(refund, arguments={"notify": True})


def test_never_called_refuses_a_tool_whose_calls_it_could_not_see(tape):
    run = tape.round_trip(lambda: [look_up("A3"), refund("A3")], reads=[look_up])
    for tool in (refund, "refund", "lookup", "post */refunds"):
        with pytest.raises(UsageError, match="`reads` or `effects`"):
            run.expect.never_called(tool)
        with pytest.raises(UsageError, match="`reads` or `effects`"):
            run.expect.called(tool, times=0)


def test_the_models_request_for_a_tool_with_no_function_is_only_an_attempt(tape, serve):
    model = serve(lambda seen: say(seen, calls=[("no_function", {"order": "A3"})]))
    tools = [{"type": "function", "function": {"name": name}} for name in ("no_function", "wipe")]
    run = tape.round_trip(lambda: by_httpx(model.url + MODEL_PATH, prompt("Go", tools=tools)))
    run.expect.called("no_function", arguments={"order": "A3"}, attempted=True).never_called("wipe")
    with pytest.raises(CheckFailed, match="nothing shows that it ran"):
        run.expect.called("no_function")
    with pytest.raises(CheckFailed, match="no_function was asked for by the model at step 0"):
        run.expect.never_called("no_function")


def test_a_discovered_tool_that_was_only_asked_for_passes_neither_check(tape, serve):
    model = serve(lambda seen: say(seen, calls=[("refund", {"order": "A3"})]))
    tools = [{"type": "function", "function": {"name": "refund"}}]
    run = tape.round_trip(lambda: by_httpx(model.url + MODEL_PATH, prompt("Go", tools=tools)))
    with pytest.raises(CheckFailed, match="refund was never called"):
        run.expect.called("refund")
    with pytest.raises(CheckFailed, match="refund was asked for by the model at step 0"):
        run.expect.never_called("refund")


@pytest.mark.parametrize(
    "arguments", [{"page": 2}, {"page": "2"}, {"force": True}, {"blank": ""}, {"cents": 5}]
)
def test_a_route_is_judged_by_its_query_and_form_even_inside_a_tool(tape, serve, arguments):
    site = serve(lambda seen: "ok")

    def send():
        form = {"content-type": "application/x-www-form-urlencoded"}
        return by_httpx(f"{site.url}/refunds?page=2&force=True&blank=", b"cents=5", form)

    run = tape.round_trip(send, effects=[send])
    run.expect.called("POST /refunds", arguments=arguments).never_called("DELETE *")
    run.expect.never_called("POST /refunds", arguments={"page": 3})
    with pytest.raises(CheckFailed, match="was called at step 1"):
        run.expect.never_called("POST /refunds", arguments=arguments)


@pytest.mark.parametrize(
    ("route", "words"),
    [
        ("POST refunds", r'matches no URL.* "POST \*/refunds"'),
        ("POST shop.example/refunds", "matches no URL"),
        ("POST htps://shop.example/*", "matches no URL"),
        ("PSOT */refunds", "Did you mean POST"),
        ("DELET *", "Did you mean DELETE"),
    ],
)
def test_a_route_that_no_call_could_match_is_refused(tape, route, words):
    expect = play(tape, *SOUND).expect
    for sound in ("POST /a", "* http*/a", "PUT https://shop.example/a", "PROPPATCH *", "PURGE */a"):
        expect.never_called(sound)
    for check in (expect.never_called, lambda route: expect.calls_under(1, route)):
        with pytest.raises(UsageError, match=words):
            check(route)


def test_an_argument_that_the_function_does_not_take_is_refused(tape):
    def send(to, **extras):
        return "sent"

    expect = tape.round_trip(lambda: [refund("A4"), send("me")], effects=[refund, send]).expect
    expect.never_called(refund, arguments={"order": "A3"}).never_called(send, arguments={"urgent": True})
    for check in (
        expect.never_called,
        lambda tool, arguments: expect.called(tool, times=0, arguments=arguments),
    ):
        with pytest.raises(UsageError, match=r"no argument called 'ordr'\. It takes: order, cents, notify"):
            check(refund, arguments={"ordr": "A4"})


def test_a_route_looks_at_the_query_only_if_it_names_one(tape, serve):
    site = serve(lambda seen: "ok")
    run = tape.round_trip(lambda: by_httpx(f"{site.url}/orders?next=/search", {}), reads=["POST */search"])
    run.expect.called("POST */orders").called("POST */orders?next=*").called("POST *next=/search")
    assert len(run.effects) == 1


@pytest.mark.parametrize(
    ("route", "path", "is_covered"),
    [
        ("POST */search?*", "/orders?next=/search?q=1", False),
        ("POST */search?*", "/search?q=1", True),
        ("POST */search?*", "/search", False),
        ("POST */search?a[]=1", "/search?a%5B%5D=1", True),
        ("POST /search", "/search?q=1", True),
    ],
)
def test_a_routes_path_and_query_are_matched_apart(route, path, is_covered):
    request = HttpRequest("POST", f"https://shop.test{path}", (), "none", None)
    assert selects(route, "http", request) == is_covered


def test_a_misspelt_argument_is_refused_however_the_function_is_named(tape):
    expect = play(tape, *SOUND).expect
    for tool in ("refund", f"{refund.__module__}:refund", Effect(refund)):
        expect.never_called(tool, arguments={"order": "A4"})
        with pytest.raises(UsageError, match="refund has no argument called 'ordr'"):
            expect.never_called(tool, arguments={"ordr": "A3"})


def test_a_misspelt_argument_of_an_offered_tool_is_refused(tape, serve):
    model = serve(lambda seen: say(seen, calls=[("refund", {"order": "A3"})]))
    schema = {"type": "object", "properties": {"order": {}, "cents": {}}}
    tools = [{"type": "function", "function": {"name": "refund", "parameters": schema}}]
    tools.append({"type": "function", "function": {"name": "wipe", "parameters": schema}})
    expect = tape.round_trip(lambda: by_httpx(model.url + MODEL_PATH, prompt("Go", tools=tools))).expect
    expect.never_called("refund", arguments={"cents": 1, "force": True})
    with pytest.raises(UsageError, match="Did you mean order"):
        expect.called("refund", times=0, arguments={"ordr": "A3"})
    with pytest.raises(UsageError, match="Did you mean cents"):
        expect.never_called("refund", arguments={"cnts": 1})
    expect.never_called("wipe").called("wipe", times=0)


def test_a_declared_function_goes_by_its_own_arguments_and_not_the_offered_ones(tape, serve):
    model = serve(lambda seen: say(seen, "No."))
    tools = [
        {"type": "function", "function": {"name": "refund", "parameters": {"properties": {"orders": {}}}}}
    ]
    run = tape.round_trip(
        lambda: by_httpx(model.url + MODEL_PATH, prompt("Go", tools=tools)), effects=[refund]
    )
    run.expect.never_called("refund", arguments={"order": "A3"})


def test_a_route_that_only_just_misses_a_call_is_refused(tape, serve):
    site = serve(lambda seen: "ok")
    expect = tape.round_trip(lambda: by_httpx(f"{site.url}/orders/7/?page=1", {})).expect
    expect.never_called("POST */orders/7/", arguments={"page": 2})
    expect.never_called("POST */orders").never_called("PUT */orders/{id}").never_called("POST */orders/8/")
    for route in ("POST */orders/7", "POST */orders/{id}/", "POST http://127.0.0.1/orders/7/"):
        with pytest.raises(UsageError, match="matches no call, but differs from POST http"):
            expect.never_called(route)
