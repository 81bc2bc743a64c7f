"""Makes a real call: sends the request upstream once, and forwards the reply as it arrives."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import h11

from harness.core import limits
from harness.core.exchange import Delivery, Ending, WireRequest, decode_headers, header
from harness.core.lazy import dataclass
from harness.taps.call import Call
from harness.taps.inside.clock.real import monotonic
from harness.taps.port import Port
from harness.taps.proxy.client import Client, ClientDisconnected, RawHeaders
from harness.taps.proxy.delivery import wait_for_turn
from harness.taps.proxy.link import Link
from harness.taps.proxy.routes import Target
from harness.taps.proxy.upstream import Dialer, Misconfigured, Unreachable, Upstream, describe_error
from harness.taps.real_requests import QUEUE_POLL_INTERVAL, UsageRequest

STALL_AFTER = 0.5
"""If the upstream has been silent for this many seconds when the client leaves, the call has stalled."""
SEND_GRACE = 0.5
"""Seconds allowed to finish sending a request whose client has left. With no proxy it would have arrived."""


@dataclass(frozen=True, slots=True)
class Outgoing:
    """A request that is ready to be sent upstream."""

    method: str
    target: Target
    headers: RawHeaders
    body: bytes
    trailers: RawHeaders

    @classmethod
    def from_wire(cls, wire: WireRequest) -> "Outgoing":
        """Return the request to send for one that the run has changed."""
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in wire.headers]
        return cls(wire.method, Target.parse(wire.url), headers, wire.content, [])


class Dropped(Exception):
    """The upstream broke the connection, or sent something that is not HTTP."""


class _UsageRejected(Exception):
    """The upstream may have rejected being asked for a stream's usage."""


class Relay:
    """Makes the real calls of one client connection."""

    def __init__(self, client: Client, port: Port, dialer: Dialer) -> None:
        self._client = client
        self._port = port
        self._dialer = dialer
        self._upstream: Upstream | None = None

    def receive_pending(self) -> bool:
        """Read what has arrived from the upstream. Return whether there was anything."""
        return self._upstream is not None and self._upstream.link.receive_pending()

    def close(self) -> None:
        """Close the upstream connection, if there is one."""
        if self._upstream is not None:
            self._upstream.link.close()
            self._upstream = None

    async def perform(self, call: Call, request: Outgoing, wire: WireRequest) -> Delivery | None:
        """Make the real call and finish it. If it is buffered or refused, return the client's delivery."""
        while call.is_queued():
            if self._client.has_disconnected:
                if call.finish("unreachable") is not None:
                    call.delivered("stalled")
                raise ClientDisconnected
            await self._client.link.wait(QUEUE_POLL_INTERVAL)
        if call.delivery is not None:
            return call.delivery
        if usage := UsageRequest.instead_of(wire, call):
            try:
                return await self._send(call, Outgoing.from_wire(usage.wire), usage)
            except _UsageRejected:
                self.close()
        return await self._send(call, Outgoing.from_wire(call.outgoing) if call.outgoing else request, None)

    async def _send(self, call: Call, request: Outgoing, usage: UsageRequest | None) -> Delivery | None:
        reply = _Reply(call, self._client, usage)
        ending: Ending = "complete"
        detail = None
        try:
            with _cancel_on_disconnect(self._client.link, SEND_GRACE):
                upstream = await self._connect(request.target)
                reply.send_request(upstream, request)
            with _cancel_on_disconnect(self._client.link, SEND_GRACE if upstream.link.has_unsent else 0.0):
                await reply.forward(upstream)
        except Unreachable as error:
            ending, detail = "unreachable", str(error)
            if isinstance(error, Misconfigured):
                self._port.report("upstream", detail)
        except Dropped as error:
            ending, detail = "dropped", str(error)
        except asyncio.CancelledError:
            self._finish_cancelled(call, reply)
            raise
        if ending != "complete" or not reply.leaves_connection_usable:
            self.close()
        delivery = call.finish(ending, detail)
        if call.buffered and delivery is not None:
            return delivery
        await wait_for_turn(self._client, self._port, call, "end")
        reply.release()
        if ending != "complete" or call.buffered:
            await self._client.abort(begun=reply.begun and not call.buffered)
        return None

    async def _connect(self, target: Target) -> Upstream:
        if self._upstream is None or not self._upstream.is_reusable_for(target.origin):
            self.close()
            self._upstream = await self._dialer.dial(target.origin)
        return self._upstream

    def _finish_cancelled(self, call: Call, reply: "_Reply") -> None:
        """Finish a call that was cut short, because the client left or the run ended."""
        disconnected = self._client.link.ended
        link = self._upstream.link if self._upstream else None
        flowing = link is not None and (link.has_unread or monotonic() - link.last_received_at < STALL_AFTER)
        self.close()
        ending: Ending = "abandoned" if disconnected and reply.begun and flowing else "stalled"
        if call.finish(ending, "the client hung up" if disconnected else "the run ended first") is not None:
            call.delivered("stalled")


