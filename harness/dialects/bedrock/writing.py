"""Writes Converse replies as Bedrock does."""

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
    content: list[Json] = [{"text": turn.text}] if turn.text else []
    for call in turn.tool_calls:
        arguments = arguments_object(call.arguments, turn.finish == "length")
        content.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": arguments}})
    return {"output": {"message": {"role": "assistant", "content": content}}} | _stop(turn) | _metadata(turn)


def events(turn: Turn) -> list[tuple[str, Json]]:
    blocks: list[list[tuple[str, Json]]] = []
    if turn.text:  # A text block has no event to open it.
        blocks.append([("contentBlockDelta", {"delta": {"text": piece}}) for piece in deltas(turn.text)])
    for call in turn.tool_calls:
        start = ("contentBlockStart", {"start": {"toolUse": {"toolUseId": call.id, "name": call.name}}})
        inputs = [{"delta": {"toolUse": {"input": piece}}} for piece in deltas(call.arguments)]
        blocks.append([start, *(("contentBlockDelta", piece) for piece in inputs)])
    written: list[tuple[str, Json]] = [("messageStart", {"role": "assistant"})]
    for index, block in enumerate(blocks):
        if turn.finish is not None or index < len(blocks) - 1:
            block.append(("contentBlockStop", {}))
        written += [(name, value | {"contentBlockIndex": index}) for name, value in block]
    if turn.finish is None:
        return written
    return [*written, ("messageStop", _stop(turn)), ("metadata", _metadata(turn))]


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    document = mapping(document)
    opening = mapping(document.get("contentBlockStart")) or document
    content = mapping(mapping(document.get("output")).get("message")).get("content")
    for call in map(client_call, mappings(content) + mappings([opening.get("start")])):
        if call and (call_id := string(call.get("toolUseId"))) in ids:
            call["toolUseId"] = ids[call_id]


def _stop(turn: Turn) -> dict[str, Json]:
    return {"stopReason": _STOP_REASONS.get(turn.finish, "end_turn")}


def _metadata(turn: Turn) -> dict[str, Json]:
    counts, hour, tier = counters(turn.usage), turn.usage.cache_write_1h_tokens, turn.usage.service_tier
    usage = set_only(
        inputTokens=counts.get("input", 0),  # Clients need numbers. Zeros read back as unknown.
        outputTokens=counts.get("output", 0),
        totalTokens=sum(counts.values()),
        cacheReadInputTokens=counts.get("cache-read-input"),
        cacheWriteInputTokens=counts.get("cache-write-input"),
        cacheDetails=[{"ttl": "1h", "inputTokens": hour}] if counts and hour else None,
    )
    return set_only(usage=usage, metrics={"latencyMs": 0}, serviceTier=tier and {"type": tier})
