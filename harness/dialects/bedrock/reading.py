"""Reads a Converse reply, whole or as a stream of events."""

from collections.abc import Mapping

from harness.core.exchange import Json
from harness.core.usage import Finish, Reading, Usage
from harness.dialects import reports
from harness.dialects.blocks import CallBlock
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


def read(documents: list[dict[str, Json]], whole: bool) -> Reading:
    turn = _Turn()
    for document in documents:
        if whole:
            turn.add_reply(document)
        else:
            for name, event in document.items():
                turn.add_event(name, mapping(event))
    return turn.reading()


def client_call(block: dict[str, Json]) -> dict[str, Json]:
    """The call in a block, unless it is to one of the provider's own tools."""
    call = mapping(block.get("toolUse"))
    return {} if call.get("type") == "server_tool_use" else call


class _Turn:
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
    read, written = (
        count(usage.get(f"cache{what}InputTokens"), usage.get(f"cache{what}InputTokenCount"))
        for what in ("Read", "Write")
    )
    # Here inputTokens is only the part that the cache did not touch.
    fresh = count(usage.get("inputTokens"))
    input_tokens, output_tokens = reports.totals(
        None if fresh is None else fresh + (read or 0) + (written or 0), count(usage.get("outputTokens"))
    )
    for_an_hour = [
        item.get("inputTokens") for item in mappings(usage.get("cacheDetails")) if item.get("ttl") == "1h"
    ]
    router = mapping(mapping(metadata.get("trace")).get("promptRouter"))
    return Usage(
        model=string(router.get("invokedModelId")).rpartition("/")[2] or None,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=count(*for_an_hour),
        service_tier=reports.service_tier(mapping(metadata.get("serviceTier")).get("type"))
        or reports.service_tier(mapping(metadata.get("performanceConfig")).get("latency")),
    )
