"""The quick way through a chat stream's tokens gives what the slow one does."""

import json
import random

import pytest

from harness.core.exchange import Chunk, HttpReply, HttpRequest
from harness.dialects.openai_chat import reading

REQUEST = HttpRequest("POST", "https://model.test/v1/chat/completions", (), "json", {"model": "m"})
ODD = [None, "", "x", 0, 1, True, 0.0, [], {}, {"prompt_tokens": 3, "message": "No"}, "length"]


def token(dice):
    call = {"index": dice.randrange(2), "function": {"arguments": dice.choice("ab")}}
    delta = dice.choice([{"content": dice.choice(["", "c"])}, {"tool_calls": [call]}])
    choice = {"index": 0, "delta": delta}
    frame = {"model": "m", "choices": [choice]}
    places = [
        (frame, ["model", "usage", "error", "x_groq", "service_tier"]),
        (choice, ["index", "finish_reason", "stop_reason", "usage", "error", "message", "text"]),
        (delta, ["content", "refusal", "function_call"]),
        (call, ["index", "id"]),
        (call["function"], ["name", "arguments"]),
    ]
    if dice.random() < 0.3:
        place, names = dice.choice(places)
        place[dice.choice(names)] = dice.choice(ODD)
    return frame


@pytest.mark.parametrize("seed", range(5))
def test_any_stream_reads_alike_either_way(seed, monkeypatch):
    dice = random.Random(seed)
    streams = ("".join(f"data: {json.dumps(token(dice))}\n\n" for _ in range(8)) for _ in range(300))
    replies = [HttpReply(200, (), (Chunk(0, text.encode()),), streamed=True) for text in streams]
    quick = [reading.read(REQUEST, reply) for reply in replies]
    monkeypatch.setattr(reading._Turn, "add_token", lambda turn, frame: False)
    assert quick == [reading.read(REQUEST, reply) for reply in replies]
