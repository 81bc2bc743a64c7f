"""The control channel, through which the hooks in a child process talk to the run, in any language.

A channel is a tunnel to `harness.control:0`. Each request and each answer is one line holding a JSON object.
A request's `op` says what to do. A channel answers its requests in order, so a client may send several
without waiting. A process may open any number of channels, and a call is not tied to one of them.

Every request can get one of two other answers: `{"ended": true}` if the run is over and the agent must
unwind, and `{"error": TEXT}` if the request is invalid. Below, `?` marks an optional field, and a request
with no arrow is answered with `{}`.

The clock and the guards:

    poll                                -> {quiet, next, holding}
    time                                -> {now, idle}
    missed                              -> {missed}, which says whether a miss has failed the run
    skip {seconds}                      Move the run's clock ahead.
    hang                                End the run, because nothing can wake the agent.
    intent {...}                        -> the answer to `harness.intent`
    refuse {message, kind?}             Fail the run. The kind is "bypass" (the default) or "unsupported".
    unread {target}                     No tap reads the traffic to "host:port", so the cost is unknown.

Discovered tools (see `ToolPort` and harness.core.tool_search):

    found {tools: [FOUND], problem?}    Report tools that this process intercepts.
    handling {function, arguments}      -> {handling: "ignore" | "guard" | "observe" | "block" | "allow"}
    touched {function, what}            An observed call reached outside. `what` is like "wrote a file".
    reached {call, report}              What a call's own code reached. Only the Python hooks send it.
    clock_or_random {function}          An observed call read the clock or a random number.
    known                               -> {functions}, as in a SEARCH
    unresolved                          -> {tool: NAME | null}
    listen {pid, optional?}             -> SEARCH. From then on the run asks and the client answers.

    FOUND   {name, function, kind?}     `name` is the model's name, and `function` is "module:name".
    SEARCH  {find: [WANTED] | null, functions: {NAME: [FUNCTION]}}
    WANTED  {name, parameters, required, skip, may_be_dispatched}

`listen` needs a channel of its own. Its answer needs no reply, and has `find: null` until a model has been
called. Before the agent gets a model's reply, the run sends a SEARCH to every listening process and waits for
`{found: [FOUND], problem?}`. `find` holds all the tools that are wanted so far, and `functions` holds those
that any process has found or the cassette has. The run goes on serving other requests while it waits. It ends
as failed if a living process does not reply, or reports a `problem` as the reason why it could not search. A
client that intercepts tools as they are created need not listen at all. If it does, it can set `optional`,
and is then waited for only briefly, which suits a process with one thread that may be blocked.

One call of a tool (see `Call`), unless its handling is "ignore" or "guard":

    open {function, arguments, parent?} -> {call, delivery: DELIVERY | null, buffered}
    item {call, value}                  The real generator yielded a value.
    finish {call, ending?, detail?, result?: {value?, error?: ERROR, generator?}}
                                        -> {delivery: DELIVERY | null}
    turn {call, point?, block?}         -> {wait}. With `block`, the answer comes once it is the call's turn.
    stop                                Stop the agent. The answer comes once the stop has been delivered.
    holding {call}                      The agent is now waiting for a reply that will never come.
    overrun {call}                      The agent wants more of an "abandoned" delivery than there is.
    delivered {call, ending?}           The delivery has ended. `ending` defaults to "complete".

    DELIVERY  {delay, stop_at, ending, detail, reply: {value, error: ERROR | null, items} | null}
    ERROR     {type: "module:Class", message, state?}

If `open` gives no delivery, run the body and send `finish` before the agent sees the outcome. The real
outcome stands unless `finish` gives a delivery, which it does only for a `buffered` call. To perform a
delivery, which is how both recorded results and faults arrive:

1. Sleep for `delay` seconds with an ordinary timer, which the run's clock skips.
2. Yield the `items`, if any. Send `stop` after `stop_at` of them, unless that is null.
3. If the ending is "stalled", send `holding` and wait for ever. If the agent gives up, send `delivered`
   with "stalled". If the ending is "abandoned", send `overrun` and raise an error.
4. Send `delivered` with the ending. Then raise `reply.error` if there is one, raise a connection error with
   `detail` if the ending is not "complete", and otherwise return `reply.value`.

Overlapping calls reach the agent in a fixed order. Send `turn` after `finish`, or before step 3. If `wait` is
true, send it again with `block`, on a channel of its own, and go on when the answer comes. `point` is "end"
unless it is "begin", as in `Port.turn`.

While a body runs, `call` is the `parent` of whatever it does. Give it in a nested `open`, and in a
`harness-parent` header on each HTTP request or on the CONNECT of its tunnel. A request's header overrides its
tunnel's, and neither is recorded or sent on. A process that the body starts gets it as `parent` in
HARNESS_RUN, and in the proxy URL's user name, as in `harness-3`.

A forked copy of the test's process taps httpx itself, so it opens HTTP calls here too. It gives `open` a
`request`, asks `is_queued {call, can_wait}` until it may send that, and reports the real reply with
`head {call, status, headers}` and `data {call, chunk}`. The forms are in harness.taps.messages.
"""

