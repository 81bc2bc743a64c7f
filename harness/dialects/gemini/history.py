"""Reads the conversation in a generateContent request, whose fields may be in either of two spellings."""

import re
from collections.abc import Iterator

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import HttpRequest, Json
from harness.dialects.histories import Message, errors_by_turn, paired, settings
from harness.dialects.values import mapping, mappings, string

_TYPES = ("", "string", "number", "integer", "boolean", "array", "object", "null")
# The names under which clients wrap a result, since the format demands an object.
_WRAPPERS = ("result", "output", "return_value", "content")
_DEEPEST_SCHEMA = 32


def conversation(request: HttpRequest) -> Conversation:
    tools = {
        name: mapping(_field(function, "parametersJsonSchema") or _schema(function.get("parameters")))
        for tool in _objects(mapping(request.body).get("tools"))
        for function in mappings(_field(tool, "functionDeclarations"))
        if (name := string(function.get("name")))
    }
    entries: list[Entry] = []
    for entry in (entry for message in _messages(request.body) for entry in message.entries):
        # A client may keep each piece of a stream as a message, and where it was split means nothing.
        if entries and _is_models_text(entry) and _is_models_text(last := entries[-1]):
            assert isinstance(entry, Said) and isinstance(last, Said)
            entries[-1] = Said("assistant", last.content + entry.content)
        else:
            entries.append(entry)
    return Conversation(settings(request.body, "contents"), tools, tuple(entries))


def errors(request: HttpRequest) -> list[str]:
    return errors_by_turn(
        _messages(request.body), "in the turn directly after the call", "contents", first=False
    )


def _messages(body: Json) -> list[Message]:
    messages = []
    for content in _objects(mapping(body).get("contents")):
        role = "assistant" if content.get("role") in ("model", "assistant") else "user"
        parts = _objects(content.get("parts"))
        messages.append((role, [entry for part in parts for entry in _entries(role, part)]))
    return paired(messages)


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
        said = string(rest["text"]) if "text" in rest and not rest.get("thought") else rest
        if said:
            yield Said(role, said), ""


def _is_models_text(entry: Entry) -> bool:
    return isinstance(entry, Said) and entry.role == "assistant" and isinstance(entry.content, str)


def _objects(value: Json) -> list[dict[str, Json]]:
    """One object may stand for a list of one."""
    return [value] if isinstance(value, dict) else mappings(value)


def _field(holder: dict[str, Json], name: str) -> Json:
    return holder.get(name) or holder.get(re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name))


def _schema(given: Json, depth: int = 0) -> dict[str, Json]:
    """Google's own schema as JSON Schema. Its types are in capitals, or are numbers."""
    if depth > _DEEPEST_SCHEMA:
        return {}
    schema = dict(mapping(given))
    kind = schema.pop("type", None)
    kind = _TYPES[kind] if type(kind) is int and 0 <= kind < len(_TYPES) else string(kind).lower()
    if kind and kind in _TYPES:
        schema["type"] = [kind, "null"] if schema.get("nullable") else kind
    if "properties" in schema:
        properties = mapping(schema["properties"])
        schema["properties"] = {name: _schema(inner, depth + 1) for name, inner in properties.items()}
    if "items" in schema:
        schema["items"] = _schema(schema["items"], depth + 1)
    if options := mappings(_field(schema, "anyOf")):
        schema["anyOf"] = [_schema(option, depth + 1) for option in options]
    return schema
