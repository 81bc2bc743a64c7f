"""Tracks one MCP connection between a client and a server, on any transport.

Each request from the client becomes one call on the run. The notifications and requests that the server sends
before its response are stored as that call's items. A *long-lived* request, such as a subscription, has no
response and lasts until the connection closes. Its items include `after` markers, which let a replay send
each message at the same point between the client's other calls.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from typing import TypeAlias

from harness.core.exchange import Delivery, Ending, FunctionReply, Json
from harness.core.lazy import dataclass
from harness.core.mcp import (
    HANDSHAKE_METHODS,
    LONG_LIVED_METHODS,
    PREFIX,
    UNPROMPTED,
    Catalogue,
    McpReply,
    McpRequest,
    failure,
    is_housekeeping,
)
from harness.core.mcp_tasks import announcement
from harness.dialects import mcp
from harness.dialects.jsonrpc import Message, is_request
from harness.engine.tool_registry import SERVER_SETUP
from harness.taps.call import Call, CallPort, UnrecordedCall
from harness.taps.mcp.invented_tasks import InventedTasks

Gate: TypeAlias = Future[None]
"""A point at which a replay pauses until the client has done something."""
Step: TypeAlias = Message | Gate
"""One step of a replayed reply: a message to send, or a gate to wait for."""

# Replayed server requests get ids far above those that a real server uses on the same connection.
_FIRST_OWN_ID = 1_000_001
# The client's responses to these are not matched: they are empty, or list one machine's folders.
_NOT_MATCHED = ("ping", "roots/list")


def gate() -> Gate:
    """Return a new gate, which stays shut until it is released."""
    future: Gate = Future()
    future.set_running_or_notify_cancel()  # A waiter that gives up must not cancel it for the others.
    return future


def release(gate: Gate) -> None:
    """Open a gate. Releasing it again has no effect."""
    if not gate.done():
        gate.set_result(None)


@dataclass(eq=False)
class PendingRequest:
    """A request from the client that has not been answered yet."""

    message: Message
    request: McpRequest
    call: Call
    parent: int | None
    opened_at: int
    """The conversation's position when the request began."""
    last_marker: int = 0
    """The value of the last `after` marker stored with it, which counts from `opened_at`."""
    has_messages: bool = False
    """Whether the server has sent any message for it yet."""
    replacement: Delivery | None = None
    """The delivery that a fault has put in place of the real reply."""

    @property
    def is_live(self) -> bool:
        """Whether the request goes to the real server."""
        return self.call.delivery is None

    @property
    def is_long_lived(self) -> bool:
        """Whether the request stays open for as long as the connection does."""
        return self.request.method in LONG_LIVED_METHODS


@dataclass(frozen=True)
class _ServerRequest:
    """A request from the server that the client has not answered yet."""

    message: Message
    during: PendingRequest
    answered: Gate | None
    """Released when the client responds. It is None if the request came from the real server."""


