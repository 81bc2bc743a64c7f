"""Reads the conversation in a Messages request. The system prompt is among its settings."""

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import Json
from harness.dialects.histories import Pairing, pieces, result_content, settings
from harness.dialects.values import mapping, mappings, string


def conversation(body: Json) -> Conversation:
    asked = mapping(body)
    tools = {
        name: mapping(tool.get("input_schema"))
        for tool in mappings(asked.get("tools"))
        if (name := string(tool.get("name")))
    }
    entries = tuple(entry for message in mappings(asked.get("messages")) for entry in _entries(message))
    return Conversation(settings(body), tools, entries)


def errors(body: Json) -> list[str]:
    pairing = Pairing("at the start of the user message directly after the call")
    previous_role = None
    for position, message in enumerate(mappings(mapping(body).get("messages"))):
        # The provider joins neighbouring messages of one role into a single turn.
        role = message.get("role")
        if role == "assistant" and previous_role != role:
            pairing.close()
        previous_role = role
        for entry in _entries(message):
            if isinstance(entry, Called):
                pairing.called(position, [(entry.id, entry.name)])
            elif isinstance(entry, Returned):
                if role != "user":
                    pairing.close()
                pairing.returned(position, entry.id)
            elif role != "assistant":
                pairing.close()
    pairing.close()
    return pairing.errors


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
