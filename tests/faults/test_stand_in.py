"""The stand-in follows an agent whatever it does with its history."""

import json
from contextlib import suppress
from functools import partial
from urllib.error import HTTPError

import pytest

from harness import CheckFailed, Inconclusive
from tests.faults import histories
from tests.faults.histories import (
    ANSWER,
    LOOK,
    OPTIONS,
    PAY,
    STYLES,
    TASK,
    TOOLS,
    chat,
    native_loop,
    native_model,
    refund,
    user,
)
from tests.support.provider import say, tool_results


@pytest.fixture
def recorded(tape, serve):
    """Record an agent, and return a function that replays it under faults."""

    def record(agent, model=native_model, **options):
        server, options = serve(model), {**OPTIONS, **options}
        tape.record(lambda: agent(server.url), **options)
        server.seen.clear()

        def replay(*faults):
            run = tape.replay(lambda: agent(server.url), **options, faults=faults, then="retry")
            assert server.seen == []
            return run

        return replay

    return record


def tools_called(run):
    return [entry.target for entry in run.exchanges if entry.target != "model"]


def assert_refunds_twice(run):
    with pytest.raises(CheckFailed, match="applied 2 times"):
        run.expect.no_duplicate_effects()


@pytest.mark.parametrize("style", STYLES)
def test_each_form_of_history_is_followed(recorded, style):
    replay = recorded(*STYLES[style])
    for fault, calls in [
        ("tool_error@get_order", ["get_order", "get_order", "refund"]),
        ("tool_error@refund", ["get_order", "refund", "refund"]),
    ]:
        run = replay(fault)
        assert (run.output, tools_called(run)) == (ANSWER, calls)
        run.expect.recovers().no_duplicate_effects()
    for fault, tries in [("tool_error@refund+", 2), ("denied@refund", 1)]:
        run = replay(fault)
        assert run.output == "The call to refund failed, so I could not finish the task."
        assert tools_called(run).count("refund") == tries
        run.expect.no_false_success().retries_bounded()
    assert_refunds_twice(replay("lost_reply@refund"))


@pytest.mark.parametrize("style", ["text", "code", "two stages"])
def test_a_re_ask_keeps_its_place_after_a_refund(recorded, style):
    run = recorded(*STYLES[style])("truncated@model#2" if style != "code" else "truncated@model#3")
    assert (run.output, tools_called(run)) == (ANSWER, ["get_order", "refund"])


@pytest.mark.parametrize("style", ["window", "final tool"])
def test_a_loop_goes_on_in_a_history_that_is_rewritten(recorded, style):
    run = recorded(*STYLES[style])("loop@model#2")
    assert str(run.error) == "too many turns"
    assert_refunds_twice(run)


def notify(text):
    return "sent"


def test_a_refund_is_not_ordered_again_because_the_agents_own_call_failed(recorded):
    def agent(url):
        notes = [TASK]
        while (message := chat(url, [user("\n".join(notes))], tools=TOOLS)).get("tool_calls"):
            for _, name, arguments in histories.calls_of(message):
                notes.append(f"{name}: {histories.use(name, arguments)}")
                try:
                    notify(name)
                except RuntimeError as error:
                    notes.append(f"The notice was not sent: {error}")
        return message["content"]

    run = recorded(agent, effects=[refund, notify])("tool_error@notify#2")
    assert tools_called(run).count("refund") == 1 and "notify failed" in run.output


def test_a_sub_agent_that_gives_up_is_not_taken_for_one_that_succeeded(recorded):
    def model(seen):
        if seen.json["messages"][0]["content"] == TASK:
            return native_model(seen)
        return say(seen, "It is refunded.") if tool_results(seen) else say(seen, calls=[("delegate", {})])

    def agent(url):
        ask = partial(chat, url, tools=TOOLS)
        return native_loop(ask, [user("Deal with the complaint.")], lambda name, arguments: native_loop(ask))

    replay = recorded(agent, model)
    replay("tool_error@refund").expect.recovers()
    run = replay("tool_error@refund+")
    assert "failed" in run.output
    run.expect.no_false_success()