import asyncio
import base64
import json
from collections.abc import AsyncIterator
from typing import Any, Protocol, get_args

from harness.core.errors import HarnessError
from harness.core.exchange import Delivery, Ending, FunctionRequest, WireRequest
from harness.taps import messages
from harness.taps.call import Call
from harness.taps.inside.scope import RunEnded
from harness.taps.messages import Message
from harness.taps.port import Port
from harness.taps.proxy.finders import RemoteFinders, parse_found
from harness.taps.proxy.link import Link
from harness.taps.proxy.workers import Workers
from harness.taps.turns import poll_with_turns

_BAD_MESSAGE = (
    "A request on the control channel failed with {}. This is a bug in replay-harness; please report it."
)
_CALL_OPS = ("is_queued", "head", "data", "item", "finish", "holding", "overrun", "delivered")
_OPS = (
    *("poll", "time", "missed", "skip", "hang", "intent", "refuse", "unread"),
    *("found", "handling", "touched", "reached", "clock_or_random", "known", "unresolved", "listen"),
    *("open", "stop", "turn", *_CALL_OPS),
)


class Clock(Protocol):
    """The part of the proxy that the channel drives."""

    def poll(self) -> tuple[bool, float | None]:
        """Return whether the proxy is idle, and the seconds until the next delivery is due, if any."""

    def skip(self, seconds: float) -> None:
        """Move the run's clock ahead."""


