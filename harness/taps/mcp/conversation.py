"""One connection between a client and a server, whatever carries it. Hold the switchboard's lock."""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import count
from typing import TypeAlias

from harness.core.exchange import Delivery, Ending, FunctionReply, Json
from harness.core.mcp import (
    OPENINGS,
    PREFIX,
    STANDING,
    UNPROMPTED,
    Catalogue,
    McpReply,
    McpRequest,
    failure,
    is_upkeep,
)
from harness.dialects import mcp
from harness.dialects.jsonrpc import Message, is_request
from harness.taps.port import Call, Port

Gate: TypeAlias = Future[None]
Step: TypeAlias = Message | Gate
"""Something to send, or something that the client has to do first."""

# Clear of the ids that a real server uses on the same connection.
_FIRST_OWN_ID = 1_000_001
# Their answers hold nothing, or the folders of one machine.
_NOT_MATCHED = ("ping", "roots/list")


def gate() -> Gate:
    future: Gate = Future()
    future.set_running_or_notify_cancel()  # So that a waiter who gives up does not cancel it for the rest.
    return future


def release(gate: Gate) -> None:
    if not gate.done():
        gate.set_result(None)


@dataclass(eq=False)
class PendingRequest:
    """A request that has not been answered yet."""

    message: Message
    request: McpRequest
    call: Call
    parent: int | None
    opened_at: int
    """The conversation's moment at the time."""
    last_marker: int = 0
    """The last moment, counted from then, that its stored messages name."""
    has_messages: bool = False
    replacement: Delivery | None = None
    """What a fault has made of its real reply."""

    @property
    def is_live(self) -> bool:
        return self.call.delivery is None

    @property
    def is_standing(self) -> bool:
        return self.request.method in STANDING


@dataclass(frozen=True)
class _ServerRequest:
    """A request from the server."""

    message: Message
    during: PendingRequest
    answered: Gate | None
    """None if the real server is waiting."""


