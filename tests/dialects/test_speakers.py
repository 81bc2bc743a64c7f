"""What each host's dialect writes, served to that host's real SDK."""

import json
import re
from dataclasses import replace

import pytest

from harness.core.conversation import Called, Returned, Said
from harness.core.exchange import Chunk
from harness.core.usage import Reading, ToolCall, Usage
from harness.dialects import recognise
from tests.dialects import speakers as s
from tests.dialects.sdks import answer_of, request_of

USAGE = Usage("gemini-3-scripted", 120, 30)
TEXT = "It costs € 1250 💶\nsays call_1"
CALLS = (ToolCall("call_1", "get_order", '{"order_id": "A3"}'), ToolCall("call_2", "get_order", "{}"))
# How each says that the turn ended, ran out of tokens or was refused.
STOPS = {
    s.Responses: ("completed", "incomplete", "refusal"),
    s.Azure: ("stop", "length", "refusal"),
    s.Completions: ("stop", "length", "content_filter"),
    s.Gemini: ("STOP", "MAX_TOKENS", "SAFETY"),
    s.ClaudeOnVertex: ("end_turn", "max_tokens", "refusal"),
    s.Converse: ("end_turn", "max_tokens", "content_filtered"),
    s.Llama: ("stop", "length", "stop"),
    s.Ollama: ("stop", "length", "stop"),
}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK frowns on Completions.
each_speaker = pytest.mark.parametrize("speaker", s.SPEAKERS)
each_form = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture
def parse_with_sdk(server):
    """What the SDK made of a reply, and what the dialect itself reads in it."""

    def parse_with_sdk(talk, make):
        readings = []

        def respond(seen):
            request = request_of(seen)
            reply = make(recognise(request), request)
            readings.append(recognise(request).read(request, reply))
            return answer_of(reply)

        server.respond, parse_with_sdk.readings = respond, readings
        return talk.ask(), readings[-1]

    return parse_with_sdk


def writes(**turn):
    return lambda dialect, request: dialect.write(request, usage=USAGE, **turn)


@each_form
@each_speaker
def test_each_way_to_finish(server, parse_with_sdk, speaker, stream):
    stops = next(words for kind, words in STOPS.items() if issubclass(speaker, kind))
    for finish, stop in zip(("stop", "length", "refusal"), stops, strict=True):
        received, reading = parse_with_sdk(speaker(server.url, stream), writes(text=TEXT, finish=finish))
        text = "" if stop == "SAFETY" else TEXT
        is_apart = stop == "refusal" and speaker in (s.Responses, s.Azure)  # OpenAI has a field for it.
        assert (received.text, received.stop, received.tokens) == ("" if is_apart else text, stop, (120, 30))
        assert (reading.text, reading.terminated, reading.error) == (text, True, None)
        assert (reading.usage.input_tokens, reading.usage.output_tokens) == (120, 30)
        assert reading.finish == ("stop" if stop == stops[0] else finish)


@each_form
@pytest.mark.parametrize("speaker", s.WITH_TOOLS)
def test_calls_under_new_ids_and_their_history(server, parse_with_sdk, speaker, stream):
    def make(dialect, request):
        reply = dialect.write(request, text=TEXT, tool_calls=CALLS, finish="tool_calls", usage=USAGE)
        return dialect.with_call_ids(reply, {"call_1": "a_longer_id"})

    talk = speaker(server.url, stream)
    received, reading = parse_with_sdk(talk, make)
    ids = ["a_longer_id", "call_2"]
    assert ([call.id for call in reading.tool_calls], reading.finish) == (ids, "tool_calls")
    assert [call[0] for call in received.calls] == ([None, None] if speaker is s.Ollama else ids)
    assert (received.text, [json.loads(call[2]) for call in received.calls]) == (
        TEXT,
        [{"order_id": "A3"}, {}],
    )

    def next_request(results):
        again = speaker(server.url, stream)
        again.history = list(talk.history)
        for call, result in zip(received.calls, results, strict=False):
            again.tell(call, result)
        parse_with_sdk(again, writes(text="Done", finish="stop"))
        request = request_of(server.seen[-1])
        return recognise(request).conversation(request).entries, recognise(request).history_errors(request)

    first, second = ["get_order"] * 2 if speaker is s.Ollama else ids
    assert next_request(["shipped", "lost"]) == (
        (
            Said("user", "Where is A3?"),
            Said("assistant", TEXT),
            Called(first, "get_order", {"order_id": "A3"}),
            Called(second, "get_order", {}),
            Returned(first, "shipped"),
            Returned(second, "lost"),
        ),
        [],
    )
    (error,) = next_request(["shipped"])[1]
    assert f"calls get_order (id '{second}'), but no result" in error


