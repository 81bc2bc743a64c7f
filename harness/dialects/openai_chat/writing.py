"""Writes replies and errors in the format of OpenAI's Chat Completions API."""

from collections.abc import Mapping

from harness.core.exchange import Json, set_only
from harness.core.usage import ToolCall, Usage
from harness.dialects import sse
from harness.dialects.openai_chat.reading import call_parts
from harness.dialects.replies import CREATED, REFUSAL, Failure, Turn, default_message, deltas
from harness.dialects.values import dump, mapping, mappings

# Each error's type, code and message. Clients detect a context overflow by its code or by "maximum context
# length".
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
    """Return the body of a plain reply."""
    field, text = _text_field(turn)
    message: dict[str, Json] = {"role": "assistant", "content": None, "refusal": None}
    if text or not turn.tool_calls:
        message[field] = text
    if turn.tool_calls:
        message["tool_calls"] = [_call(call, call.arguments) for call in turn.tool_calls]
    choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish_reason(turn)}
    return _envelope(turn, "chat.completion") | {"choices": [choice]} | set_only(usage=usage_json(turn.usage))


def frames(turn: Turn) -> list[bytes]:
    """Return the frames of a streamed reply. If the turn has no finish, they stop after the last delta."""
    envelope = _envelope(turn, "chat.completion.chunk")

    def frame(delta: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return sse.frame(dump(envelope | {"choices": [choice]}))

    field, text = _text_field(turn)
    opening = {field: ""} if text or not turn.tool_calls else {}
    stream = [frame({"role": "assistant", "content": None, "refusal": None} | opening)]
    stream += [frame({field: piece}) for piece in deltas(text)]
    for index, call in enumerate(turn.tool_calls):
        stream.append(frame({"tool_calls": [{"index": index} | _call(call, "")]}))
        for piece in deltas(call.arguments):
            stream.append(frame({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}))
    if turn.finish is None:
        return stream
    return [*stream, frame({}, _finish_reason(turn)), *closing_frames(envelope, turn)]


def closing_frames(envelope: dict[str, Json], turn: Turn) -> list[bytes]:
    """Return the frames that end a stream: the usage, if the request asked for it, and the end marker."""
    end = sse.frame(sse.DONE)
    if mapping(turn.request_body.get("stream_options")).get("include_usage") and (
        usage := usage_json(turn.usage)
    ):
        return [sse.frame(dump(envelope | {"choices": [], "usage": usage})), end]
    return [end]


def error_body(failure: Failure) -> Json:
    """Return OpenAI's error body for a failure."""
    kind = "server_error" if isinstance(failure, int) and failure >= 500 else "invalid_request_error"
    kind, code, message = _ERRORS.get(failure, (kind, None, default_message(failure)))
    param = "messages" if failure == "context_overflow" else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    """Replace tool-call ids in place, in a plain reply or one stream event."""
    for choice in mappings(mapping(document).get("choices")):
        for message in mappings([choice.get("message"), choice.get("delta")]):
            for call in mappings(message.get("tool_calls")):
                call_id, name, _ = call_parts(call)
                # Only a call's first delta has its name. Later deltas omit the id, and must not be treated as
                # calls whose id is empty.
                if call_id in ids and (call_id or name):
                    call["id"] = ids[call_id]


def _text_field(turn: Turn) -> tuple[str, str]:
    """Return the name of the message field that carries the text, and the text."""
    return ("refusal", turn.text or REFUSAL) if turn.finish == "refusal" else ("content", turn.text)


def _finish_reason(turn: Turn) -> str:
    return turn.finish if turn.finish in ("tool_calls", "length") else "stop"


def _envelope(turn: Turn, kind: str) -> dict[str, Json]:
    envelope = {"id": f"chatcmpl-{turn.id}", "object": kind, "created": CREATED, "model": turn.model}
    return envelope | set_only(service_tier=turn.usage.service_tier)


def _call(call: ToolCall, arguments: str) -> dict[str, Json]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def usage_json(usage: Usage) -> dict[str, Json] | None:
    """Return the usage in OpenAI's format, or None if it is unknown."""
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
