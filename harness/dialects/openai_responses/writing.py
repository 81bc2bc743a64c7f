"""Writes replies in the format of OpenAI's Responses API."""

from collections.abc import Iterator, Mapping

from harness.core.exchange import Json, set_only
from harness.core.usage import Usage
from harness.dialects import sse
from harness.dialects.openai_chat.writing import error_body
from harness.dialects.openai_responses import history
from harness.dialects.openai_responses.reading import ACTIONS, CALLS, is_client_call
from harness.dialects.replies import CREATED, REFUSAL, Thought, Turn, deltas
from harness.dialects.values import dump, mapping, mappings, parse, string

_LAST_IN_SEQUENCE = 1_000_000


def body(turn: Turn) -> Json:
    """Return the body of a plain reply."""
    outcome = {"status": "completed", "output": _output(turn), "usage": _usage(turn.usage)}
    if turn.finish == "length":
        outcome |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if turn.usage.web_searches is not None:
        outcome["tool_usage"] = {"web_search": {"num_requests": turn.usage.web_searches}}
    return _envelope(turn) | outcome


def frames(turn: Turn) -> list[bytes]:
    """Return the frames of a streamed reply. If the turn has no finish, they stop after the last delta."""
    response = body(turn)
    events = _opening_events(turn)
    for index, item in enumerate(response["output"]):
        steps = _message_events(item) if item["type"] == "message" else _call_events(item)
        events += [step | {"output_index": index} for step in steps]
    if turn.finish is None:
        while events[-1]["type"].endswith(".done"):
            events.pop()
    else:
        events.append({"type": f"response.{response['status']}", "response": response})
    return _numbered(events)


def failed_frames(turn: Turn, error: dict[str, Json]) -> list[bytes]:
    """Return the frames of a stream that fails before it has any output."""
    outcome = {"status": "failed", "error": {"code": error["code"], "message": error["message"]}}
    ending = {"type": "response.failed", "response": _envelope(turn) | outcome}
    return _numbered([*_opening_events(turn), {"type": "error", "error": error}, ending])


def stream_error() -> bytes:
    """Return an error frame nested under `error`, as OpenAI sends it. Only the documented form is flat."""
    event = {"type": "error", "error": error_body(500)["error"] | {"code": "server_error"}}
    return sse.frame(dump(event | {"sequence_number": _LAST_IN_SEQUENCE}), "error")


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    """Replace tool-call ids in place, in a plain reply or one stream event."""
    document = mapping(document)
    response = mapping(document.get("response")) or document
    for item in mappings(response.get("output")) + mappings([document.get("item")]):
        if is_client_call(item) and (call_id := string(item.get("call_id"))) in ids:
            item["call_id"] = ids[call_id]


def _opening_events(turn: Turn) -> list[dict[str, Json]]:
    return [
        {"type": f"response.{stage}", "response": _envelope(turn)} for stage in ("created", "in_progress")
    ]


def _numbered(events: list[dict[str, Json]]) -> list[bytes]:
    return [
        sse.frame(dump(event | {"sequence_number": number}), event["type"])
        for number, event in enumerate(events)
    ]


def _envelope(turn: Turn) -> dict[str, Json]:
    envelope: dict[str, Json] = {
        "id": turn.stored_id or f"resp_{turn.id}",
        "object": "response",
        "created_at": CREATED,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "model": turn.model,
        "output": [],
        "parallel_tool_calls": True,
        "previous_response_id": turn.request_body.get("previous_response_id"),
        "tool_choice": "auto",
        "tools": [],
        "usage": None,
    }
    return envelope | set_only(service_tier=turn.usage.service_tier)


def _output(turn: Turn) -> list[dict[str, Json]]:
    items: list[dict[str, Json]] = [_reasoning(thought) for thought in turn.thoughts if thought.id]
    if turn.text or not turn.tool_calls:
        part: Json = {"type": "output_text", "text": turn.text, "annotations": [], "logprobs": []}
        if turn.finish == "refusal":
            part = {"type": "refusal", "refusal": turn.text or REFUSAL}
        items.append({"id": f"msg_{turn.id}", "type": "message", "role": "assistant", "content": [part]})
    tools = history.tools(turn.request_body)
    for number, call in enumerate(turn.tool_calls):
        tool, fields = tools.get(call.name, {}), mapping(parse(call.arguments))
        if not tool and (call.name in ACTIONS or fields.get("execution") == "client"):
            items.append(fields | {"id": f"tc_{turn.id}{number}", "type": call.name, "call_id": call.id})
            continue
        item = {"id": f"fc_{turn.id}{number}", "type": "function_call", "arguments": call.arguments}
        if tool.get("type") == "custom":
            item = {"id": f"ctc_{turn.id}{number}", "type": "custom_tool_call", "input": call.arguments}
        items.append(item | set_only(call_id=call.id, name=call.name, namespace=tool.get("namespace")))
    for item in (item for item in items if item["type"] != "reasoning"):
        item["status"] = "incomplete" if turn.finish == "length" and item is items[-1] else "completed"
    return items


def _reasoning(thought: Thought) -> dict[str, Json]:
    summary = [{"type": "summary_text", "text": thought.text}] if thought.text else []
    return {"id": thought.id, "type": "reasoning", "summary": summary, "encrypted_content": thought.signature}


def _message_events(item: dict[str, Json]) -> Iterator[dict[str, Json]]:
    (part,) = item["content"]
    kind = part["type"]
    field, extra = ("refusal", {}) if kind == "refusal" else ("text", {"logprobs": list[Json]()})
    location = {"item_id": item["id"], "content_index": 0}
    yield {"type": "response.output_item.added", "item": item | {"status": "in_progress", "content": []}}
    yield {"type": "response.content_part.added", **location, "part": part | {field: ""}}
    for piece in deltas(part[field]):
        yield {"type": f"response.{kind}.delta", **location, "delta": piece, **extra}
    yield {"type": f"response.{kind}.done", **location, field: part[field], **extra}
    yield {"type": "response.content_part.done", **location, "part": part}
    yield {"type": "response.output_item.done", "item": item}


def _call_events(item: dict[str, Json]) -> Iterator[dict[str, Json]]:
    if item["type"] not in CALLS:
        yield {"type": "response.output_item.added", "item": item | {"status": "in_progress"}}
        yield {"type": "response.output_item.done", "item": item}
        return
    field = "arguments" if item["type"] == "function_call" else "input"
    kind = f"response.{item['type']}_{field}"
    yield {"type": "response.output_item.added", "item": item | {"status": "in_progress", field: ""}}
    for piece in deltas(item[field]):
        yield {"type": f"{kind}.delta", "item_id": item["id"], "delta": piece}
    yield {"type": f"{kind}.done", "item_id": item["id"], "name": item["name"], field: item[field]}
    yield {"type": "response.output_item.done", "item": item}


def _usage(usage: Usage) -> dict[str, Json] | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {
            "cached_tokens": usage.cache_read_tokens or 0,
            "cache_write_tokens": usage.cache_write_tokens or 0,
        },
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
