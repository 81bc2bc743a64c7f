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
class Pending:
    """A request that has not been answered yet."""

    message: Message
    request: McpRequest
    call: Call
    parent: int | None
    opened_at: int
    """The conversation's moment at the time."""
    marked: int = 0
    """The last moment, counted from then, that its stored messages name."""
    has_spoken: bool = False
    instead: Delivery | None = None
    """What a fault has made of its real reply."""

    @property
    def is_live(self) -> bool:
        return self.call.delivery is None

    @property
    def is_standing(self) -> bool:
        return self.request.method in STANDING


@dataclass(frozen=True)
class _Question:
    """A request from the server."""

    message: Message
    during: Pending
    answered: Gate | None
    """None if the real server is waiting."""


class Conversation:
    def __init__(self, port: Port, catalogue: Catalogue, server: str, number: int) -> None:
        self.server = server
        self.number = number
        """Among the run's connections to that server, from 1."""
        self.open: list[Pending] = []
        self.closed = gate()
        self._port = port
        self._catalogue = catalogue
        self._moment = 0
        """How often a call has begun or ended. It places what the server says between calls."""
        self._moments: list[tuple[int, Gate]] = []
        self._questions: dict[str, _Question] = {}
        self._own_ids = count(_FIRST_OWN_ID)

    # What the client says.

    def ask(self, message: Message, parent: int | None, *, must_arrive: bool = False) -> Pending:
        request = self._catalogue.annotated(mcp.request_of(self.server, message))
        # A list that one declared function fetched may be fetched by other code when that is skipped.
        parent = None if is_upkeep(request) else parent
        return self._begin(message, replace(request, must_arrive=must_arrive), parent, self._moment)

    def listen(self, *, must_arrive: bool) -> Pending:
        arguments = {"connection": self.number}
        request = McpRequest(PREFIX + UNPROMPTED, arguments, self.server, UNPROMPTED, must_arrive=must_arrive)
        return self._begin({}, request, None, 0)

    def answer(self, response: Message) -> bool:
        """Take the client's answer to a request from the server. Says whether the real one is waiting."""
        question = self._questions.pop(repr(response.get("id")), None)
        if question is None:
            return True
        is_real = question.answered is None
        if question.message["method"] not in _NOT_MATCHED:
            request = replace(mcp.answer_of(self.server, question.message, response), must_arrive=is_real)
            call = self._port.open(request, question.during.parent)
            call.result({})
            call.finish("complete")
            call.delivered("complete")
        if question.answered is None:
            question.during.call.item({"answered": question.message["id"]})
        else:
            release(question.answered)
        return is_real

    def cancel(self, notification: Message) -> Pending | None:
        pending = self._with_id(mcp.params_of(notification).get("requestId"))
        if pending is not None:
            self.give_up(pending, "the client cancelled it")
        return pending

    def give_up(self, pending: Pending, why: str) -> None:
        if pending.is_standing:  # That is how these end.
            pending.call.result()
        ending: Ending = "complete" if pending.is_standing else "stalled"
        self.finish(pending, ending, None if pending.is_standing else why)
        self.delivered(pending, ending)

    def close(self, why: str) -> None:
        for pending in list(self.open):
            self.give_up(pending, why)
        questions = [one.answered for one in self._questions.values() if one.answered]
        for waiting in (self.closed, *questions, *(one for _, one in self._moments)):
            release(waiting)

    # What the real server says.

    def hear(self, message: Message, via: Pending | None = None) -> Pending | None:
        """`via` is the call on whose own stream it came. Returns the call that it answers, if any."""
        if "method" not in message:
            pending = via or self._with_id(message.get("id"))
            if pending is None or pending not in self.open or not pending.is_live:
                return None
            error = message.get("error")
            reply = McpReply(message.get("result"), failure(error) if isinstance(error, dict) else None)
            self._catalogue.learn(pending.request, reply)
            pending.call.result(reply.value, reply.error)
            self.finish(pending, "complete")
            return pending
        if (pending := via or self._concerned(message)) is None:
            return None
        passed = self._moment - pending.opened_at
        # A subscription's acknowledgement waits for nothing.
        if pending.is_standing and passed > pending.marked and (pending.has_spoken or not pending.message):
            pending.marked = passed
            pending.call.item({"after": passed})
        pending.has_spoken = True
        pending.call.item(mcp.stored(message))
        if is_request(message):
            self._questions[repr(message["id"])] = _Question(message, pending, None)
        return None

    def finish(self, pending: Pending, ending: Ending, detail: str | None = None) -> None:
        if pending.is_live and pending in self.open:
            pending.instead = pending.call.finish(ending, detail) or pending.instead
            if pending.instead is None:
                self._end(pending)

    # What the run says in the server's place.

    def steps(self, pending: Pending, reply: FunctionReply | None, ending: Ending) -> list[Step]:
        self._catalogue.learn(pending.request, reply)
        steps = list(self._preamble(pending, reply.items or ())) if reply else []
        if reply and ending == "complete" and (reply.error or reply.value is not None):
            return [*steps, mcp.response(pending.message, reply)]
        return [*steps, self.closed] if pending.is_standing else steps

    def delivered(self, pending: Pending, ending: Ending) -> None:
        pending.call.delivered("complete" if pending.is_standing else ending)
        self._end(pending)

    def _preamble(self, pending: Pending, items: tuple[Json, ...]) -> Iterator[Step]:
        asked: dict[str, tuple[int, Gate]] = {}
        for item in items:
            if "after" in item:
                yield self._reaching(pending.opened_at + item["after"])
            elif "answered" in item:
                yield from (one[1] for one in [asked.get(repr(item["answered"]))] if one)
            elif message := mcp.told(item, pending.message):
                params = mcp.params_of(message)
                if is_request(message):
                    message["id"], answered = asked[repr(item["id"])] = next(self._own_ids), gate()
                    self._questions[repr(message["id"])] = _Question(message, pending, answered)
                elif message["method"] == mcp.CANCELLED and repr(params.get("requestId")) in asked:
                    params["requestId"] = asked[repr(params["requestId"])][0]
                yield message

    def _reaching(self, moment: int) -> Gate:
        self._moments.append((moment, waiting := gate()))
        self._release_moments()
        return waiting

    def _begin(self, message: Message, request: McpRequest, parent: int | None, moment: int) -> Pending:
        pending = Pending(message, request, self._port.open(request, parent), parent, moment)
        self.open.append(pending)
        self._tick(pending)
        return pending

    def _end(self, pending: Pending) -> None:
        if pending in self.open:
            self.open.remove(pending)
            self._tick(pending)

    def _tick(self, pending: Pending) -> None:
        self._moment += pending.request.method in OPENINGS or not is_upkeep(pending.request)
        self._release_moments()

    def _release_moments(self) -> None:
        due = [waiting for moment, waiting in self._moments if moment <= self._moment]
        self._moments = [one for one in self._moments if one[0] > self._moment]
        for waiting in due:
            release(waiting)

    def _with_id(self, id_: Json) -> Pending | None:
        return next((one for one in self.open if id_ is not None and one.message.get("id") == id_), None)

    def _concerned(self, message: Message) -> Pending | None:
        """On a shared stream only progress and subscriptions say which call they belong to."""
        live = [one for one in self.open if one.is_live]
        if message["method"] == mcp.PROGRESS:
            token = mcp.params_of(message).get("progressToken")
            return next((one for one in live if mcp.progress_token(one.message) == token), None)
        if (subscription := mcp.subscription(message)) is not None:
            return self._with_id(subscription)
        # A list is served again and again, and what is said meanwhile must not be.
        calls = [one for one in live if not is_upkeep(one.request)]
        if calls:
            return calls[-1]
        if self.closed.done():
            return None
        return next((one for one in live if not one.message), None) or self.listen(must_arrive=True)
