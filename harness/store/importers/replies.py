"""Reads a model's reply and its token counts, in the shape of any provider, framework or tracer."""

from dataclasses import replace

from harness.core.exchange import Json
from harness.core.trace import TracedReply
from harness.core.usage import Finish, Usage
from harness.dialects.traced.messages import first, read_messages, role_of, unwrap
from harness.dialects.values import count, dump, mapping, mappings, parse, string
from harness.store.importers.spans import decoded

_FINISHES: dict[str, Finish] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "completed"), "stop"),
    **dict.fromkeys(("tool_call", "tool_calls", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "incomplete"), "length"),
    **dict.fromkeys(("content_filter", "refusal", "safety"), "refusal"),
}
_PART_TYPES = (
    "text",
    "message",
    "reasoning",
    "thinking",
    "function_call",
    "tool_use",
    "tool_call",
    "tool-call",
)

# The names of each count, in lower case and without separators.
_INPUT = ("inputtokens", "prompttokens", "prompttokencount", "prompt", "input")
_OUTPUT = ("outputtokens", "completiontokens", "candidatestokencount", "completion", "output")
_TOTAL = ("totaltokens", "totaltokencount", "total", "tokens")
_CACHE_READ = (
    *("cachereadinputtokens", "prompttokensdetailscachedtokens", "inputtokensdetailscachedtokens"),
    *("inputtokendetailscacheread", "promptdetailscacheread", "promptcachedtokens", "cachedinputtokens"),
    *("inputcacheread", "inputcachedtokens", "cachedcontenttokencount", "detailscachereadtokens"),
    "inputtokendetailscachereadtokens",
)
_CACHE_WRITE = (
    *("cachecreationinputtokens", "cachewriteinputtokens", "inputtokendetailscachecreation"),
    *("promptdetailscachewrite", "promptcachecreationtokens", "inputcachecreation"),
    *("detailscachewritetokens", "inputtokendetailscachewritetokens"),
)
_REASONING = (
    *("reasoningoutputtokens", "reasoningtokens", "completiontokensdetailsreasoningtokens"),
    *("outputtokensdetailsreasoningtokens", "outputtokendetailsreasoning", "completiondetailsreasoning"),
    *("completionreasoningtokens", "outputreasoning", "outputreasoningtokens", "thoughtstokencount"),
    "detailsreasoningtokens",
)
_SEPARATORS = str.maketrans("", "", "._")


def read_reply(output: Json) -> TracedReply | None:
    """Read a reply: a provider's whole body, a message, a list of parts or text. Return None for nothing."""
    if output is None or output in ([], {}, {"output": None}):
        return None
    message, about = _find_message(output)
    found = read_messages(message, "assistant")
    reason = first(about, "finish_reason", "finishReason", "stop_reason", "stopReason", "status")
    usage = read_usage(about.get("usage"), is_from_provider=True)
    if usage.input_tokens is None:
        usage = read_usage(first(about, "usage_metadata", "usageMetadata", "token_usage"))
    model = string(first(about, "model", "model_name", "model_version", "modelVersion"))
    reply_id = string(first(about, "id", "response_id", "responseId"))
    return TracedReply(
        found.text,
        tuple(found.tool_calls),
        read_finish(reason),
        replace(usage, model=model or None),
        None if reply_id.startswith(("lc_", "run-")) else reply_id or None,  # LangChain makes up those ids.
        tuple(thought for thought in found.reasoning if thought),
    )


def _find_message(output: Json) -> tuple[Json, dict[str, Json]]:
    """Return the message in a reply, and the fields of every object around it."""
    about: dict[str, Json] = {}
    while True:
        if isinstance(output, list) and output and _is_wrapper(output[0]):
            output = output[0]  # The others are alternatives to the first.
            continue
        if isinstance(output, list) and len(output) == 1 and role_of(output[0]):
            output = output[0]
        if not isinstance(output, dict):
            is_structured = isinstance(output, list) and not all(map(_is_part, output))
            return (dump(output) if is_structured else output), about
        fields = unwrap(output)
        about = {**fields, **about} if role_of(fields) else {**about, **fields}
        about |= mapping(fields.get("response_metadata")) | mapping(fields.get("generation_info"))
        inner = first(fields, "choices", "generations", "candidates", "message", "output", "messages")
        if inner is None and "parts" in mapping(fields.get("content")):
            inner = fields["content"]
        if role_of(fields) or "parts" in fields or "tool_calls" in fields:
            return output, about
        if not isinstance(inner, dict | list) and not (isinstance(inner, str) and len(fields) == 1):
            is_text = isinstance(fields.get("text"), str) and (
                "index" in fields or "generation_info" in fields
            )
            if is_text:
                return fields["text"], about
            # Any other object is structured output, which the tracer parsed.
            return (output if _is_part(fields) or "content" in fields else dump(output)), about
        output = inner