@each_speaker
def test_a_cut_stream_passes_silently_and_an_error_in_it_raises(server, parse_with_sdk, speaker):
    def cut(dialect, request):
        return dialect.cut(request, Reading(USAGE, text=TEXT), "text")

    def broken(dialect, request):
        reply = cut(dialect, request)
        return replace(reply, chunks=(*reply.chunks, Chunk(0.0, dialect.stream_error())))

    received, reading = parse_with_sdk(speaker(server.url, True), cut)
    assert (received.text, received.stop) == ("It costs € 12", None)
    assert (reading.text, reading.finish, reading.terminated) == ("It costs € 12", None, False)
    assert reading.usage.output_tokens is None

    with pytest.raises(Exception, match=r"had an error|[oO]verloaded|failed while|error was encountered"):
        parse_with_sdk(speaker(server.url, True), broken)
    assert parse_with_sdk.readings[-1].error


@pytest.mark.parametrize(
    ("speaker", "what", "raised", "words"),
    [
        (s.Responses, "context_overflow", "BadRequestError", "context window.*context_length_exceeded"),
        (s.Responses, 429, "RateLimitError", "rate_limit_exceeded"),
        (s.Completions, 503, "InternalServerError", "server_is_overloaded"),
        (s.Azure, 401, "AuthenticationError", "invalid subscription key"),
        (s.Azure, 429, "RateLimitError", "'code': '429'"),
        (s.Azure, "context_overflow", "BadRequestError", "context_length_exceeded"),
        (s.Gemini, 429, "ClientError", "RESOURCE_EXHAUSTED.*'retryDelay': '7s'"),
        (s.Gemini, "context_overflow", "ClientError", "exceeds the maximum number of tokens allowed"),
        (s.Vertex, 503, "ServerError", "UNAVAILABLE"),
        (s.ClaudeOnVertex, 429, "RateLimitError", "RESOURCE_EXHAUSTED"),
        (s.ClaudeOnVertex, "context_overflow", "BadRequestError", "prompt is too long"),
        (s.ClaudeOnBedrock, 429, "RateLimitError", "Too many requests"),
        (s.Converse, 403, "AccessDeniedException", "access to the model"),
        (s.Converse, 429, "ThrottlingException", "Too many requests"),
        (s.Converse, 503, "ServiceUnavailableException", "unable to process"),
        (s.Converse, 599, "InternalServerException", "HTTP 599"),
        (s.Llama, "context_overflow", "ValidationException", "Input is too long"),
        (s.Ollama, 503, "ResponseError", "Service Unavailable"),
    ],
)
def test_errors(server, parse_with_sdk, speaker, what, raised, words):
    with pytest.raises(Exception) as caught:
        parse_with_sdk(speaker(server.url, False), lambda dialect, _: dialect.error(what, retry_after=7))
    assert type(caught.value).__name__ == raised
    assert re.search(words, f"{caught.value} {getattr(caught.value, 'body', '')}")
    assert parse_with_sdk.readings[-1].error


@each_form
def test_where_arguments_are_objects_a_broken_call_never_arrives(server, parse_with_sdk, stream):
    make = writes(tool_calls=[replace(CALLS[0], arguments="{order_id: 1}")], finish="tool_calls")
    received, _ = parse_with_sdk(s.Gemini(server.url, stream), make)
    assert (received.calls, received.stop) == ([], "MALFORMED_FUNCTION_CALL")
    received, _ = parse_with_sdk(s.Ollama(server.url, stream), make)
    assert (received.calls, received.text) == ([], '{"name": "get_order", "arguments": {order_id: 1}')
