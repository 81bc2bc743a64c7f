"""MCP over Streamable HTTP.

An HTTP tap handles each request as an ordinary call. This module sits between that tap and the run, and
translates the HTTP bodies to and from MCP messages.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Protocol

from harness.core import limits
from harness.core.exchange import (
    JSON_HEADERS,
    Chunk,
    Delivery,
    Ending,
    FunctionReply,
    Headers,
    HttpReply,
    Json,
    Raised,
    WireRequest,
    header,
)
from harness.core.mcp import DIED, failure
from harness.dialects import mcp, sse
from harness.dialects.jsonrpc import EventReader, Message, decoded, is_message, is_request
from harness.dialects.values import encode, parse
from harness.engine.encodings import Undecodable, decode_chunks
from harness.taps.call import Call
from harness.taps.mcp import server_setup
from harness.taps.mcp.conversation import Conversation, Gate, PendingRequest, Step

_STREAM_HEADERS = (("content-type", "text/event-stream"), ("cache-control", "no-cache"))
_SESSION_PREFIX = "replayed-"


class Connections(Protocol):
    """The part of `McpConnections` that this transport uses."""

    lock: threading.RLock

    def connect(self, server: str, *, counted: bool = True) -> Conversation:
        """Begin a conversation with a server."""

    def may_reach(self, server: str) -> bool:
        """Return whether any call in this run may reach the real server."""

    def replay_unprompted(self, conversation: Conversation) -> PendingRequest | None:
        """Open the call that replays a connection's unprompted messages, if there are any."""

    def within_limits(self, server: str) -> AbstractContextManager[None]:
        """Fail the run if the block passes a size limit."""


class StreamableHttp:
    """Finds the conversation that each MCP request over HTTP belongs to, and opens a call for it."""

    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.sessions: dict[str, Conversation] = {}
        self._sessionless: dict[str, Conversation] = {}

    def open(self, wire: WireRequest, parent: int | None) -> Call | None:
        """Return the call for an HTTP request, or None if the request is not MCP."""
        message = mcp.posted(wire)
        if message is None and not (mcp.is_stream_request(wire) or mcp.is_session_close(wire)):
            return None
        with self.connections.lock:
            session = header(wire.headers, mcp.SESSION)
            is_initialize = message is not None and message.get("method") == "initialize"
            if is_initialize:
                conversation = self.connections.connect(wire.url)
            else:
                conversation = self._find_conversation(wire.url, session)
            is_real = self.connections.may_reach(wire.url)
            if conversation.closed.done():
                gone = FunctionReply(error=failure({"code": -32600, "message": "Session not found"}))
                return _HttpCall(
                    self, conversation, None, _json_delivery(404, mcp.response({"id": None}, gone))
                )
            if message is not None and is_request(message) and message["method"] != "ping":
                conversation.setup = server_setup.of_headers(wire.headers)
                # A call that really runs needs a session that the real server knows.
                pending = conversation.begin_request(message, parent, must_arrive=is_initialize and is_real)
                return _HttpCall(self, conversation, pending)
            return self._open_unrecorded(wire, message, conversation, is_real)

    def _find_conversation(self, url: str, session: str | None) -> Conversation:
        if session:
            known, name = self.sessions, session
        else:
            known, name = self._sessionless, url
        if name not in known:
            known[name] = self.connections.connect(url, counted=False)
        return known[name]

    def _open_unrecorded(
        self, wire: WireRequest, message: Message | None, conversation: Conversation, is_real: bool
    ) -> Call:
        """Handle a ping, a notification, a response, a GET stream or the end of a session.

        These are not recorded as HTTP exchanges. They go to the real server if it is in use, and otherwise
        get a stand-in reply.
        """
        stand_in = Delivery(HttpReply(202))
        if wire.method == "DELETE":
            conversation.close("the client ended the session")
            stand_in = Delivery(HttpReply(200))
        elif message is None:
            resumes = header(wire.headers, "last-event-id") is not None
            if not resumes and (pending := self.connections.replay_unprompted(conversation)):
                return _HttpCall(self, conversation, pending, is_shared=True)
            stand_in = _stream_delivery([conversation.closed], ())
        elif "method" not in message:
            is_real &= conversation.handle_client_response(message)
        elif is_request(message):
            stand_in = _json_delivery(200, mcp.response(message, FunctionReply({})))
        elif message["method"] == mcp.CANCELLED:
            conversation.cancel(message)
        return _HttpCall(
            self, conversation, None, None if is_real else stand_in, is_shared=wire.method == "GET"
        )


