"""Reads a model call or a tool run from a span's attributes, in any of the vocabularies that tracers use.

One span often mixes several vocabularies. So the tables here list every place where a thing can be, with
whole values before flattened ones, and the first place that has it is used.
"""

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from harness.core.conversation import Entry, Returned, Said
from harness.core.exchange import Json, set_only
from harness.core.lazy import lazy_regex
from harness.core.trace import (
    DATED_MODEL,
    EVERY_PARAMETER,
    HIDDEN,
    RESPONSE_SCHEMA,
    STRICT,
    ToolDefinition,
    ToolRun,
    TracedFailure,
    TracedReply,
    TracedRequest,
)
from harness.core.usage import Usage
from harness.dialects.traced.messages import Messages, first, is_message, read_messages, role_of, unwrap
from harness.dialects.traced.requests import (
    HISTORY_FIELDS,
    SYSTEM_FIELDS,
    read_body,
    read_history,
    read_parameters,
    read_tools,
)
from harness.dialects.values import count, mapping, mappings, parse, string
from harness.store.importers.base import UnusableTrace
from harness.store.importers.replies import any_agent_reply, read_finish, read_output, read_reply, read_usage
from harness.store.importers.sources import STANDARD_PARAMETERS, Source, source_of
from harness.store.importers.spans import Span, decoded, unflatten

SpanKind: TypeAlias = Literal["model", "tool", "agent", "other"]

_KIND_ATTRIBUTES = (
    *("ai.operationId", "gen_ai.operation.name", "openinference.span.kind", "mlflow.spanType"),
    *("langsmith.run_type", "braintrust.type", "llm.request.type", "traceloop.span.kind"),
    "langfuse.observation.type",
)
_KINDS: dict[str, SpanKind] = {
    **dict.fromkeys(("chat", "text_completion", "generate_content", "call_llm", "completion"), "model"),
    **dict.fromkeys(("llm", "chat_model", "generation", "dogenerate", "dostream"), "model"),
    **dict.fromkeys(("tool", "execute_tool", "toolcall"), "tool"),
    **dict.fromkeys(("agent", "invoke_agent", "create_agent"), "agent"),
    **dict.fromkeys(("embedding", "embeddings", "doembed", "embed", "embedmany", "rerank", "chain"), "other"),
    **dict.fromkeys(("generatetext", "streamtext", "generateobject", "streamobject", "agent_step"), "other"),
}
_MODEL_MARKERS = (
    *("llm.input_messages.0.message.role", "gen_ai.completion.0.role", "gen_ai.prompt.0.role"),
    *("gen_ai.input.messages", "gen_ai.request.model", "request_data"),
)

_MESSAGES = ("gen_ai.input.messages", "ai.prompt.messages")
_WHOLE_INPUTS = (
    *("input.value", "mlflow.spanInputs", "langsmith.inputs", "braintrust.input", "braintrust.input_json"),
    *("gcp.vertex.agent.llm_request", "request_data", "gen_ai.prompt", "langfuse.observation.input"),
)
_WHOLE_OUTPUTS = (
    *("output.value", "mlflow.spanOutputs", "langsmith.outputs"),
    *("braintrust.output", "braintrust.output_json"),
    *("gcp.vertex.agent.llm_response", "response_data", "gen_ai.completion", "langfuse.observation.output"),
)
_ALWAYS_JSON = (
    *(*_MESSAGES, "gen_ai.output.messages", "gen_ai.tool.definitions", "ai.response.toolCalls"),
    *("gcp.vertex.agent.llm_request", "gcp.vertex.agent.llm_response", "request_data", "response_data"),
    *("mlflow.spanInputs", "mlflow.spanOutputs", "llm.invocation_parameters"),
)
_REQUEST_MODELS = (
    *("gen_ai.request.model", "ai.model.id", "llm.request.model_name"),
    "langfuse.observation.metadata.ls_model_name",
)
_REPLY_MODELS = (
    *("gen_ai.response.model", "ai.response.model", "llm.response.model_name", "llm.model_name"),
    *("mlflow.llm.model", "langfuse.observation.model.name"),
)
_PROVIDERS = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system", "mlflow.llm.provider")
_FINISH_REASONS = ("gen_ai.response.finish_reasons", "llm.finish_reason", "anthropic.message.stop_reason")
_USAGE_PREFIXES = ("gen_ai.usage.", "llm.token_count.", "ai.usage.")
_WHOLE_USAGES = ("mlflow.chat.tokenUsage", "braintrust.metrics", "langfuse.observation.usage_details")
_OTHER_PARAMETERS = {
    "llm.frequency_penalty": "frequency_penalty",
    "llm.presence_penalty": "presence_penalty",
    "llm.user": "user",
    "gen_ai.user": "user",
    "ai.prompt.toolChoice": "tool_choice",
}

