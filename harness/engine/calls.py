"""Defines `Call`, the handle through which a tap reports on one exchange that is in progress."""

from typing import Protocol

from harness.core import limits
from harness.core.exchange import (
    Chunk,
    Delivery,
    Ending,
    FunctionReply,
    Headers,
    HttpReply,
    HttpRequest,
    Json,
    Raised,
    Reply,
    WireRequest,
    header,
)
from harness.core.mcp import McpReply, McpRequest
from harness.dialects import sse
from harness.engine.intake import assemble


class CallOwner(Protocol):
    """The part of the pipeline to which a `Call` reports."""

    def now(self) -> float:
        """Return the time on the run's clock."""

    def admit(self, call: "Call", *, can_wait: bool) -> bool:
        """Return whether a real call may leave the queue, to be sent or to deliver its refusal."""

    def finish(self, call: "Call", ending: Ending, detail: str | None) -> Delivery | None:
        """Journal the end of a real call. See `Call.finish`."""

    def delivered(self, call: "Call", ending: Ending) -> None:
        """Journal the end of a delivery."""

    def holding(self, call: "Call") -> None:
        """Note that the tap is stalling the agent."""

    def overrun(self, call: "Call") -> None:
        """Report a miss, because the agent read further than it did in the recording."""

    def overflow(self, call: "Call", cause: limits.PastLimit) -> Exception:
        """End a call whose reply is too large, and return the exception to raise."""


class Call:
    """One exchange in progress.

    If `delivery` is set, the tap gives it to the agent. Otherwise the tap makes the real call, reports the
    reply with `head` and `data` (or `item` and `result`), and then calls `finish`.
    """

    def __init__(self, owner: CallOwner, index: int, delivery: Delivery | None = None) -> None:
        self.index = index
        self.delivery = delivery
        self.buffered = False
        """Whether the tap must hold back the real reply, and give the agent what `finish` returns."""
        self.outgoing: WireRequest | None = None
        """The request to send in place of the agent's own, if the pipeline changed it."""
        self.expects_raw_body = False
        """Whether the client leaves a compressed body compressed, so that it must be stored like that."""
        self.began = owner.now()
        self.heard_at: float | None = None
        """When the last part of a real HTTP reply arrived."""
        self._is_queued = False
        self._owner = owner
        self._head: tuple[int, Headers] | None = None
        self._chunks: list[Chunk] = []
        self._size = 0
        self._items: list[Json] = []
        self._result: FunctionReply | None = None

    def is_queued(self, *, can_wait: bool = True) -> bool:
        """Return whether a real HTTP call must still wait for room under `max_spend`."""
        self._is_queued = not self._owner.admit(self, can_wait=can_wait)
        return self._is_queued

    def head(self, status: int, headers: Headers) -> None:
        """Record the status and headers of a real HTTP reply."""
        self._head, self.heard_at = (status, headers), self._owner.now()

    def data(self, chunk: bytes) -> None:
        """Record a chunk of a real HTTP body. Raise an error if the body grows too large to store."""
        self._size += len(chunk)
        if self._size > limits.BODY:
            self._head, self._chunks = None, []
            raise self._owner.overflow(self, limits.too_large("it"))
        self.heard_at = self._owner.now()
        self._chunks.append(Chunk(self.heard_at - self.began, bytes(chunk)))

    def item(self, value: Json) -> None:
        """Record a value that a generator yielded, or a message that an MCP server sent during the call."""
        self._items.append(value)

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        """Record what a function returned or raised."""
        self._result = FunctionReply(value, error, tuple(self._items) if generator else None)

    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        """End a real call. If it is buffered, return the delivery that the agent is to receive."""
        if self._is_queued:
            ending, detail = "unreachable", "it was still waiting for room under max_spend"
        return self._owner.finish(self, ending, detail)

    def holding(self) -> None:
        """Report that the tap is now stalling the agent, which is waiting for more of the delivery."""
        self._owner.holding(self)

    def overrun(self) -> None:
        """Report that the agent read past the point at which it stopped reading in the recording."""
        self._owner.overrun(self)

    def delivered(self, ending: Ending) -> None:
        """Report that the agent has received the delivery, and how it ended."""
        self._owner.delivered(self, ending)

    def collected_reply(self, request: object) -> Reply | None:
        """Return the real reply as recorded so far, or None if nothing has arrived."""
        if isinstance(request, McpRequest):
            if self._head is not None:
                return assemble("POST", *self._head, tuple(self._chunks))
            if self._result is None and not self._items:
                return None
            result = self._result or FunctionReply()
            return McpReply(result.value, result.error, tuple(self._items) or None)
        if not isinstance(request, HttpRequest):
            if self._result is None and self._items:
                return FunctionReply(items=tuple(self._items))
            return self._result
        if self._head is None:
            return None
        return assemble(request.method, *self._head, tuple(self._chunks), is_raw=self.expects_raw_body)

    def got_everything(self, reply: Reply | None) -> bool:
        """Return whether a client that disconnected had already received the whole reply."""
        if self._head is None or not isinstance(reply, HttpReply):
            return False
        if reply.streamed:
            return sse.ends_with_done(reply.body)
        length = header(self._head[1], "content-length")
        return length is None or length.strip() == str(sum(len(chunk.data) for chunk in self._chunks))
