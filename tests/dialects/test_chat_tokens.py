"""The fast path for a chat stream's tokens gives the same reading as the general path."""

import json
import random

import pytest

from harness.core.exchange import Chunk, HttpReply, HttpRequest
from harness.dialects.openai_chat import reading

REQUEST = HttpRequest("POST", "https://model.test/v1/chat/completions", (), "json", {"model": "m"})
ODD = [None, "", "x", 0, 1, True, 0.0, [], {}, {"prompt_tokens": 3, "message": "No"}, "length"]


def token(rng):
    call = {"index": rng.randrange(2), "function": {"arguments": rng.choice("ab")}}
    delta = rng.choice([{"content": rng.choice(["", "c"])}, {"tool_calls": [call]}])
    choice = {"index": 0, "delta": delta}
    frame = {"model": "m", "choices": [choice]}
    places = [
        (frame, ["model", "usage", "error", "x_groq", "service_tier"]),
        (choice, ["index", "finish_reason", "stop_reason", "usage", "error", "message", "text"]),
        (delta, ["content", "refusal", "function_call"]),
        (call, ["index", "id"]),
        (call["function"], ["name", "arguments"]),
    ]
    if rng.random() < 0.3:
        place, names = rng.choice(places)
        place[rng.choice(names)] = rng.choice(ODD)
    return frame


@pytest.mark.parametrize("seed", range(5))
def test_any_stream_reads_alike_either_way(seed, monkeypatch):
    rng = random.Random(seed)
    streams = ("".join(f"data: {json.dumps(token(rng))}\n\n" for _ in range(8)) for _ in range(300))
    replies = [HttpReply(200, (), (Chunk(0, text.encode()),), streamed=True) for text in streams]
    quick = [reading.read(REQUEST, reply) for reply in replies]
    monkeypatch.setattr(reading._ReplyReader, "add_token", lambda turn, frame: False)
    assert quick == [reading.read(REQUEST, reply) for reply in replies]
