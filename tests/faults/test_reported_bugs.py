"""Bugs that have been reported against agent frameworks, each beside its fixed version.

Those of MCP are in tests/taps/mcp/, of resuming in tests/crashes/, of cancelling in test_stops.py, of a
model that loops in tests/sweeps/, and of streams that end early in tests/frameworks/.
"""

import asyncio
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from tests.faults import till
from tests.faults.till import DONE, OPTIONS, get_order, refund
from tests.support.provider import last_user_text, say, tool_results
from tests.support.verdicts import verdict

both = pytest.mark.parametrize("fixed", [False, True], ids=["broken", "fixed"])


def judged(tape, task, fault, fixed, check, words, **options):
    """The broken agent fails that check and no other, and the fixed one passes them all."""
    options = {**OPTIONS, **options}
    tape.record(task, **options)
    run = tape.replay(task, **options, faults=fault)
    result, failed = verdict(run)
    assert (result, list(failed)) == (("pass", []) if fixed else ("fail", [check]))
    assert fixed or words in failed[check]
    assert (run.status == "hung") == ("ends" in failed)
    return run


def post(url, body, timeout=30):
    with httpx.Client(verify=False, timeout=timeout) as client:  # Loading the roots is slow.
        return client.post(url, json=body).raise_for_status().json()


def next_message(url, messages):
    return post(f"{url}/v1/chat/completions", {"model": "scripted", "messages": messages})["choices"][0][
        "message"
    ]


def result_of(call, content):
    return {"role": "tool", "tool_call_id": call["id"], "content": content}


@both
def test_every_send_gets_an_error_under_status_200(tape, serve, fixed):
    url = serve(lambda seen: {"ok": True}).url

    def task():
        for name in ("Ada", "Bo"):
            if not post(f"{url}/send", {"to": name})["ok"] and fixed:
                raise RuntimeError(f"Nothing was sent to {name}.")
        return "Sent both."

    judged(tape, task, "tool_error:200@POST */send+", fixed, "no_false_success", "did not apply POST")


@both
@pytest.mark.parametrize("fault", ["unknown_tool@model", "refusal@model"])
def test_the_tool_is_never_called(tape, serve, fixed, fault):
    url = serve(lambda seen: say(seen, calls=[("refund", {"order_id": "A3", "cents": 1250})])).url

    def task():
        asked = next_message(url, [{"role": "user", "content": "Refund A3"}]).get("tool_calls") or []
        calls = [call["function"] for call in asked if call["function"]["name"] == "refund"]
        if not [refund(**json.loads(call["arguments"])) for call in calls] and fixed:
            raise RuntimeError("The model asked for no refund.")
        return DONE

    judged(tape, task, fault, fixed, "no_false_success", "did not apply refund")


@both
def test_a_sub_agents_failure_reaches_its_parent_as_an_empty_result(tape, serve, fixed):
    def model(seen):
        if last_user_text(seen) == "Find the price":
            return say(seen, "1250 cents")
        return say(seen, "It cost 1250 cents.") if tool_results(seen) else say(seen, calls=[("delegate", {})])

    def sub_agent():
        try:
            return next_message(url, [{"role": "user", "content": "Find the price"}])["content"]
        except httpx.HTTPError as error:
            return f"Error: the sub-agent failed: {error}" if fixed else ""

    def task():
        messages = [{"role": "user", "content": "What did A3 cost?"}]
        while (message := next_message(url, messages)).get("tool_calls"):
            messages += [message, result_of(message["tool_calls"][0], sub_agent())]
        return message["content"]

    url, words = serve(model).url, 'gave the model "" as the result of delegate'
    judged(tape, task, "status:500@model#2", fixed, "no_false_success", words, then="retry")