def _is_wrapper(item: Json) -> bool:
    fields = mapping(item)
    is_choice = not role_of(fields) and bool({"message", "generation_info", "finish_reason"} & fields.keys())
    return isinstance(item, list) or is_choice or "parts" in mapping(fields.get("content"))


def _is_part(item: Json) -> bool:
    kind = string(mapping(item).get("type"))
    return (
        bool(role_of(item))
        or kind in _PART_TYPES
        or kind.endswith("_call")
        or mapping(item).keys() == {"text"}
    )


def read_output(value: Json) -> TracedReply | None:
    """Read a reply that may be JSON text. Text that is only the model's own JSON stays exactly as it is."""
    output = decoded(value)
    reply = read_reply(output)
    if isinstance(value, str) and output is not value and (reply is None or reply.text == dump(output)):
        return None if value.strip() in ("{}", "[]") else TracedReply(value)
    return reply


def read_finish(reason: Json) -> Finish | None:
    """Return the neutral name for a finish reason, or for the first in a list of them."""
    reason = decoded(reason)
    if isinstance(reason, list) and reason:
        reason = reason[0]
    if isinstance(reason, dict):
        reason = first(reason, "finish_reason", "unified")
    return _FINISHES.get(string(reason).lower().replace("-", "_").removeprefix("finishreason."))


def read_usage(fields: Json, *, is_from_provider: bool = False) -> Usage:
    """Read token counts, so that input includes cached tokens and output includes reasoning.

    Anthropic and Bedrock leave cached tokens out of the input, and so does Langfuse. Gemini and Langfuse
    leave reasoning out of the output. A total, where there is one, shows what was left out.
    """
    counts: dict[str, int] = {}
    _collect(counts, "", mapping(decoded(fields)))
    if not counts:
        return Usage()
    given, made, total, read, written, reasoning = (
        first(counts, *names) for names in (_INPUT, _OUTPUT, _TOTAL, _CACHE_READ, _CACHE_WRITE, _REASONING)
    )
    cached, missing = (read or 0) + (written or 0), (total or 0) - (given or 0) - (made or 0)
    is_anthropic = bool({"cachereadinputtokens", "cachecreationinputtokens"} & counts.keys())
    if total is None:
        lacks_cache = "input" in counts or (is_from_provider and is_anthropic and "inputtokens" in counts)
        lacks_reasoning = "outputreasoning" in counts or "thoughtstokencount" in counts
    else:
        lacks_cache = missing in (cached, cached + (reasoning or 0))
        lacks_reasoning = (
            missing in (reasoning, cached + (reasoning or 0)) and "reasoningtokens" not in counts
        )
    if given is not None and (lacks_cache or cached > given):
        given += cached
    if made is not None and lacks_reasoning:
        made += reasoning or 0
    return Usage(
        None,
        given,
        made,
        read,
        written,
        cache_write_1h_tokens=counts.get("cachecreationephemeral1hinputtokens"),
        reasoning_tokens=reasoning,
    )


def _collect(counts: dict[str, int], prefix: str, fields: dict[str, Json]) -> None:
    for name, value in fields.items():
        key = prefix + name.translate(_SEPARATORS).lower()
        if isinstance(value, dict):
            _collect(counts, key, value)
        elif (number := count(parse(value) if isinstance(value, str) else value)) is not None:
            counts[key] = number


def any_agent_reply(output: Json) -> TracedReply | None:
    """Read any-agent's `gen_ai.output`, which is text or a list of `tool.name` and `tool.args`."""
    listed = [call for call in mappings(decoded(output)) if "tool.name" in call]
    calls = [{"name": call["tool.name"], "arguments": call.get("tool.args")} for call in listed]
    return read_reply({"role": "assistant", "tool_calls": calls} if calls else output)
