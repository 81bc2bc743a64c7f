"""The parts that all Bedrock dialects share: routes, errors and Bedrock's own token counts."""

from collections.abc import Mapping
from dataclasses import replace

from harness.core.exchange import Headers, HttpReply, HttpRequest, Json, header, set_only
from harness.core.lazy import lazy_regex
from harness.core.usage import Reading, Usage
from harness.dialects import eventstream, parsing
from harness.dialects.base import Dialect
from harness.dialects.replies import Failure, Turn, default_message
from harness.dialects.values import count, encode, mapping, parse

_INVOKE = lazy_regex(r"/model/.+/invoke(-with-response-stream)?$")
_METRICS = "amazon-bedrock-invocationMetrics"
_COUNTERS = ("input", "output", "cache-read-input", "cache-write-input")
# Each error's type and message. Clients detect a context overflow by "Input is too long".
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


class BedrockDialect(Dialect):
    """The base class of the Bedrock dialects. By default it claims every Invoke request."""

    name = "bedrock_invoke"
    usual_retry_after = None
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

    def error(
        self, failure: Failure, retry_after: float | None = None, request: HttpRequest | None = None
    ) -> HttpReply:
        reply = super().error(failure)
        kind, _ = _ERRORS.get(failure) or _ERRORS[500 if reply.status >= 500 else 400]
        headers = (*reply.headers, ("x-amzn-errortype", kind))
        if retry_after is not None:  # AWS has a header of its own, in milliseconds.
            headers = (*headers, ("x-amz-retry-after", str(round(retry_after * 1000))))
        # AWS answers bad credentials with 403.
        return replace(reply, status=403 if failure == 401 else reply.status, headers=headers)

    def _error_body(self, failure: Failure) -> Json:
        _, message = _ERRORS.get(failure, ("", default_message(failure)))
        return {"message": message}


def documents(reply: HttpReply | None) -> list[dict[str, Json]]:
    """Return a plain reply's body, or the payload of each stream event.

    A payload is wrapped as `{event_name: payload}`, unless the event is a `chunk`.
    """
    body = reply.body if reply else b""
    if (whole := parsing.json_object(body)) is not None:
        return [whole]
    return [
        mapping(parse(message.data)) if message.name == "chunk" else {message.name: parse(message.data)}
        for message in eventstream.messages(body)
    ]


def with_bedrock_metadata(request: HttpRequest, reply: HttpReply | None, reading: Reading) -> Reading:
    """Add the token counts, service tier and errors that Bedrock reports outside the model's reply.

    The model's own counts take priority.
    """
    usage = replace(reading.usage, model=reading.usage.model or parsing.model_asked_for(request))
    if reply is None:
        return replace(reading, usage=usage)
    stream = eventstream.messages(reply.body)
    metrics = mapping(mapping(parse(stream[-1].data)).get(_METRICS)) if stream else {}
    uncached, output, cache_read, cache_write = (_counter(name, reply, metrics) for name in _COUNTERS)
    if uncached and (usage.input_tokens is None or usage.output_tokens is None):
        usage = replace(
            usage,
            input_tokens=uncached + (cache_read or 0) + (cache_write or 0),
            output_tokens=output,
            cache_read_tokens=cache_read,
            cache_write_tokens=cache_write,
        )
    tier = parsing.service_tier(header(reply.headers, "x-amzn-bedrock-service-tier")) or parsing.service_tier(
        header(reply.headers, "x-amzn-bedrock-performanceconfig-latency")
    )
    errors = [parsing.status_error(reply), *(message.error for message in stream)]
    return replace(
        reading,
        usage=replace(usage, service_tier=usage.service_tier or tier),
        terminated=reading.terminated or bool(metrics),
        error=reading.error or next(filter(None, errors), None),
    )


def chunks(values: list[Json], turn: Turn) -> list[bytes]:
    """Return the frames of an Invoke stream. If the turn is finished, the last has Bedrock's token counts."""
    if turn.finish is not None:
        counts = {_metric_name(name): value for name, value in counters(turn.usage).items()}
        values = [
            *values[:-1],
            values[-1] | {_METRICS: counts | {"invocationLatency": 0, "firstByteLatency": 0}},
        ]
    return [eventstream.chunk(encode(value)) for value in values]


def counters(usage: Usage) -> dict[str, Json]:
    """Return the usage as Bedrock counts it, by counter name, or an empty dict if it is unknown."""
    if usage.input_tokens is None or usage.output_tokens is None:
        return {}
    cache_read, cache_write = usage.cache_read_tokens, usage.cache_write_tokens
    uncached = max(usage.input_tokens - (cache_read or 0) - (cache_write or 0), 0)
    return set_only(
        **dict(zip(_COUNTERS, (uncached, usage.output_tokens, cache_read, cache_write), strict=True))
    )


def _metric_name(counter: str) -> str:
    first, *rest = counter.split("-")
    return first + "".join(map(str.title, rest)) + "TokenCount"


def _counter(name: str, reply: HttpReply, metrics: dict[str, Json]) -> int | None:
    return count(
        metrics.get(_metric_name(name)),
        parse(header(reply.headers, f"x-amzn-bedrock-{name}-token-count") or ""),
    )
