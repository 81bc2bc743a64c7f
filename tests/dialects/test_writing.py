"""Written replies, served to the real SDKs."""

import json
import re
from dataclasses import replace

import anthropic
import openai
import pytest

from harness.core.errors import UsageError
from harness.core.exchange import Chunk, HttpRequest, header
from harness.core.usage import Reading, ToolCall, Usage
from harness.dialects import Unsupported, recognise, sse
from tests.dialects.sdks import FORMS, PROVIDERS, answer_of, ask, request_of

USAGE = Usage("scripted-1", 120, 30)
LOOK_UP = ToolCall("call_1", "get_order", '{"order_id": "A3"}')
REFUND = ToolCall("call_2", "refund", '{"order_id": "A3", "cents": 1250}')
TEXT = "Refund is 1250 cents 💶\nfor call_1"
SDK = {"openai": openai, "anthropic": anthropic}

each_provider = pytest.mark.parametrize("provider", PROVIDERS)
each_form = pytest.mark.parametrize("form", FORMS)
each_stream = pytest.mark.parametrize("form", ["raw", "helper"])


@pytest.fixture
def parse_with_sdk(server):
    def parse_with_sdk(provider, form, make):
        def respond(seen):
            request = request_of(seen)
            return answer_of(make(recognise(request), request))

        server.respond = respond
        return ask(provider, form, server)

    return parse_with_sdk


def writes(**turn):
    return lambda dialect, request: dialect.write(request, usage=USAGE, **turn)


def asking(provider, **body):
    path = "chat/completions" if provider == "openai" else "messages"
    body = {"model": "scripted", "messages": [], "stream_options": {"include_usage": True}, **body}
    request = HttpRequest("POST", f"https://host/v1/{path}", (), "json", body)
    return recognise(request), request


@each_form
@each_provider
def test_text(parse_with_sdk, provider, form):
    received = parse_with_sdk(provider, form, writes(text=TEXT, finish="stop"))
    assert (received.text, received.calls, received.tokens) == (TEXT, [], (120, 30))
    assert received.stop == {"openai": "stop", "anthropic": "end_turn"}[provider]


@each_form
@each_provider
def test_tool_calls_under_new_ids(parse_with_sdk, provider, form):
    def make(dialect, request):
        reply = dialect.write(
            request, text=TEXT, tool_calls=[LOOK_UP, REFUND], finish="tool_calls", usage=USAGE
        )
        return dialect.with_call_ids(reply, {"call_1": "a_longer_id"})

    received = parse_with_sdk(provider, form, make)
    assert received.text == TEXT
    assert received.calls == [
        ["a_longer_id", "get_order", LOOK_UP.arguments],
        ["call_2", "refund", REFUND.arguments],
    ]
    assert received.stop == {"openai": "tool_calls", "anthropic": "tool_use"}[provider]


@each_form
@each_provider
def test_refusal(parse_with_sdk, provider, form):
    received = parse_with_sdk(provider, form, writes(finish="refusal"))
    assert received.text == ""
    assert (received.stop, bool(received.refusal)) == {
        "openai": ("stop", True),
        "anthropic": ("refusal", False),
    }[provider]


@each_form
@each_provider
def test_length_stop_inside_arguments(parse_with_sdk, provider, form):
    cut = '{"order_id": "A3", "cents": 12'
    make = writes(tool_calls=[replace(REFUND, arguments=cut)], finish="length")
    if (provider, form) == ("openai", "helper"):
        with pytest.raises(openai.LengthFinishReasonError):
            parse_with_sdk(provider, form, make)
        return
    received = parse_with_sdk(provider, form, make)
    repaired = provider == "anthropic" and form != "raw"
    assert received.calls[0][2] == (cut + "}" if repaired else cut)
    assert received.stop == {"openai": "length", "anthropic": "max_tokens"}[provider]


@each_form
@each_provider
def test_arguments_that_are_not_json(parse_with_sdk, provider, form):
    broken = "{order_id: A3}"
    make = writes(tool_calls=[replace(REFUND, arguments=broken)], finish="tool_calls")
    if (provider, form) == ("anthropic", "helper"):
        with pytest.raises(ValueError):
            parse_with_sdk(provider, form, make)
        return
    assert parse_with_sdk(provider, form, make).calls[0][2] == (
        "{}" if (provider, form) == ("anthropic", "plain") else broken
    )


