"""Reads a request's history, model, tools and parameters, whichever provider or framework named them.

Importers read what a trace holds with these functions, and a live request can be read with `read_body`, so
that both sides of a comparison have the same form.
"""

import re
from functools import lru_cache

from harness.core.conversation import Entry
from harness.core.exchange import Json
from harness.core.lazy import lazy_regex
from harness.core.trace import EVERY_PARAMETER, ToolDefinition, TracedRequest
from harness.dialects.traced.messages import first, read_messages
from harness.dialects.values import mapping, mappings, parse, string

SYSTEM_FIELDS = ("system", "instructions", "system_instruction", "systemInstruction")
HISTORY_FIELDS = ("messages", "input", "contents", "prompt")

_NEUTRAL_NAMES = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "choice_count": "n",
    "candidate_count": "n",
}
_NOT_PARAMETERS = frozenset(
    {*HISTORY_FIELDS, "system", "instructions", "system_instruction", "tools", "functions"}
    | {"model", "model_name", "model_id"}
    # These change how a reply is delivered, or are options of a client that never reach the provider.
    | {"stream", "streaming", "stream_options", "stream_usage", "_type", "timeout", "max_retries"}
    | {"extra_headers", "extra_query", "headers", "http_options", "api_key", "base_url"}
)
_NESTED_PARAMETERS = (
    "extra_body",
    "model_kwargs",
    "config",
    "generation_config",
    "inference_config",
    "options",
)
_TOOL_CHOICES = {"any": "required"}
_OMITTED = lazy_regex(r"NOT_GIVEN|<(openai|anthropic)\.(\w+\.)*(Omit|NotGiven) object at \w+>")


def read_body(body: Json) -> TracedRequest:
    """Read a whole request body, or the arguments of an SDK's call. Whatever it lacks was not sent."""
    body = {name: value for name, value in mapping(body).items() if not _is_omitted(value)}
    config = mapping(body.get("config"))
    tools = (
        first(body, "tools", "functions")
        or config.get("tools")
        or mapping(body.get("toolConfig")).get("tools")
    )
    return TracedRequest(
        read_history(
            first(body, *SYSTEM_FIELDS) or first(config, *SYSTEM_FIELDS), first(body, *HISTORY_FIELDS)
        ),
        string(first(body, "model", "model_name", "model_id", "modelId")) or None,
        read_tools(tools),
        read_parameters(body),
        (EVERY_PARAMETER,),
    )


def read_history(system: Json, messages: Json) -> tuple[Entry, ...]:
    """Return the entries of a system prompt and of the messages that follow it."""
    if "parts" in mapping(system):  # Gemini gives its system prompt the user's role.
        system = system["parts"]
    return (*read_messages(system, "system").entries, *read_messages(messages).entries)


def read_tools(tools: Json) -> tuple[ToolDefinition, ...]:
    """Read a list of tool definitions, each of which may be JSON text."""
    found: list[ToolDefinition] = []
    for item in tools if isinstance(tools, list) else ():
        tool = mapping(parse(item) if isinstance(item, str) else item)
        declared = mappings(first(tool, "function_declarations", "functionDeclarations"))
        found += map(_read_tool, declared or ([tool] if tool and "cachePoint" not in tool else []))
    return tuple(found)


def read_parameters(fields: dict[str, Json]) -> dict[str, Json]:
    """Return the parameters among a request's fields, with neutral names and values."""
    found: dict[str, Json] = {}
    for given, value in fields.items():
        name = _neutral_name(given)
        if name in _NOT_PARAMETERS or _is_omitted(value):
            continue
        if name in _NESTED_PARAMETERS and isinstance(value, dict):
            found |= read_parameters(value)
        elif name == "stop":
            found[name] = [value] if isinstance(value, str) else value
        elif name == "tool_choice":
            found |= _read_tool_choice(value)
        elif name == "reasoning" and isinstance(value, dict):
            found |= {f"reasoning_{key}": item for key, item in value.items() if item is not None}
        elif name == "metadata" and "user_id" in mapping(value):
            found["user"] = value["user_id"]
            found[name] = {key: item for key, item in value.items() if key != "user_id"}
        else:
            found[name] = value
    return {name: value for name, value in found.items() if value not in ([], {})}


@lru_cache(maxsize=512)
def _neutral_name(name: str) -> str:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\.", "_", name).lower()
    return _NEUTRAL_NAMES.get(name, name)


def _is_omitted(value: Json) -> bool:
    return value is None or (isinstance(value, str) and _OMITTED.fullmatch(value) is not None)


def _read_tool(tool: dict[str, Json]) -> ToolDefinition:
    function = tool | mapping(first(tool, "function", "custom", "toolSpec"))
    schema = first(
        function,
        "parameters",
        "input_schema",
        "inputSchema",
        "parameters_json_schema",
        "parametersJsonSchema",
    )
    if isinstance(schema, str):
        schema = parse(schema, otherwise=schema)
    if mapping(schema).keys() == {"json"}:
        schema = schema["json"]
    strict = function.get("strict")
    return ToolDefinition(
        string(first(function, "name", "type")) or next(iter(tool), ""),
        string(function.get("description")),
        schema,
        strict if isinstance(strict, bool) else None,
    )


def _read_tool_choice(choice: Json) -> dict[str, Json]:
    """Return `tool_choice` as "auto", "none", "required" or `{"name": ...}`."""
    if isinstance(choice, str):
        choice = parse(choice, otherwise=choice)
    if not isinstance(choice, dict):
        return {"tool_choice": _TOOL_CHOICES.get(string(choice), choice)}
    found: dict[str, Json] = {"tool_choice": choice}
    if name := first(choice | mapping(choice.get("function")), "name", "toolName"):
        found["tool_choice"] = {"name": name}
    elif choice.get("type") in ("auto", "none", "required", "any"):
        found["tool_choice"] = _TOOL_CHOICES.get(choice["type"], choice["type"])
    if "disable_parallel_tool_use" in choice:
        found["parallel_tool_calls"] = not choice["disable_parallel_tool_use"]
    return found
