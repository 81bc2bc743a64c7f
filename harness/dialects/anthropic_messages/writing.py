"""Writes messages and errors as Anthropic does."""

from collections.abc import Mapping
from dataclasses import replace

from harness.core.exchange import Json, set_only
from harness.core.usage import ToolCall, Usage
from harness.dialects import sse
from harness.dialects.replies import Failure, Turn, arguments_object, deltas, plain_words
from harness.dialects.values import dump, mapping, mappings, string

_STOP_REASONS: Mapping[str | None, str] = {
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "refusal": "refusal",
}
# The type and message of each. Clients detect an overflow by "prompt is too long".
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
    content: list[Json] = [{"type": "text", "text": turn.text}] if turn.text else []
    content += [
        _tool_use(call, arguments_object(call.arguments, turn.finish == "length")) for call in turn.tool_calls
    ]
    return _head(turn) | {"content": content} | _stop(turn) | {"usage": _usage(turn.usage)}


def frames(turn: Turn) -> list[bytes]:
    blocks: list[tuple[Json, list[Json]]] = []
    if turn.text:
        pieces = [{"type": "text_delta", "text": piece} for piece in deltas(turn.text)]
        blocks.append(({"type": "text", "text": ""}, pieces))
    for call in turn.tool_calls:
        pieces = [
            {"type": "input_json_delta", "partial_json": piece} for piece in ["", *deltas(call.arguments)]
        ]
        blocks.append((_tool_use(call, {}), pieces))

    so_far = replace(turn.usage, output_tokens=turn.usage.output_tokens and 1, reasoning_tokens=None)
    opening: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(so_far)}
    written = [_frame("message_start", message=_head(turn) | opening)]
    for index, (block, pieces) in enumerate(blocks):
        written.append(_frame("content_block_start", index=index, content_block=block))
        written += [_frame("content_block_delta", index=index, delta=piece) for piece in pieces]
        if turn.finish is not None or index < len(blocks) - 1:
            written.append(_frame("content_block_stop", index=index))
    if turn.finish is None:
        return written
    return [
        *written,
        _frame("message_delta", delta=_stop(turn), usage=_usage(turn.usage)),
        _frame("message_stop"),
    ]


def error_body(what: Failure) -> Json:
    kind = "api_error" if isinstance(what, int) and what >= 500 else "invalid_request_error"
    kind, words = _ERRORS.get(what, (kind, plain_words(what)))
    error = {"type": kind, "message": words}
    return {"type": "error", "error": error, "request_id": "req_harness"}


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    document = mapping(document)
    message = mapping(document.get("message")) or document
    for block in mappings(message.get("content")) + mappings([document.get("content_block")]):
        if block.get("type") == "tool_use" and (call_id := string(block.get("id"))) in ids:
            block["id"] = ids[call_id]


def _frame(kind: str, **fields: Json) -> bytes:
    return sse.frame(dump({"type": kind, **fields}), kind)


def _head(turn: Turn) -> dict[str, Json]:
    return {"id": f"msg_{turn.id}", "type": "message", "role": "assistant", "model": turn.model}


def _stop(turn: Turn) -> dict[str, Json]:
    stop: dict[str, Json] = {"stop_reason": _STOP_REASONS.get(turn.finish, "end_turn"), "stop_sequence": None}
    if turn.finish == "refusal":
        stop["stop_details"] = {"type": "refusal", "category": None, "explanation": None}
    return stop


def _tool_use(call: ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _usage(usage: Usage) -> dict[str, Json]:
    if usage.input_tokens is None or usage.output_tokens is None:
        return {"input_tokens": 0, "output_tokens": 0}  # Clients need numbers. These read back as unknown.
    written, written_1h = usage.cache_write_tokens or 0, usage.cache_write_1h_tokens
    lifetimes = None
    if written_1h is not None:
        lifetimes = {
            "ephemeral_5m_input_tokens": max(written - written_1h, 0),
            "ephemeral_1h_input_tokens": written_1h,
        }
    return set_only(
        input_tokens=max(usage.input_tokens - (usage.cache_read_tokens or 0) - written, 0),
        output_tokens=usage.output_tokens,
        cache_read_input_tokens=usage.cache_read_tokens,
        cache_creation_input_tokens=usage.cache_write_tokens,
        cache_creation=lifetimes,
        output_tokens_details=set_only(thinking_tokens=usage.reasoning_tokens) or None,
        server_tool_use=None
        if usage.web_searches is None
        else {"web_search_requests": usage.web_searches, "web_fetch_requests": 0},
        **{"speed" if usage.service_tier == "fast" else "service_tier": usage.service_tier},
    )
