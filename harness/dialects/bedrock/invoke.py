"""The dialects for Bedrock's Invoke API, which wraps each vendor's own format in Bedrock's framing."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from harness.core.conversation import Conversation
from harness.core.exchange import Chunk, HttpReply, HttpRequest, Json
from harness.core.usage import Reading, ToolCall
from harness.dialects import eventstream, sse
from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.base import Dialect
from harness.dialects.bedrock.converse import Converse
from harness.dialects.bedrock.service import BedrockDialect, chunks, documents, with_bedrock_metadata
from harness.dialects.openai_chat import OpenAIChat
from harness.dialects.replies import Turn
from harness.dialects.unsupported import Unsupported
from harness.dialects.values import as_text, count, mapping, mappings, parse, string


class Invoke(BedrockDialect):
    """Wraps the dialect `inner`, for Invoke requests whose body satisfies `matches_body`."""

    def __init__(self, inner: Dialect, matches_body: Callable[[dict[str, Json]], bool]) -> None:
        self._inner = inner
        self._matches_body = matches_body

    def claims(self, request: HttpRequest, path: str) -> bool:
        return super().claims(request, path) and self._matches_body(mapping(request.body))

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        unwrapped = reply
        if reply is not None and eventstream.is_stream(reply.body):
            events = b"".join(sse.frame(as_text(document)) for document in documents(reply))
            unwrapped = replace(reply, chunks=(Chunk(0.0, events),))
        return with_bedrock_metadata(request, reply, self._inner.read(request, unwrapped))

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


class GenericInvoke(BedrockDialect, Unsupported):
    """An Invoke request in an unknown format.

    Bedrock still counts its tokens, and the reply may show which format it is.
    """

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        parts = documents(reply)
        first = parts[0] if parts else {}
        if first.get("type") in ("message", "message_start"):
            return Invoke(AnthropicMessages(), is_anthropic).read(request, reply)
        if "stopReason" in first or "messageStart" in first:
            return Converse().read(request, reply)
        if "choices" in first:
            return Invoke(OpenAIChat(), is_chat).read(request, reply)
        reading = with_bedrock_metadata(request, reply, super().read(request, reply))
        usage = reading.usage
        if usage.input_tokens is None:  # An imported file may have had its headers filtered out.
            usage = replace(usage, **_counts_in_body(first))
        if usage.input_tokens is not None and ("embedding" in first or "embeddings" in first):
            usage = replace(usage, output_tokens=0)
        calls = (  # Cohere
            ToolCall("", string(call.get("name")), as_text(call.get("parameters")))
            for call in mappings(first.get("tool_calls"))
        )
        return replace(reading, usage=usage, tool_calls=tuple(calls))


def _counts_in_body(reply: dict[str, Json]) -> dict[str, Json]:
    """Return the token counts that Titan and Llama put in a plain reply."""
    if reply.get("stop_reason", "") is None or "outputText" in reply:
        return {}
    results = [result.get("tokenCount") for result in mappings(reply.get("results"))]
    return {
        "input_tokens": count(reply.get("inputTextTokenCount"), reply.get("prompt_token_count")),
        "output_tokens": count(*results, reply.get("generation_token_count")),
    }


def is_anthropic(body: dict[str, Json]) -> bool:
    """Return whether a request body is in the Anthropic Messages format."""
    return "anthropic_version" in body and "messages" in body


def is_chat(body: dict[str, Json]) -> bool:
    """Return whether a request body has a list of messages, as the OpenAI chat format does."""
    return bool(mappings(body.get("messages")))
