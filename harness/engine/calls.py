"""One exchange in flight, as a tap holds it."""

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


class Road(Protocol):
    """The rest of the pipeline, as a call sees it."""

    def now(self) -> float: ...

    def finish(self, call: "Call", ending: Ending, detail: str | None) -> Delivery | None: ...

    def delivered(self, call: "Call", ending: Ending) -> None: ...

    def holding(self, call: "Call") -> None: ...

    def overrun(self, call: "Call") -> None: ...

    def overflow(self, call: "Call", cause: limits.PastLimit) -> Exception: ...


class Call:
    """Gathers a real reply, or carries the delivery that stands for one."""

    def __init__(self, road: Road, index: int, delivery: Delivery | None = None) -> None:
        self.index = index
        self.delivery = delivery
        self.buffered = False
        self.outgoing: WireRequest | None = None
        self.began = road.now()
        self._road = road
        self._head: tuple[int, Headers] | None = None
        self._chunks: list[Chunk] = []
        self._size = 0
        self._items: list[Json] = []
        self._result: FunctionReply | None = None

    def head(self, status: int, headers: Headers) -> None:
        self._head = status, headers

    def data(self, chunk: bytes) -> None:
        self._size += len(chunk)
        if self._size > limits.BODY:
            self._head, self._chunks = None, []
            raise self._road.overflow(self, limits.too_large("it"))
        self._chunks.append(Chunk(self._road.now() - self.began, bytes(chunk)))

    def item(self, value: Json) -> None:
        self._items.append(value)

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        self._result = FunctionReply(value, error, tuple(self._items) if generator else None)

    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        return self._road.finish(self, ending, detail)

    def holding(self) -> None:
        self._road.holding(self)

    def overrun(self) -> None:
        self._road.overrun(self)

    def delivered(self, ending: Ending) -> None:
        self._road.delivered(self, ending)

    def gathered(self, request: object) -> Reply | None:
        if isinstance(request, McpRequest):
            if self._head is not None:
                return assemble("POST", *self._head, tuple(self._chunks))
            result = self._result or FunctionReply()
            is_silent = self._result is None and not self._items
            return None if is_silent else McpReply(result.value, result.error, tuple(self._items) or None)
        if not isinstance(request, HttpRequest):
            return self._result or (FunctionReply(items=tuple(self._items)) if self._items else None)
        return self._head and assemble(request.method, *self._head, tuple(self._chunks))

    def got_everything(self, reply: Reply | None) -> bool:
        """Whether a client that hung up had nothing left to wait for."""
        if self._head is None or not isinstance(reply, HttpReply):
            return False
        if reply.streamed:
            return sse.ends_with_done(reply.body)
        length = header(self._head[1], "content-length")
        return length is None or length.strip() == str(sum(len(chunk.data) for chunk in self._chunks))
