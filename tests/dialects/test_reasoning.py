import json
from copy import deepcopy

import pytest

from harness.core.exchange import Chunk, HttpReply
from harness.dialects import sse
from harness.dialects.reasoning import without_reasoning_in_reply, without_reasoning_in_request
from tests.dialects.sdks import FORMS, PROVIDERS, answer_of, ask

THOUGHT = "a private thought"
THINKING = {"type": "thinking", "thinking": THOUGHT, "signature": THOUGHT}
SEALED = {"type": "redacted_thinking", "data": THOUGHT}
CALL = {"type": "tool_use", "id": "1", "name": "plan", "input": {"reasoning": "kept", "type": "thinking"}}
ITEM = {
    "type": "reasoning",
    "id": "rs_1",
    "summary": [{"type": "summary_text", "text": THOUGHT}],
    "encrypted_content": THOUGHT,
}
FIELDS = {
    "reasoning": THOUGHT,
    "reasoning_content": THOUGHT,
    "reasoning_details": [{"type": "reasoning.text", "text": THOUGHT, "index": 0}],
}


def plain(value):
    return HttpReply(200, (("content-type", "application/json"),), (Chunk(0.5, json.dumps(value).encode()),))


def stream(*values):
    frames = [sse.frame(json.dumps(value), value.get("type")) for value in values]
    return HttpReply(200, (), tuple(Chunk(at, frame) for at, frame in enumerate(frames)), streamed=True)


def openai_reply(streamed):
    head = {
        "id": "c",
        "created": 1,
        "model": "m",
        "usage": {"prompt_tokens": 9, "completion_tokens": 7, "total_tokens": 16},
    }
    message = {"role": "assistant", "content": "Hi", **FIELDS}
    choice = {"index": 0, "finish_reason": "stop", "delta" if streamed else "message": message}
    if streamed:
        return stream(head | {"object": "chat.completion.chunk", "choices": [choice]})
    return plain(head | {"object": "chat.completion", "choices": [choice]})


def anthropic_reply(streamed):
    usage = {"input_tokens": 9, "output_tokens": 7}
    head = {"id": "m", "type": "message", "role": "assistant", "model": "m", "usage": usage}
    if not streamed:
        return plain(head | {"content": [THINKING, SEALED, {"type": "text", "text": "Hi"}]})
    return stream(
        {"type": "message_start", "message": head | {"content": []}},
        {
            "type": "content_block_start",
            "index": 0,
            "content_block": THINKING | {"thinking": "", "signature": ""},
        },
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": THOUGHT}},
        {
            "type": "content_block_delta",
            "index": 0,
            "delta": {"type": "signature_delta", "signature": THOUGHT},
        },
        {"type": "content_block_start", "index": 1, "content_block": SEALED},
        {"type": "content_block_start", "index": 2, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 2, "delta": {"type": "text_delta", "text": "Hi"}},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_sdks_parse_a_blanked_reply_and_its_echo_matches(server, provider, form):
    reply = {"openai": openai_reply, "anthropic": anthropic_reply}[provider](form != "plain")
    blanked = without_reasoning_in_reply(reply)
    assert b"private" not in blanked.body
    assert [chunk.at for chunk in blanked.chunks] == [chunk.at for chunk in reply.chunks]

    for served in (reply, blanked):
        server.respond = lambda _, served=served: answer_of(served)
        received = ask(provider, form, server)
        assert (received.text, received.tokens) == ("Hi", (9, 7))
        if form != "raw":
            echo = (
                received.message
                if provider == "openai"
                else {"role": "assistant", "content": received.message.content}
            )
            ask(provider, form, server, [echo])
    if form != "raw":
        original, echoed = server.seen[1].json, server.seen[3].json
        assert THOUGHT in json.dumps(original)
        assert without_reasoning_in_request(original) == without_reasoning_in_request(echoed)


@pytest.mark.parametrize(
    "reply",
    [
        plain({"output": [ITEM], "reasoning": {"summary": "kept"}}),
        stream(
            {"type": "response.reasoning_summary_text.delta", "delta": THOUGHT},
            {"type": "response.reasoning_summary_part.done", "part": ITEM["summary"][0]},
            {"type": "response.output_text.delta", "delta": "kept"},
            {"type": "response.output_item.done", "item": ITEM},
            {"type": "response.completed", "response": {"output": [ITEM]}},
        ),
        plain(
            [{"candidates": [{"content": {"parts": [{"text": THOUGHT, "thought": True}, {"text": "kept"}]}}]}]
        ),
        plain(
            {
                "output": {
                    "message": {
                        "content": [
                            {"reasoningContent": {"reasoningText": {"text": THOUGHT}}},
                            {"text": "kept"},
                        ]
                    }
                }
            }
        ),
        plain(
            {
                "choices": [
                    {"message": {"content": [THINKING | {"thinking": [{"text": THOUGHT}]}, {"text": "kept"}]}}
                ]
            }
        ),
        plain({"content": [THINKING, CALL]}),
        HttpReply(
            200, (), (Chunk(0, b'{"message":{"thinking":"private"}}\n{"message":{"content":"kept"}}\n'),)
        ),
    ],
    ids=["responses", "responses-stream", "gemini", "bedrock", "mistral", "anthropic", "ollama"],
)
def test_only_reasoning_is_blanked(reply):
    body = without_reasoning_in_reply(reply).body
    assert b"private" not in body
    assert b"kept" in body


@pytest.mark.parametrize(
    "reply", [openai_reply(False), openai_reply(True), anthropic_reply(False), anthropic_reply(True)]
)
def test_a_reply_that_breaks_off_anywhere_keeps_no_reasoning(reply):
    for end in range(len(reply.body)):
        broken = HttpReply(200, (), (Chunk(0, reply.body[:end]),))
        blanked = without_reasoning_in_reply(broken)
        assert b"a priv" not in blanked.body
        assert len(sse.events(blanked.body)) == len(sse.events(broken.body))


def test_a_reply_with_no_reasoning_keeps_its_bytes():
    reply = plain({"content": [CALL], "choices": [{"message": {"reasoning": None, "content": "é"}}]})
    assert without_reasoning_in_reply(reply) is reply


@pytest.mark.parametrize(
    ("history", "item", "expected"),
    [
        (
            "messages",
            {"role": "assistant", "content": "Hi", **FIELDS},
            {"role": "assistant", "content": "Hi"},
        ),
        (
            "messages",
            {"role": "assistant", "content": [THINKING, SEALED, CALL]},
            {"role": "assistant", "content": [CALL]},
        ),
        ("input", ITEM, {"type": "reasoning", "id": "rs_1", "summary": []}),
        (
            "contents",
            {"role": "model", "parts": [{"text": THOUGHT, "thought": True}]},
            {"role": "model", "parts": []},
        ),
    ],
)
def test_a_body_and_its_items_lose_the_same(history, item, expected):
    result = {"role": "user", "content": [{"type": "tool_result", "content": [{"reasoning": "kept"}]}]}
    rest = {"reasoning": {"effort": "high"}, "tools": [{"input_schema": {"properties": {"reasoning": {}}}}]}
    body = {history: [item, result, "text"], **rest}
    untouched = deepcopy(body)
    after = without_reasoning_in_request(body)
    assert after == {history: [expected, result, "text"], **rest}
    assert [without_reasoning_in_request(each) for each in body[history]] == after[history]
    assert without_reasoning_in_request(after) == after
    assert body == untouched