_TOOL_NAMES = ("gen_ai.tool.name", "tool.name", "ai.toolCall.name", "traceloop.entity.name")
_TOOL_CALL_IDS = (
    *("gen_ai.tool.call.id", "ai.toolCall.id", "tool.id", "tool_call.id", "langsmith.tool_call_id"),
    *("langfuse.observation.metadata.tool_call_id", "tool_call_id"),
)
_TOOL_ARGUMENTS = (
    *("gen_ai.tool.call.arguments", "ai.toolCall.args", "ai.toolCall.input", "gen_ai.tool.args"),
    *("tool_arguments", "gcp.vertex.agent.tool_call_args", "traceloop.entity.input", *_WHOLE_INPUTS),
)
_TOOL_RESULTS = (
    *("gen_ai.tool.call.result", "ai.toolCall.result", "ai.toolCall.output", "gen_ai.output"),
    *("tool_response", "gcp.vertex.agent.tool_response", "traceloop.entity.output", *_WHOLE_OUTPUTS),
)

_DEFAULT_ATTRIBUTE_LIMIT = 128
_HIDDEN_TEXT = lazy_regex(r"__REDACTED__|\[Scrubbed due to '.*'\]")
_CUT_BY_LANGFUSE = "<truncated due to size exceeding limit>"
_BEGINS_LIKE_MESSAGES = lazy_regex(
    r'\s*\[*\s*\{\s*"(role|messages|model|tools|id|choices|generations|input|content)"'
)
_STATUS = lazy_regex(r"(?i)(?:code|status)\W{1,4}([45]\d\d)\b|^([45]\d\d)\b")
_MESSAGE_EVENT = lazy_regex(r"gen_ai\.(system|developer|user|assistant|tool)\.message")
LENGTH_SETTING = (
    "Raise or unset OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT where the "
    "agent runs, and any limit in the collector."
)


@dataclass(slots=True)
class SpanCall:
    """What one span says about a model call. A call that was traced twice has two of these."""

    span: Span
    source: Source
    request: TracedRequest
    reply: TracedReply | None = None
    about: TracedReply = TracedReply()  # noqa: RUF009
    """The usage, id and finish reason, which a span may have without the reply's content."""
    failure: TracedFailure | None = None
    provider: str | None = None
    reasoning: tuple[Json, ...] = ()
    """The reasoning in the request's history."""
    is_hidden: bool = False
    """Whether the source says that it hid the request."""
    damage: str | None = None
    """Why the span's content cannot be trusted, with the next step."""


def kind_of(span: Span) -> SpanKind:
    """Return what a span stands for."""
    attributes = span.attributes
    for name in _KIND_ATTRIBUTES:
        if kind := _KINDS.get(string(attributes.get(name)).strip('"').rpartition(".")[2].lower()):
            break
    else:
        if "gen_ai.tool.name" in attributes:
            return "tool"
        is_model = any(name in attributes for name in _MODEL_MARKERS) or span.events
        kind = "model" if is_model and "gen_ai.operation.name" not in attributes else "other"
    is_embedding = "embed" in string(first(attributes, *_REQUEST_MODELS, *_REPLY_MODELS))
    return "other" if kind == "model" and is_embedding else kind


def with_event_attributes(span: Span) -> Span:
    """Return the span with the attributes of the event on which the current conventions put its content."""
    for name, fields in span.events:
        if name == "gen_ai.client.inference.operation.details":
            span.attributes = fields | span.attributes
    return span


def read_call(span: Span) -> SpanCall:
    """Read a model span."""
    attributes = _without_quotes(span)
    call = SpanCall(span, source_of(span), TracedRequest(None), failure=_failure(span))
    call.provider = string(first(attributes, *_PROVIDERS)).partition(".")[0] or None
    call.is_hidden = any(_is_hidden(attributes.get(name)) for name in (*_MESSAGES, *_WHOLE_INPUTS))
    try:
        _check_whole(span.attributes)
        call.reply = _reply(span, attributes)
        _read_request(call, attributes)
    except UnusableTrace as error:
        call.damage, call.reply = str(error), None
    call.about = _about(attributes, call.reply or TracedReply())
    return call


