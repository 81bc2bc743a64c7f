"""Records and replays MCP over stdio, on the proxy's event loop.

A hook in the agent's process replaces the server's pipes with two tunnels to the proxy: one for the client
and one for the server. A `Bridge` joins them. The hook starts the real server only when the bridge first has
something to send to it, so a pure replay starts no process.
"""

import asyncio
from collections import deque
from collections.abc import Mapping
from dataclasses import replace

from harness.core.exchange import Delivery, FunctionReply, HttpReply
from harness.core.lazy import dataclass
from harness.core.mcp import TASK, failure
from harness.core.mcp_tasks import announcement
from harness.dialects import mcp
from harness.dialects.jsonrpc import Line, LineReader, Message, decoded, is_message, is_request
from harness.dialects.values import encode, mapping, parse
from harness.taps.inside.mcp_pipes import FAILED, HOLDS, PARENT, VARIABLES
from harness.taps.mcp.conversation import PendingRequest, Step
from harness.taps.port import Port
from harness.taps.proxy.client import Client
from harness.taps.proxy.delivery import CLOCK_POLL_INTERVAL
from harness.taps.proxy.workers import Workers

_HANDSHAKE = ("initialize", "notifications/initialized")
_HANDSHAKE_ID = "harness-handshake"
# After a stop, the reply waits this many seconds so that it does not race with the client's cancellation.
_TIME_TO_CANCEL = 0.05
_BATCH_UNSUPPORTED = (
    "An MCP client or server sent a JSON-RPC batch, which cannot be recorded. Send one message a line."
)


@dataclass(eq=False)
class _Playback:
    """The progress of one delivery that is being sent to the client."""

    pending: PendingRequest
    delivery: Delivery
    steps: deque[Step | bytes]
    due: float
    stop_in: int | None
    """How many more messages go out before the agent is stopped."""
    stopping: "asyncio.Task[None] | None" = None


class Bridges:
    """Pairs each server's tunnel with its client's. The server's tunnel always opens first."""

    def __init__(self, port: Port, workers: Workers, environment: Mapping[str, str]) -> None:
        self.port = port
        self.workers = workers
        self.environment = environment
        self._waiting: dict[str, Bridge] = {}

    async def serve(self, client: Client, headers: Mapping[str, str]) -> None:
        """Serve a new tunnel until it closes, as the server's or the client's side of a bridge."""
        name = headers.get("harness-mcp", "")
        if bridge := self._waiting.pop(name, None):
            await bridge.serve_client(client)
        else:
            bridge = self._waiting[name] = Bridge(self, client, decoded(headers.get("harness-command", "")))
            await bridge.serve_server()


