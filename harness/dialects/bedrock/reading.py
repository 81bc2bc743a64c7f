"""Reads a Bedrock Converse reply, either plain or streamed."""

from collections.abc import Mapping

from harness.core.exchange import Json
from harness.core.usage import Finish, Reading, Usage
from harness.dialects import parsing
from harness.dialects.parsing import CallBlock
from harness.dialects.values import count, mapping, mappings, string

_FINISHES: Mapping[str, Finish] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "guardrail_intervened": "refusal",
    "content_filtered": "refusal",
    "refusal": "refusal",
}


def read(documents: list[dict[str, Json]], is_plain: bool) -> Reading:
    """Return the usage, text and tool calls in a plain reply, or in the events of a stream."""
    reader = _ReplyReader()
    for document in documents:
        if is_plain:
            reader.add_reply(document)
        else:
            for name, event in document.items():
                reader.add_event(name, mapping(event))
    return reader.reading()


def client_call(block: dict[str, Json]) -> dict[str, Json]:
    """Return the tool call in a content block, or an empty dict if it has none for the agent to run."""
    call = mapping(block.get("toolUse"))
    return {} if call.get("type") == "server_tool_use" else call


class _ReplyReader:
    """Accumulates a reply, or the events of a stream, into a `Reading`."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.calls: list[CallBlock] = []
        self.open_calls: dict[int | None, CallBlock] = {}
        self.stop_reason = ""
        self.metadata: dict[str, Json] = {}
        self.terminated = False

    def add_reply(self, reply: dict[str, Json]) -> None:
        for block in mappings(mapping(mapping(reply.get("output")).get("message")).get("content")):
            cited = mappings(mapping(block.get("citationsContent")).get("content"))
            self.text += [string(part.get("text")) for part in [block, *cited]]
            if call := client_call(block):
                self.calls.append(CallBlock(call, closed=True))
        self.stop_reason, self.metadata, self.terminated = string(reply.get("stopReason")), reply, True

    def add_event(self, name: str, event: dict[str, Json]) -> None:
        index = count(event.get("contentBlockIndex"))
        delta = mapping(event.get("delta"))
        match name:
            case "contentBlockStart" if call := client_call(mapping(event.get("start"))):
                self.open_calls[index] = CallBlock(call)
                self.calls.append(self.open_calls[index])
            case "contentBlockDelta" if "toolUse" in delta and index in self.open_calls:
                self.open_calls[index].deltas.append(string(mapping(delta["toolUse"]).get("input")))
            case "contentBlockDelta":
                self.text.append(string(delta.get("text")))
            case "contentBlockStop" if index in self.open_calls:
                self.open_calls.pop(index).closed = True
            case "messageStop":
                self.stop_reason = string(event.get("stopReason"))
            case "metadata":
                self.metadata = event
        self.terminated = bool(self.stop_reason and self.metadata)

    def reading(self) -> Reading:
        finish = _FINISHES.get(self.stop_reason, "other") if self.stop_reason else None
        return Reading(
            usage=_usage(self.metadata),
            text="".join(self.text),
            tool_calls=tuple(call.tool_call("toolUseId") for call in self.calls),
            finish="tool_calls" if finish == "stop" and self.calls else finish,
            terminated=self.terminated,
        )


def _usage(metadata: dict[str, Json]) -> Usage:
    usage = mapping(metadata.get("usage"))
    cache_read, cache_write = (
        count(usage.get(f"cache{operation}InputTokens"), usage.get(f"cache{operation}InputTokenCount"))
        for operation in ("Read", "Write")
    )
    # Bedrock's inputTokens excludes the tokens that were read from or written to the cache.
    uncached = count(usage.get("inputTokens"))
    input_tokens, output_tokens = parsing.totals(
        None if uncached is None else uncached + (cache_read or 0) + (cache_write or 0),
        count(usage.get("outputTokens")),
    )
    one_hour_counts = [
        item.get("inputTokens") for item in mappings(usage.get("cacheDetails")) if item.get("ttl") == "1h"
    ]
    router = mapping(mapping(metadata.get("trace")).get("promptRouter"))
    return Usage(
        model=string(router.get("invokedModelId")).rpartition("/")[2] or None,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cache_read,
        cache_write_tokens=cache_write,
        cache_write_1h_tokens=count(*one_hour_counts),
        service_tier=parsing.service_tier(mapping(metadata.get("serviceTier")).get("type"))
        or parsing.service_tier(mapping(metadata.get("performanceConfig")).get("latency")),
    )
