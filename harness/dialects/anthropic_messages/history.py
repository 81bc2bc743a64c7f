"""Reads the conversation in an Anthropic Messages request. The system prompt counts as a setting."""

from collections.abc import Iterator

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.histories import Message, errors_by_turn, pieces, result_content, settings
from harness.dialects.values import mapping, mappings, string


def conversation(request: HttpRequest) -> Conversation:
    """Return the request's settings, tools and history."""
    body = mapping(request.body)
    tools = {
        name: mapping(tool.get("input_schema"))
        for tool in mappings(body.get("tools"))
        if (name := string(tool.get("name")))
    }
    entries = tuple(entry for message in mappings(body.get("messages")) for entry in _entries(message))
    return Conversation(settings(request.body), tools, entries)


def errors(request: HttpRequest) -> list[str]:
    """Return a message for each tool call or result that is not paired or named as Anthropic requires."""
    messages = [
        Message(string(message.get("role")), _entries(message))
        for message in mappings(mapping(request.body).get("messages"))
    ]
    unpaired = errors_by_turn(messages, "at the start of the user message directly after the call")
    return unpaired + list(_repeated_ids(messages))


def _repeated_ids(messages: list[Message]) -> Iterator[str]:
    seen = set()
    for position, message in enumerate(messages):
        for call in (entry for entry in message.entries if isinstance(entry, Called)):
            if call.id in seen:
                yield (
                    f"messages[{position}] uses the id {call.id!r} again, but each tool_use id must be "
                    "unique. Add each of the model's turns to the history only once."
                )
            seen.add(call.id)


def _entries(message: dict[str, Json]) -> list[Entry]:
    return [_entry(string(message.get("role")), piece) for piece in pieces(message.get("content"))]


def _entry(role: str, piece: Json) -> Entry:
    match mapping(piece).get("type"):
        case "tool_use":
            return Called(string(piece.get("id")), string(piece.get("name")), piece.get("input"))
        case "tool_result":
            content = result_content(piece.get("content"))
            return Returned(string(piece.get("tool_use_id")), content, piece.get("is_error") is True)
    return Said(role, piece)
