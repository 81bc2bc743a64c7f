"""Reads the conversation in a Bedrock Converse request. The system prompt counts as a setting."""

from collections.abc import Iterator

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.bedrock.reading import client_call
from harness.dialects.histories import Message, errors_by_turn, result_content, settings
from harness.dialects.values import mapping, mappings, string


def conversation(request: HttpRequest) -> Conversation:
    """Return the request's settings, tools and history."""
    declared = mappings(mapping(mapping(request.body).get("toolConfig")).get("tools"))
    tools = {
        name: mapping(mapping(spec.get("inputSchema")).get("json"))
        for spec in (mapping(tool.get("toolSpec")) for tool in declared)
        if (name := string(spec.get("name")))
    }
    entries = tuple(entry for message in _messages(request.body) for entry in message.entries)
    return Conversation(settings(request.body), tools, entries)


def errors(request: HttpRequest) -> list[str]:
    """Return a message for each tool call or result that is not paired as Bedrock requires."""
    return errors_by_turn(
        _messages(request.body), "in the one user message directly after the call", in_one_message=True
    )


def _messages(body: Json) -> list[Message]:
    return [
        Message(string(message.get("role")), list(_entries(message)))
        for message in mappings(mapping(body).get("messages"))
    ]


def _entries(message: dict[str, Json]) -> Iterator[Entry]:
    role, blocks = string(message.get("role")), mappings(message.get("content"))
    # A server-side tool's result is in the same message as its call.
    answered = [
        mapping(block.get("toolResult")).get("toolUseId") for block in blocks if "toolResult" in block
    ]
    for block in blocks:
        call, result = client_call(block), mapping(block.get("toolResult"))
        if call and call.get("toolUseId") not in answered:
            yield Called(string(call.get("toolUseId")), string(call.get("name")), call.get("input"))
        elif result and role != "assistant":
            parts = [_piece(part) for part in mappings(result.get("content"))]
            content = parts[0] if len(parts) == 1 else result_content(parts)
            yield Returned(string(result.get("toolUseId")), content, result.get("status") == "error")
        elif "cachePoint" not in block and (piece := _piece(block)):
            yield Said(role, piece)


def _piece(block: dict[str, Json]) -> Json:
    return block.get("text", block.get("json", block))
