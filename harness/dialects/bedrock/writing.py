"""Writes replies in the format of Bedrock's Converse API."""

from collections.abc import Mapping

from harness.core.exchange import Json, set_only
from harness.dialects.bedrock.reading import client_call
from harness.dialects.bedrock.service import counters
from harness.dialects.replies import Turn, arguments_object, deltas
from harness.dialects.values import mapping, mappings, string

_STOP_REASONS: Mapping[str | None, str] = {
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "refusal": "content_filtered",
}


def body(turn: Turn) -> Json:
    """Return the body of a plain reply."""
    content: list[Json] = [{"text": turn.text}] if turn.text else []
    for call in turn.tool_calls:
        arguments = arguments_object(call.arguments, turn.finish == "length")
        content.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": arguments}})
    return (
        {"output": {"message": {"role": "assistant", "content": content}}}
        | _stop_fields(turn)
        | _metadata(turn)
    )


def events(turn: Turn) -> list[tuple[str, Json]]:
    """Return a stream's events as `(name, payload)`. With no finish, they stop after the last delta."""
    blocks: list[list[tuple[str, Json]]] = []
    if turn.text:  # A text block has no event to open it.
        blocks.append([("contentBlockDelta", {"delta": {"text": piece}}) for piece in deltas(turn.text)])
    for call in turn.tool_calls:
        start = ("contentBlockStart", {"start": {"toolUse": {"toolUseId": call.id, "name": call.name}}})
        inputs = [{"delta": {"toolUse": {"input": piece}}} for piece in deltas(call.arguments)]
        blocks.append([start, *(("contentBlockDelta", piece) for piece in inputs)])
    stream: list[tuple[str, Json]] = [("messageStart", {"role": "assistant"})]
    for index, block in enumerate(blocks):
        if turn.finish is not None or index < len(blocks) - 1:
            block.append(("contentBlockStop", {}))
        stream += [(name, value | {"contentBlockIndex": index}) for name, value in block]
    if turn.finish is None:
        return stream
    return [*stream, ("messageStop", _stop_fields(turn)), ("metadata", _metadata(turn))]


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    """Replace tool-call ids in place, in a plain reply or one stream event."""
    document = mapping(document)
    opening = mapping(document.get("contentBlockStart")) or document
    content = mapping(mapping(document.get("output")).get("message")).get("content")
    for call in map(client_call, mappings(content) + mappings([opening.get("start")])):
        if call and (call_id := string(call.get("toolUseId"))) in ids:
            call["toolUseId"] = ids[call_id]


def _stop_fields(turn: Turn) -> dict[str, Json]:
    return {"stopReason": _STOP_REASONS.get(turn.finish, "end_turn")}


def _metadata(turn: Turn) -> dict[str, Json]:
    counts, cache_write_1h, tier = (
        counters(turn.usage),
        turn.usage.cache_write_1h_tokens,
        turn.usage.service_tier,
    )
    usage = set_only(
        inputTokens=counts.get("input", 0),  # Clients require numbers. Zeros are read back as unknown.
        outputTokens=counts.get("output", 0),
        totalTokens=sum(counts.values()),
        cacheReadInputTokens=counts.get("cache-read-input"),
        cacheWriteInputTokens=counts.get("cache-write-input"),
        cacheDetails=[{"ttl": "1h", "inputTokens": cache_write_1h}] if counts and cache_write_1h else None,
    )
    return set_only(usage=usage, metrics={"latencyMs": 0}, serviceTier=tier and {"type": tier})
