"""The body of an httpx response: a real one on its way to the agent, or a delivery."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NoReturn

from harness.core.exchange import Delivery, Ending, HttpReply
from harness.taps.port import Call, Port

_CONNECT_ERRORS = ("ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "LocalProtocolError")
_TRANSFER_ERRORS = ("ReadError", "WriteError", "RemoteProtocolError")


def classify_error(httpx: Any, error: BaseException) -> tuple[Ending, str]:
    name = type(error).__name__
    detail = f"{name}: {error}"
    if name in _CONNECT_ERRORS:
        return "unreachable", detail
    if isinstance(error, httpx.TransportError) and not isinstance(error, httpx.TimeoutException):
        return "dropped", detail
    return "stalled", detail  # Its own timeout, a cancellation or a signal: the agent gave up waiting.


class Recorder:
    """Passes each real chunk on as it arrives."""

    def __init__(self, httpx: Any, call: Call, stream: Any) -> None:
        self.delivery: Delivery | None = None
        self._httpx = httpx
        self._call = call
        self._stream = stream
        self._waiting = False

    def chunks(self) -> Iterator[bytes]:
        with self._reading():
            for chunk in self._stream:
                self._call.data(chunk)
                self._waiting = False
                yield chunk
                self._waiting = True

    async def achunks(self) -> AsyncIterator[bytes]:
        with self._reading():
            async for chunk in self._stream:
                self._call.data(chunk)
                self._waiting = False
                yield chunk
                self._waiting = True

    def drain(self) -> None:
        try:
            with suppress(self._httpx.TransportError):
                for _ in self.chunks():
                    pass
        finally:
            self.close()

    async def adrain(self) -> None:
        try:
            with suppress(self._httpx.TransportError):
                async for _ in self.achunks():
                    pass
        finally:
            await self.aclose()

    def close(self) -> None:
        self._finish("stalled" if self._waiting else "abandoned")
        self._stream.close()

    async def aclose(self) -> None:
        self._finish("stalled" if self._waiting else "abandoned")
        await self._stream.aclose()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._waiting = True
        try:
            yield
        except GeneratorExit:
            raise  # Closing says how it ended; this may be the garbage collector, in any thread.
        except BaseException as error:
            self._finish(*classify_error(self._httpx, error))
            raise
        self._finish("complete")

    def _finish(self, ending: Ending, detail: str | None = None) -> None:
        self.delivery = self._call.finish(ending, detail) or self.delivery


class Deliverer:
    """Performs a delivery, and ends it with the client's own exceptions."""

    def __init__(self, httpx: Any, port: Port, call: Call, delivery: Delivery, timeout: float | None) -> None:
        self.delivery = delivery
        self._httpx = httpx
        self._port = port
        self._call = call
        self._timeout = timeout
        self._chunks = delivery.reply.chunks if isinstance(delivery.reply, HttpReply) else ()
        self._sent = 0
        self._times_out = timeout is not None and delivery.delay >= timeout
        is_plain = delivery.ending == "complete" and delivery.stop_at is None and not delivery.gates
        self._is_immediate = (
            is_plain and delivery.reply is not None and not (delivery.delay or self._times_out)
        )
        """Whether there is nothing to do but hand the reply over."""

    def begin(self) -> None:
        """All that comes before the status line."""
        if self._is_immediate:
            return
        with self._stalled_on_error():
            if self.delivery.delay:
                self._port.wait(self._timeout if self._times_out else self.delivery.delay)
            if self._times_out:
                self._time_out()
            if self.delivery.stop_at == 0:
                self._port.stop()
            if self.delivery.reply is None:
                self._end()

    async def abegin(self) -> None:
        with self._stalled_on_error():
            # Even with no delay: a real call lets the agent's other tasks run.
            await self._port.await_(self._timeout if self._times_out else self.delivery.delay)
            if self._times_out:
                self._time_out()
            if self.delivery.stop_at == 0:
                await self._port.astop()
            if self.delivery.reply is None:
                await self._aend()

    def chunks(self) -> Iterator[bytes]:
        return self._immediate_chunks() if self._is_immediate else self._paced_chunks()

    def _immediate_chunks(self) -> Iterator[bytes]:
        for chunk in self._chunks:
            self._sent += 1
            yield chunk.data
        self._call.delivered("complete")

    def _paced_chunks(self) -> Iterator[bytes]:
        with self._stalled_on_error():
            self._wait_for_gates()
            for chunk in self._chunks:
                self._sent += 1
                yield chunk.data
                if self.delivery.stop_at == self._sent:
                    self._port.stop()
                self._wait_for_gates()
            self._end()

    async def achunks(self) -> AsyncIterator[bytes]:
        with self._stalled_on_error():
            await self._await_gates()
            for chunk in self._chunks:
                self._sent += 1
                yield chunk.data
                if self.delivery.stop_at == self._sent:
                    await self._port.astop()
                await self._await_gates()
            await self._aend()

    def close(self) -> None:
        got_all = self._sent == len(self._chunks) and self.delivery.ending == "complete"
        self._call.delivered("complete" if got_all else "abandoned")

    async def aclose(self) -> None:
        self.close()

    @contextmanager
    def _stalled_on_error(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException:
            self._call.delivered("stalled")  # Unless the way it ended is known already.
            raise

    def _wait_for_gates(self) -> None:
        for gate in (gate for position, gate in self.delivery.gates if position == self._sent):
            gate.result()

    async def _await_gates(self) -> None:
        for gate in (gate for position, gate in self.delivery.gates if position == self._sent):
            from harness.taps.inside.clock.loops import running_loop

            if running_loop() is not None:
                await sys.modules["asyncio"].wrap_future(gate)
            while not gate.done():  # Under trio.
                await self._port.await_(0.02)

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
        """The very exception of the recording, since agents pass its words on to the model."""
        name, _, message = (self.delivery.detail or "").partition(": ")
        if name not in _CONNECT_ERRORS + _TRANSFER_ERRORS:
            name = "ConnectError" if ending == "unreachable" else "ReadError"
            message = "Connection refused" if ending == "unreachable" else "Connection reset by peer"
        error: Exception = getattr(self._httpx, name)(message)
        return error


@cache
def stream_classes(httpx: Any) -> tuple[type, type]:
    """The sync and the async stream class: each library insists on subclasses of its own."""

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

    return Stream, AsyncStream
