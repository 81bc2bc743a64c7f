"""Writes generated content and errors as Google does."""

from collections.abc import Mapping

from harness.core.exchange import Json, set_only
from harness.core.usage import Usage
from harness.dialects.replies import Failure, Turn, deltas, plain_words
from harness.dialects.values import mapping, mappings, parse, string

# Gemini 3 refuses a history in which a call has no signature. This one marks calls that it did not make.
_SIGNATURE = "skip_thought_signature_validator"
# The status and message of each. Clients detect an overflow by "exceeds the maximum number of tokens".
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
    text = [{"text": _text(turn)}] if _text(turn) else []
    return _piece(turn, text + _calls(turn), last=True)


def pieces(turn: Turn) -> list[Json]:
    """Text comes a little at a time, and calls come whole."""
    groups: list[list[Json]] = [[{"text": piece}] for piece in deltas(_text(turn))]
    if calls := _calls(turn):
        groups.append(calls)
    *early, last = groups or [[{"text": ""}]]
    return [*(_piece(turn, parts, False) for parts in early), _piece(turn, last, turn.finish is not None)]


def error_body(what: Failure, retry_after: float | None = None) -> Json:
    status, words = _ERRORS.get(what, ("UNKNOWN", plain_words(what)))
    code = 400 if what == "context_overflow" else what
    error: dict[str, Json] = {"code": code, "message": words, "status": status}
    if retry_after is not None:
        error["details"] = [
            {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{retry_after:g}s"}
        ]
    return {"error": error}


def rename_calls(document: Json, ids: Mapping[str, str]) -> None:
    for piece in mappings(document) or [mapping(document)]:
        for candidate in mappings(piece.get("candidates")):
            for part in mappings(mapping(candidate.get("content")).get("parts")):
                call = mapping(part.get("functionCall"))
                if call.get("name") and (call_id := string(call.get("id"))) in ids:
                    call["id"] = ids[call_id]


def _text(turn: Turn) -> str:
    """A blocked answer is withheld, and nothing is said in its place."""
    return "" if turn.finish == "refusal" else turn.text


def _calls(turn: Turn) -> list[Json]:
    """Arguments are always an object, so a call whose arguments are broken or cut never arrives."""
    parts: list[Json] = [
        {"functionCall": set_only(id=call.id or None, name=call.name, args=arguments)}
        for call in turn.tool_calls
        if isinstance(arguments := parse(call.arguments), dict)
    ]
    if parts and "gemini-3" in turn.model:
        parts[0]["thoughtSignature"] = _SIGNATURE
    return parts


def _finish_reason(turn: Turn) -> str:
    if turn.finish in ("length", "refusal"):
        return "MAX_TOKENS" if turn.finish == "length" else "SAFETY"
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
    thought = usage.reasoning_tokens or 0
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
        candidatesTokenCount=max(usage.output_tokens - thought, 0),
        thoughtsTokenCount=thought or None,
        totalTokenCount=usage.input_tokens + usage.output_tokens,
        candidatesTokensDetails=_audio(usage.output_audio_tokens),
    )


def _audio(tokens: int | None) -> Json:
    return [{"modality": "AUDIO", "tokenCount": tokens}] if tokens else None
