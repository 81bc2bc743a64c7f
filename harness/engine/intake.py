"""The first step of the pipeline: decodes and redacts raw requests and replies, and classifies each call."""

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
from harness.core.lazy import lazy_regex
from harness.core.long_histories import LongHistories
from harness.core.mcp import McpRequest
from harness.dialects import recognise
from harness.dialects.reasoning import without_reasoning_in_reply, without_reasoning_in_request
from harness.engine.bodies import BodyReader
from harness.engine.checksums import refit
from harness.engine.encodings import Undecodable, decode, decode_chunks
from harness.engine.secrets.getters import returns_secret
from harness.engine.secrets.scrubber import Scrubber

# These headers describe one connection or one encoding of a body, so they would be wrong in a replay.
_FRAMING_HEADERS = frozenset(
    {"connection", "keep-alive", "transfer-encoding", "content-length", "content-encoding", "trailer"}
)
_DROPPED_REQUEST_HEADERS = _FRAMING_HEADERS | {"host", "accept-encoding", "expect"}
_HEADER_CACHE_SIZE = 64
_PORT = lazy_regex(r"\.?(?::\d*)?$")


class Intake:
    """Converts the requests and replies of one run to the form in which they are matched and stored."""

    def __init__(self, scrubber: Scrubber, *, drop_reasoning: bool) -> None:
        self._scrubber = scrubber
        self._bodies = BodyReader(scrubber)
        self._histories = LongHistories()
        self._drop_reasoning = drop_reasoning
        self._reasoning_cache: dict[int, tuple[Json, Json]] = {}
        self._header_cache: dict[tuple[str, Headers, int], tuple[str, Headers]] = {}

    def request(self, sent: WireRequest | FunctionRequest) -> tuple[Kind, Request]:
        """Return the kind of call and its redacted request. Raise `PastLimit` if it is too large or deep."""
        if isinstance(sent, McpRequest):
            arguments, params = self._scrubber.json([sent.arguments, sent.params])
            server = self._scrubber.text(sent.server)
            return "mcp", replace(sent, server=server, arguments=arguments, params=params)
        if isinstance(sent, FunctionRequest):
            return "function", replace(sent, arguments=self._scrubber.json(sent.arguments))
        url, headers = self._redact_url_and_headers(sent)
        form, body = self._bodies.read(_decoded_body(sent), header(sent.headers, "content-type") or "")
        request = HttpRequest(sent.method, url, headers, form, body)
        if recognise(request) is None:
            return "http", self._histories.share(request)
        if self._drop_reasoning and isinstance(body, dict):
            body = {name: self._without_reasoning(value) for name, value in body.items()}
            request = replace(request, body=body)
        return "model", self._histories.share(request)

    def reply(self, reply: Reply, kind: Kind, request: Request | None = None) -> Reply:
        """Return the reply redacted, and without the model's reasoning if the run drops that."""
        if not isinstance(reply, HttpReply) and returns_secret(request, reply.value):
            # The value has no field to name it, so it is redacted inside one.
            named = self._scrubber.reply(replace(reply, value={"secret": reply.value}))
            assert not isinstance(named, HttpReply)
            return replace(named, value=named.value["secret"])
        if self._drop_reasoning and kind == "model" and isinstance(reply, HttpReply):
            reply = without_reasoning_in_reply(reply)
        return self._scrubber.reply(reply)

    def _redact_url_and_headers(self, sent: WireRequest) -> tuple[str, Headers]:
        # The result is cached, because these rarely change from one call to the next.
        redactor = self._scrubber.redactor
        kept = tuple([pair for pair in sent.headers if pair[0] not in _DROPPED_REQUEST_HEADERS])
        kept += _virtual_host(sent)
        key = sent.url, kept, redactor.learned
        if (cached := self._header_cache.get(key)) is None:
            if len(self._header_cache) >= _HEADER_CACHE_SIZE:
                self._header_cache.clear()
            headers = redactor.headers(kept)
            cached = self._header_cache[key] = self._scrubber.text(sent.url), headers
        return cached

    def _without_reasoning(self, history: Json) -> Json:
        if not isinstance(history, list):
            return history
        for item in history:
            # The cache keeps the original item alive, so that no other object can reuse its id.
            if id(item) not in self._reasoning_cache:
                self._reasoning_cache[id(item)] = item, without_reasoning_in_request(item)
        return [self._reasoning_cache[id(item)][1] for item in history]


def _virtual_host(sent: WireRequest) -> Headers:
    """Return the Host header without its port, if it names another host than the URL does."""
    given = header(sent.headers, "host")
    authority = "".join(sent.url.split("/", 3)[2:3])
    if not given or given == authority:
        return ()
    in_url = authority.partition("?")[0].rpartition("@")[2]
    host, in_url = (_PORT.sub("", name.strip().lower()) for name in (given, in_url))
    return () if host == in_url else (("host", host),)


def _decoded_body(sent: WireRequest) -> bytes:
    if len(sent.content) > limits.BODY:
        raise limits.too_large("its body")
    encoding = header(sent.headers, "content-encoding")
    try:
        return decode(sent.content, encoding) if encoding else sent.content
    except Undecodable:
        return sent.content


def expects_raw_body(sent: WireRequest | FunctionRequest, kind: Kind) -> bool:
    """Return whether a client asked for no compression, and so hands on a compressed body as it is."""
    if kind != "http" or not isinstance(sent, WireRequest):
        return False
    return header(sent.headers, "accept-encoding") in (None, "identity")


def assemble(
    method: str, status: int, headers: Headers, chunks: Sequence[Chunk], *, is_raw: bool = False
) -> HttpReply:
    """Build a decoded reply from the raw parts that a real server sent.

    With `is_raw`, the body keeps its Content-Encoding, as a gzipped object in S3 must. Raise `Undecodable` if
    the body cannot be decoded, because it could not be redacted either.
    """
    has_body = method != "HEAD" and status not in (204, 304)
    streamed = has_body and header(headers, "content-length") is None
    encoding = ", ".join(value for name, value in headers if name == "content-encoding")
    dropped = _FRAMING_HEADERS - {"content-length"} if method == "HEAD" else _FRAMING_HEADERS
    kept = tuple(pair for pair in headers if pair[0] not in dropped)
    sent = HttpReply(status, kept, _stored_chunks(chunks, streamed), streamed)
    if encoding in ("", "identity"):
        return sent
    # A range of a compressed file cannot be decoded by itself.
    decoded = () if is_raw and status == 206 else decode_chunks(chunks, encoding)
    if is_raw:
        return replace(sent, headers=(*kept, ("content-encoding", encoding)))
    return refit(sent, replace(sent, chunks=_stored_chunks(decoded, streamed)))


def _stored_chunks(chunks: Sequence[Chunk], streamed: bool) -> tuple[Chunk, ...]:
    filled = tuple(chunk for chunk in chunks if chunk.data)
    if streamed or len(filled) <= 1:
        return filled
    return (Chunk(filled[-1].at, b"".join(chunk.data for chunk in filled)),)