@each_stream
@each_provider
def test_a_cut_stream_passes_silently(parse_with_sdk, provider, form):
    reading = Reading(USAGE, text="Refund is 1250 cents", tool_calls=(LOOK_UP, REFUND), finish="tool_calls")
    received = parse_with_sdk(provider, form, lambda dialect, request: dialect.cut(request, reading, "text"))
    assert (received.text, received.calls, received.stop) == ("Refund is 12", [], None)

    received = parse_with_sdk(
        provider, form, lambda dialect, request: dialect.cut(request, reading, "arguments")
    )
    cut = '{"order_id": "A3", "cents": 12' + ("}" if (provider, form) == ("anthropic", "helper") else "")
    assert (received.text, [call[2] for call in received.calls]) == (reading.text, [LOOK_UP.arguments, cut])
    assert received.stop is None


@each_provider
def test_a_cut_stream_reads_as_cut(provider):
    dialect, request = asking(provider, stream=True)
    reading = Reading(USAGE, tool_calls=(REFUND, ToolCall("call_3", "ping", "{}")))
    after = dialect.read(request, dialect.cut(request, reading, "arguments"))
    assert (after.finish, after.terminated, after.usage.output_tokens) == (None, False, None)
    assert after.tool_calls == (replace(REFUND, arguments='{"order_id": "A3", "cents": 12'),)


@each_provider
def test_nothing_to_cut(provider):
    dialect, request = asking(provider, stream=True)
    assert dialect.cut(request, Reading(tool_calls=(REFUND,)), "text") is None
    assert dialect.cut(request, Reading(text=TEXT), "arguments") is None
    assert dialect.cut(asking(provider)[1], Reading(text=TEXT), "text") is None


@each_stream
@each_provider
def test_an_error_in_mid_stream_raises(parse_with_sdk, provider, form):
    def make(dialect, request):
        reply = dialect.cut(request, Reading(USAGE, text=TEXT), "text")
        return replace(reply, chunks=(*reply.chunks, Chunk(0.0, dialect.stream_error())))

    with pytest.raises(SDK[provider].APIError, match=r"had an error|Overloaded"):
        parse_with_sdk(provider, form, make)
    dialect, request = asking(provider, stream=True)
    assert dialect.read(request, make(dialect, request)).error


@pytest.mark.parametrize(
    ("provider", "what", "raised", "words"),
    [
        ("openai", 400, "BadRequestError", "invalid_request_error"),
        ("openai", 401, "AuthenticationError", "invalid_api_key"),
        ("openai", 403, "PermissionDeniedError", "permissions"),
        ("openai", 418, "APIStatusError", "invalid_request_error"),
        ("openai", 429, "RateLimitError", "rate_limit_exceeded"),
        ("openai", 500, "InternalServerError", "server_error"),
        ("openai", 503, "InternalServerError", "server_is_overloaded"),
        ("openai", 599, "InternalServerError", "server_error"),
        ("openai", "context_overflow", "BadRequestError", "maximum context length.*context_length_exceeded"),
        ("anthropic", 400, "BadRequestError", "invalid_request_error"),
        ("anthropic", 401, "AuthenticationError", "authentication_error"),
        ("anthropic", 403, "PermissionDeniedError", "permission_error"),
        ("anthropic", 429, "RateLimitError", "rate_limit_error"),
        ("anthropic", 500, "InternalServerError", "api_error"),
        ("anthropic", 503, "APIStatusError", "api_error"),
        ("anthropic", 529, "OverloadedError", "overloaded_error"),
        ("anthropic", "context_overflow", "BadRequestError", "prompt is too long"),
    ],
)
def test_errors(parse_with_sdk, provider, what, raised, words):
    with pytest.raises(getattr(SDK[provider], raised)) as caught:
        parse_with_sdk(provider, "plain", lambda dialect, _: dialect.error(what, retry_after=7))
    assert re.search(words, str(caught.value.body))
    assert caught.value.status_code == (400 if what == "context_overflow" else what)
    assert caught.value.response.headers["retry-after"] == "7"


