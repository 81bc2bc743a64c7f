"""Intercepts httpx and httpx2 in this process, with no proxy and no socket.

It patches the transport classes, so it also catches clients that were created before the run began.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, wraps
from http import HTTPStatus
from typing import Any, cast

from harness.core import limits
from harness.core.exchange import Delivery, HttpReply, WireRequest, decode_headers
from harness.taps.call import Call
from harness.taps.httpx_bodies import Deliverer, Recorder, classify_error, stream_classes
from harness.taps.inside import native_sockets
from harness.taps.inside.compat import running_loop
from harness.taps.inside.patches import Patches
from harness.taps.inside.scope import OUTSIDE, Owner, Scope, current, entered
from harness.taps.owner import LocalOwner
from harness.taps.real_requests import QUEUE_POLL_INTERVAL, UsageRequest
from harness.taps.turns import await_turn, wait_for_turn

_REASON_PHRASES = {status.value: status.phrase.encode() for status in HTTPStatus}


def install(patches: Patches) -> None:
    """Patch httpx and httpx2, each as soon as it has been imported."""
    for name in ("httpx", "httpx2"):
        patches.when_imported(name, partial(_patch, patches))


def _patch(patches: Patches, httpx: Any) -> None:
    streams = stream_classes(httpx)
    real_sync = httpx.HTTPTransport.handle_request
    real_async = httpx.AsyncHTTPTransport.handle_async_request

    @wraps(real_sync)
    def handle_request(transport: Any, request: Any) -> Any:
        scope = current()
        if scope.owner is None or _is_for_the_app(scope.owner, request):
            return real_sync(transport, request)
        interception = _Interception(httpx, scope, request, _read_body(httpx, request))
        if interception.call.delivery is None:
            interception.wait_in_queue()
        if interception.call.delivery is None:
            try:
                with entered(OUTSIDE):
                    response = real_sync(transport, interception.outgoing())
                    if interception.must_resend(response):
                        response.close()
                        response = real_sync(transport, interception.outgoing())
            except BaseException as error:
                if not interception.failed(error):
                    wait_for_turn(cast(LocalOwner, scope.owner).port, interception.call)
                    raise
            else:
                recorder = interception.record(response)
                if not interception.call.buffered:
                    return interception.pass_through(response, recorder, streams.sync)
                recorder.drain()
        deliverer = interception.deliverer()
        deliverer.begin()
        return interception.build_response(deliverer, streams.sync)

    @wraps(real_async)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        scope = current()
        if scope.owner is None or _is_for_the_app(scope.owner, request):
            return await real_async(transport, request)
        port = cast(LocalOwner, scope.owner).port
        if port.has_cancelled():
            await port.await_(0)  # A real call would be cancelled before it had sent anything.
        interception = _Interception(httpx, scope, request, await _aread_body(httpx, request))
        if interception.call.delivery is None:
            await interception.await_in_queue()
        if interception.call.delivery is None:
            try:
                with entered(OUTSIDE):
                    response = await real_async(transport, interception.outgoing())
                    if interception.must_resend(response):
                        await response.aclose()
                        response = await real_async(transport, interception.outgoing())
            except BaseException as error:
                if not interception.failed(error):
                    await await_turn(port, interception.call)
                    raise
            else:
                recorder = interception.record(response)
                if not interception.call.buffered:
                    return interception.pass_through(response, recorder, streams.asynchronous)
                await recorder.adrain()
        deliverer = interception.deliverer()
        await deliverer.abegin()
        return interception.build_response(deliverer, streams.asynchronous)

    patches.set(httpx.HTTPTransport, "handle_request", handle_request)
    patches.set(httpx.AsyncHTTPTransport, "handle_async_request", handle_async_request)


def _is_for_the_app(owner: Owner, request: Any) -> bool:
    return owner.app_port is not None and owner.is_app(request.url.host, request.url.port or 80)


def _read_body(httpx: Any, request: Any) -> bytes:
    """Return a request's body, and leave the request ready to be sent.

    An upload may be endless, so reading stops once it is past the size limit. The run then refuses it.
    """
    if not isinstance(request.stream, httpx.ByteStream):
        content = bytearray()
        for piece in request.stream:
            content += piece
            if len(content) > limits.BODY:
                return bytes(content)
        request.stream = httpx.ByteStream(bytes(content))
    return cast(bytes, request.read())


async def _aread_body(httpx: Any, request: Any) -> bytes:
    if not isinstance(request.stream, httpx.ByteStream):
        content = bytearray()
        async for piece in request.stream:
            content += piece
            if len(content) > limits.BODY:
                return bytes(content)
        request.stream = httpx.ByteStream(bytes(content))
    return cast(bytes, await request.aread())


class _Interception:
    """One intercepted request. It holds the steps that the sync and async transports share."""

    def __init__(self, httpx: Any, scope: Scope, request: Any, content: bytes) -> None:
        self._httpx = httpx
        self._port = cast(LocalOwner, scope.owner).port
        self._request = request
        url = request.url
        if url.raw_scheme not in (b"http", b"https", b"ws", b"wss"):
            raise httpx.UnsupportedProtocol(
                f"Request URL is missing an 'http://' or 'https://' protocol: {url}"
            )
        address = b"%s://%s%s" % (url.raw_scheme, url.netloc, url.raw_path)
        wire = WireRequest(request.method, address.decode(), decode_headers(request.headers.raw), content)
        if ("upgrade", "websocket") in wire.headers:
            message = (
                f"The agent asked {url.host} for a WebSocket, which cannot be recorded. Use HTTP instead."
            )
            self._port.report("unsupported", message)
            raise httpx.UnsupportedProtocol(message)
        self.call: Call = self._port.open(wire, scope.parent)
        self._recorder: Recorder | None = None
        self._replacement: Delivery | None = None
        self._usage = UsageRequest.instead_of(wire, self.call) if self.call.delivery is None else None

    def wait_in_queue(self) -> None:
        """Block until there is room for the real call under `max_spend`, or it has been refused."""
        with self._finishing_on_error():
            while self.call.is_queued(can_wait=running_loop() is None):
                self._port.wait(QUEUE_POLL_INTERVAL)

    async def await_in_queue(self) -> None:
        """Do the same as `wait_in_queue`, on the agent's event loop."""
        with self._finishing_on_error():
            while self.call.is_queued():
                await self._port.await_(QUEUE_POLL_INTERVAL)

    @contextmanager
    def _finishing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.failed(error)
            raise

    def must_resend(self, response: Any) -> bool:
        """Return whether the host may have rejected being asked for the usage. If so, stop asking."""
        if self._usage is None or response.status_code not in self._usage.REJECTED:
            return False
        self._usage = None
        return True

    def outgoing(self) -> Any:
        """Return the request to send upstream: the agent's own, unless the run has changed it."""
        url = self._request.url
        native_sockets.explain(url.port or (443 if url.scheme == "https" else 80))  # uvloop sends in C.
        if (wire := self._usage.wire if self._usage else self.call.outgoing) is None:
            return self._request
        headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in wire.headers]
        return self._httpx.Request(
            wire.method, wire.url, headers=headers, content=wire.content, extensions=self._request.extensions
        )

    def failed(self, error: BaseException) -> bool:
        """Report a real call that got no reply. Return whether a delivery replaces the error."""
        self._replacement = self.call.finish(*classify_error(self._httpx, error))
        return self._replacement is not None and isinstance(error, Exception)

    def record(self, response: Any) -> Recorder:
        """Report a real response's status and headers, and return the recorder for its body."""
        headers = decode_headers(response.headers.raw)
        if self._usage and (kept := self._usage.head(response.status_code, headers)) != headers:
            del response.headers["content-length"]
            headers = kept
        self.call.head(response.status_code, headers)
        self._recorder = Recorder(self._httpx, self._port, self.call, response.stream, self._usage)
        return self._recorder

    def pass_through(self, response: Any, recorder: Recorder, stream_class: type) -> Any:
        """Return the real response, with a body that is recorded as the agent reads it."""
        response.stream = stream_class(recorder)
        return response

    def deliverer(self) -> Deliverer:
        """Return the deliverer for a replayed reply, or for what replaces a buffered one."""
        delivery = self._recorder.delivery if self._recorder else self._replacement or self.call.delivery
        assert delivery is not None
        timeout = self._request.extensions.get("timeout", {}).get("read")
        return Deliverer(self._httpx, self._port, self.call, delivery, timeout)

    def build_response(self, deliverer: Deliverer, stream_class: type) -> Any:
        """Return the response that carries a delivery to the agent."""
        reply = deliverer.delivery.reply
        assert isinstance(reply, HttpReply)
        headers = [(name.encode(), value.encode("latin-1", "replace")) for name, value in reply.headers]
        if reply.streamed:
            headers.append((b"transfer-encoding", b"chunked"))
        elif self._request.method != "HEAD" and reply.status not in (204, 304):
            headers.append((b"content-length", b"%d" % len(reply.body)))
        return self._httpx.Response(
            reply.status,
            headers=headers,
            stream=stream_class(deliverer),
            extensions={"http_version": b"HTTP/1.1", "reason_phrase": _REASON_PHRASES.get(reply.status, b"")},
        )