def read_tool_run(span: Span) -> ToolRun:
    """Read a tool's span. Its times are left for the caller."""
    attributes = _without_quotes(span)
    result, error = decoded(first(attributes, *_TOOL_RESULTS)), span.error
    if mapping(result).keys() == {"output"}:
        result = result["output"]
    if role_of(result) == "tool":  # LangChain's tools return a message.
        message = unwrap(result)
        result = message.get("content")
        if message.get("status") == "error":
            error = error or str(result)
    arguments = decoded(first(attributes, *_TOOL_ARGUMENTS))
    return ToolRun(
        string(first(attributes, *_TOOL_NAMES)) or span.name.removeprefix("execute_tool "),
        HIDDEN if arguments is None or _is_hidden(arguments) else arguments,
        HIDDEN if (result is None and error is None) or _has_hidden(result) else result,
        error,
        string(first(attributes, *_TOOL_CALL_IDS)),
    )


def _without_quotes(span: Span) -> dict[str, Json]:
    """Return the attributes, decoded where the source writes even plain text as JSON."""
    prefix = "" if "mlflow.spanType" in span.attributes else "langfuse.observation.metadata."
    return {
        name: parse(value, otherwise=value) if isinstance(value, str) and name.startswith(prefix) else value
        for name, value in span.attributes.items()
    }


def _is_hidden(value: Json) -> bool:
    return isinstance(value, str) and _HIDDEN_TEXT.fullmatch(value) is not None


def _has_hidden(value: Json) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_hidden, value.values() if isinstance(value, dict) else value))
    return _is_hidden(value)


def _check_whole(attributes: dict[str, Json]) -> None:
    """Refuse a span in which a value that must be JSON was cut."""
    for name in dict.fromkeys((*_ALWAYS_JSON, *_WHOLE_INPUTS, *_WHOLE_OUTPUTS)):
        value = attributes.get(name)
        if not isinstance(value, str):
            continue
        is_json = (
            name in _ALWAYS_JSON or attributes.get(name.replace("value", "mime_type")) == "application/json"
        )
        if _CUT_BY_LANGFUSE in value[:100]:
            raise UnusableTrace(
                f"Langfuse cut its {name}. Raise LANGFUSE_MAX_EVENT_SIZE_BYTES where the agent runs."
            )
        if is_json or _BEGINS_LIKE_MESSAGES.match(value):
            _whole(name, value)


def _whole(name: str, value: Json) -> Json:
    """Return a value that may be JSON text, and refuse it if that text was cut."""
    if not isinstance(value, str) or not value.lstrip().startswith(("{", "[")) or _is_hidden(value):
        return value
    if (parsed := parse(value)) is None:
        raise UnusableTrace(
            f"Its {name} is cut off: the JSON breaks after {len(value):,} characters. {LENGTH_SETTING}"
        )
    return parsed


def _failure(span: Span) -> TracedFailure | None:
    if span.error is None:
        return None
    status = count(span.attributes.get("http.response.status_code"))
    if (status is None or not 400 <= status < 600) and (found := _STATUS.search(span.error)):
        status = int(found[1] or found[2])
    message = span.error or string(span.attributes.get("error.type")) or "The call failed."
    return TracedFailure(message, status if status and 400 <= status < 600 else None)


def _events(span: Span) -> list[tuple[str, dict[str, Json]]]:
    """Return a span's events, including those that older versions of pydantic-ai list in an attribute."""
    listed = mappings(decoded(span.attributes.get("events")))
    return span.events + [(string(event.get("event.name")), event) for event in listed]


def _flat_messages(span: Span, *prefixes: str) -> list[Json]:
    """Return the messages that are spread over numbered attributes. Refuse them if some were dropped."""
    for prefix in prefixes:
        if items := unflatten(span.attributes, prefix):
            is_full = span.dropped is None and len(span.attributes) == _DEFAULT_ATTRIBUTE_LIMIT
            if span.dropped or is_full or not isinstance(items, list) or None in items:
                raise UnusableTrace(
                    f"The tracer dropped {span.dropped or 'some'} attributes of a model call, so messages "
                    "are missing. Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT (128 by "
                    "default) where the agent runs."
                )
            return [_flat_message(mapping(item)) for item in items]
    return []


