"""Writes replies and errors in the format of Anthropic's Messages API."""

from collections.abc import Mapping
from dataclasses import replace

from harness.core.exchange import Json, set_only
from harness.core.usage import ToolCall, Usage
from harness.dialects import sse
from harness.dialects.replies import Failure, Turn, arguments_object, default_message, deltas
from harness.dialects.values import dump, mapping, mappings, string

_STOP_REASONS: Mapping[str | None, str] = {
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "refusal": "refusal",
}
# Each error's type and message. Clients detect a context overflow by "prompt is too long".
_ERRORS: Mapping[Failure, tuple[str, str]] = {
    "context_overflow": ("invalid_request_error", "prompt is too long: 204800 tokens > 200000 maximum"),
    400: ("invalid_request_error", "The request is not valid."),
    401: ("authentication_error", "invalid x-api-key"),
    402: ("billing_error", "Your credit balance is too low."),
    403: ("permission_error", "Your API key does not have permission to use the specified resource."),
    404: ("not_found_error", "Not found"),
    413: ("request_too_large", "Request exceeds the maximum allowed number of bytes."),
    429: ("rate_limit_error", "This request would exceed your rate limit. Please try again later."),
    500: ("api_error", "Internal server error"),
    504: ("timeout_error", "Request timed out"),
    529: ("overloaded_error", "Overloaded"),
}


def body(turn: Turn) -> Json:
    """Return the body of a plain reply."""
    content: list[Json] = [_thinking(thought.text, thought.signature) for thought in turn.thoughts]
    if turn.text:
        content.append({"type": "text", "text": turn.text})
    content += [
        _tool_use(call, arguments_object(call.arguments, turn.finish == "length")) for call in turn.tool_calls
    ]
    return _envelope(turn) | {"content": content} | _stop_fields(turn) | {"usage": _usage(turn.usage)}


def frames(turn: Turn) -> list[bytes]:
    """Return the frames of a streamed reply. If the turn has no finish, they stop after the last delta."""
    blocks: list[tuple[Json, list[Json]]] = []
    for thought in turn.thoughts:
        pieces = [{"type": "thinking_delta", "thinking": piece} for piece in deltas(thought.text)]
        pieces.append({"type": "signature_delta", "signature": thought.signature})
        blocks.append((_thinking("", ""), pieces))
    if turn.text:
        pieces = [{"type": "text_delta", "text": piece} for piece in deltas(turn.text)]
        blocks.append(({"type": "text", "text": ""}, pieces))
    for call in turn.tool_calls:
        pieces = [
            {"type": "input_json_delta", "partial_json": piece} for piece in ["", *deltas(call.arguments)]
        ]
        blocks.append((_tool_use(call, {}), pieces))

    initial_usage = replace(turn.usage, output_tokens=turn.usage.output_tokens and 1, reasoning_tokens=None)
    opening: Json = {
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _usage(initial_usage),
    }
    stream = [_frame("message_start", message=_envelope(turn) | opening)]
    for index, (block, pieces) in enumerate(blocks):
        stream.append(_frame("content_block_start", index=index, content_block=block))
        stream += [_frame("content_block_delta", index=index, delta=piece) for piece in pieces]
        if turn.finish is not None or index < len(blocks) - 1:
            stream.append(_frame("content_block_stop", index=index))
    if turn.finish is None:
        return stream
    return [
        *stream,
        _frame("message_delta", delta=_stop_fields(turn), usage=_usage(turn.usage)),
        _frame("message_stop"),
    ]


def error_body(failure: Failure) -> Json:
    """Return Anthropic's error body for a failure."""
    kind = "api_error" if isinstance(failure, int) and failure >= 500 else "invalid_request_error"
    kind, message = _ERRORS.get(failure, (kind, default_message(failure)))
    error = {"type": kind, "message": message}
    return {"type": "error", "error": error, "request_id": "req_harness"}


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    """Replace tool-call ids in place, in a plain reply or one stream event."""
    document = mapping(document)
    message = mapping(document.get("message")) or document
    for block in mappings(message.get("content")) + mappings([document.get("content_block")]):
        if block.get("type") == "tool_use" and (call_id := string(block.get("id"))) in ids:
            block["id"] = ids[call_id]


def _frame(kind: str, **fields: Json) -> bytes:
    return sse.frame(dump({"type": kind, **fields}), kind)


def _envelope(turn: Turn) -> dict[str, Json]:
    return {"id": f"msg_{turn.id}", "type": "message", "role": "assistant", "model": turn.model}


def _stop_fields(turn: Turn) -> dict[str, Json]:
    stop: dict[str, Json] = {"stop_reason": _STOP_REASONS.get(turn.finish, "end_turn"), "stop_sequence": None}
    if turn.finish == "refusal":
        stop["stop_details"] = {"type": "refusal", "category": None, "explanation": None}
    return stop


def _thinking(text: str, signature: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": signature}


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> dict[str, Json]:
    if usage.input_tokens is None or usage.output_tokens is None:
        # Clients require numbers here. Zeros are read back as unknown usage.
        return {"input_tokens": 0, "output_tokens": 0}
    cache_write, cache_write_1h = usage.cache_write_tokens or 0, usage.cache_write_1h_tokens
    lifetimes = None
    if cache_write_1h is not None:
        lifetimes = {
            "ephemeral_5m_input_tokens": max(cache_write - cache_write_1h, 0),
            "ephemeral_1h_input_tokens": cache_write_1h,
        }
    server_tools = None
    if usage.web_searches is not None:
        server_tools = {"web_search_requests": usage.web_searches, "web_fetch_requests": 0}
    tier_field = "speed" if usage.service_tier == "fast" else "service_tier"
    return set_only(
        input_tokens=max(usage.input_tokens - (usage.cache_read_tokens or 0) - cache_write, 0),
        output_tokens=usage.output_tokens,
        cache_read_input_tokens=usage.cache_read_tokens,
        cache_creation_input_tokens=usage.cache_write_tokens,
        cache_creation=lifetimes,
        output_tokens_details=set_only(thinking_tokens=usage.reasoning_tokens) or None,
        server_tool_use=server_tools,
        **{tier_field: usage.service_tier},
    )
