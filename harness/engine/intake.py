"""The first step on every exchange's road: redact what came off the wire, and say what kind it is."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core import limits
from harness.core.exchange import (
    Chunk,
    FunctionRequest,
    Headers,
    HttpReply,
    HttpRequest,
    Json,
    Kind,
    Reply,
    Request,
    WireRequest,
    header,
)
from harness.core.mcp import McpRequest
from harness.dialects import recognise
from harness.dialects.reasoning import without_reasoning_in_reply, without_reasoning_in_request
from harness.engine.bodies import BodyReader
from harness.engine.encodings import Undecodable, decode, decode_chunks
from harness.engine.secrets.scrubber import Scrubber

# These describe one connection or one encoding of a body, so they would be wrong in a replay.
_FRAMING = frozenset(
    {"connection", "keep-alive", "transfer-encoding", "content-length", "content-encoding", "trailer"}
)
_NOT_KEPT = _FRAMING | {"host", "accept-encoding", "expect"}
_ENVELOPES = 64


class Intake:
    def __init__(self, scrubber: Scrubber, *, drop_reasoning: bool) -> None:
        self._scrubber = scrubber
        self._bodies = BodyReader(scrubber)
        self._drop_reasoning = drop_reasoning
        self._blanked: dict[int, tuple[Json, Json]] = {}
        self._envelopes: dict[tuple[str, Headers, int], tuple[str, Headers]] = {}

    def request(self, sent: WireRequest | FunctionRequest) -> tuple[Kind, Request]:
        if isinstance(sent, McpRequest):
            arguments, params = self._scrubber.json([sent.arguments, sent.params])
            server = self._scrubber.text(sent.server)
            return "mcp", replace(sent, server=server, arguments=arguments, params=params)
        if isinstance(sent, FunctionRequest):
            return "function", FunctionRequest(sent.name, self._scrubber.json(sent.arguments))
        url, headers = self._envelope(sent)
        form, body = self._bodies.read(_decoded(sent), header(sent.headers, "content-type") or "")
        request = HttpRequest(sent.method, url, headers, form, body)
        if recognise(request) is None:
            return "http", request
        if self._drop_reasoning and isinstance(body, dict):
            request = replace(request, body={name: self._blank(value) for name, value in body.items()})
        return "model", request

    def reply(self, reply: Reply, kind: Kind) -> Reply:
        if self._drop_reasoning and kind == "model" and isinstance(reply, HttpReply):
            reply = without_reasoning_in_reply(reply)
        return self._scrubber.reply(reply)

    def _envelope(self, sent: WireRequest) -> tuple[str, Headers]:
        """The URL and the headers, redacted. They are much the same from one call to the next."""
        redactor = self._scrubber.redactor
        kept = tuple([pair for pair in sent.headers if pair[0] not in _NOT_KEPT])
        key = sent.url, kept, redactor.learned
        if (known := self._envelopes.get(key)) is None:
            if len(self._envelopes) >= _ENVELOPES:
                self._envelopes.clear()
            headers = redactor.headers(kept)
            known = self._envelopes[key] = self._scrubber.text(sent.url), headers
        return known

    def _blank(self, history: Json) -> Json:
        if not isinstance(history, list):
            return history
        for item in history:
            # The item is kept beside its blanked twin so that its id is never used again.
            if id(item) not in self._blanked:
                self._blanked[id(item)] = item, without_reasoning_in_request(item)
        return [self._blanked[id(item)][1] for item in history]


def _decoded(sent: WireRequest) -> bytes:
    if len(sent.content) > limits.BODY:
        raise limits.too_large("its body")
    encoding = header(sent.headers, "content-encoding")
    try:
        return decode(sent.content, encoding) if encoding else sent.content
    except Undecodable:
        return sent.content


def assemble(method: str, status: int, headers: Headers, chunks: Sequence[Chunk]) -> HttpReply:
    """A real reply, decoded. Raises Undecodable, since a body that cannot be read cannot be redacted."""
    bodiless = method == "HEAD" or status in (204, 304)
    streamed = not bodiless and header(headers, "content-length") is None
    encoding = ", ".join(value for name, value in headers if name == "content-encoding")
    decoded = tuple(chunk for chunk in decode_chunks(chunks, encoding or None) if chunk.data)
    if not streamed and len(decoded) > 1:
        decoded = (Chunk(decoded[-1].at, b"".join(chunk.data for chunk in decoded)),)
    dropped = _FRAMING - {"content-length"} if method == "HEAD" else _FRAMING
    return HttpReply(status, tuple(pair for pair in headers if pair[0] not in dropped), decoded, streamed)