@pytest.mark.parametrize(
    "dialect", [asking("openai")[0], asking("anthropic")[0], Unsupported()], ids=lambda d: d.name
)
def test_an_errors_wait_can_be_chosen(dialect):
    reply = dialect.error(429, 1.5)
    assert dialect.read(HttpRequest("POST", "https://host/"), reply).error
    assert (header(reply.headers, "retry-after"), header(reply.headers, "retry-after-ms")) == ("2", "1500")
    assert header(dialect.error(429).headers, "retry-after") is None


@pytest.mark.parametrize("finish", ["stop", "tool_calls", "length", "refusal"])
@pytest.mark.parametrize("stream", [False, True])
@each_provider
def test_what_is_written_reads_back(provider, stream, finish):
    dialect, request = asking(provider, stream=stream)
    own = {
        "openai": {"input_audio_tokens": 3, "output_audio_tokens": 4},
        "anthropic": {"cache_write_1h_tokens": 5},
    }
    usage = Usage(
        "m", 120, 30, 40, 20, reasoning_tokens=9, web_searches=2, service_tier="fast", **own[provider]
    )
    calls = (ToolCall("a", "refund", '{"cents":1250}'),) if finish == "tool_calls" else ()
    text = "half a pair \ud83d, then more"
    reply = dialect.write(request, text=text, tool_calls=calls, finish=finish, usage=usage)
    assert dialect.read(request, reply) == Reading(
        usage, text=text, tool_calls=calls, finish=finish, terminated=True
    )
    assert reply.streamed == stream
    assert {len(sse.events(chunk.data)) for chunk in reply.chunks} == {int(stream)}


@pytest.mark.parametrize("stream", [False, True])
@each_provider
def test_unknown_usage_is_not_written_as_free(provider, stream):
    dialect, request = asking(provider, stream=stream)
    reply = dialect.write(request, text="Hi", finish="stop", usage=Usage(input_tokens=5))
    assert dialect.read(request, reply).usage == Usage("scripted")


def test_an_openai_stream_has_usage_only_on_request():
    dialect, request = asking("openai", stream=True, stream_options=None)
    assert b"usage" not in dialect.write(request, text="Hi", finish="stop", usage=USAGE).body


@each_provider
def test_a_replys_id_is_steady_but_differs_between_turns(provider):
    def written(*messages):
        dialect, request = asking(provider, messages=list(messages))
        return json.loads(dialect.write(request, text="Hi", finish="stop", usage=USAGE).body)["id"]

    assert written() == written() != written({"role": "user", "content": "Again"})


@each_provider
def test_ids_are_replaced_across_chunks_and_times_are_kept(provider):
    dialect, request = asking(provider, stream=True)
    body = dialect.write(request, tool_calls=[LOOK_UP], finish="tool_calls", usage=USAGE).body
    body = body.replace(b"\n", b"\r\n")
    chunks = tuple(Chunk(start / 7, body[start : start + 7]) for start in range(0, len(body), 7))
    reply = replace(dialect.error(200), chunks=chunks, streamed=True)
    renamed = dialect.with_call_ids(reply, {"call_1": "call_9"})
    assert renamed.body == body.replace(b"call_1", b"call_9")
    end = next(event.end for event in sse.events(body) if "call_1" in event.data)
    assert next(chunk.at for chunk in renamed.chunks if b"call_9" in chunk.data) == (end - 1) // 7
    assert renamed.chunks[-1] == chunks[-1]


def test_a_format_with_no_dialect_says_that_it_cannot_be_written():
    request = HttpRequest(
        "POST", "https://host/v2/chat", (), "json", {"model": "m", "messages": [], "stream": True}
    )
    dialect = recognise(request)
    assert not dialect.writable
    assert dialect.cut(request, Reading(text=TEXT), "text") is None
    assert json.loads(dialect.error(503).body) == {"error": {"message": "Service Unavailable"}}
    with pytest.raises(UsageError, match="timeout, disconnect or status"):
        dialect.write(request, text="Hi", finish="stop", usage=USAGE)