class Bridge:
    """Carries the lines between one MCP client and its server, and records or replays the messages."""

    def __init__(self, bridges: Bridges, server: Client, command: list[str]) -> None:
        self._bridges = bridges
        self._port = bridges.port
        self._connections = bridges.port.mcp
        self._server = server
        self._client: Client | None = None
        with self._connections.lock:
            self._conversation = self._connections.start(command)
        self._playing: list[_Playback] = []
        self._parent: int | None = None
        self._handshake: list[Message] = []
        """The replayed handshake messages. A real server that starts later must receive them first."""
        self._queued: list[bytes] | None = None
        """The lines that are held back until the real server has answered that handshake."""
        self._pings: list[object] = []
        """The ids of the pings that the real server has not answered yet."""
        self._is_started = False
        self._has_exited = False
        """Whether the server's tunnel has closed."""
        self._has_died = False
        """Whether the client should see the server as dead, which a fault can also cause."""
        self._is_left_open = False
        """Whether the client has yet to end its server."""

    async def serve_server(self) -> None:
        """Handle the real server's output until its tunnel closes."""
        link, reader = self._server.link, LineReader()
        try:
            while link.has_unread or not link.ended:
                if not link.has_unread:
                    await self._server.idle(None)
                    continue
                for line in self._read_lines(reader, await link.read()):
                    with self._connections.lock:
                        self._from_server(line)
                self._wake()
        finally:
            self._has_exited = True
            with self._connections.lock:
                if self._client is None:  # The client's tunnel never opened.
                    self._connections.processes.pop(self._conversation, None)
            self._wake()

    async def serve_client(self, client: Client) -> None:
        """Handle the client's messages and send replies, until it disconnects or the server dies."""
        self._client, link, reader = client, client.link, LineReader()
        asyncio.wrap_future(self._conversation.closed).add_done_callback(lambda _: link.wake())
        try:
            with self._connections.lock:
                self._start_playback(self._connections.replay_unprompted(self._conversation))
            while not self._has_died and (link.has_unread or not link.ended):
                lines = self._read_lines(reader, await link.read()) if link.has_unread else []
                with self._connections.lock:
                    for line in lines:
                        self._from_client(line)
                    self._advance()
                if not (self._has_died or link.has_unread or link.ended):
                    await self._pause(client)
        finally:
            client.due = None
            with self._connections.lock:
                self._conversation.close("the connection was closed")
                if self._is_left_open and not self._has_died:
                    self._connections.abandoned.append(self._conversation.server)
                self._connections.processes.pop(self._conversation, None)
        await self._server.link.finish()
        # A client treats the end of the output as the server's exit, so wait for the real server to exit.
        while self._is_started and not self._has_exited:
            await link.wait()

    def _read_lines(self, reader: LineReader, data: bytes) -> list[Line]:
        with self._connections.within_limits(self._conversation.server):
            return reader.feed(data)

    async def _pause(self, client: Client) -> None:
        """Wait for something to do. The wait counts as idle unless a real reply or a stop is on its way."""
        now = self._port.now()
        client.due = min((playback.due for playback in self._playing if playback.due), default=None)
        seconds = None
        if client.due is not None:
            seconds = min(max(client.due - now, 0), CLOCK_POLL_INTERVAL)
        awaits_server = any(
            pending.is_live and not pending.is_long_lived and not pending.replacement
            for pending in self._conversation.open
        )
        is_busy = awaits_server or self._pings or any(playback.stopping for playback in self._playing)
        if is_busy:
            await client.link.wait(seconds)
        else:
            await client.idle(seconds)

    def _wake(self) -> None:
        if self._client is not None:
            self._client.link.wake()

    def _to_client(self, data: bytes | Message) -> None:
        if self._client is not None and not self._has_died:
            self._client.link.write(data if isinstance(data, bytes) else encode(data) + b"\n")

    def _from_client(self, line: Line) -> None:
        message, conversation = line.value, self._conversation
        if isinstance(message, dict) and self._handle_harness_line(message):
            return
        forward = self._is_started
        if not is_message(message):
            self._reject_batch(line)
        elif "method" not in message:
            forward &= conversation.handle_client_response(message)
        elif is_request(message) and message["method"] == "ping":
            self._handle_ping(message)
        elif is_request(message):
            pending = conversation.begin_request(message, self._parent)
            forward = pending.is_live
            self._start_playback(pending)
        elif message["method"] == mcp.CANCELLED and (cancelled := conversation.cancel(message)):
            forward = cancelled.is_live
        if forward:
            self._to_server(line.raw)
        elif is_message(message) and message.get("method") in _HANDSHAKE:
            self._handshake.append(message)

    def _handle_harness_line(self, line: Message) -> bool:
        """Apply a line that the harness's hook sent. Return False if the line came from the client."""
        self._parent = line.get(PARENT, self._parent)
        self._is_left_open = line.get(HOLDS, self._is_left_open)
        if VARIABLES in line:
            self._connections.redact_variables(line[VARIABLES])
        return not line.keys().isdisjoint((PARENT, HOLDS, VARIABLES))

    def _handle_ping(self, message: Message) -> None:
        if self._is_started:
            self._pings.append(message["id"])
        else:
            self._to_client(mcp.response(message, FunctionReply({})))

    def _reject_batch(self, line: Line) -> None:
        if isinstance(line.value, list) and any(map(is_message, line.value)):
            self._port.report("unsupported", _BATCH_UNSUPPORTED)
            self._has_died = True

    def _to_server(self, data: bytes) -> None:
        """Send a line to the real server, starting the server first if necessary."""
        link = self._server.link
        if not self._is_started:
            self._is_started = True
            link.write(encode({"environment": dict(self._bridges.environment)}) + b"\n")
            if self._handshake:
                link.write(encode({**self._handshake[0], "id": _HANDSHAKE_ID}) + b"\n")
                self._queued = [
                    encode(message) + b"\n" for message in self._handshake if not is_request(message)
                ]
        if self._queued is None:
            link.write(data)
        else:
            self._queued.append(data)

    def _from_server(self, line: Line) -> None:
        message = line.value
        if isinstance(message, dict) and FAILED in message:
            self._port.report(
                "upstream", f"Cannot start the MCP server {self._conversation.server}: {message[FAILED]}"
            )
        elif not is_message(message):
            self._reject_batch(line)
            self._to_client(line.raw)
        elif message.get("id") == _HANDSHAKE_ID and self._queued is not None:
            self._server.link.write(b"".join(self._queued))
            self._queued = None
        elif (pending := self._conversation.handle_server_message(message)) and pending.replacement:
            self._start_playback(pending)
        else:
            if "method" not in message and message.get("id") in self._pings:
                self._pings.remove(message["id"])
            self._to_client(line.raw)

    def _start_playback(self, pending: PendingRequest | None) -> None:
        if pending is None:
            return
        delivery = pending.replacement or pending.call.delivery
        if delivery is None:
            return
        reply, steps = delivery.reply, deque[Step | bytes]()
        if isinstance(reply, HttpReply) and reply.status < 400:
            # A line that is not a message answers no request, so the call keeps waiting.
            steps.append(reply.body.replace(b"\n", b" ") + b"\n")
            reply, delivery = None, replace(delivery, ending="stalled")
        elif isinstance(reply, HttpReply):
            error = mapping(parse(reply.body)).get("error")
            reply = FunctionReply(error=failure({"message": mapping(error).get("message", error)}))
        elif reply is not None and pending.replacement:
            # The server's messages were forwarded as they arrived.
            task = announcement(reply)
            reply = replace(reply, items=None if task is None else ({TASK: task},))
        steps.extend(self._conversation.steps(pending, reply, delivery.ending))
        due = self._port.now() + delivery.delay if delivery.delay else 0
        self._playing.append(_Playback(pending, delivery, steps, due, delivery.stop_at))

    def _advance(self) -> None:
        """Advance every playback, and repeat while any ends, since another may be waiting for that."""
        before = -1
        while before != len(self._playing) and not self._has_died:
            before = len(self._playing)
            self._playing = [
                playback
                for playback in self._playing
                if not self._has_died and self._advance_playback(playback)
            ]
        self._has_died |= self._has_exited or self._conversation.closed.done()
        if self._has_died:
            unanswered = [pending for pending in self._conversation.open if not pending.is_long_lived]
            for pending in unanswered:
                self._conversation.finish(pending, "dropped", "the server exited")
                self._conversation.delivered(pending, "dropped")

    def _advance_playback(self, playback: _Playback) -> bool:
        """Send as much of a playback as is due. Return whether it has more to do."""
        if playback.stopping is not None:
            if not playback.stopping.done():
                return True
            playback.stopping.result()
            playback.stopping, playback.due = None, self._port.now() + _TIME_TO_CANCEL
        if playback.pending not in self._conversation.open:
            return False
        if playback.due > self._port.now():
            return True
        playback.due = 0
        while playback.steps:
            if playback.stop_in == 0:
                stop = self._bridges.workers.run("stop", self._port.stop)
                playback.stop_in, playback.stopping = None, asyncio.create_task(stop)
                playback.stopping.add_done_callback(lambda _: self._wake())
                return True
            step = playback.steps[0]
            if isinstance(step, dict | bytes):
                if len(playback.steps) == 1 and playback.delivery.ending == "complete":
                    if (turn := self._port.turn(playback.pending.call.index, "end")) is not None:
                        asyncio.wrap_future(turn).add_done_callback(lambda _: self._wake())
                        return True
                    self._conversation.delivered(playback.pending, "complete")  # Report before sending.
                self._to_client(step)
                if playback.stop_in:
                    playback.stop_in -= 1
            elif not step.done():
                return True
            playback.steps.popleft()
        if playback.delivery.ending in ("dropped", "unreachable"):
            self._has_died = True
        elif playback.pending in self._conversation.open:
            playback.pending.call.holding()
        return False