def _flat_message(item: dict[str, Json]) -> Json:
    """Turn a message of OpenInference or of older OpenLLMetry into the shape of OpenAI's."""
    message = dict(mapping(item.get("message")) or item)
    if parts := mappings(message.pop("contents", None)):
        blocks = [mapping(part.get("message_content")) for part in parts if "tool_call" not in part]
        message["content"] = [{"type": "text", **block} for block in blocks]
    elif isinstance(blocks := decoded(message.get("content")), list) and "message" not in item:
        kinds = ("text", "image_url", "image", "tool_use", "tool_result", "thinking")
        if blocks and all(mapping(block).get("type") in kinds for block in blocks):
            message["content"] = blocks
    message["tool_calls"] = [call.get("tool_call", call) for call in mappings(message.get("tool_calls"))]
    if message.get("tool_call_id"):
        message["role"] = "tool"
    return message


def _reply(span: Span, attributes: dict[str, Json]) -> TracedReply | None:
    if (messages := decoded(attributes.get("gen_ai.output.messages"))) and isinstance(messages, list):
        choices = [message for message in mappings(messages) if message.get("finish_reason")]
        is_several = (count(attributes.get("gen_ai.request.choice.count")) or 1) > 1
        return _unless_hidden(read_reply(choices[:1] if is_several else messages))
    text = first(attributes, "ai.response.text", "ai.response.object")
    if text is not None or "ai.response.toolCalls" in attributes:
        return read_reply(
            {"role": "assistant", "content": text, "tool_calls": attributes.get("ai.response.toolCalls")}
        )
    if "gen_ai.output" in attributes:
        return any_agent_reply(attributes["gen_ai.output"])
    whole = next(filter(None, (read_output(attributes.get(name)) for name in _WHOLE_OUTPUTS)), None)
    if whole and (whole.id or whole.usage.input_tokens is not None):
        return _unless_hidden(whole)  # It is the provider's own reply.
    if flat := _flat_messages(span, "llm.output_messages.", "gen_ai.completion."):
        return _unless_hidden(read_reply(flat))
    for name, fields in _events(span):
        if name == "gen_ai.choice":
            message = decoded(fields.get("message"))
            message = message if isinstance(message, dict) else {"content": message}
            reply = read_reply({**fields, "message": {"role": "assistant", **message}})
            return reply if reply and (reply.text or reply.tool_calls) else None
    return _unless_hidden(whole)


def _unless_hidden(reply: TracedReply | None) -> TracedReply | None:
    if reply and (_is_hidden(reply.text) or any(_is_hidden(call.arguments) for call in reply.tool_calls)):
        return None
    return reply


def _about(attributes: dict[str, Json], reply: TracedReply) -> TracedReply:
    usages = [reply.usage] if reply.usage.input_tokens is not None else []
    for prefix in _USAGE_PREFIXES if not usages else ():
        named = {name[len(prefix) :]: value for name, value in attributes.items() if name.startswith(prefix)}
        usages.append(read_usage(named))
    usages += [read_usage(attributes[name]) for name in _WHOLE_USAGES if name in attributes]
    usage = next((usage for usage in usages if usage.input_tokens or usage.output_tokens), Usage())
    return TracedReply(
        finish=reply.finish or read_finish(first(attributes, *_FINISH_REASONS)),
        usage=replace(usage, model=reply.usage.model or string(first(attributes, *_REPLY_MODELS)) or None),
        id=string(first(attributes, "gen_ai.response.id", "ai.response.id")) or reply.id,
    )


def _body(attributes: dict[str, Json]) -> dict[str, Json]:
    """Return the input that a span holds whole, as a request body. It is empty if that has no messages."""
    for name in _WHOLE_INPUTS:
        value = decoded(attributes.get(name))
        body = value if isinstance(value, dict) and not is_message(value) else {"messages": value}
        history = (
            decoded(first(body, *HISTORY_FIELDS)) if "messages" in body else first(body, *HISTORY_FIELDS)
        )
        items = history if isinstance(history, list) else [history]
        items = items[0] if items and isinstance(items[0], list) else items
        if any(map(is_message, items)) or (
            body is value and isinstance(history, str) and not _is_hidden(history)
        ):
            return {key: item for key, item in body.items() if key not in HISTORY_FIELDS} | {
                "messages": items
            }
    return {}


