"""Reads the conversation in a Gemini request, whose field names may be in camelCase or snake_case."""

import re
from collections.abc import Iterator

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.histories import Message, errors_by_turn, pair_by_name, settings
from harness.dialects.values import mapping, mappings, string

_TYPES = ("", "string", "number", "integer", "boolean", "array", "object", "null")
# The format requires a result to be an object, so clients wrap other values under one of these names.
_WRAPPERS = ("result", "output", "return_value", "content")
_MAX_SCHEMA_DEPTH = 32


def conversation(request: HttpRequest) -> Conversation:
    """Return the request's settings, tools and history."""
    tools = {
        name: mapping(_field(function, "parametersJsonSchema") or _to_json_schema(function.get("parameters")))
        for tool in _objects(mapping(request.body).get("tools"))
        for function in mappings(_field(tool, "functionDeclarations"))
        if (name := string(function.get("name")))
    }
    entries: list[Entry] = []
    for entry in (entry for message in _messages(request.body) for entry in message.entries):
        # A client may store each streamed piece as a message. The split points mean nothing, so join them.
        if entries and _is_assistant_text(entry) and _is_assistant_text(last := entries[-1]):
            assert isinstance(entry, Said) and isinstance(last, Said)
            entries[-1] = Said("assistant", last.content + entry.content)
        else:
            entries.append(entry)
    return Conversation(settings(request.body, "contents"), tools, tuple(entries))


def errors(request: HttpRequest) -> list[str]:
    """Return a message for each tool call or result that is not paired as Gemini requires."""
    return errors_by_turn(
        _messages(request.body), "in the one turn directly after the call", "contents", in_one_message=True
    )


def _messages(body: Json) -> list[Message]:
    messages = []
    for content in _objects(mapping(body).get("contents")):
        role = "assistant" if content.get("role") in ("model", "assistant") else "user"
        parts = _objects(content.get("parts"))
        messages.append((role, [entry for part in parts for entry in _entries(role, part)]))
    return pair_by_name(messages)


def _entries(role: str, part: dict[str, Json]) -> Iterator[tuple[Entry, str]]:
    if call := mapping(_field(part, "functionCall")):
        yield Called(string(call.get("id")), string(call.get("name")), call.get("args") or {}), ""
    elif result := mapping(_field(part, "functionResponse")):
        content: Json = result.get("response")
        failed = bool(mapping(content).get("error"))
        if len(mapping(content)) == 1:
            content = next((content[name] for name in _WRAPPERS if name in content), content)
        if result.get("parts"):
            content = [content, result["parts"]]
        yield Returned(string(result.get("id")), content, failed), string(result.get("name"))
    else:
        rest = {name: value for name, value in part.items() if not name.lower().endswith("signature")}
        content = string(rest["text"]) if "text" in rest and not rest.get("thought") else rest
        if content:
            yield Said(role, content), ""


def _is_assistant_text(entry: Entry) -> bool:
    return isinstance(entry, Said) and entry.role == "assistant" and isinstance(entry.content, str)


def _objects(value: Json) -> list[dict[str, Json]]:
    """Return a list of objects. The format also accepts a single object in place of a list."""
    return [value] if isinstance(value, dict) else mappings(value)


def _field(fields: dict[str, Json], name: str) -> Json:
    """Return a field by its camelCase name, or else by the same name in snake_case."""
    return fields.get(name) or fields.get(re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name))


def _to_json_schema(google_schema: Json, depth: int = 0) -> dict[str, Json]:
    """Convert Google's schema format, whose types are upper-case names or numbers, to JSON Schema."""
    if depth > _MAX_SCHEMA_DEPTH:
        return {}
    schema = dict(mapping(google_schema))
    kind = schema.pop("type", None)
    kind = _TYPES[kind] if type(kind) is int and 0 <= kind < len(_TYPES) else string(kind).lower()
    if kind and kind in _TYPES:
        schema["type"] = [kind, "null"] if schema.get("nullable") else kind
    if "properties" in schema:
        properties = mapping(schema["properties"])
        schema["properties"] = {name: _to_json_schema(inner, depth + 1) for name, inner in properties.items()}
    if "items" in schema:
        schema["items"] = _to_json_schema(schema["items"], depth + 1)
    if options := mappings(_field(schema, "anyOf")):
        schema["anyOf"] = [_to_json_schema(option, depth + 1) for option in options]
    return schema