class _HttpCall:
    """The `Call` that an HTTP tap holds for an MCP request. See `Call` for its methods.

    `pending` is the MCP request behind it, if there is one. `is_shared` marks a GET stream, which carries
    messages for any request.
    """

    def __init__(
        self,
        http: StreamableHttp,
        conversation: Conversation,
        pending: PendingRequest | None,
        delivery: Delivery | None = None,
        *,
        is_shared: bool = False,
    ) -> None:
        self.index = pending.call.index if pending else -1
        self.buffered = pending is not None and pending.call.buffered
        self.outgoing = None
        self._http = http
        self._lock = http.connections.lock
        self._conversation = conversation
        self._pending = pending
        self._is_shared = is_shared
        self._events: EventReader | None = None
        self._head: tuple[int, Headers] | None = None
        self._chunks: list[Chunk] = []
        self._decoded_size = self._buffered_size = 0
        self._is_finished = False
        self.delivery = self._to_http_delivery(pending, pending.call.delivery) if pending else delivery

    def is_queued(self, *, can_wait: bool = True) -> bool:
        return False

    def head(self, status: int, headers: Headers) -> None:
        self._head = status, headers
        if status == 200 and "event-stream" in (header(headers, "content-type") or "").lower():
            self._events = EventReader()
        if self._is_initialize and (session := header(headers, mcp.SESSION)):
            with self._lock:
                self._http.sessions[session] = self._conversation

    def data(self, chunk: bytes) -> None:
        if self._pending is not None or self._is_shared:
            with self._within_limits():
                self._read_chunk(chunk)

    @contextmanager
    def _within_limits(self) -> Iterator[None]:
        try:
            with self._http.connections.within_limits(self._conversation.server):
                yield
        except limits.PastLimit:
            self._head, self._events, self._chunks = None, None, []
            raise

    def _read_chunk(self, chunk: bytes) -> None:
        if self._events is None or self._encoding:
            self._buffered_size += len(chunk)
            if self._buffered_size > limits.BODY:
                raise limits.too_large("a reply")
            self._chunks.append(Chunk(0, bytes(chunk)))
        if self._events is None:
            return
        if self._encoding:
            chunk = self._body()[self._decoded_size :]
            self._decoded_size += len(chunk)
        with self._lock:
            for message in self._events.feed(chunk):
                self._conversation.handle_server_message(message, None if self._is_shared else self._pending)

    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        pending, conversation = self._pending, self._conversation
        with self._lock:
            if pending is None or self._is_finished:
                return None
            self._is_finished = True
            has_left = ending in ("stalled", "abandoned")
            if self._events is None and self._head is not None:
                try:
                    with self._within_limits():
                        self._read_whole_body(pending, self._head)
                except limits.PastLimit:
                    ending, detail = "dropped", "its reply could not be stored"
            elif pending.is_long_lived:
                conversation.abandon(pending, "")
            elif self._events is not None and not has_left:
                if self._events.is_resumable and not self.buffered:
                    return None  # The client will resume the stream with a GET.
                ending, detail = "dropped", detail or "the stream ended without a response"
            conversation.finish(pending, "stalled" if has_left else ending, detail)
            return self._to_http_delivery(pending, pending.replacement)

    def holding(self) -> None:
        if self._pending is not None:
            self._pending.call.holding()

    def delivered(self, ending: Ending) -> None:
        if self._pending is not None:
            with self._lock:
                self._conversation.delivered(self._pending, "stalled" if ending == "abandoned" else ending)

    def overrun(self) -> None:
        """Do nothing, because an MCP delivery is never `abandoned`."""

    def item(self, value: Json) -> None:
        raise TypeError("an HTTP call has no items")

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        raise TypeError("an HTTP call has no result")

    @property
    def _is_initialize(self) -> bool:
        return self._pending is not None and self._pending.request.method == "initialize"

    @property
    def _encoding(self) -> str | None:
        return header(self._head[1], "content-encoding") if self._head else None

    def _body(self) -> bytes:
        with suppress(Undecodable):
            return b"".join(chunk.data for chunk in decode_chunks(self._chunks, self._encoding))
        return b""

    def _read_whole_body(self, pending: PendingRequest, head: tuple[int, Headers]) -> None:
        message = decoded(self._body())
        if head[0] == 200 and is_message(message) and "method" not in message:
            self._conversation.handle_server_message(message, pending)
            return
        # A redirect, an authentication challenge or a gateway's error page is stored as plain HTTP.
        pending.call.head(head[0], tuple(pair for pair in head[1] if pair[0] != mcp.SESSION))
        for chunk in self._chunks:
            pending.call.data(chunk.data)

    def _to_http_delivery(self, pending: PendingRequest, delivery: Delivery | None) -> Delivery | None:
        """Turn the delivery of an MCP reply into an HTTP one: a JSON body or a stream of events."""
        if delivery is None:
            return None
        reply = delivery.reply
        if isinstance(reply, HttpReply):
            return replace(delivery, reply=_with_request_id(reply, pending.message))
        if delivery.detail == DIED:
            self._forget_session()
        if reply is None and not pending.is_long_lived:
            return delivery
        steps = self._conversation.steps(pending, reply, delivery.ending)
        headers = self._session_header() if self._is_initialize and reply and not reply.error else ()
        if len(steps) == 1 and isinstance(steps[0], dict) and "method" not in steps[0]:
            framed = _json_delivery(200, steps[0], headers)
        else:
            framed = _stream_delivery(steps, headers)
        ending = "complete" if pending.is_long_lived else delivery.ending
        return replace(delivery, reply=framed.reply, gates=framed.gates, ending=ending)

    def _session_header(self) -> Headers:
        real = header(self._head[1], mcp.SESSION) if self._head else None
        session = real or _SESSION_PREFIX + secrets.token_hex(8)
        self._http.sessions[session] = self._conversation
        return ((mcp.SESSION, session),)

    def _forget_session(self) -> None:
        """Make this session's later requests fail, since a restarted server would not know the session."""
        for session, conversation in self._http.sessions.items():
            if conversation is self._conversation:
                self._http.sessions[session] = self._http.connections.connect(
                    conversation.server, counted=False
                )
                self._http.sessions[session].close(DIED)


def _json_delivery(status: int, message: Message, headers: Headers = ()) -> Delivery:
    return Delivery(HttpReply(status, (*JSON_HEADERS, *headers), (Chunk(0, encode(message)),)))


def _stream_delivery(steps: list[Step], headers: Headers) -> Delivery:
    chunks: list[Chunk] = []
    gates: list[tuple[int, Gate]] = []
    for step in steps:
        if isinstance(step, dict):
            chunks.append(Chunk(0, sse.frame(encode(step).decode(), "message")))
        else:
            gates.append((len(chunks), step))
    return Delivery(
        HttpReply(200, (*_STREAM_HEADERS, *headers), tuple(chunks), streamed=True), gates=tuple(gates)
    )


def _with_request_id(reply: HttpReply, request: Message) -> HttpReply:
    """Put the current request's id into a recorded JSON-RPC error that came with an HTTP error status."""
    message = parse(reply.body)
    if not is_message(message) or message.get("id") is None:
        return reply
    return replace(reply, chunks=(Chunk(0, encode({**message, "id": request.get("id")})),))
