"""Writes chat completions and errors as OpenAI does."""

from collections.abc import Mapping

from harness.core.exchange import Json, set_only
from harness.core.usage import ToolCall, Usage
from harness.dialects import sse
from harness.dialects.openai_chat.reading import call_parts
from harness.dialects.replies import CREATED, REFUSAL, Failure, Turn, deltas, plain_words
from harness.dialects.values import dump, mapping, mappings

# The type, code and message of each. Clients detect an overflow by its code or by "maximum context length".
_ERRORS: Mapping[Failure, tuple[str, str | None, str]] = {
    "context_overflow": (
        "invalid_request_error",
        "context_length_exceeded",
        "This model's maximum context length is 128000 tokens. However, your messages resulted in "
        "131072 tokens. Please reduce the length of the messages.",
    ),
    400: ("invalid_request_error", None, "The request is not valid."),
    401: ("invalid_request_error", "invalid_api_key", "Incorrect API key provided."),
    403: ("invalid_request_error", None, "You have insufficient permissions for this operation."),
    429: ("requests", "rate_limit_exceeded", "Rate limit reached for requests. Please try again later."),
    500: ("server_error", None, "The server had an error while processing your request."),
    503: ("server_error", "server_is_overloaded", "The server is overloaded. Please try again later."),
    529: ("server_error", "server_is_overloaded", "The server is overloaded. Please try again later."),
}


def body(turn: Turn) -> Json:
    field, text = _words(turn)
    message: dict[str, Json] = {"role": "assistant", "content": None, "refusal": None}
    if text or not turn.tool_calls:
        message[field] = text
    if turn.tool_calls:
        message["tool_calls"] = [_call(call, call.arguments) for call in turn.tool_calls]
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(turn)}
    return _head(turn, "chat.completion") | {"choices": [choice]} | set_only(usage=usage_of(turn.usage))


def frames(turn: Turn) -> list[bytes]:
    head = _head(turn, "chat.completion.chunk")

    def frame(delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return sse.frame(dump(head | {"choices": [choice]}))

    field, text = _words(turn)
    opening = {field: ""} if text or not turn.tool_calls else {}
    written = [frame({"role": "assistant", "content": None, "refusal": None} | opening)]
    written += [frame({field: piece}) for piece in deltas(text)]
    for index, call in enumerate(turn.tool_calls):
        written.append(frame({"tool_calls": [{"index": index} | _call(call, "")]}))
        for piece in deltas(call.arguments):
            written.append(frame({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}))
    if turn.finish is None:
        return written
    return [*written, frame({}, _finish_reason(turn)), *closing_frames(head, turn)]


def closing_frames(head: dict[str, Json], turn: Turn) -> list[bytes]:
    end = sse.frame(sse.DONE)
    if mapping(turn.asked.get("stream_options")).get("include_usage") and (usage := usage_of(turn.usage)):
        return [sse.frame(dump(head | {"choices": [], "usage": usage})), end]
    return [end]


def error_body(what: Failure) -> Json:
    kind = "server_error" if isinstance(what, int) and what >= 500 else "invalid_request_error"
    kind, code, words = _ERRORS.get(what, (kind, None, plain_words(what)))
    param = "messages" if what == "context_overflow" else None
    return {"error": {"message": words, "type": kind, "param": param, "code": code}}


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    for choice in mappings(mapping(document).get("choices")):
        for message in mappings([choice.get("message"), choice.get("delta")]):
            for call in mappings(message.get("tool_calls")):
                call_id, name, _ = call_parts(call)
                # Only a call's first delta has its name. In the others, no id does not mean an empty one.
                if call_id in ids and (call_id or name):
                    call["id"] = ids[call_id]


def _words(turn: Turn) -> tuple[str, str]:
    """The message's field that carries the text, and the text."""
    return ("refusal", turn.text or REFUSAL) if turn.finish == "refusal" else ("content", turn.text)


def _finish_reason(turn: Turn) -> str:
    return turn.finish if turn.finish in ("tool_calls", "length") else "stop"


def _head(turn: Turn, kind: str) -> dict[str, Json]:
    head = {"id": f"chatcmpl-{turn.id}", "object": kind, "created": CREATED, "model": turn.model}
    return head | set_only(service_tier=turn.usage.service_tier)


def _call(call: ToolCall, arguments: str) -> dict[str, Json]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def usage_of(usage: Usage) -> dict[str, Json] | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    prompt = set_only(
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        audio_tokens=usage.input_audio_tokens,
    )
    completion = set_only(reasoning_tokens=usage.reasoning_tokens, audio_tokens=usage.output_audio_tokens)
    return set_only(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        total_tokens=usage.input_tokens + usage.output_tokens,
        prompt_tokens_details=prompt or None,
        completion_tokens_details=completion or None,
        server_tool_use=set_only(web_search_requests=usage.web_searches) or None,
    )