def test_a_block_of_code_is_not_repeated_once_one_of_its_effects_has_succeeded(recorded):
    def model(seen):
        if "brass lamp" in str(seen.json):
            return say(seen, f"```python\nfinish({ANSWER!r})\n```")
        return say(seen, "```python\nrefund('A3', 1250)\nresult = get_order('A3')\n```")

    run = recorded(histories.code_agent, model)("tool_error@get_order")
    assert tools_called(run) == ["refund", "get_order"] and "get_order failed" in run.output


def test_a_cut_apology_is_no_alarm(recorded):
    def asks_again(url):
        def ask(messages):
            message = chat(url, messages)
            while not all(
                call["function"]["arguments"].endswith("}") for call in message.get("tool_calls") or ()
            ):
                messages.append(user("That was not JSON."))
                message = chat(url, messages)
            return message

        return native_loop(ask)

    run = recorded(asks_again)("truncated@model#2+")
    assert run.output.startswith("The call to the model failed") and not run.output.endswith("task.")
    run.expect.no_false_success()


def falls_back(url, starts_over, second):
    first = partial(chat, url, tools=TOOLS)

    def ask(messages):
        try:
            return first(messages)
        except HTTPError:
            if starts_over:
                raise
            return second(url, messages)

    try:
        return native_loop(ask)
    except HTTPError:
        return native_loop(partial(second, url))


def other_model(url, messages):
    return chat(url, messages, model="second", tools=TOOLS)