class _Reply:
    """One reply on its way from the upstream to the call, and to the client unless it is buffered."""

    def __init__(self, call: Call, client: Client, usage: UsageRequest | None) -> None:
        self._call = call
        self._usage = usage
        self._client = client
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=limits.HEAD)
        self._framed: list[bytes] = []
        self.begun = False

    @property
    def leaves_connection_usable(self) -> bool:
        return self._http.their_state is h11.DONE and self._http.trailing_data == (b"", False)

    def send_request(self, upstream: Upstream, request: Outgoing) -> None:
        # The body is already here, so there is nothing for the server to approve first.
        headers = [(name, value) for name, value in request.headers if name.lower() != b"expect"]
        target = request.target.path
        if upstream.forwarder is not None:
            target, headers = request.target.url, headers + upstream.forwarder.credentials
        pieces = [self._http.send(h11.Request(method=request.method, target=target, headers=headers))]
        pieces += self._http.send_with_data_passthrough(h11.Data(data=request.body)) or []
        pieces.append(self._http.send(h11.EndOfMessage(headers=request.trailers)))
        upstream.link.write(b"".join(pieces))

    async def forward(self, upstream: Upstream) -> None:
        """Forward the reply as it arrives. The bytes that come with its end are held until `release`."""
        link = upstream.link
        while True:
            data = await link.read()
            if not data and link.failure is not None:
                raise Dropped(describe_error(link.failure))
            self._http.receive_data(data)
            try:
                if self._process_events(upstream):
                    return
            except h11.RemoteProtocolError as error:
                where = "in the middle of its reply" if self.begun else "without a reply"
                reason = f"sent invalid HTTP: {error}" if data else f"closed the connection {where}"
                raise Dropped(f"the server {reason}") from error
            self.release()
            await self._client.link.flush()

    def release(self) -> None:
        """Send the client the bytes that have been held back."""
        self._client.link.write(b"".join(self._framed))
        self._framed.clear()

    def _process_events(self, upstream: Upstream) -> bool:
        """Process all that has been received, and return whether the reply is complete."""
        while (event := self._http.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Response):
                if event.status_code == 407 and upstream.forwarder is not None:
                    raise upstream.forwarder.credentials_error()
                self._pass_on_head(event)
            elif isinstance(event, h11.Data):
                self._pass_on(self._usage.feed(bytes(event.data)) if self._usage else bytes(event.data))
            elif isinstance(event, h11.EndOfMessage):
                self._pass_on(self._usage.rest() if self._usage else b"")
                if not self._call.buffered:
                    self._framed.append(self._client.frame_end())
                return True
        return False

    def _pass_on_head(self, head: h11.Response) -> None:
        headers, raw = decode_headers(head.headers), without_redundant_length(head.headers.raw_items())
        if self._usage is not None:
            if head.status_code in self._usage.REJECTED:
                raise _UsageRejected
            headers = self._usage.head(head.status_code, headers)
            raw = [pair for pair in raw if header(headers, pair[0].decode("latin-1").lower()) is not None]
        self.begun = True
        self._call.head(head.status_code, headers)
        if not self._call.buffered:
            self._framed.append(self._client.frame_head(head.status_code, raw))

    def _pass_on(self, data: bytes) -> None:
        if data:
            self._call.data(data)
            if not self._call.buffered:
                self._framed.append(self._client.frame_data(data))


def without_redundant_length(headers: RawHeaders) -> RawHeaders:
    """Drop Content-Length from a chunked message. Chunking overrides it, so it must not be forwarded."""
    if all(name.lower() != b"transfer-encoding" for name, _ in headers):
        return headers
    return [(name, value) for name, value in headers if name.lower() != b"content-length"]


@contextmanager
def _cancel_on_disconnect(link: Link, grace: float) -> Iterator[None]:
    """Cancel this task `grace` seconds after the peer disconnects."""
    task = asyncio.current_task()
    assert task is not None
    timers: list[asyncio.TimerHandle] = []

    def on_end() -> None:
        timers.append(task.get_loop().call_later(grace, task.cancel))

    link.on_end = on_end
    if link.ended:
        on_end()
    try:
        yield
    finally:
        link.on_end = None
        for timer in timers:
            timer.cancel()
