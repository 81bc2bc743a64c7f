"""Reads messages in the shape of any provider, framework or tracing convention.

The shapes are those of OpenAI (Chat Completions and Responses), Anthropic, Gemini, Bedrock, OpenTelemetry
GenAI, LangChain, pydantic-ai and the Vercel AI SDK. They overlap so much, and tracers mix them so freely,
that each message and each part is recognised by its own fields.
"""

from collections.abc import Iterator
from dataclasses import field

from harness.core.conversation import Called, Entry, Returned, Said
from harness.core.exchange import Json, set_only
from harness.core.lazy import dataclass
from harness.core.trace import HIDDEN
from harness.core.usage import ToolCall
from harness.dialects.values import dump, mapping, mappings, parse, string

_ROLES = {
    "human": "user",
    "ai": "assistant",
    "model": "assistant",
    "chatbot": "assistant",
    "function": "tool",
    "tool-call": "assistant",
    "tool-response": "user",
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_CALL_TYPES = ("tool_call", "tool-call", "tool_use", "function_call", "function", "custom_tool_call")
_RESULT_TYPES = (
    "tool_call_response",
    "tool_result",
    "tool-result",
    "tool-return",
    "function_call_output",
    "custom_tool_call_output",
)
_REASONING_TYPES = ("thinking", "reasoning", "redacted_thinking")
_RESPONSES_ITEMS = (
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
)
_VERCEL_OUTPUT_TYPES = ("text", "json", "error-text", "error-json", "content")


@dataclass(slots=True)
class Messages:
    """The contents of a list of messages."""

    entries: list[Entry] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    """The calls among the entries, with their arguments as text."""
    reasoning: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        """All the text that is not a tool's result."""
        said = (entry.content for entry in self.entries if isinstance(entry, Said))
        return "".join(content for content in said if isinstance(content, str))


def read_messages(messages: Json, role: str = "user") -> Messages:
    """Read a message, a list of messages or parts, or plain text. `role` is for what names no role."""
    found = Messages()
    for message in _flatten(messages):
        start = len(found.entries)
        _read_message(found, message, role)
        # Tracers disagree on whether a message's text comes before its tool calls or after them.
        found.entries[start:] = sorted(found.entries[start:], key=lambda entry: isinstance(entry, Called))
    return found


def first(fields: dict[str, Json], *names: str) -> Json:
    """Return the value of the first of these fields that is present and not null."""
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def role_of(message: Json) -> str:
    """Return a message's role under its usual name, or "" if it is not a message."""
    message = unwrap(mapping(message))
    role = string(message.get("role"))
    if not role and ("content" in message or "tool_calls" in message):
        kind = string(message.get("type")).lower().removesuffix("chunk").removesuffix("message")
        role = kind if kind in ("human", "ai", "system", "tool", "function") else ""
    role = role.lower().removeprefix("messagerole.")
    return _ROLES.get(role, role)


def is_message(value: Json) -> bool:
    """Return whether a value is a message, or one of the Responses API's items that stand for one."""
    return bool(role_of(value)) or mapping(value).get("type") in _RESPONSES_ITEMS


def unwrap(message: dict[str, Json]) -> dict[str, Json]:
    """Return the message inside one of LangChain's serialised forms, or else the message itself."""
    if "lc" in message and isinstance(message.get("kwargs"), dict):
        path = message.get("id")
        return {"type": path[-1] if isinstance(path, list) and path else "", **message["kwargs"]}
    if message.keys() == {"type", "data"} and "content" in mapping(message["data"]):
        return {**message["data"], "type": message["type"]}
    return message


def _flatten(value: Json) -> Iterator[Json]:
    if isinstance(value, list):
        for item in value:
            yield from _flatten(item)
    elif value is not None:
        yield value


def _read_message(found: Messages, message: Json, default_role: str) -> None:
    role = role_of(message)
    if not role and not ({"parts", "tool_calls"} & mapping(message).keys() or _is_bare_content(message)):
        _read_part(found, message, default_role)
        return
    message, role = unwrap(message), role or default_role
    content = first(message, "parts", "content", "contents")
    if role == "tool" and not any(map(_is_result, mappings(content))):
        call_id = string(first(message, "tool_call_id", "toolCallId", "call_id", "id"))
        found.entries.append(Returned(call_id, _result(content), message.get("status") == "error"))
        return
    if thought := string(first(message, "reasoning_content", "reasoning")):
        found.reasoning.append({"text": thought})
    calls_before = len(found.tool_calls)
    for part in _flatten(content):
        _read_part(found, part, role)
    if refusal := string(message.get("refusal")):
        found.entries.append(Said(role, refusal))
    if len(found.tool_calls) == calls_before:  # LangChain has a call both as a part and under `tool_calls`.
        for call in _listed_calls(message):
            _read_call(found, call)


def _is_bare_content(message: Json) -> bool:
    return "content" in mapping(message) and message.get("type") in (None, "message")


def _listed_calls(message: dict[str, Json]) -> list[dict[str, Json]]:
    extra = mapping(message.get("additional_kwargs"))
    for calls in (extra.get("tool_calls"), first(message, "tool_calls", "toolCalls")):
        if listed := mappings(parse(calls) if isinstance(calls, str) else calls):
            return listed if calls is extra.get("tool_calls") else listed + _invalid_calls(message)
    return _invalid_calls(message) or mappings([message.get("function_call") or extra.get("function_call")])


def _invalid_calls(message: dict[str, Json]) -> list[dict[str, Json]]:
    return mappings(message.get("invalid_tool_calls"))


def _is_result(part: dict[str, Json]) -> bool:
    return part.get("type") in _RESULT_TYPES or bool(
        first(part, "function_response", "functionResponse", "toolResult")
    )


def _read_part(found: Messages, part: Json, role: str) -> None:
    if not isinstance(part, dict) or part == HIDDEN:
        if part != "":
            found.entries.append(Said(role, part))
        return
    kind = part.get("type")
    if kind is None:  # Gemini's SDK writes every field of a part, most of them as null.
        part = {name: value for name, value in part.items() if value is not None}
    if kind in _REASONING_TYPES or part.get("thought") is True or "reasoningContent" in part:
        found.reasoning.append(_reasoning(part))
    elif call := mapping(first(part, "function_call", "functionCall", "toolUse")):
        _read_call(found, call)
    elif kind in _CALL_TYPES:
        _read_call(found, part)
    elif _is_result(part):
        _read_result(
            found, mapping(first(part, "function_response", "functionResponse", "toolResult")) or part
        )
    elif kind in _TEXT_TYPES or (kind is None and isinstance(part.get("text"), str)):
        text = first(part, "text", "content")
        if text not in (None, ""):
            found.entries.append(Said(role, text))
    elif kind == "refusal":
        found.entries.append(Said(role, string(first(part, "refusal", "content"))))
    elif block := {
        name: value for name, value in part.items() if name not in ("cache_control", "cachePoint")
    }:
        found.entries.append(Said(role, block))


def _reasoning(part: dict[str, Json]) -> Json:
    part = mapping(mapping(part.get("reasoningContent")).get("reasoningText")) or part
    text = first(part, "thinking", "text", "reasoning", "summary", "content")
    if isinstance(text, str) and text.startswith("[{") and "summary_text" in text:
        text = parse(text, otherwise=text)
    if isinstance(text, list):
        text = "".join(string(piece.get("text")) for piece in mappings(text))
    return set_only(
        text=string(text) or None,
        signature=string(first(part, "signature", "encrypted_content", "data")) or None,
        id=string(part.get("id")) or None,
    )


def _read_call(found: Messages, call: dict[str, Json]) -> None:
    call_id = string(first(call, "call_id", "toolCallId", "tool_call_id", "toolUseId", "id"))
    function = mapping(first(call, "function", "custom")) or call
    name = string(first(function, "name", "toolName", "tool_name"))
    arguments = first(function, "arguments", "args", "input")
    if arguments is None:
        arguments = {}
    if isinstance(arguments, str):
        text, arguments = arguments, parse(arguments or "{}", otherwise=arguments)
    else:
        text = dump(arguments)
    found.entries.append(Called(call_id, name, arguments))
    found.tool_calls.append(ToolCall(call_id, name, text))


def _read_result(found: Messages, part: dict[str, Json]) -> None:
    call_id = string(first(part, "call_id", "tool_use_id", "toolCallId", "tool_call_id", "toolUseId", "id"))
    content = first(part, "response", "result", "output", "content")
    is_error = bool(first(part, "is_error", "isError")) or part.get("status") == "error"
    if part.get("type") == "tool-result" and mapping(content).get("type") in _VERCEL_OUTPUT_TYPES:
        is_error, content = is_error or content["type"].startswith("error"), content.get("value")
    found.entries.append(Returned(call_id, _result(content), is_error))


def _result(content: Json) -> Json:
    """Return a tool's result: text if it is text or text blocks, and otherwise the value."""
    if content is None:
        return ""
    if isinstance(content, list) and content and all(map(_is_text_block, content)):
        return "\n".join(first(block, "text", "content") for block in content)
    return content


def _is_text_block(block: Json) -> bool:
    block = mapping(block)
    is_text = block.get("type") in _TEXT_TYPES or block.keys() == {"text"}
    return is_text and isinstance(first(block, "text", "content"), str)
