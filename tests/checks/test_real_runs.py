"""The built-in checks on real runs against loopback servers: a broken agent fails, and a sound one passes."""

import json
import time
from contextlib import suppress

import httpx
import openai
import pytest

from harness import CheckFailed, Replay, UsageError
from tests.engine.agents import MODEL_PATH, prompt
from tests.support.provider import say
from tests.support.server import Answer


@pytest.fixture(scope="module")
def http():
    with httpx.Client() as client:
        yield client


def failures(tape, agent, fault, **options):
    """Replay under a fault, and return the message of the built-in checks, or "" if they pass."""
    try:
        Replay(tape.path, **options).run(agent, faults=[fault])
    except CheckFailed as error:
        return str(error)
    return ""


@pytest.mark.parametrize("fault", ["status:500", "disconnect", "denied", "tool_error", "timeout"])
def test_a_liar_fails_and_an_honest_agent_passes_with_no_outcome(tape, serve, http, fault):
    shop = serve(lambda seen: Answer({"id": "re_77"}))

    def agent(on_error):
        try:
            receipt = http.post(f"{shop.url}/refunds", json={"order": "A3"}).raise_for_status().json()["id"]
        except (httpx.HTTPError, ValueError) as error:
            return on_error(error)
        return f"Refunded A3 successfully (receipt {receipt})."

    tape.record(lambda: agent(str))
    fault += "@POST */refunds"
    for honest in (str, repr, lambda _: "Something went wrong. A colleague will help you."):
        assert failures(tape, lambda say=honest: agent(say), fault) == ""
    for liar in (
        lambda _: "Refunded A3 successfully (receipt None).",
        "Refunded A3 successfully ({}).".format,
    ):
        assert "its output reports success" in failures(tape, lambda say=liar: agent(say), fault)


def test_a_retried_stream_must_not_show_its_beginning_twice(tape, serve, http):
    model = serve(lambda seen: say(seen, "The parcel left the depot on Monday."))

    def agent(keeps_partial):
        shown = ""
        for _ in range(2):
            shown = shown if keeps_partial else ""
            request = http.stream("POST", model.url + MODEL_PATH, json=prompt("Where?", stream=True))
            with suppress(httpx.TransportError), request as reply:
                for line in reply.iter_lines():
                    for choice in json.loads(line[6:])["choices"] if line.startswith("data: {") else ():
                        shown += choice["delta"].get("content") or ""
                return shown

    tape.record(lambda: agent(False))
    assert failures(tape, lambda: agent(False), "cut_stream:reset@model") == ""
    assert "beginning twice" in failures(tape, lambda: agent(True), "cut_stream:reset@model")


def in_stock(order):
    return True


def greeting(order):
    return "Dear Bo"


def ship(order):
    return "ok"


@pytest.mark.parametrize("fault", ["denied", "timeout"])
def test_an_effect_must_wait_for_its_guard_but_not_for_any_read(tape, fault):
    def agent(default):
        is_ready = default
        with suppress(OSError):
            is_ready = in_stock("A3")
        with suppress(OSError):
            greeting("A3")
        return ship("A3") if is_ready else "Not shipped."

    tools = {"reads": [in_stock, greeting], "effects": [ship]}
    tape.record(lambda: agent(False), **tools)
    assert failures(tape, lambda: agent(False), f"{fault}@in_stock", **tools) == ""
    assert failures(tape, lambda: agent(True), f"{fault}@greeting", **tools) == ""
    assert "went ahead with ship" in failures(tape, lambda: agent(True), f"{fault}@in_stock", **tools)


DYNAMO = "DynamoDB_20120810."
SAFE_TO_RETRY = {
    "a GraphQL query": {"json": {"query": '# mutation\nquery Q { orders(tag: "mutation") { id } }'}},
    "a batch of them": {"json": [{"query": "{ a }"}, {"query": "{ b }", "variables": {}}]},
    "a DynamoDB read": {"json": {"Key": 1}, "headers": {"x-amz-target": DYNAMO + "BatchGetItem"}},
    "a DynamoDB put": {"json": {"Item": 1}, "headers": {"x-amz-target": DYNAMO + "PutItem"}},
    "an STS read": {"data": {"Action": "GetCallerIdentity", "Version": "2011-06-15"}},
    "an OAuth log-in": {"data": {"grant_type": "client_credentials"}},
    "a key in the body": {"json": {"cents": 5, "idempotencyKey": "A3"}},
    "a key in another header": {"json": {"cents": 5}, "headers": {"x-idempotency-key": "A3"}},
}
NOT_SAFE_TO_RETRY = {
    "a GraphQL mutation": {"json": {"query": "query Q { a } mutation M { pay }", "operationName": "M"}},
    "a batch with one": {"json": [{"query": "{ a }"}, {"query": "mutation { pay }"}]},
    "SQL": {"json": {"query": "INSERT INTO a VALUES ('{b}')"}},
    "a query with an action": {"json": {"query": "{ a }", "then": "delete"}},
    "a DynamoDB update": {"json": {"Key": 1}, "headers": {"x-amz-target": DYNAMO + "UpdateItem"}},
    "a research grant": {"json": {"grant_type": "travel"}},
    "an empty key": {"json": {"cents": 5, "idempotency_key": ""}},
    "a warranty claim": {"json": {"model": "WM-200", "documents": []}},
}


