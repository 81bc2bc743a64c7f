"""The parts of a written reply that are the same in every dialect."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from http import HTTPStatus
from typing import Literal, TypeAlias

from harness.core.exchange import Chunk, Headers, HttpReply, HttpRequest, Json
from harness.core.usage import Finish, ToolCall, Usage
from harness.dialects.reports import model_asked_for
from harness.dialects.values import encode, mapping, parse

Failure: TypeAlias = int | Literal["context_overflow"]

CREATED = 1_750_000_000  # Any fixed time: a written reply is the same on every run.
REFUSAL = "I'm sorry, I can't help with that."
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
    asked: dict[str, Json]
    """The request's body."""

    @classmethod
    def answering(
        cls, request: HttpRequest, text: str, calls: Sequence[ToolCall], finish: Finish | None, usage: Usage
    ) -> "Turn":
        # The same on every run, yet different for each turn: some frameworks merge messages that share an id.
        digest = sha256(encode([request.body, text, [call.id for call in calls], finish])).hexdigest()
        model = usage.model or model_asked_for(request) or ""
        return cls(digest[:24], model, text, tuple(calls), finish, usage, mapping(request.body))


def deltas(text: str) -> list[str]:
    return [text[start : start + _DELTA_LENGTH] for start in range(0, len(text), _DELTA_LENGTH)]


def arguments_object(arguments: str, cut_short: bool) -> dict[str, Json]:
    """For a reply that can carry only an object: what can be saved of one that was cut, or an empty one."""
    value = parse(arguments)
    if value is None and cut_short:
        from pydantic_core import from_json

        with suppress(ValueError):  # The same repair as Anthropic's stream helper makes.
            value = from_json(arguments.encode(errors="replace"), allow_partial=True)
    return mapping(value)


def json_reply(status: int, body: Json, headers: Headers = ()) -> HttpReply:
    return HttpReply(status, (("content-type", "application/json"), *headers), (Chunk(0.0, encode(body)),))


def stream_reply(frames: list[bytes], content_type: str) -> HttpReply:
    headers = (("content-type", content_type), ("cache-control", "no-cache"))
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
