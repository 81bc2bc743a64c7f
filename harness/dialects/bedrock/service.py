"""What every Bedrock call shares: its routes, its errors and its own count of tokens."""

import re
from collections.abc import Mapping
from dataclasses import replace

from harness.core.exchange import Headers, HttpReply, HttpRequest, Json, header, set_only
from harness.core.usage import Reading, Usage
from harness.dialects import eventstream, reports
from harness.dialects.base import Dialect
from harness.dialects.replies import Failure, Turn, plain_words
from harness.dialects.values import count, encode, mapping, parse

_INVOKE = re.compile(r"/model/.+/invoke(-with-response-stream)?$")
_METRICS = "amazon-bedrock-invocationMetrics"
_COUNTERS = ("input", "output", "cache-read-input", "cache-write-input")
# The type and message of each. Clients detect an overflow by "Input is too long".
_ERRORS: Mapping[Failure, tuple[str, str]] = {
    "context_overflow": ("ValidationException", "Input is too long for requested model."),
    400: ("ValidationException", "The request is not valid."),
    401: ("UnrecognizedClientException", "The security token included in the request is invalid."),
    403: ("AccessDeniedException", "You don't have access to the model with the specified model ID."),
    404: ("ResourceNotFoundException", "Could not resolve the foundation model."),
    408: ("ModelTimeoutException", "Model has timed out in processing the request."),
    424: ("ModelErrorException", "The model failed to process the request."),
    429: ("ThrottlingException", "Too many requests, please wait before trying again."),
    500: ("InternalServerException", "The server encountered an internal error."),
    503: ("ServiceUnavailableException", "Bedrock is unable to process your request."),
}


class Service(Dialect):
    name = "bedrock_invoke"
    stream_type = eventstream.CONTENT_TYPE

    def claims(self, request: HttpRequest, path: str) -> bool:
        return request.method == "POST" and _INVOKE.search(path) is not None

    def wants_stream(self, request: HttpRequest) -> bool:
        return request.url.partition("?")[0].rstrip("/").endswith("-stream")

    def _headers(self, turn: Turn) -> Headers:
        counts = counters(turn.usage).items()
        return tuple((f"x-amzn-bedrock-{name}-token-count", str(value)) for name, value in counts)

    def stream_error(self) -> bytes:
        return eventstream.exception("modelStreamErrorException", "The model failed while streaming.")

    def error(self, what: Failure, retry_after: float | None = None) -> HttpReply:
        reply = super().error(what, retry_after)
        kind, _ = _ERRORS.get(what) or _ERRORS[500 if reply.status >= 500 else 400]
        return replace(reply, headers=(*reply.headers, ("x-amzn-errortype", kind)))

    def _error_body(self, what: Failure) -> Json:
        _, words = _ERRORS.get(what, ("", plain_words(what)))
        return {"message": words}


def documents(reply: HttpReply | None) -> list[dict[str, Json]]:
    """A plain reply's body, or what each event says, under the event's name unless it is a chunk."""
    body = reply.body if reply else b""
    if (whole := reports.whole_object(body)) is not None:
        return [whole]
    return [
        mapping(parse(message.data)) if message.name == "chunk" else {message.name: parse(message.data)}
        for message in eventstream.messages(body)
    ]


def metered(request: HttpRequest, reply: HttpReply | None, reading: Reading) -> Reading:
    """Adds what Bedrock says around the model's reply. The model's own counts come first."""
    usage = replace(reading.usage, model=reading.usage.model or reports.model_asked_for(request))
    if reply is None:
        return replace(reading, usage=usage)
    stream = eventstream.messages(reply.body)
    metrics = mapping(mapping(parse(stream[-1].data)).get(_METRICS)) if stream else {}
    fresh, output, read, written = (_counter(name, reply, metrics) for name in _COUNTERS)
    if fresh and (usage.input_tokens is None or usage.output_tokens is None):
        usage = replace(
            usage,
            input_tokens=fresh + (read or 0) + (written or 0),
            output_tokens=output,
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
    tier = reports.service_tier(header(reply.headers, "x-amzn-bedrock-service-tier")) or reports.service_tier(
        header(reply.headers, "x-amzn-bedrock-performanceconfig-latency")
    )
    errors = [reports.status_error(reply), *(message.error for message in stream)]
    return replace(
        reading,
        usage=replace(usage, service_tier=usage.service_tier or tier),
        terminated=reading.terminated or bool(metrics),
        error=reading.error or next(filter(None, errors), None),
    )


def chunks(values: list[Json], turn: Turn) -> list[bytes]:
    """An Invoke stream, with Bedrock's counts on the last chunk of a finished turn."""
    if turn.finish is not None:
        counts = {_in_stream(name): value for name, value in counters(turn.usage).items()}
        values = [
            *values[:-1],
            values[-1] | {_METRICS: counts | {"invocationLatency": 0, "firstByteLatency": 0}},
        ]
    return [eventstream.chunk(encode(value)) for value in values]


def counters(usage: Usage) -> dict[str, Json]:
    if usage.input_tokens is None or usage.output_tokens is None:
        return {}
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    fresh = max(usage.input_tokens - (read or 0) - (written or 0), 0)
    return set_only(**dict(zip(_COUNTERS, (fresh, usage.output_tokens, read, written), strict=True)))


def _in_stream(counter: str) -> str:
    first, *rest = counter.split("-")
    return first + "".join(map(str.title, rest)) + "TokenCount"


def _counter(name: str, reply: HttpReply, metrics: dict[str, Json]) -> int | None:
    return count(
        metrics.get(_in_stream(name)),
        parse(header(reply.headers, f"x-amzn-bedrock-{name}-token-count") or ""),
    )