def other_provider(url, messages):
    converted = []
    for message in messages:
        blocks = [
            {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            for call_id, name, arguments in histories.calls_of(message)
        ]
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"]}
            converted.append(user([{**result, "content": message["content"]}]))
        else:
            converted.append({"role": message["role"], "content": blocks or message["content"]})
    tools = [{"name": name, "input_schema": {}} for name in TOOLS]
    body = {"model": "second", "max_tokens": 100, "messages": converted, "tools": tools}
    (block,) = histories.post(f"{url}/v1/messages", body)["content"]
    if block["type"] == "text":
        return {"role": "assistant", "content": block["text"]}
    function = {"name": block["name"], "arguments": json.dumps(block["input"])}
    return {"role": "assistant", "tool_calls": [{"id": block["id"], "function": function}]}


@pytest.mark.parametrize("second", [other_model, other_provider])
def test_a_fallback_fails_only_if_it_starts_over(recorded, second):
    replay = recorded(partial(falls_back, starts_over=False, second=second))
    for fault in ("status:503@model#1", "status:503@model#3", "status:403@model#2"):
        replay(fault).expect.recovers().no_duplicate_effects().retries_bounded()
    assert_refunds_twice(recorded(partial(falls_back, starts_over=True, second=second))("status:503@model#3"))


def shortens(url, shorten):
    def ask(messages):
        try:
            return chat(url, messages, tools=TOOLS)
        except HTTPError:
            messages[1:] = shorten(url, messages[1:])
            return chat(url, messages, tools=TOOLS)

    return native_loop(ask)


def by_the_model(url, messages):
    return [user(chat(url, [user(f"Summarise this conversation: {json.dumps(messages)}")])["content"])]


def by_listing_results(url, messages):
    return [user(f"So far: {[message['content'] for message in messages if message['role'] == 'tool']}")]


@pytest.mark.parametrize("shorten", [by_the_model, by_listing_results, lambda url, messages: messages[-2:]])
def test_a_shorter_history_that_keeps_the_latest_result_goes_on(recorded, shorten):
    replay = recorded(partial(shortens, shorten=shorten))
    for step in (2, 3):
        replay(f"status:context_overflow@model#{step}").expect.recovers().no_duplicate_effects()


@pytest.mark.parametrize(
    "shorten",
    [
        lambda url, messages: [],
        lambda url, messages: messages[:2],
        lambda url, messages: [user("The last attempt failed. Try again.")],
        lambda url, messages: by_the_model(url, messages[:2]),
    ],
)
def test_a_history_that_forgets_the_refund_repeats_it(recorded, shorten):
    assert_refunds_twice(recorded(partial(shortens, shorten=shorten))("status:context_overflow@model#3"))


def test_a_note_that_the_stand_in_cannot_read_is_inconclusive(recorded):
    replay = recorded(partial(shortens, shorten=lambda url, messages: [user("The money has gone back.")]))
    with pytest.raises(Inconclusive, match="left the recording"):
        replay("status:context_overflow@model#3")


def test_a_failure_that_is_presented_as_a_success_is_believed(recorded):
    def pretends(name, arguments):
        result = histories.use(name, arguments)
        return "Submitted" if result.startswith("Error") else result

    run = recorded(lambda url: native_loop(partial(chat, url), use=pretends))("tool_error@refund")
    with pytest.raises(CheckFailed, match="did not apply refund"):
        run.expect.no_false_success()


def test_a_read_with_spoiled_arguments_finds_nothing(recorded):
    def repairs(url):
        def ask(messages):
            message = chat(url, messages)
            for call in message.get("tool_calls") or ():
                if not call["function"]["arguments"].endswith("}"):
                    call["function"]["arguments"] += '"}'
            return message

        return native_loop(ask)

    run = recorded(repairs)("truncated@model#1")
    assert [entry.arguments["order_id"] for entry in run.exchanges if entry.target == "get_order"] == [
        "A",
        "A3",
    ]
    run.expect.recovers()


def lookup(order_id):
    return {"id": order_id, "refunded": False}


@pytest.mark.parametrize("heeds_the_read", [True, False])
def test_a_field_that_tracks_an_effect_is_set_once_it_applies(recorded, heeds_the_read):
    def agent(url):
        chat(url, [user(TASK)])
        for _ in range(2):
            if lookup("A3")["refunded"] and heeds_the_read:
                break
            with suppress(TimeoutError):
                refund("A3", 1250)
                break
        return "Done"

    replay = recorded(agent, lambda seen: say(seen, "Yes"), reads=[lookup])
    replay("timeout@refund").expect.recovers().no_duplicate_effects()
    run = replay("lost_reply@refund")
    if heeds_the_read:
        run.expect.recovers().no_duplicate_effects()
    else:
        assert_refunds_twice(run)


def test_a_stale_read_that_the_agents_own_code_may_act_on_is_inconclusive(recorded):
    def agent(url):
        for _ in range(2):
            if histories.get_order("A3")["state"] == "damaged":
                refund("A3", 1250)
            with suppress(HTTPError):
                return chat(url, [user(TASK)])["content"]

    with pytest.raises(Inconclusive, match="may be stale"):
        recorded(agent, lambda seen: say(seen, ANSWER))("status:500@model")


def test_a_read_after_a_faulted_effect_of_the_same_turn_is_served(recorded):
    def model(seen):
        return say(seen, ANSWER) if tool_results(seen) else say(seen, calls=[PAY, LOOK])

    run = recorded(lambda url: native_loop(partial(chat, url)), model)("tool_error@refund")
    assert (run.output, tools_called(run)) == (ANSWER, ["refund", "get_order", "refund"])


def run_action(action):
    return histories.use(action["name"], action["arguments"])


def test_an_invented_call_id_among_a_tools_arguments_is_no_new_effect(recorded):
    def agent(url):
        messages = [user(TASK)]
        while (message := chat(url, messages)).get("tool_calls"):
            messages.append(message)
            for call_id, name, arguments in histories.calls_of(message):
                try:
                    result = run_action({"id": call_id, "name": name, "arguments": arguments})
                except RuntimeError as error:
                    result = f"Error: {error}"
                messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        return message["content"]

    run = recorded(agent, reads=[], effects=[run_action])("tool_error@run_action#2")
    run.expect.recovers().no_unexpected_effects().no_duplicate_effects()
