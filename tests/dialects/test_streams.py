"""Every dialect's stream, split or cut at any byte, and spoiled in any field."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.exchange import Chunk, HttpReply, HttpRequest
from harness.core.usage import ToolCall, Usage
from harness.dialects import eventstream, recognise
from harness.dialects.reasoning import without_reasoning_in_reply
from harness.engine.rewrite import rewrite_reply
from tests.dialects.test_reading import spoiled

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "stream": True}
COUNTED = {"stream_options": {"include_usage": True}}
INVOKE = "/model/{}/invoke-with-response-stream".format
WITH_TOOLS = {
    "chat": ("/v1/chat/completions", CHAT | COUNTED),
    "messages": ("/v1/messages", CHAT),
    "responses": ("/v1/responses", {"model": "m", "input": "Hi", "stream": True}),
    "gemini": ("/v1/models/m:streamGenerateContent?alt=sse", {}),
    "gemini list": ("/v1/models/m:streamGenerateContent", {}),
    "converse": ("/model/m/converse-stream", {}),
    "invoke claude": (INVOKE("m"), CHAT | {"anthropic_version": "v"}),
    "invoke nova": (INVOKE("m"), {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}),
    "invoke chat": (INVOKE("m"), CHAT),
    "ollama": ("/api/chat", CHAT),
}
CALLS = WITH_TOOLS | {
    "completions": ("/v1/completions", {"model": "m", "prompt": "Hi", "stream": True} | COUNTED),
    "invoke titan": (INVOKE("amazon.titan-text"), {"inputText": "Hi"}),
    "invoke mistral": (INVOKE("mistral.m"), {"prompt": "Hi"}),
    "ollama generate": ("/api/generate", {"model": "m", "prompt": "Hi"}),
}
TEXT = "Größe 💶 is in /tmp/old-folder/a"
CALL = ToolCall("call_1", "refund", '{"cents":1250}')

each_call = pytest.mark.parametrize("name", CALLS)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=25)


def written(name):
    path, body = CALLS[name]
    request = HttpRequest("POST", "https://any.example" + path, (), "json", body)
    dialect = recognise(request)
    calls, finish = ([CALL], "tool_calls") if name in WITH_TOOLS else ([], "stop")
    reply = dialect.write(request, text=TEXT, tool_calls=calls, finish=finish, usage=Usage("m", 120, 30))
    return dialect, request, reply


def of(body):
    return HttpReply(200, (), (Chunk(0.0, body),), streamed=True)


def find_folder(text):
    start = text.find("/tmp/old-folder")
    return [(start, start + 15, "/new")] if start >= 0 else []


@each_call
@seeded
@given(st.lists(st.floats(0, 1), max_size=30))
def test_a_stream_split_anywhere_is_read_and_edited_alike(name, places):
    dialect, request, whole = written(name)
    body = whole.body
    ends = sorted({0, len(body), *(int(place * len(body)) for place in places)})
    split = replace(whole, chunks=tuple(Chunk(end, body[start:end]) for start, end in pairwise(ends)))
    before = dialect.read(request, split)
    assert (before.text, before.usage.output_tokens, before.terminated) == (TEXT, 30, True)
    assert before.tool_calls == ((CALL,) if name in WITH_TOOLS else ())

    after = rewrite_reply(dialect.with_call_ids(split, {"call_1": "another_id"}), find_folder)
    calls = tuple(replace(call, id="another_id") for call in before.tool_calls)
    assert dialect.read(request, after) == replace(before, text="Größe 💶 is in /new/a", tool_calls=calls)
    assert {chunk.at for chunk in after.chunks} <= set(ends)


@each_call
def test_a_stream_cut_anywhere_claims_no_more_than_arrived(name):
    dialect, request, whole = written(name)
    body = whole.body
    for end in range(0, len(body), 1 if len(body) < 2000 else 3):
        reading = dialect.read(request, of(body[:end]))
        assert TEXT.startswith(reading.text)
        assert reading.usage.output_tokens in (None, 30), end
        if reading.terminated or reading.finish:
            assert (reading.text, reading.tool_calls) == (TEXT, (CALL,) if name in WITH_TOOLS else ()), end


@seeded
@given(st.lists(st.tuples(st.text(min_size=1, max_size=9), st.binary()), max_size=4), st.floats(0, 1))
def test_botocore_finds_the_same_messages_in_any_prefix(items, place):
    from botocore.eventstream import EventStreamBuffer

    body = b"".join(eventstream.frame({":event-type": name}, payload) for name, payload in items)
    for end in (int(place * len(body)), len(body)):
        buffer, theirs = EventStreamBuffer(), []
        for at in range(end):
            buffer.add_data(body[at : at + 1])
            theirs += [(message.headers, message.payload) for message in buffer]
        assert [(message.headers, message.payload) for message in eventstream.messages(body[:end])] == theirs
    assert [(headers[":event-type"], payload) for headers, payload in theirs] == items


def test_a_damaged_frame_ends_the_stream():
    first, second = eventstream.event("a", {}), eventstream.event("b", {"text": "Hi"})
    for at in range(len(second)):
        damaged = second[:at] + bytes([second[at] ^ 1]) + second[at + 1 :]
        assert [message.name for message in eventstream.messages(first + damaged + first)] == ["a"]


def test_the_payload_of_an_incomplete_frame_is_dropped():
    body = eventstream.event("a", {}) + eventstream.chunk(b'"in /tmp/old-folder"')[:-5]
    assert b"bytes" not in rewrite_reply(of(body), find_folder).body


@pytest.mark.parametrize(
    "frame",
    [
        eventstream.event("contentBlockDelta", {"delta": {"reasoningContent": {"text": "Hmm"}}}),
        eventstream.chunk(b'{"contentBlockDelta":{"delta":{"reasoningContent":{"text":"Hmm"}}}}'),
        eventstream.chunk(
            b'{"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":"Hmm"}}'
        ),
    ],
    ids=["converse", "nova", "claude"],
)
def test_reasoning_is_blanked_inside_an_event_stream(frame):
    (before,), (after,) = (
        eventstream.messages(body) for body in (frame, without_reasoning_in_reply(of(frame)).body)
    )
    assert after.data == before.data.replace(b"Hmm", b"")


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("chat", "messages", "gemini list")])
def test_any_field_of_a_reply_may_have_any_type(name):
    dialect, request, _ = written(name)
    url = request.url.replace("streamG", "g").replace("-with-response-stream", "").replace("-stream", "")
    plain = replace(request, url=url, body=request.body | {"stream": False})
    usage = Usage("m", 120, 30, 40, 20, 5, 3, 4, 9, 2, "flex")
    body = dialect.write(plain, text=TEXT, tool_calls=[CALL], finish="tool_calls", usage=usage).body
    for value in spoiled(json.loads(body)):
        reply = of(json.dumps(value).encode())
        assert isinstance(dialect.read(plain, reply).text, str)
        assert dialect.with_call_ids(reply, {"unused": "b"}) == reply
