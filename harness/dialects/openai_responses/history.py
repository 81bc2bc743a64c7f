"""Reads the conversation in an OpenAI Responses request. Its earlier turns may be stored by the provider."""

from collections.abc import Iterator

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.histories import Pairing, pieces, result_content, settings
from harness.dialects.openai_responses.reading import (
    ACTIONS,
    CALLS,
    is_client_call,
    payload_fields,
    tool_call,
)
from harness.dialects.values import mapping, mappings, parse, string


def conversation(request: HttpRequest) -> Conversation:
    """Return the request's settings, tools and history, and any stored history that it continues."""
    schemas = {name: mapping(tool.get("parameters")) for name, tool in tools(request.body).items()}
    entries = tuple(entry for _, entry in _history(request.body))
    body = mapping(request.body)
    thread = string(body.get("conversation")) or string(mapping(body.get("conversation")).get("id"))
    rest = settings(settings(request.body, "input"), "previous_response_id")
    return Conversation(
        rest, schemas, entries, string(body.get("previous_response_id")) or None, thread or None
    )


def tools(body: Json) -> dict[str, dict[str, Json]]:
    """Return the declared tools by name. A tool that is inside a namespace gets a `namespace` field."""
    found = []
    for tool in mappings(mapping(body).get("tools")):
        if tool.get("type") == "namespace":
            found += [inner | {"namespace": tool.get("name")} for inner in mappings(tool.get("tools"))]
        else:
            found.append(tool)
    return {name: tool for tool in found if (name := string(tool.get("name")))}


def errors(request: HttpRequest) -> list[str]:
    """Return a message for each tool call or result that is not paired as OpenAI requires."""
    body, items = mapping(request.body), _items(request.body)
    has_stored_history = bool(body.get("previous_response_id") or body.get("conversation")) or any(
        item.get("type") == "item_reference" or set(item) == {"id"} for item in items
    )
    pairing = Pairing("after the call in the input", "input")
    seen = set()
    for position, entry in _history(request.body):
        if isinstance(entry, Called):
            pairing.add_calls(position, [(entry.id, entry.name)])
            seen.add(entry.id)
        elif isinstance(entry, Returned) and (entry.id in seen or not has_stored_history):
            pairing.add_result(position, entry.id)
    pairing.close()
    return pairing.errors


def _items(body: Json) -> list[dict[str, Json]]:
    value = mapping(body).get("input")
    return [{"role": "user", "content": value}] if isinstance(value, str) else mappings(value)


def _history(body: Json) -> Iterator[tuple[int, Entry]]:
    items = _items(body)
    calls = (item for item in items if string(item.get("type")).endswith("_call"))
    hosted = {string(call.get("call_id")) for call in calls if not is_client_call(call)}
    return ((position, entry) for position, item in enumerate(items) for entry in _entries(item, hosted))


def _is_result(item: dict[str, Json], hosted: set[str]) -> bool:
    kind = string(item.get("type"))
    if not kind.endswith("_output") or string(item.get("call_id")) in hosted - {""}:
        return False
    return kind.removesuffix("_output") in CALLS + ACTIONS or item.get("execution") == "client"


def _entries(item: dict[str, Json], hosted: set[str]) -> Iterator[Entry]:
    kind = item.get("type") or ("message" if "role" in item else "item_reference")
    if is_client_call(item):
        call = tool_call(item)
        yield Called(call.id, call.name, parse(call.arguments, otherwise=call.arguments))
    elif _is_result(item, hosted):
        content = result_content(item["output"]) if "output" in item else payload_fields(item)
        yield Returned(string(item.get("call_id") or item.get("id")), content, item.get("status") == "failed")
    elif kind == "message":
        yield from (Said(string(item.get("role")), piece) for piece in pieces(item.get("content")))
    else:
        yield Said("user" if kind == "mcp_approval_response" else "assistant", item)