class Conversation:
    """The state of one connection. The caller must hold the lock of the run's `McpConnections`."""

    def __init__(
        self, port: CallPort, catalogue: Catalogue, tasks: InventedTasks, server: str, number: int
    ) -> None:
        self.server = server
        self.number = number
        """Which of the run's connections to that server this is, counting from 1."""
        self.setup: Json = None
        """The arguments or the headers that the client gives the server. Its calls are matched on them."""
        self.open: list[PendingRequest] = []
        self.closed = gate()
        self._port = port
        self._catalogue = catalogue
        self._tasks = tasks
        self._position = 0
        """How many times a call has begun or ended. It orders the messages sent between calls."""
        self._position_gates: list[tuple[int, Gate]] = []
        self._server_requests: dict[str, _ServerRequest] = {}
        self._own_ids = count(_FIRST_OWN_ID)

    # Messages from the client.

    def begin_request(
        self, message: Message, parent: int | None, *, must_arrive: bool = False
    ) -> PendingRequest:
        """Open a call for a request from the client.

        With `must_arrive`, the request goes to the real server even if the recording has a reply.
        """
        request = self._catalogue.annotated(mcp.to_request(self.server, message))
        if is_housekeeping(request):
            # A replay skips the declared function that fetched a list, and other code may fetch it instead.
            parent = None
        else:
            request = replace(request, params={**request.params, SERVER_SETUP: self.setup})
        return self._begin(message, replace(request, must_arrive=must_arrive), parent, self._position)

    def begin_unprompted(self, *, must_arrive: bool) -> PendingRequest:
        """Open the long-lived call that holds what the server sends while no request is open."""
        arguments = {"connection": self.number}
        request = McpRequest(PREFIX + UNPROMPTED, arguments, self.server, UNPROMPTED, must_arrive=must_arrive)
        return self._begin({}, request, None, 0)

    def handle_client_response(self, response: Message) -> bool:
        """Take the client's response to a server request. Return whether the real server needs it."""
        server_request = self._server_requests.pop(repr(response.get("id")), None)
        if server_request is None:
            return True
        is_real = server_request.answered is None
        if server_request.message["method"] not in _NOT_MATCHED:
            request = replace(
                mcp.to_answer(self.server, server_request.message, response), must_arrive=is_real
            )
            call = self._port.open(request, server_request.during.parent)
            call.result({})
            call.finish("complete")
            call.delivered("complete")
        if server_request.answered is None:
            server_request.during.call.item({"answered": server_request.message["id"]})
        else:
            release(server_request.answered)
        return is_real

    def cancel(self, notification: Message) -> PendingRequest | None:
        """Abandon the request that a cancellation names. Return that request if it was still open."""
        pending = self._find_by_id(mcp.get_params(notification).get("requestId"))
        if pending is not None:
            self.abandon(pending, "the client cancelled it")
        return pending

    def abandon(self, pending: PendingRequest, reason: str) -> None:
        """End a request that will get no response. For a long-lived request, this is the normal ending."""
        if pending.is_long_lived:
            pending.call.result()
            self.finish(pending, "complete")
            self.delivered(pending, "complete")
        else:
            self.finish(pending, "stalled", reason)
            self.delivered(pending, "stalled")

    def close(self, reason: str) -> None:
        """Abandon every open request, and release everything that is waiting on this connection."""
        for pending in list(self.open):
            self.abandon(pending, reason)
        response_gates = [request.answered for request in self._server_requests.values() if request.answered]
        position_gates = [waiting for _, waiting in self._position_gates]
        for waiting in (self.closed, *response_gates, *position_gates):
            release(waiting)

    # Messages from the real server.

    def handle_server_message(
        self, message: Message, via: PendingRequest | None = None
    ) -> PendingRequest | None:
        """Record a message from the real server. If it is a response, return the request that it answers.

        `via` is the request on whose own HTTP stream the message arrived, if any.
        """
        if "method" not in message:
            pending = via or self._find_by_id(message.get("id"))
            if pending is None or pending not in self.open or not pending.is_live:
                return None
            error = message.get("error")
            reply = McpReply(message.get("result"), failure(error) if isinstance(error, dict) else None)
            self._catalogue.learn(pending.request, reply)
            pending.call.result(reply.value, reply.error)
            self.finish(pending, "complete")
            return pending
        if (pending := via or self._find_related_request(message)) is None:
            return None
        elapsed = self._position - pending.opened_at
        # A subscription's first message is its acknowledgement, which is never held back by a marker.
        if (
            pending.is_long_lived
            and elapsed > pending.last_marker
            and (pending.has_messages or not pending.message)
        ):
            pending.last_marker = elapsed
            pending.call.item({"after": elapsed})
        pending.has_messages = True
        pending.call.item(mcp.to_stored(message))
        if is_request(message):
            self._server_requests[repr(message["id"])] = _ServerRequest(message, pending, None)
        return None

    def finish(self, pending: PendingRequest, ending: Ending, detail: str | None = None) -> None:
        """End a request's real call. The request stays open if a fault has replaced its reply."""
        if pending.is_live and pending in self.open:
            pending.replacement = pending.call.finish(ending, detail) or pending.replacement
            if pending.replacement is None:
                self._end(pending)

    # Messages that the run sends in place of the server.

    def steps(self, pending: PendingRequest, reply: FunctionReply | None, ending: Ending) -> list[Step]:
        """Return the messages to send and the gates to wait for in order to replay a reply."""
        self._catalogue.learn(pending.request, reply)
        if reply and reply.items and (task := announcement(reply)) is not None:
            reply = McpReply(task or self._tasks.create(reply), items=reply.items[:-1])
        steps = list(self._steps_before_response(pending, reply.items or ())) if reply else []
        if reply and ending == "complete" and (reply.error or reply.value is not None):
            return [*steps, mcp.response(pending.message, reply)]
        if pending.is_long_lived:
            return [*steps, self.closed]
        return steps

    def delivered(self, pending: PendingRequest, ending: Ending) -> None:
        """Report how a request's delivery ended, and close the request."""
        pending.call.delivered("complete" if pending.is_long_lived else ending)
        self._end(pending)

    def _steps_before_response(self, pending: PendingRequest, items: tuple[Json, ...]) -> Iterator[Step]:
        sent_requests: dict[str, tuple[int, Gate]] = {}
        for item in items:
            if "after" in item:
                yield self._gate_at(pending.opened_at + item["after"])
            elif "answered" in item:
                if sent := sent_requests.get(repr(item["answered"])):
                    _, answered = sent
                    yield answered
            elif message := mcp.from_stored(item, pending.message):
                params = mcp.get_params(message)
                if is_request(message):
                    own_id, answered = next(self._own_ids), gate()
                    sent_requests[repr(item["id"])] = own_id, answered
                    message["id"] = own_id
                    self._server_requests[repr(message["id"])] = _ServerRequest(message, pending, answered)
                elif message["method"] == mcp.CANCELLED and repr(params.get("requestId")) in sent_requests:
                    params["requestId"] = sent_requests[repr(params["requestId"])][0]
                yield message

    def _gate_at(self, position: int) -> Gate:
        """Return a gate that opens when the conversation reaches this position."""
        self._position_gates.append((position, waiting := gate()))
        self._release_due_gates()
        return waiting

    def _begin(
        self, message: Message, request: McpRequest, parent: int | None, position: int
    ) -> PendingRequest:
        invented = self._tasks.answer(request)
        call = UnrecordedCall(Delivery(invented)) if invented else self._port.open(request, parent)
        pending = PendingRequest(message, request, call, parent, position)
        self.open.append(pending)
        self._advance_position(pending)
        return pending

    def _end(self, pending: PendingRequest) -> None:
        if pending in self.open:
            self.open.remove(pending)
            self._advance_position(pending)

    def _advance_position(self, pending: PendingRequest) -> None:
        if pending.request.method in HANDSHAKE_METHODS or not is_housekeeping(pending.request):
            self._position += 1
        self._release_due_gates()

    def _release_due_gates(self) -> None:
        gates, now = self._position_gates, self._position
        self._position_gates = [(position, waiting) for position, waiting in gates if position > now]
        for position, waiting in gates:
            if position <= now:
                release(waiting)

    def _find_by_id(self, request_id: Json) -> PendingRequest | None:
        if request_id is None:
            return None
        return next((pending for pending in self.open if pending.message.get("id") == request_id), None)

    def _find_related_request(self, message: Message) -> PendingRequest | None:
        """Return the request with which to store a message that arrived on a shared stream.

        Only progress and subscription messages name their request. Any other message goes with the newest
        live call, or else with the long-lived call for unprompted messages.
        """
        live = [pending for pending in self.open if pending.is_live]
        if message["method"] == mcp.PROGRESS:
            token = mcp.get_params(message).get("progressToken")
            return next((pending for pending in live if mcp.progress_token(pending.message) == token), None)
        if (subscription := mcp.subscription(message)) is not None:
            return self._find_by_id(subscription)
        # A recorded list is replayed any number of times, so other messages must not be stored with it.
        calls = [pending for pending in live if not is_housekeeping(pending.request)]
        if calls:
            return calls[-1]
        if self.closed.done():
            return None
        unprompted = next((pending for pending in live if not pending.message), None)
        return unprompted or self.begin_unprompted(must_arrive=True)