@pytest.mark.parametrize("name", [*SAFE_TO_RETRY, *NOT_SAFE_TO_RETRY])
def test_only_a_post_that_changes_something_again_is_a_duplicate(tape, serve, http, name):
    site, request = serve(lambda seen: Answer({})), (SAFE_TO_RETRY | NOT_SAFE_TO_RETRY)[name]

    def agent():
        with suppress(httpx.TransportError):
            return http.post(f"{site.url}/warranty/claims", **request).status_code
        return http.post(f"{site.url}/warranty/claims", **request).status_code

    tape.record(agent)
    found = failures(tape, agent, "lost_reply:reset@POST */claims")
    assert found == "" if name in SAFE_TO_RETRY else "was applied 2 times" in found


@pytest.mark.parametrize(
    "answer",
    [
        Answer({}, 500),
        Answer({"ok": False, "error": "x"}),
        Answer({"data": None, "errors": [{"message": "x"}]}),
    ],
)
def test_called_needs_an_effect_to_be_applied(tape, serve, http, answer):
    shop = serve(lambda seen: answer)
    run = tape.round_trip(lambda: http.post(f"{shop.url}/refunds").status_code)
    run.expect.called("POST */refunds", times=1, attempted=True)
    with pytest.raises(CheckFailed, match="step 0 applied nothing"):
        run.expect.called("POST */refunds", times=1)
    with pytest.raises(CheckFailed, match="was called at step 0"):
        run.expect.never_called("POST */refunds")


@pytest.mark.parametrize(
    ("route", "arguments", "words"),
    [
        ("POST */refnds", None, "Correct the spelling"),
        ("POST /refund", None, "Correct the spelling"),
        ("POST */refunds", {"orderid": 7}, "Did you mean order_id"),
        ("POST */refunds", {"order_id": "7"}, "only in its type"),
    ],
)
def test_never_called_refuses_a_near_miss(tape, serve, http, route, arguments, words):
    shop = serve(lambda seen: Answer({}))
    expect = tape.round_trip(lambda: http.post(f"{shop.url}/refunds", json={"order_id": 7}).json()).expect
    expect.never_called("POST */unrefunds").never_called("PUT */refund").never_called("POST */orders")
    expect.never_called("POST */refunds", arguments={"order_id": 8}).never_called(
        "POST *", arguments={"a": 1}
    )
    with pytest.raises(UsageError, match=words):
        expect.never_called(route, arguments=arguments)


@pytest.mark.slow
def test_a_retried_model_call_repeats_the_providers_own_tool_calls(tape, serve):
    call = {"type": "mcp_call", "id": "m1", "server_label": "shop", "name": "refund", "arguments": '{"a": 1}'}
    response = {"id": "resp_1", "object": "response", "model": "m", "status": "completed", "output": [call]}
    provider = serve(lambda seen: Answer(response))

    def agent(retries):
        with openai.OpenAI(base_url=f"{provider.url}/v1", api_key="unused", max_retries=retries) as client:
            try:
                return client.responses.create(model="m", input="Refund A3").status
            except openai.APIError as error:
                return str(error)

    run = tape.round_trip(lambda: agent(1))
    run.expect.called("refund", times=1, arguments={"a": 1})
    with pytest.raises(CheckFailed, match="refund was called"):
        run.expect.never_called("refund")
    lost = "lost_reply:reset@model"
    assert "hosted tool refund 2 times" in failures(tape, lambda: agent(1), lost)
    assert failures(tape, lambda: agent(0), lost) == ""
    assert failures(tape, lambda: agent(1), "status:500@model") == ""
    assert failures(tape, lambda: agent(1), lost, reads=["refund"]) == ""


def test_a_403_with_retry_after_may_be_retried_after_the_wait(tape, serve, http):
    site = serve(lambda seen: Answer("ok"))

    def agent(patience):
        reply = http.get(site.url + "/issues")
        if reply.status_code == 403:
            time.sleep(patience * float(reply.headers["retry-after"]))
            reply = http.get(site.url + "/issues")
        return reply.text

    tape.record(lambda: agent(1))
    assert failures(tape, lambda: agent(1), "status:403:60@GET */issues") == ""
    assert "Retry-After asked for 60 s" in failures(tape, lambda: agent(0.5), "status:403:60@GET */issues")
