"""Invoke, in which each maker's own format travels inside Bedrock's framing."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from harness.core.conversation import Conversation
from harness.core.exchange import Chunk, HttpReply, HttpRequest, Json
from harness.core.usage import Reading, ToolCall
from harness.dialects import eventstream, sse
from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.base import Dialect
from harness.dialects.bedrock.converse import Converse
from harness.dialects.bedrock.service import Service, chunks, documents, metered
from harness.dialects.openai_chat import OpenAIChat
from harness.dialects.replies import Turn
from harness.dialects.unread import Unread
from harness.dialects.values import as_text, count, mapping, mappings, parse, string


class Invoke(Service):
    def __init__(self, inner: Dialect, speaks_it: Callable[[dict[str, Json]], bool]) -> None:
        self._inner = inner
        self._speaks_it = speaks_it

    def claims(self, request: HttpRequest, path: str) -> bool:
        return super().claims(request, path) and self._speaks_it(mapping(request.body))

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        unwrapped = reply
        if reply is not None and eventstream.is_one(reply.body):
            events = b"".join(sse.frame(as_text(document)) for document in documents(reply))
            unwrapped = replace(reply, chunks=(Chunk(0.0, events),))
        return metered(request, reply, self._inner.read(request, unwrapped))

    def conversation(self, request: HttpRequest) -> Conversation:
        return self._inner.conversation(request)

    def history_errors(self, request: HttpRequest) -> list[str]:
        return self._inner.history_errors(request)

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        return self._inner.with_call_ids(reply, ids)

    def _body(self, turn: Turn) -> Json:
        return self._inner._body(turn)

    def _frames(self, turn: Turn) -> list[bytes]:
        events = sse.events(b"".join(self._inner._frames(turn)))
        return chunks([parse(event.data) for event in events if event.data != sse.DONE], turn)


class Other(Service, Unread):
    """A request in no format that we know. Bedrock still counts its tokens, and the reply may tell more."""

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        said = documents(reply)
        first = said[0] if said else {}
        if first.get("type") in ("message", "message_start"):
            return Invoke(AnthropicMessages(), is_anthropic).read(request, reply)
        if "stopReason" in first or "messageStart" in first:
            return Converse().read(request, reply)
        if "choices" in first:
            return Invoke(OpenAIChat(), is_chat).read(request, reply)
        reading = metered(request, reply, super().read(request, reply))
        usage = reading.usage
        if usage.input_tokens is None:  # An imported file may have had its headers filtered out.
            usage = replace(usage, **_own_counts(first))
        if usage.input_tokens is not None and ("embedding" in first or "embeddings" in first):
            usage = replace(usage, output_tokens=0)
        calls = (  # Cohere
            ToolCall("", string(call.get("name")), as_text(call.get("parameters")))
            for call in mappings(first.get("tool_calls"))
        )
        return replace(reading, usage=usage, tool_calls=tuple(calls))


def _own_counts(reply: dict[str, Json]) -> dict[str, Json]:
    """Titan's and Llama's, in a plain reply."""
    if reply.get("stop_reason", "") is None or "outputText" in reply:
        return {}
    results = [result.get("tokenCount") for result in mappings(reply.get("results"))]
    return {
        "input_tokens": count(reply.get("inputTextTokenCount"), reply.get("prompt_token_count")),
        "output_tokens": count(*results, reply.get("generation_token_count")),
    }


def is_anthropic(body: dict[str, Json]) -> bool:
    return "anthropic_version" in body and "messages" in body


def is_chat(body: dict[str, Json]) -> bool:
    return bool(mappings(body.get("messages")))
