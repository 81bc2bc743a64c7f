"""Sends a `Delivery` to a client of the proxy: a recorded reply, a delay, a stall or a broken connection."""

import asyncio
from concurrent.futures import Future
from typing import Literal

from harness.core.exchange import Delivery, Ending, HttpReply
from harness.taps.call import Call
from harness.taps.port import Port
from harness.taps.proxy.client import Client, ClientDisconnected, RawHeaders, encode_headers
from harness.taps.proxy.workers import Workers

OVERRUN_AFTER = 5.0
"""Real seconds of silence after which a client still waiting on an `abandoned` reply wants more of it."""
CLOCK_POLL_INTERVAL = 0.05
"""Real seconds between checks of the run's clock, which can jump without notifying the proxy."""
SMALL_REPLY = 1 << 18
"""Up to this size, a whole reply counts as delivered without waiting for the client to take it."""


class DeliverySender:
    """Sends one delivery to one client."""

    def __init__(self, client: Client, port: Port, workers: Workers, call: Call, delivery: Delivery) -> None:
        self._client = client
        self._port = port
        self._workers = workers
        self._call = call
        self._delivery = delivery
        self._begun = False

    async def perform(self) -> None:
        """Send the delivery, and report to the call how it ended."""
        try:
            final_bytes = await self._send()
        except (ClientDisconnected, asyncio.CancelledError):
            self._call.delivered(self._ending_if_cut_short())
            raise
        ending = self._delivery.ending
        if ending in ("stalled", "abandoned"):
            await self._hold()
            return
        self._call.delivered(ending)
        self._client.link.write(final_bytes)
        if ending != "complete":
            await self._client.abort(begun=self._begun)

    async def _send(self) -> bytes:
        """Send the reply, but hold back and return the end of a complete one.

        The caller reports the delivery first, so that the client cannot see the end before the run does.
        """
        stop_at = self._delivery.stop_at
        await self._delay()
        await wait_for_turn(self._client, self._port, self._call, "begin")
        if stop_at == 0:
            await self._stop_agent()
        head, chunks, end = self._frame()
        complete = self._delivery.ending == "complete"
        wire = b"".join([head, *chunks, end])
        held_from = len(wire) - 1 if complete else len(wire)
        sent = 0
        pauses: list[tuple[int, Future[None] | None]] = list(self._delivery.gates)
        if stop_at:
            pauses.insert(0, (stop_at, None))  # A pause with no gate is the stop.
        for position, gate in sorted(pauses, key=lambda pause: pause[0]):
            start, sent = sent, min(len(head) + sum(map(len, chunks[:position])), held_from)
            await self._write(wire[start:sent])
            if gate is None:
                await self._stop_agent()
            else:
                await _wait_for_gate(self._client, gate)
        if len(chunks) > 1 or not complete:
            # A client may stop reading at the last chunk, without waiting for the end of the body.
            if (before_last := len(head) + sum(map(len, chunks[:-1]))) > sent:
                await self._write(wire[sent:before_last])
                sent = before_last
            await wait_for_turn(self._client, self._port, self._call, "end")
        if not complete or len(wire) > SMALL_REPLY:
            await self._write(wire[sent:held_from])
            sent = held_from
        return wire[sent:]

    def _frame(self) -> tuple[bytes, list[bytes], bytes]:
        """Return the bytes of the reply's head, of each of its chunks, and of its end."""
        client, reply = self._client, self._delivery.reply
        complete = self._delivery.ending == "complete"
        if not isinstance(reply, HttpReply):
            if complete:
                raise TypeError("a complete delivery needs an HTTP reply")
            return b"", [], b""
        if not client.may_have_body(reply.status):
            if not complete:
                return b"", [], b""  # Sending just the head would make the reply complete.
            return client.frame_head(reply.status, encode_headers(reply.headers)), [], client.frame_end()
        head = client.frame_head(reply.status, _framed_headers(reply, complete))
        chunks = [client.frame_data(chunk.data) for chunk in reply.chunks]
        return head, chunks, client.frame_end() if complete else b""

    async def _write(self, data: bytes) -> None:
        link = self._client.link
        self._begun = self._begun or bool(data)
        link.write(data)
        await link.flush()
        if link.failure is not None:
            raise ClientDisconnected

    async def _stop_agent(self) -> None:
        await self._workers.run("stop", self._port.stop)
        if self._client.has_disconnected:
            raise ClientDisconnected

    async def _delay(self) -> None:
        if self._delivery.delay <= 0:
            return
        self._client.due = due = self._port.now() + self._delivery.delay
        try:
            while not self._client.has_disconnected:
                if (remaining := due - self._port.now()) <= 0:
                    return
                await self._client.idle(min(remaining, CLOCK_POLL_INTERVAL))
            raise ClientDisconnected
        finally:
            self._client.due = None

    async def _hold(self) -> None:
        """Keep the client of an unfinished reply waiting until it disconnects or the recording runs out."""
        client, ending = self._client, self._delivery.ending
        self._call.holding()
        try:
            while not client.has_disconnected:
                await client.idle(CLOCK_POLL_INTERVAL if ending == "abandoned" else None)
                if (
                    ending == "abandoned"
                    and self._port.idle_for() > OVERRUN_AFTER
                    and not client.has_disconnected
                ):
                    self._call.overrun()
                    break
        finally:
            self._call.delivered(ending)
        client.link.close(reset=True)

    def _ending_if_cut_short(self) -> Ending:
        return "abandoned" if self._begun else "stalled"


async def wait_for_turn(client: Client, port: Port, call: Call, point: Literal["begin", "end"]) -> None:
    """Wait until the client may see this point of an overlapping call."""
    if (gate := port.turn(call.index, point)) is not None:
        await _wait_for_gate(client, gate)


async def _wait_for_gate(client: Client, gate: Future[None]) -> None:
    opened = asyncio.wrap_future(gate)
    opened.add_done_callback(lambda _: client.link.wake())
    try:
        while not gate.done():
            if client.has_disconnected:
                raise ClientDisconnected
            await client.idle(None)
    finally:
        opened.cancel()


def _framed_headers(reply: HttpReply, complete: bool) -> RawHeaders:
    headers = [(name, value) for name, value in encode_headers(reply.headers) if name != b"content-length"]
    if not reply.streamed:
        length = sum(len(chunk.data) for chunk in reply.chunks)
        if not complete:
            length += 1  # Announce a byte that never comes, so that the client sees an unfinished body.
        headers.append((b"content-length", b"%d" % length))
    return headers
