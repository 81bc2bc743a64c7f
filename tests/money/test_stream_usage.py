"""A stream whose request does not ask for usage is priced, and the agent sees no difference."""

import asyncio
import json
import urllib.request
from decimal import Decimal

import httpx
import pytest

from harness.core.exchange import WireRequest
from harness.dialects.stream_usage import UsageFilter, asking_for_usage
from tests.support.server import Answer

PRICES = {"m": {"input": 1000, "output": 0}}
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}


def frames(with_usage):
    """A stream as OpenAI sends it: once the usage is asked for, every frame has that field."""
    choices = [{"delta": {"content": 'a, "usage": null'}}, {"delta": {}, "finish_reason": "stop"}]
    more = {"usage": None} if with_usage else {}
    chunks = [{"model": "m", "choices": [{"index": 0, **choice}], **more} for choice in choices]
    if with_usage:
        chunks.append({"model": "m", "choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 2}})
    return [f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks] + [b"data: [DONE]\n\n"]


def chunked(seen):
    return Answer(stream=frames("stream_options" in seen.json))


def in_one_piece(seen):
    return Answer(b"".join(chunked(seen).stream), headers={"content-type": "text/event-stream"})


def strict(seen):
    return Answer({"detail": "Unknown field"}, 422) if "stream_options" in seen.json else chunked(seen)


def with_httpx(url):
    response = httpx.post(url, json=REQUEST)
    return response.text, "harness-usage" in response.headers


def with_async_httpx(url):
    async def ask():
        async with httpx.AsyncClient() as client:
            response = await client.post(url, json=REQUEST)
        return response.text, "harness-usage" in response.headers

    return asyncio.run(ask())


def through_the_proxy(url):
    request = urllib.request.Request(url, json.dumps(REQUEST).encode(), {"content-type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return response.read().decode(), "harness-usage" in response.headers


@pytest.mark.parametrize("client", [with_httpx, with_async_httpx, through_the_proxy])
@pytest.mark.parametrize(("host", "spend"), [(chunked, "0.1"), (in_one_piece, "0.1"), (strict, None)])
def test_the_agent_gets_what_it_would_without_the_harness(tape, serve, client, host, spend):
    url = serve(host).url + "/v1/chat/completions"
    run = tape.round_trip(lambda: client(url), prices=PRICES)
    assert run.output == (b"".join(frames(False)).decode(), False)
    assert run.spend == (spend and Decimal(spend))
    assert run.exchanges[0].request.body == REQUEST


def test_a_stream_may_be_split_anywhere():
    body, usage_filter = b"".join(frames(True)), UsageFilter()
    kept = b"".join(usage_filter.feed(body[at : at + 1]) for at in range(len(body)))
    assert kept + usage_filter.unfinished == b"".join(frames(False))
    assert usage_filter.usage["prompt_tokens"] == 100


@pytest.mark.parametrize(
    ("host", "headers", "more"),
    [
        ("host", (), {"stream_options": {"include_usage": True}}),
        ("host", (), {"stream": False}),
        ("host", (("authorization", "AWS4-HMAC-SHA256 Signature=0"),), {}),
        ("openrouter.ai", (), {}),
    ],
)
def test_some_requests_are_left_alone(host, headers, more):
    content = json.dumps(REQUEST | more).encode()
    assert (
        asking_for_usage(WireRequest("POST", f"https://{host}/v1/chat/completions", headers, content)) is None
    )