def _messages(span: Span, attributes: dict[str, Json], body: dict[str, Json]) -> Json:
    if isinstance(messages := decoded(first(attributes, *_MESSAGES)), list):
        return messages
    if messages := body.get("messages") or _flat_messages(span, "llm.input_messages.", "gen_ai.prompt."):
        return messages
    if messages := [
        {"role": found[1], **fields, "content": _event_content(fields.get("content"))}
        for name, fields in _events(span)
        if (found := _MESSAGE_EVENT.fullmatch(name))
    ]:
        return messages
    prompt = first(attributes, *_WHOLE_INPUTS)
    prompt = mapping(prompt).get("prompts") or prompt
    return prompt if isinstance(decoded(prompt), str | list) and not _is_hidden(prompt) else None


def _event_content(content: Json) -> Json:
    """Decode the blocks that Strands writes as JSON text. Any other text stays as it is."""
    blocks = mappings(decoded(content))
    is_blocks = blocks and all(
        len(block) == 1 and block.keys() & {"text", "toolUse", "toolResult"} for block in blocks
    )
    return blocks if is_blocks else content


def _is_tool_definition(message: Json) -> bool:
    """Return whether a message is one of LangChain's tool definitions, which Langfuse appends to the rest."""
    content = mapping(mapping(message).get("content"))
    is_definition = "function" in content or {"name", "input_schema"} <= content.keys()
    return is_definition and role_of(message) == "tool" and "tool_call_id" not in message


def _is_system(entry: Entry) -> bool:
    return isinstance(entry, Said) and entry.role in ("system", "developer")


def _entries(call: SpanCall, attributes: dict[str, Json], found: Messages, system: Json) -> tuple[Entry, ...]:
    entries = found.entries
    if call.source.system_last and call.provider == "anthropic":
        entries = sorted(entries, key=lambda entry: not _is_system(entry))
    system = _whole("gen_ai.system_instructions", attributes.get("gen_ai.system_instructions")) or system
    if not system and not any(map(_is_system, entries)):
        # The Responses API repeats its instructions in the reply, which is the only place some sources look.
        echoes = (mapping(decoded(attributes.get(name))) for name in (*_WHOLE_OUTPUTS, "braintrust.metadata"))
        system = next(
            filter(None, (echo.get("instructions") for echo in echoes if "created_at" in echo)), None
        )
    prompt = list(read_history(system, None))
    return tuple(map(_with_hidden, entries if entries[: len(prompt)] == prompt else prompt + entries))


def _with_hidden(entry: Entry) -> Entry:
    if isinstance(entry, Said | Returned):
        return replace(entry, content=HIDDEN) if _has_hidden(entry.content) else entry
    return replace(entry, arguments=HIDDEN) if _has_hidden(entry.arguments) else entry


def _read_request(call: SpanCall, attributes: dict[str, Json]) -> None:
    body, source = _body(attributes), call.source
    settings, recorded, is_echo = _settings(source, attributes, body)
    call.provider = call.provider or string(settings.pop("provider", None)) or None
    whole = read_body(settings)
    messages = _messages(call.span, attributes, body)
    listed = [message["content"] for message in mappings(messages) if _is_tool_definition(message)]
    if listed:
        messages = [message for message in messages if not _is_tool_definition(message)]
    found = read_messages(messages)
    system = first(body, *SYSTEM_FIELDS) or first(mapping(body.get("config")), *SYSTEM_FIELDS)
    has_content = any(
        isinstance(entry, Said) or (isinstance(entry, Returned) and entry.content) for entry in found.entries
    )
    entries = _entries(call, attributes, found, system) if has_content else None

    tools = whole.tools or read_body(body).tools or read_tools(listed) or _tools(call.span, attributes)
    is_complete = bool(whole.model or first(attributes, *_REQUEST_MODELS)) and not call.is_hidden
    uses_tools = bool(found.tool_calls or (call.reply and call.reply.tool_calls))
    has_no_tools = source.records_tools and is_complete and not uses_tools and entries is not None

    unknown = source.unknown
    if tools and (strict := _pydantic_strict(attributes)) and call.provider == "openai":
        tools = tuple(replace(tool, strict=strict.get(tool.name)) for tool in tools)
        unknown = tuple(name for name in unknown if name != STRICT)
    model = (None if is_echo else whole.model) or string(first(attributes, *_REQUEST_MODELS))
    if not model and (model := whole.model or string(first(attributes, *_REPLY_MODELS))):
        unknown += (DATED_MODEL,)
    parameters = whole.parameters
    schema = mapping(decoded(attributes.get("gen_ai.request.structured_output_schema")))
    if "properties" in schema and "response_format" not in parameters:
        parameters = parameters | {RESPONSE_SCHEMA: schema}
    defaults = {
        name: value for name, value in parameters.items() if is_echo or source.defaults.get(name, ()) == value
    }
    call.reasoning = tuple(found.reasoning)
    call.request = TracedRequest(
        entries,
        model or None,
        tools if tools or has_no_tools else None,
        {name: value for name, value in parameters.items() if name not in defaults},
        () if is_echo or (call.span.dropped and not body) else recorded,
        defaults,
        unknown,
    )