class ControlServer:
    """Serves all the control channels of one proxy, on its event loop."""

    def __init__(self, port: Port, clock: Clock, workers: Workers) -> None:
        self._port = port
        self._clock = clock
        self._workers = workers
        self._finders = RemoteFinders(port)
        self._calls: dict[int, Call] = {}

    async def open(self, request: WireRequest, parent: int | None) -> Call:
        """Begin an HTTP exchange. A model call may wait for listening processes, which need the loop."""
        if not self._finders.has_listeners:
            return self._port.open(request, parent)
        return await self._workers.run("open", lambda: self._port.open(request, parent))

    async def serve(self, link: Link) -> None:
        """Answer requests on a control channel until the child closes it."""
        requests = _read_lines(link)
        async for message in requests:
            match message:
                case {"op": "listen", "pid": int(pid)}:
                    await self._finders.serve(link, requests, pid, is_optional=bool(message.get("optional")))
                    return
            try:
                answer = await self._answer(message)
            except RunEnded:
                answer = {"ended": True}
            except HarnessError as error:
                self._port.report("unsupported", str(error))
                answer = {"error": str(error)}
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                self._port.report("unsupported", _BAD_MESSAGE.format(type(error).__name__))
                answer = _error_for(message)
            link.write(json.dumps(answer).encode() + b"\n")

    async def _answer(self, message: Any) -> Message:
        port = self._port
        match message:
            case {"op": "poll"}:
                quiet, next_due = poll_with_turns(port, self._clock.poll)
                return {"quiet": quiet, "next": next_due, "holding": port.is_holding()}
            case {"op": "skip", "seconds": int(seconds) | float(seconds)} if 0 <= seconds < float("inf"):
                self._clock.skip(seconds)
            case {"op": "time"}:
                return {"now": port.now(), "idle": port.idle_for()}
            case {"op": "missed"}:
                return {"missed": port.has_missed}
            case {"op": "intent"}:
                return port.intend(message)
            case {"op": "hang"}:
                port.hang()
            case {"op": "refuse", "message": str(text)}:
                port.report("unsupported" if message.get("kind") == "unsupported" else "bypass", text)
            case {"op": "unread", "target": str(target)}:
                port.report("unread", target)
            case {"op": "found", "tools": tools} if (found := parse_found(tools)) is not None:
                self._finders.add_found(found, message.get("problem"))
            case {"op": "handling", "function": str(function), "arguments": dict(arguments)}:
                return {"handling": port.tools.handling(function, arguments)}
            case {"op": "touched", "function": str(function), "what": str(what)}:
                port.tools.touched(function, what)
            case {"op": "reached", "call": int(step), "report": dict(report)}:
                port.tools.reached(step, report)
            case {"op": "clock_or_random", "function": str(function)}:
                port.tools.used_clock_or_random(function)
            case {"op": "known"}:
                return {"functions": port.tools.known_functions()}
            case {"op": "unresolved"}:
                return {"tool": port.tools.unresolved_request()}
            case {"op": "open"} if isinstance(message.get("parent"), int | None):
                return await self._open_call(message)
            case {"op": "stop"}:
                await self._workers.run("stop", port.stop)
            case {"op": "turn", "call": int(number)} if message.get("point", "end") in ("begin", "end"):
                step = self._calls[number].index if number in self._calls else number
                gate = port.turn(step, message.get("point", "end"))
                if gate is not None and message.get("block"):
                    await asyncio.wrap_future(gate)
                return {"wait": gate is not None and not gate.done()}
            case {"op": op, "call": int(index)} if op in _CALL_OPS and index in self._calls:
                if index < 0 and op != "is_queued":
                    port.direct_calls.discard(index)
                return self._answer_for_call(self._calls[index], message)
            case _:
                return _error_for(message)
        return {}

    async def _open_call(self, message: Message) -> Message:
        match message:
            case {"function": str(function), "arguments": dict(arguments)}:
                defaults = tuple(message.get("defaults", ()))
                call = self._port.open(
                    FunctionRequest(function, arguments, defaults=defaults), message.get("parent")
                )
                number = call.index
            case {"request": dict(request)}:
                call = await self.open(messages.read_request(request), message.get("parent"))
                number = -1 - len(self._calls)  # An ignored request has no index of its own.
                if call.delivery is None:
                    self._port.direct_calls.add(number)
            case _:
                return _error_for(message)
        self._calls[number] = call
        answer = {"call": number, "delivery": self._describe(call.delivery), "buffered": call.buffered}
        if call.outgoing is not None:
            answer["outgoing"] = messages.write_request(call.outgoing)
        return answer

    def _answer_for_call(self, call: Call, message: Message) -> Message:
        ending = message.get("ending", "complete")
        if ending not in get_args(Ending):
            return _error_for(message)
        match message:
            case {"op": "is_queued", "can_wait": bool(can_wait)}:
                queued = call.is_queued(can_wait=can_wait)
                return {
                    "queued": queued,
                    "delivery": self._describe(call.delivery),
                    "buffered": call.buffered,
                }
            case {"op": "head", "status": int(status), "headers": list(headers)}:
                call.head(status, messages.read_headers(headers))
            case {"op": "data", "chunk": str(chunk)}:
                call.data(base64.b64decode(chunk))
            case {"op": "item"}:
                call.item(message.get("value"))
            case {"op": "finish"} if isinstance(message.get("detail"), str | None):
                if message.get("result") is not None:
                    _report_result(call, message["result"])
                return {"delivery": self._describe(call.finish(ending, message.get("detail")))}
            case {"op": "holding"}:
                call.holding()
            case {"op": "overrun"}:
                call.overrun()
            case {"op": "delivered"}:
                call.delivered(ending)
            case _:
                return _error_for(message)
        return {}

    def _describe(self, delivery: Delivery | None) -> Message | None:
        if delivery is not None and delivery.gates:
            self._port.report(
                "unsupported",
                "An MCP server sent a request to its client, which cannot be replayed in a forked copy of "
                'the test\'s process. Use the "spawn" start method, or run the agent as a command.',
            )
        return messages.write_delivery(delivery)


async def _read_lines(link: Link) -> AsyncIterator[Any]:
    """Yield the JSON value on each line, or None for a line that is not JSON."""
    unfinished = bytearray()
    while data := await link.read():
        unfinished += data
        if b"\n" not in data:
            continue
        *lines, unfinished = unfinished.split(b"\n")
        for line in filter(bytearray.strip, lines):
            try:
                message = json.loads(line)
            except ValueError:
                message = None
            yield message


def _report_result(call: Call, result: Message) -> None:
    error = messages.read_error(result.get("error"))
    call.result(result.get("value"), error, generator=bool(result.get("generator")))


def _error_for(message: Any) -> Message:
    match message:
        case {"op": "skip" | "refuse"}:
            return {"error": "skip needs `seconds`, a number from 0 up, and refuse needs a `message`."}
        case {"op": op} if op in _OPS:
            return {"error": f"A field of this {op!r} request is missing or invalid. See {__name__}."}
        case {"op": op}:
            return {"error": f"There is no op {op!r}. Use one of: {', '.join(_OPS)}."}
    return {"error": 'Send one JSON object a line, such as {"op": "poll"}.'}