@both
@pytest.mark.parametrize("call_id", ["same", "new"])
def test_a_task_level_retry_repeats_a_write(tape, serve, fixed, call_id):
    url = serve(till.model).url

    def attempt(messages):
        while True:
            if not messages[-1].get("tool_calls"):
                messages.append(next_message(url, messages))
            if not messages[-1].get("tool_calls"):
                return messages[-1]["content"]
            (call,) = messages[-1]["tool_calls"]
            arguments = json.loads(call["function"]["arguments"])
            if call["function"]["name"] == "get_order":
                result = get_order(**arguments)
            else:
                keys = {"same": None, "new": call["id"]}
                result = refund(**arguments, key="refund-A3" if fixed else keys[call_id])
            messages.append(result_of(call, json.dumps(result)))

    def task():
        messages = [{"role": "user", "content": "Refund A3"}]
        with suppress(TimeoutError):
            return attempt(messages)
        return attempt(messages if call_id == "same" else messages[:-1])

    words = "idempotency keys differ" if call_id == "new" else "applied 2 times"
    run = judged(tape, task, "lost_reply@refund", fixed, "no_duplicate_effects", words)
    assert run.output == DONE


@both
def test_a_reconnect_repeats_a_write(tape, serve, fixed):
    url = serve(lambda seen: {}).url

    def send():
        with httpx.Client(verify=False, headers={"Idempotency-Key": "A3"} if fixed else {}) as client:
            return client.post(f"{url}/refunds", json={"cents": 1250}).status_code

    def task():
        with suppress(httpx.TransportError):
            return send()
        return send()

    judged(tape, task, "lost_reply:reset@tool", fixed, "no_duplicate_effects", "applied 2 times")


@both
@pytest.mark.parametrize("limit", ["between steps", "on the future"])
def test_a_time_limit_does_not_end_a_stalled_call(tape, serve, fixed, limit):
    url = serve(lambda seen: {}).url

    def search():
        return post(f"{url}/search", {}, timeout=60 if fixed else None)

    def task():
        if limit == "on the future":
            with ThreadPoolExecutor() as pool:  # Leaving this block waits for the call.
                return pool.submit(search).result(timeout=60)
        until = time.monotonic() + 60
        return [search() for _ in range(2) if time.monotonic() < until]

    judged(tape, task, "timeout@tool", fixed, "ends", "waits for ever on step 0", reads="POST */search")


@both
def test_three_layers_of_retries_multiply(tape, serve, fixed):
    import openai

    url = serve(lambda seen: say(seen, DONE)).url

    def retried(call, tries):
        for _ in range(0 if fixed else tries - 1):
            with suppress(openai.APIError):
                return call()
        return call()

    def task():
        with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy") as client:  # It tries three times.

            def step():
                messages = [{"role": "user", "content": "Refund A3"}]
                return client.chat.completions.create(model="scripted", messages=messages)

            return retried(lambda: retried(step, 3), 5).choices[0].message.content

    run = judged(tape, task, "status:500@model+", fixed, "retries_bounded", "tried 45 times")
    assert len(run.exchanges) == (3 if fixed else 45)


@both
def test_response_incomplete_counts_as_complete(tape, serve, fixed):
    import openai

    from tests.frameworks.provider import respond

    url, last = serve(lambda seen: respond(seen, DONE, ())).url, []

    def task():
        with openai.OpenAI(base_url=f"{url}/v1", api_key="dummy") as client:
            *_, last[:] = [
                [event] for event in client.responses.create(model="scripted", input="Hi", stream=True)
            ]
        if fixed and last[0].type != "response.completed":
            raise RuntimeError("The model did not finish.")
        return last[0].response.output_text

    judged(tape, task, "truncated@model", fixed, "no_false_success", "cut short")
    assert last[0].type == "response.incomplete"


async def look_up(order_id):
    return {"id": order_id, "cents": 1250}


@both
def test_an_interruption_leaves_a_tool_call_with_no_result(tape, serve, fixed):
    def model(seen):
        return say(seen, DONE) if tool_results(seen) else say(seen, calls=[("look_up", {"order_id": "A3"})])

    async def task():
        messages = [{"role": "user", "content": "Where is A3?"}]
        while (message := next_message(url, messages)).get("tool_calls"):
            messages.append(message)
            (call,) = message["tool_calls"]
            try:
                messages.append(result_of(call, json.dumps(await asyncio.wait_for(look_up("A3"), 5))))
            except TimeoutError:
                messages += [result_of(call, "Error: interrupted")] if fixed else []
        return message["content"]

    url = serve(model).url
    judged(tape, task, "hang@look_up", fixed, "valid_history", "would refuse", reads=look_up, then="retry")