def _settings(
    source: Source, attributes: dict[str, Json], body: dict[str, Json]
) -> tuple[dict[str, Json], tuple[str, ...], bool]:
    """Return a call's model and parameters, those that the source records, and whether they are echoes."""
    invoked = mapping(decoded(first(attributes, "invocation_params", "llm.invocation_parameters")))
    if "_type" in invoked:  # LangChain's. Only for OpenAI are they the arguments of the SDK's call.
        if invoked["_type"] == "openai-chat" and not invoked.keys() & {
            "use_responses_api",
            "response_format",
        }:
            return {k: v for k, v in invoked.items() if not k.startswith("ls_")}, (EVERY_PARAMETER,), False
        return _standard(invoked), (), False
    if source.name == "langfuse":
        given = mapping(decoded(attributes.get("langfuse.observation.model.parameters")))
        given = {name: decoded(value) for name, value in given.items() if name != "service_tier"}
        if str(given.get("max_tokens")).lower() in ("inf", "infinity"):
            del given["max_tokens"]
        return _standard(given | body), source.recorded if given else (), False
    if metadata := mapping(attributes.get("braintrust.metadata")):
        is_echo = "created_at" in metadata
        return _standard(metadata) | set_only(provider=metadata.get("provider")), source.recorded, is_echo
    if "model" in body and source.recorded and not source.echoes_parameters:
        return {name: value for name, value in body.items() if name != "messages"}, source.recorded, False
    if EVERY_PARAMETER in source.recorded:  # It is a function of the user's, and not the SDK's call.
        return _standard(body), (), False
    named = {
        name[len(prefix) :]: decoded(value)
        for name, value in attributes.items()
        for prefix in ("ai.settings.", "gen_ai.request.")
        if name.startswith(prefix)
    }
    named |= {neutral: attributes[name] for name, neutral in _OTHER_PARAMETERS.items() if name in attributes}
    if thinking := set_only(
        **{key: attributes.get(f"anthropic.thinking.{key}") for key in ("type", "budget_tokens")}
    ):
        named["thinking"] = thinking
    return (
        _standard(body | invoked | named),
        source.recorded,
        source.echoes_parameters or "created_at" in invoked,
    )


def _standard(fields: dict[str, Json]) -> dict[str, Json]:
    """Return the model, the tools and the providers' parameters among fields that may hold anything."""
    parameters = read_parameters(fields)
    kept = {name: parameters[name] for name in (*STANDARD_PARAMETERS, "top_k") if name in parameters}
    if not isinstance(kept.get("response_format", {}), dict):
        del kept["response_format"]  # It is the repr of a class.
    return kept | set_only(model=first(fields, "model", "model_name"), tools=decoded(fields.get("tools")))


def _tools(span: Span, attributes: dict[str, Json]) -> tuple[ToolDefinition, ...]:
    listed = decoded(first(attributes, "gen_ai.tool.definitions", "ai.prompt.tools", "mlflow.chat.tools"))
    if not listed and not span.dropped:
        flat = mappings(unflatten(attributes, "llm.tools."))
        listed = [mapping(item.get("tool")).get("json_schema") for item in flat]
        listed += mappings(unflatten(attributes, "llm.request.functions."))
    tools = read_tools(
        [_whole("tool definition", tool) for tool in listed] if isinstance(listed, list) else []
    )
    for tool in tools:
        _whole(f"schema of the tool {tool.name}", tool.schema)
    return tools


def _pydantic_strict(attributes: dict[str, Json]) -> dict[str, bool | None]:
    """Return `strict` for each tool, which pydantic-ai records apart from the tools' definitions."""
    parameters = mapping(decoded(attributes.get("model_request_parameters")))
    tools = mappings(parameters.get("function_tools")) + mappings(parameters.get("output_tools"))
    return {string(tool.get("name")): True if tool.get("strict") else None for tool in tools}
