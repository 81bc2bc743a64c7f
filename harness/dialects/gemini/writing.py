"""Writes replies and errors in the format of Gemini's generateContent API."""

from collections.abc import Mapping

from harness.core.exchange import Json, set_only
from harness.core.usage import Usage
from harness.dialects.replies import Failure, Turn, default_message, deltas
from harness.dialects.values import mapping, mappings, parse, string

# Gemini 3 rejects a history with an unsigned call. This signature marks a call that it did not make.
_SIGNATURE = "skip_thought_signature_validator"
# Each error's status and message. Clients detect a context overflow by "exceeds the maximum number of
# tokens".
_ERRORS: Mapping[Failure, tuple[str, str]] = {
    "context_overflow": (
        "INVALID_ARGUMENT",
        "The input token count (1100000) exceeds the maximum number of tokens allowed (1048576).",
    ),
    400: ("INVALID_ARGUMENT", "Request contains an invalid argument."),
    401: ("UNAUTHENTICATED", "Request had invalid authentication credentials."),
    403: ("PERMISSION_DENIED", "The caller does not have permission."),
    404: ("NOT_FOUND", "Requested entity was not found."),
    429: ("RESOURCE_EXHAUSTED", "Resource exhausted. Please try again later."),
    500: ("INTERNAL", "An internal error has occurred."),
    503: ("UNAVAILABLE", "The model is overloaded. Please try again later."),
    504: ("DEADLINE_EXCEEDED", "Deadline expired before operation could complete."),
}


def body(turn: Turn) -> Json:
    """Return the body of a plain reply."""
    text = [{"text": _text(turn)}] if _text(turn) else []
    return _piece(turn, text + _calls(turn), last=True)


def pieces(turn: Turn) -> list[Json]:
    """Return the documents of a streamed reply. Text is split into deltas, but tool calls are sent whole."""
    groups: list[list[Json]] = [[{"text": piece}] for piece in deltas(_text(turn))]
    if calls := _calls(turn):
        groups.append(calls)
    *early, last = groups or [[{"text": ""}]]
    return [*(_piece(turn, parts, False) for parts in early), _piece(turn, last, turn.finish is not None)]


def error_body(failure: Failure, retry_after: float | None = None) -> Json:
    """Return Google's error body for a failure."""
    status, message = _ERRORS.get(failure, ("UNKNOWN", default_message(failure)))
    code = 400 if failure == "context_overflow" else failure
    error: dict[str, Json] = {"code": code, "message": message, "status": status}
    if retry_after is not None:
        error["details"] = [
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{retry_after:g}s"}
        ]
    return {"error": error}


def bad_key_body() -> Json:
    """Return the body of the 400 with which the Gemini API rejects a key."""
    reason = {
        "@type": "type.googleapis.com/google.rpc.ErrorInfo",
        "reason": "API_KEY_INVALID",
        "domain": "googleapis.com",
        "metadata": {"service": "generativelanguage.googleapis.com"},
    }
    message = "API key not valid. Please pass a valid API key."
    return {"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT", "details": [reason]}}


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    """Replace tool-call ids in place, in a plain reply, one stream event or a streamed list."""
    for piece in mappings(document) or [mapping(document)]:
        for candidate in mappings(piece.get("candidates")):
            for part in mappings(mapping(candidate.get("content")).get("parts")):
                call = mapping(part.get("functionCall"))
                if call.get("name") and (call_id := string(call.get("id"))) in ids:
                    call["id"] = ids[call_id]


def _text(turn: Turn) -> str:
    """Return the turn's text. Gemini sends no text at all for a blocked answer."""
    return "" if turn.finish == "refusal" else turn.text


def _calls(turn: Turn) -> list[Json]:
    """Return the turn's tool calls. Arguments must be an object, so a call with invalid JSON is dropped."""
    parts: list[Json] = [
        {"functionCall": set_only(id=call.id or None, name=call.name, args=arguments)}
        for call in turn.tool_calls
        if isinstance(arguments := parse(call.arguments), dict)
    ]
    if parts and "gemini-3" in turn.model:
        parts[0]["thoughtSignature"] = _SIGNATURE
    return parts


def _finish_reason(turn: Turn) -> str:
    if turn.finish == "length":
        return "MAX_TOKENS"
    if turn.finish == "refusal":
        return "SAFETY"
    return "STOP" if len(_calls(turn)) == len(turn.tool_calls) else "MALFORMED_FUNCTION_CALL"


def _piece(turn: Turn, parts: list[Json], last: bool) -> Json:
    content = set_only(role="model", parts=parts or None)
    candidate = set_only(content=content, finishReason=_finish_reason(turn) if last else None, index=0)
    return set_only(
        candidates=[candidate],
        usageMetadata=_usage(turn.usage, last),
        modelVersion=turn.model,
        responseId=turn.id,
    )


def _usage(usage: Usage, last: bool) -> dict[str, Json] | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    thoughts = usage.reasoning_tokens or 0
    counts = set_only(
        promptTokenCount=usage.input_tokens,
        totalTokenCount=usage.input_tokens,
        cachedContentTokenCount=usage.cache_read_tokens or None,
        promptTokensDetails=_audio(usage.input_audio_tokens),
        serviceTier=usage.service_tier,
    )
    if not last:
        return counts
    return counts | set_only(
        candidatesTokenCount=max(usage.output_tokens - thoughts, 0),
        thoughtsTokenCount=thoughts or None,
        totalTokenCount=usage.input_tokens + usage.output_tokens,
        candidatesTokensDetails=_audio(usage.output_audio_tokens),
    )


def _audio(tokens: int | None) -> Json:
    return [{"modality": "AUDIO", "tokenCount": tokens}] if tokens else None
