"""Helpers that the dialects share for writing replies."""

import math
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from http import HTTPStatus
from typing import Literal, TypeAlias

from harness.core.exchange import Chunk, Headers, HttpReply, HttpRequest, Json
from harness.core.lazy import dataclass
from harness.core.usage import Finish, ToolCall, Usage
from harness.dialects.parsing import model_asked_for
from harness.dialects.values import encode, mapping, parse

Failure: TypeAlias = int | Literal["context_overflow"]

CREATED = 1_750_000_000  # An arbitrary fixed time, so that a written reply is the same on every run.
REFUSAL = "I'm sorry, I can't help with that."
_DELTA_LENGTH = 16


@dataclass(frozen=True, slots=True)
class Thought:
    """A piece of the model's reasoning, which the agent may have to send back."""

    text: str
    signature: str
    id: str = ""
    """The provider's id for it. The Responses API cannot be sent reasoning without one."""


@dataclass(frozen=True, slots=True)
class Turn:
    """The content of a reply that a dialect is about to write."""

    id: str
    model: str
    text: str
    tool_calls: tuple[ToolCall, ...]
    finish: Finish | None
    usage: Usage
    request_body: dict[str, Json]
    thoughts: tuple[Thought, ...] = ()
    stored_id: str | None = None
    """The id under which the provider keeps this reply, if that is known."""

    @classmethod
    def for_request(
        cls, request: HttpRequest, text: str, calls: Sequence[ToolCall], finish: Finish | None, usage: Usage
    ) -> "Turn":
        """Return the turn that answers `request` with this content."""
        # The id is the same on every run but differs between turns, because some frameworks merge messages
        # that share an id.
        digest = sha256(encode([request.body, text, [call.id for call in calls], finish])).hexdigest()
        model = usage.model or model_asked_for(request) or ""
        return cls(digest[:24], model, text, tuple(calls), finish, usage, mapping(request.body))


def deltas(text: str) -> list[str]:
    """Split text into the short pieces in which it is streamed."""
    return [text[start : start + _DELTA_LENGTH] for start in range(0, len(text), _DELTA_LENGTH)]


def arguments_object(arguments: str, cut_short: bool) -> dict[str, Json]:
    """Return tool arguments as an object, for formats that cannot carry invalid JSON.

    If the arguments were cut short, return the part that can be recovered. Any other invalid arguments become
    an empty object.
    """
    value = parse(arguments)
    if value is None and cut_short:
        from pydantic_core import from_json

        with suppress(ValueError):  # Anthropic's stream helper repairs partial JSON in the same way.
            value = from_json(arguments.encode(errors="replace"), allow_partial=True)
    return mapping(value)


def json_reply(status: int, body: Json, headers: Headers = ()) -> HttpReply:
    """Return a plain reply with a JSON body."""
    return HttpReply(status, (("content-type", "application/json"), *headers), (Chunk(0.0, encode(body)),))


def stream_reply(frames: list[bytes], content_type: str) -> HttpReply:
    """Return a streamed reply with one chunk for each frame."""
    headers = (("content-type", content_type), ("cache-control", "no-cache"))
    return HttpReply(200, headers, tuple(Chunk(0.0, frame) for frame in frames), streamed=True)


def retry_headers(seconds: float | None) -> Headers:
    """Return the headers that ask a client to wait before it retries, or none if `seconds` is None."""
    if seconds is None:
        return ()
    # Retry-After holds whole seconds only, and some clients raise on anything else.
    headers = [("retry-after", str(math.ceil(seconds)))]
    if seconds != int(seconds):
        headers.append(("retry-after-ms", str(math.ceil(seconds * 1000))))
    return tuple(headers)


def default_message(failure: Failure) -> str:
    """Return the error message to use when the provider has no wording of its own."""
    if failure == "context_overflow":
        return "Input is too long: it exceeds this model's maximum context length."
    try:
        return HTTPStatus(failure).phrase
    except ValueError:
        return f"HTTP {failure}"
