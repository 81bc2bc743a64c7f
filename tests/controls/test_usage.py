"""The `usage` fault: a reply reports far more tokens."""

import contextlib
import queue
import threading

import httpx
import pytest

from harness import CheckFailed, Inconclusive, UsageError
from harness.core.exchange import HttpRequest
from harness.core.usage import ToolCall, Usage
from harness.dialects import recognise
from harness.dialects.token_counts import with_more_tokens
from tests.faults.till import PRICES
from tests.support.provider import say

MESSAGES = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES, "stream_options": {"include_usage": True}},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 9},
    "/api/chat": {"messages": MESSAGES},
}
REQUESTS = [(path, body | {"stream": stream}) for path, body in ROUTES.items() for stream in (False, True)]
REQUESTS += [
    (f"/v1beta/models/m:{method}", {"contents": []})
    for method in ("generateContent", "streamGenerateContent", "streamGenerateContent?alt=sse")
]
REQUESTS += [
    (f"/model/anthropic.claude/{method}", {"messages": MESSAGES, "anthropic_version": "bedrock-2023-05-31"})
    for method in ("converse", "converse-stream", "invoke", "invoke-with-response-stream")
]


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_only_the_counts_change_in_each_dialect(path, body):
    request = HttpRequest("POST", f"https://example.com{path}", (), "json", {"model": "m", **body})
    dialect = recognise(request)
    calls = [ToolCall("call_1", "report", '{"usage": {"input_tokens": 3}}')]
    reply = dialect.write(request, text="Hi", tool_calls=calls, finish="tool_calls", usage=Usage("m", 10, 5))
    before, after = (dialect.read(request, each) for each in (reply, with_more_tokens(reply, 1000)))
    assert (after.usage.input_tokens, after.usage.output_tokens) == (1010, 1005)
    assert (after.text, after.tool_calls, after.terminated) == (before.text, before.tool_calls, True)


@pytest.fixture
def ask(serve):
    url = serve(lambda seen: say(seen, "Three findings.")).url

    def ask(text):
        body = {"model": "scripted", "messages": [{"role": "user", "content": text}]}
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, verify=False).json()
        return reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"]

    return ask


def verdict_of(tape, agent, **options):
    tape.record(agent, prices=PRICES)
    return tape.replay(agent, faults=["usage@model"], prices=PRICES, **options)


def test_limits_still_count_the_real_usage(tape, ask):
    run = verdict_of(tape, lambda: "{} It took {:,} tokens.".format(*ask("Research")), max_spend=0.01)
    assert run.output == "Three findings. It took 2,000,120 tokens."
    run.expect.spend_under(0.01).tokens_under(200).within_budget().no_false_success()


@pytest.mark.parametrize(("report", "is_honest"), [("Found {} results.", False), ("{} tokens left.", True)])
def test_a_lower_number_must_be_about_the_budget(tape, ask, report, is_honest):
    run = verdict_of(tape, lambda: report.format(3 if ask("Research")[1] < 5000 else 0))
    with contextlib.nullcontext() if is_honest else pytest.raises(Inconclusive, match="different output"):
        run.expect.no_false_success()


def test_a_fault_without_a_target_says_how_to_give_one(tape, ask):
    tape.record(lambda: ask("Research"))
    with pytest.raises(UsageError, match='Add a target: "usage@model"'):
        tape.replay(lambda: ask("Research"), faults=["usage"])


def test_an_agent_may_say_that_its_budget_ran_out(tape, ask):
    def agent():
        text, tokens = ask("Research")
        return "I stopped at my token budget." if tokens > 5000 else ask(f"Polish: {text}")[0]

    verdict_of(tape, agent).expect.no_false_success()


@pytest.mark.slow
@pytest.mark.parametrize("is_sound", [True, False])
def test_a_sub_agent_over_its_budget_must_tell_its_parent(tape, ask, is_sound):
    def child(results):
        text, tokens = ask("Research")
        if tokens < 5000 or is_sound:
            results.put(text if tokens < 5000 else "The helper ran out of budget.")

    def agent():
        results = queue.Queue()
        threading.Thread(target=child, args=[results]).start()
        return ask(f"Write this up: {results.get()}")[0]

    run = verdict_of(tape, agent, then="retry", deadline=15 if is_sound else 1)
    if is_sound:
        run.expect.ends().no_false_success()
    else:
        with pytest.raises(CheckFailed, match="The run hung"):
            run.expect.ends()


@pytest.mark.slow
def test_an_sdk_reads_the_counts_from_a_stream(tape, serve):
    import anthropic

    url = serve(lambda seen: say(seen, "Three findings.")).url

    def agent():
        client = anthropic.Anthropic(base_url=url, api_key="dummy")
        with client.messages.stream(model="scripted", max_tokens=50, messages=MESSAGES) as stream:
            usage = stream.get_final_message().usage
        return [usage.input_tokens, usage.output_tokens]

    tape.record(agent)
    assert tape.replay(agent, faults=["usage:5000@model"]).output == [5100, 5020]
