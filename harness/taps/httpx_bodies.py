"""Response bodies for the httpx tap: `Recorder` passes on a real one, and `Deliverer` plays a delivery.

The `httpx` parameter is the module in use, which may be httpx or httpx2.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, NoReturn

from harness.core.exchange import Delivery, Ending, HttpReply
from harness.taps.call import Call
from harness.taps.port import Port
from harness.taps.real_requests import UsageRequest
from harness.taps.turns import await_gate, await_turn, wait_for_turn

_CONNECT_ERRORS = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "LocalProtocolError")
_TRANSFER_ERRORS = ("ReadError", "WriteError", "RemoteProtocolError")


def classify_error(httpx: Any, error: BaseException) -> tuple[Ending, str]:
    """Return the ending and the detail to store for a real call that raised `error`."""
    name = type(error).__name__
    detail = f"{name}: {error}"
    if name in _CONNECT_ERRORS:
        return "unreachable", detail
    if isinstance(error, httpx.TransportError) and not isinstance(error, httpx.TimeoutException):
        return "dropped", detail
    return "stalled", detail  # The agent gave up waiting: a timeout, a cancellation or a signal.


class Recorder:
    """Reads a real response body, reporting each chunk to the call as it arrives."""

    def __init__(self, httpx: Any, port: Port, call: Call, stream: Any, usage: UsageRequest | None) -> None:
        self.delivery: Delivery | None = None
        """What to give the agent instead, once a buffered call has finished."""
        self._httpx = httpx
        self._port = port
        self._call = call
        self._stream = stream
        self._usage = usage
        self._waiting = False

    def chunks(self) -> Iterator[bytes]:
        """Yield the body's chunks, and finish the call when they end."""
        with self._reading():
            for chunk in self._stream:
                yield from self._pass_on(self._usage.feed(chunk) if self._usage else chunk)
            yield from self._pass_on(self._usage.rest() if self._usage else b"")

    async def achunks(self) -> AsyncIterator[bytes]:
        """Do the same as `chunks`, for an async client."""
        with self._reading():
            async for chunk in self._stream:
                for kept in self._pass_on(self._usage.feed(chunk) if self._usage else chunk):
                    yield kept
            for kept in self._pass_on(self._usage.rest() if self._usage else b""):
                yield kept

    def _pass_on(self, chunk: bytes) -> Iterator[bytes]:
        if chunk:
            self._call.data(chunk)
            self._waiting = False
            yield chunk
            self._waiting = True

    def drain(self) -> None:
        """Read and close the body of a buffered call, without passing any of it to the agent."""
        try:
            with suppress(self._httpx.TransportError):
                for _ in self.chunks():
                    pass
        finally:
            self.close()

    async def adrain(self) -> None:
        """Do the same as `drain`, for an async client."""
        try:
            with suppress(self._httpx.TransportError):
                async for _ in self.achunks():
                    pass
        finally:
            await self.aclose()

    def close(self) -> None:
        """Close the real stream, and finish the call if the agent left before the end."""
        self._finish("stalled" if self._waiting else "abandoned")
        self._stream.close()
        if not self._call.buffered:
            wait_for_turn(self._port, self._call)

    async def aclose(self) -> None:
        """Do the same as `close`, for an async client."""
        self._finish("stalled" if self._waiting else "abandoned")
        await self._stream.aclose()
        if not self._call.buffered:
            await await_turn(self._port, self._call)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._waiting = True
        try:
            yield
        except GeneratorExit:
            raise  # This may be the garbage collector, in any thread, so `close` reports the ending.
        except BaseException as error:
            self._finish(*classify_error(self._httpx, error))
            raise
        self._finish("complete")

    def _finish(self, ending: Ending, detail: str | None = None) -> None:
        self.delivery = self._call.finish(ending, detail) or self.delivery


