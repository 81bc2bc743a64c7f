"""The parts of a written reply that are the same in every dialect."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256
from http import HTTPStatus
from typing import Literal, TypeAlias

from harness.core.exchange import Chunk, Headers, HttpReply, HttpRequest, Json
from harness.core.usage import Finish, ToolCall, Usage
from harness.dialects.values import encode, mapping, string

Failure: TypeAlias = int | Literal["context_overflow"]

_DELTA_LENGTH = 16


@dataclass(frozen=True, slots=True)
class Turn:
    """What a written reply is to say."""

    id: str
    model: str
    text: str
    tool_calls: tuple[ToolCall, ...]
    finish: Finish | None
    usage: Usage

    @classmethod
    def answering(
        cls, request: HttpRequest, text: str, calls: Sequence[ToolCall], finish: Finish | None, usage: Usage
    ) -> "Turn":
        # The same on every run, yet different for each turn: some frameworks merge messages that share an id.
        digest = sha256(encode([request.body, text, [call.id for call in calls], finish])).hexdigest()
        model = usage.model or string(mapping(request.body).get("model"))
        return cls(digest[:24], model, text, tuple(calls), finish, usage)


def deltas(text: str) -> list[str]:
    return [text[start : start + _DELTA_LENGTH] for start in range(0, len(text), _DELTA_LENGTH)]


def known(**counts: Json) -> dict[str, Json]:
    return {name: value for name, value in counts.items() if value is not None}


def json_reply(status: int, body: Json, headers: Headers = ()) -> HttpReply:
    return HttpReply(status, (("content-type", "application/json"), *headers), (Chunk(0.0, encode(body)),))


def stream_reply(frames: list[bytes]) -> HttpReply:
    headers = (("content-type", "text/event-stream; charset=utf-8"), ("cache-control", "no-cache"))
    return HttpReply(200, headers, tuple(Chunk(0.0, frame) for frame in frames), streamed=True)


def retry_headers(seconds: float | None) -> Headers:
    if seconds is None:
        return ()
    # Retry-After holds whole seconds only, and some clients raise on anything else.
    whole = (("retry-after", str(math.ceil(seconds))),)
    return whole if seconds == int(seconds) else (*whole, ("retry-after-ms", str(math.ceil(seconds * 1000))))


def plain_words(what: Failure) -> str:
    """An error's message where the provider has no wording of its own."""
    if what == "context_overflow":
        return "Input is too long: it exceeds this model's maximum context length."
    try:
        return HTTPStatus(what).phrase
    except ValueError:
        return f"HTTP {what}"