class Conversation:
    def __init__(self, port: Port, catalogue: Catalogue, server: str, number: int) -> None:
        self.server = server
        self.number = number
        """Among the run's connections to that server, from 1."""
        self.open: list[PendingRequest] = []
        self.closed = gate()
        self._port = port
        self._catalogue = catalogue
        self._position = 0
        """How often a call has begun or ended. It places what the server says between calls."""
        self._position_gates: list[tuple[int, Gate]] = []
        self._server_requests: dict[str, _ServerRequest] = {}
        self._own_ids = count(_FIRST_OWN_ID)

    # What the client says.

    def begin_request(
        self, message: Message, parent: int | None, *, must_arrive: bool = False
    ) -> PendingRequest:
        request = self._catalogue.annotated(mcp.request_of(self.server, message))
        # A list that one declared function fetched may be fetched by other code when that is skipped.
        parent = None if is_upkeep(request) else parent
        return self._begin(message, replace(request, must_arrive=must_arrive), parent, self._position)

    def begin_unprompted(self, *, must_arrive: bool) -> PendingRequest:
        arguments = {"connection": self.number}
        request = McpRequest(PREFIX + UNPROMPTED, arguments, self.server, UNPROMPTED, must_arrive=must_arrive)
        return self._begin({}, request, None, 0)

    def handle_client_response(self, response: Message) -> bool:
        """Take the client's answer to a request from the server. Says whether the real one is waiting."""
        server_request = self._server_requests.pop(repr(response.get("id")), None)
        if server_request is None:
            return True
        is_real = server_request.answered is None
        if server_request.message["method"] not in _NOT_MATCHED:
            request = replace(
                mcp.answer_of(self.server, server_request.message, response), must_arrive=is_real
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
        pending = self._find_by_id(mcp.params_of(notification).get("requestId"))
        if pending is not None:
            self.abandon(pending, "the client cancelled it")
        return pending

    def abandon(self, pending: PendingRequest, reason: str) -> None:
        if pending.is_standing:  # That is how these end.
            pending.call.result()
        ending: Ending = "complete" if pending.is_standing else "stalled"
        self.finish(pending, ending, None if pending.is_standing else reason)
        self.delivered(pending, ending)

    def close(self, reason: str) -> None:
        for pending in list(self.open):
            self.abandon(pending, reason)
        questions = [one.answered for one in self._server_requests.values() if one.answered]
        for waiting in (self.closed, *questions, *(one for _, one in self._position_gates)):
            release(waiting)

    # What the real server says.

    def handle_server_message(
        self, message: Message, via: PendingRequest | None = None
    ) -> PendingRequest | None:
        """`via` is the call on whose own stream it came. Returns the call that it answers, if any."""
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
        # A subscription's acknowledgement waits for nothing.
        if (
            pending.is_standing
            and elapsed > pending.last_marker
            and (pending.has_messages or not pending.message)
        ):
            pending.last_marker = elapsed
            pending.call.item({"after": elapsed})
        pending.has_messages = True
        pending.call.item(mcp.stored(message))
        if is_request(message):
            self._server_requests[repr(message["id"])] = _ServerRequest(message, pending, None)
        return None

    def finish(self, pending: PendingRequest, ending: Ending, detail: str | None = None) -> None:
        if pending.is_live and pending in self.open:
            pending.replacement = pending.call.finish(ending, detail) or pending.replacement
            if pending.replacement is None:
                self._end(pending)

    # What the run says in the server's place.

    def steps(self, pending: PendingRequest, reply: FunctionReply | None, ending: Ending) -> list[Step]:
        self._catalogue.learn(pending.request, reply)
        steps = list(self._steps_before_response(pending, reply.items or ())) if reply else []
        if reply and ending == "complete" and (reply.error or reply.value is not None):
            return [*steps, mcp.response(pending.message, reply)]
        return [*steps, self.closed] if pending.is_standing else steps

    def delivered(self, pending: PendingRequest, ending: Ending) -> None:
        pending.call.delivered("complete" if pending.is_standing else ending)
        self._end(pending)

    def _steps_before_response(self, pending: PendingRequest, items: tuple[Json, ...]) -> Iterator[Step]:
        sent_requests: dict[str, tuple[int, Gate]] = {}
        for item in items:
            if "after" in item:
                yield self._gate_at(pending.opened_at + item["after"])
            elif "answered" in item:
                yield from (one[1] for one in [sent_requests.get(repr(item["answered"]))] if one)
            elif message := mcp.told(item, pending.message):
                params = mcp.params_of(message)
                if is_request(message):
                    message["id"], answered = sent_requests[repr(item["id"])] = next(self._own_ids), gate()
                    self._server_requests[repr(message["id"])] = _ServerRequest(message, pending, answered)
                elif message["method"] == mcp.CANCELLED and repr(params.get("requestId")) in sent_requests:
                    params["requestId"] = sent_requests[repr(params["requestId"])][0]
                yield message

    def _gate_at(self, position: int) -> Gate:
        self._position_gates.append((position, waiting := gate()))
        self._release_due_gates()
        return waiting

    def _begin(
        self, message: Message, request: McpRequest, parent: int | None, position: int
    ) -> PendingRequest:
        pending = PendingRequest(message, request, self._port.open(request, parent), parent, position)
        self.open.append(pending)
        self._advance_position(pending)
        return pending

    def _end(self, pending: PendingRequest) -> None:
        if pending in self.open:
            self.open.remove(pending)
            self._advance_position(pending)

    def _advance_position(self, pending: PendingRequest) -> None:
        self._position += pending.request.method in OPENINGS or not is_upkeep(pending.request)
        self._release_due_gates()

    def _release_due_gates(self) -> None:
        due = [waiting for position, waiting in self._position_gates if position <= self._position]
        self._position_gates = [one for one in self._position_gates if one[0] > self._position]
        for waiting in due:
            release(waiting)

    def _find_by_id(self, id_: Json) -> PendingRequest | None:
        return next((one for one in self.open if id_ is not None and one.message.get("id") == id_), None)

    def _find_related_request(self, message: Message) -> PendingRequest | None:
        """On a shared stream only progress and subscriptions say which call they belong to."""
        live = [one for one in self.open if one.is_live]
        if message["method"] == mcp.PROGRESS:
            token = mcp.params_of(message).get("progressToken")
            return next((one for one in live if mcp.progress_token(one.message) == token), None)
        if (subscription := mcp.subscription(message)) is not None:
            return self._find_by_id(subscription)
        # A list is served again and again, and what is said meanwhile must not be.
        calls = [one for one in live if not is_upkeep(one.request)]
        if calls:
            return calls[-1]
        if self.closed.done():
            return None
        return next((one for one in live if not one.message), None) or self.begin_unprompted(must_arrive=True)