class Deliverer:
    """Performs a delivery as a response body, raising the client's own exceptions for failures."""

    def __init__(self, httpx: Any, port: Port, call: Call, delivery: Delivery, timeout: float | None) -> None:
        self.delivery = delivery
        self._httpx = httpx
        self._port = port
        self._call = call
        self._timeout = timeout
        self._chunks = delivery.reply.chunks if isinstance(delivery.reply, HttpReply) else ()
        self._sent = 0
        self._turn_before = len(self._chunks) - 1 or None
        """The chunk that ends a stream, since a client may stop reading at it. One chunk takes one turn."""
        self._times_out = timeout is not None and delivery.delay >= timeout
        is_plain = delivery.ending == "complete" and delivery.stop_at is None and not delivery.gates
        self._is_immediate = (
            is_plain and delivery.reply is not None and not (delivery.delay or self._times_out)
        )
        """Whether the reply can be handed over at once, with no delay, stop, gate or failure."""

    def begin(self) -> None:
        """Perform whatever comes before the status line: a delay, a timeout, a stop or a failure."""
        with self._stalled_on_error():
            if self.delivery.delay:
                self._port.wait(self._timeout if self._times_out else self.delivery.delay)
            if self._times_out:
                self._time_out()
            wait_for_turn(self._port, self._call, "begin")
            if self.delivery.stop_at == 0:
                self._port.stop()
            if self.delivery.reply is None:
                self._end()

    async def abegin(self) -> None:
        """Do the same as `begin`, for an async client."""
        with self._stalled_on_error():
            # This awaits even with no delay, because a real call lets the agent's other tasks run.
            await self._port.await_(self._timeout if self._times_out else self.delivery.delay)
            if self._times_out:
                self._time_out()
            await await_turn(self._port, self._call, "begin")
            if self.delivery.stop_at == 0:
                await self._port.astop()
            if self.delivery.reply is None:
                await self._aend()

    def chunks(self) -> Iterator[bytes]:
        """Return an iterator over the body, which pauses and ends as the delivery specifies."""
        if self._is_immediate:
            return self._immediate_chunks()
        return self._paced_chunks()

    def _immediate_chunks(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            if self._sent == self._turn_before:
                with self._stalled_on_error():
                    wait_for_turn(self._port, self._call)
            self._sent += 1
            yield chunk.data
        self._call.delivered("complete")

    def _paced_chunks(self) -> Iterator[bytes]:
        with self._stalled_on_error():
            self._wait_for_gates()
            for chunk in self._chunks:
                if self._sent == self._turn_before:
                    wait_for_turn(self._port, self._call)
                self._sent += 1
                yield chunk.data
                if self.delivery.stop_at == self._sent:
                    self._port.stop()
                self._wait_for_gates()
            self._end()

    async def achunks(self) -> AsyncIterator[bytes]:
        """Do the same as `chunks`, for an async client."""
        with self._stalled_on_error():
            await self._await_gates()
            for chunk in self._chunks:
                if self._sent == self._turn_before:
                    await await_turn(self._port, self._call)
                self._sent += 1
                yield chunk.data
                if self.delivery.stop_at == self._sent:
                    await self._port.astop()
                await self._await_gates()
            await self._aend()

    def close(self) -> None:
        """Report whether the agent had read the whole body when it closed the response."""
        got_all = self._sent == len(self._chunks) and self.delivery.ending == "complete"
        self._call.delivered("complete" if got_all else "abandoned")

    async def aclose(self) -> None:
        """Do the same as `close`, for an async client."""
        self.close()

    @contextmanager
    def _stalled_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            self._call.delivered("stalled")  # This is ignored if an ending has been reported already.
            raise

    def _wait_for_gates(self) -> None:
        for gate in (gate for position, gate in self.delivery.gates if position == self._sent):
            gate.result()

    async def _await_gates(self) -> None:
        for gate in (gate for position, gate in self.delivery.gates if position == self._sent):
            await await_gate(self._port, gate)

    def _end(self) -> None:
        if self.delivery.ending == "stalled":
            self._call.holding()
            self._port.wait(self._timeout)
        self._apply_ending()

    async def _aend(self) -> None:
        if self.delivery.ending == "stalled":
            self._call.holding()
            await self._port.await_(self._timeout)
        self._apply_ending()

    def _apply_ending(self) -> None:
        ending = self.delivery.ending
        if ending == "stalled":
            self._time_out()
        if ending == "abandoned":
            self._call.overrun()
        self._call.delivered(ending)
        if ending != "complete":
            raise self._build_error(ending)

    def _time_out(self) -> NoReturn:
        name, _, message = (self.delivery.detail or "").partition(": ")
        raise self._httpx.ReadTimeout(message if name == "ReadTimeout" else "timed out")

    def _build_error(self, ending: Ending) -> Exception:
        """Return an exception with the recorded class and message, since agents quote it to the model."""
        name, _, message = (self.delivery.detail or "").partition(": ")
        if name not in _CONNECT_ERRORS + _TRANSFER_ERRORS:
            if ending == "unreachable":
                name, message = "ConnectError", "Connection refused"
            else:
                name, message = "ReadError", "Connection reset by peer"
        error: Exception = getattr(self._httpx, name)(message)
        return error


class StreamClasses(NamedTuple):
    """The classes that wrap a `Recorder` or a `Deliverer` as the stream of a response."""

    sync: type
    asynchronous: type


@cache
def stream_classes(httpx: Any) -> StreamClasses:
    """Return the stream classes for httpx or httpx2. Each accepts only subclasses of its own base classes."""

    class Stream(httpx.SyncByteStream):  # type: ignore[misc]
        def __init__(self, body: Recorder | Deliverer) -> None:
            self._body = body

        def __iter__(self) -> Iterator[bytes]:
            return self._body.chunks()

        def close(self) -> None:
            self._body.close()

    class AsyncStream(httpx.AsyncByteStream):  # type: ignore[misc]
        def __init__(self, body: Recorder | Deliverer) -> None:
            self._body = body

        def __aiter__(self) -> AsyncIterator[bytes]:
            return self._body.achunks()

        async def aclose(self) -> None:
            await self._body.aclose()

    return StreamClasses(Stream, AsyncStream)
