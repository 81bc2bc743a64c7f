"""Cassettes of a refund agent, built without running one, for the tests of reviews and gates."""

import json
from datetime import UTC, datetime
from itertools import count

from harness.core.cassette import Cassette, Header, Outcome
from harness.core.exchange import (
    Chunk,
    Exchange,
    FunctionReply,
    FunctionRequest,
    HttpReply,
    HttpRequest,
)
from harness.store import cassettes

_serial = count(1)


def http(method, path, body=None, reply=None, status=200, headers=(), port=8000):
    form = "none" if body is None else "json"
    request = HttpRequest(method, f"http://127.0.0.1:{port}{path}", tuple(headers), form, body)
    chunks = (Chunk(0, json.dumps(reply or {}).encode()),)
    return "http", request, HttpReply(status, (("content-type", "application/json"),), chunks), []


def tool(name, returns="done", inside=(), defaults=(), **arguments):
    request = FunctionRequest(f"shop:{name}", arguments, defaults=defaults)
    return "function", request, FunctionReply(returns), list(inside)


def model(question, answer="Done.", system="You are a helpfull clerk.", name="scripted"):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    reply = {
        "id": f"chatcmpl-{next(_serial)}",
        "model": "scripted",
        "choices": [
            {"index": 0, "message": {"role": "assistant", "content": answer}, "finish_reason": "stop"}
        ],
        "usage": {"prompt_tokens": 100, "completion_tokens": 20},
    }
    return "model", *http("POST", "/v1/chat/completions", {"model": name, "messages": messages}, reply)[1:]


def cassette(*steps, output="Done.", case=None, stale=None, **header):
    trunk = []

    def add(step, parent):
        kind, request, reply, inside = step
        index = len(trunk)
        trunk.append(Exchange(index, kind, request, reply, started=next(_serial), parent=parent, stale=stale))
        for inner in inside:
            add(inner, index)

    for step in steps:
        add(step, None)
    header = Header(datetime(2026, 1, 1, tzinfo=UTC), "1.0.0", "task", **{"tools": (), **header})
    return Cassette(header, tuple(trunk), Outcome("completed", output), case=case)


def save(project, name, *steps, **fields):
    path = project / f"cassettes/{name}.jsonl"
    cassettes.save(path, cassette(*steps, **fields))
    return path
