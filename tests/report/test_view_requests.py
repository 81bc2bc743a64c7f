"""The page stores each message once, and every request can be rebuilt from it."""

import random

import pytest

from harness.core.events import Attempted
from harness.core.exchange import HttpRequest
from harness.core.fast_json import dumps
from harness.core.journal import Entry
from harness.report.viewer.requests import RequestReader, Tables

URL = "https://api.openai.com/v1/chat/completions"


def said(text, role="user"):
    return {"role": role, "content": text}


def read(histories):
    """Return the tables, and the number of each history in them."""
    tables = Tables()
    reader = RequestReader(tables)
    requests = (HttpRequest("POST", URL, (), "json", {"model": "m", "messages": sent}) for sent in histories)
    return tables, [reader.read(Entry(Attempted(0, 0, "model", request))).history for request in requests]


def rebuilt(tables, number):
    base, parts = tables.histories[number]
    earlier = [] if base is None else rebuilt(tables, base)
    texts = []
    for part in parts:
        texts += (
            earlier[slice(*part)] if isinstance(part, tuple) else [tables.texts[tables.items[part][0][1]]]
        )
    return texts


@pytest.mark.parametrize("seed", range(20))
def test_any_edit_of_a_history_comes_back_whole(seed):
    chance, histories = random.Random(seed), [[said("start")]]
    for _ in range(60):
        sent = list(chance.choice(histories[-3:]))
        start = chance.choice([len(sent), len(sent), chance.randrange(len(sent))])
        sent[start : start + chance.randrange(3)] = [
            said(str(chance.randrange(8))) for _ in range(chance.randint(1, 2))
        ]
        histories.append(sent)
    tables, numbers = read(histories)
    assert [rebuilt(tables, number) for number in numbers] == [
        [m["content"] for m in sent] for sent in histories
    ]


SHAPES = {
    "appended": lambda messages, step: messages[: step + 1],
    "a window": lambda messages, step: messages[max(0, step - 50) : step + 1],
    "a changing prompt": lambda messages, step: [said(f"It is {step}.", "system"), *messages[: step + 1]],
    "a moving marker": lambda messages, step: [*messages[:step], {**messages[step], "cache_control": {}}],
    "two in turn": lambda messages, step: messages[step % 2 : step + 1 : 2],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_tables_grow_only_with_what_is_new(shape):
    messages = [said(f"message {number}") for number in range(400)]

    def size(steps):
        tables, _ = read(SHAPES[shape](messages, step) for step in range(steps))
        return len(dumps([tables.texts, tables.items, tables.histories]))

    assert size(400) < 5 * size(100)


@pytest.mark.parametrize(
    ("path", "field", "item"),
    [
        (
            "/v1/messages",
            "messages",
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "tea"}]},
        ),
        ("/v1/responses", "input", {"type": "function_call_output", "call_id": "1", "output": "tea"}),
        (
            "/v1beta/models/m:generateContent",
            "contents",
            {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {"a": "tea"}}}]},
        ),
        (
            "/model/m/converse",
            "messages",
            {"role": "user", "content": [{"toolResult": {"toolUseId": "1", "content": [{"text": "tea"}]}}]},
        ),
    ],
    ids=["anthropic", "responses", "gemini", "bedrock"],
)
def test_each_dialect_can_read_one_item_alone(path, field, item):
    tables, body = Tables(), {"model": "m", "max_tokens": 1, field: [item]}
    request = HttpRequest("POST", f"http://127.0.0.1{path}", (), "json", body)
    assert RequestReader(tables).read(Entry(Attempted(0, 0, "model", request))).body == {
        "model": "m",
        "max_tokens": 1,
    }
    [[(role, text, *_)]] = tables.items
    assert role == "result" and "tea" in tables.texts[text]
