"""Bytes on one socket.

asyncio's own streams will not do: they hide what the kernel and TLS still hold, which the clock must
know, and they cannot start TLS on bytes that have already been looked at.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from harness.taps.proxy.tls import Tls

READ_SIZE = 1 << 18
READ_AHEAD = 1 << 20


class Link:
    """It reads ahead, so that it learns of a hang-up at once. One task at a time may wait on it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        with suppress(OSError):  # Some systems refuse this once the peer has gone.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._layers: list[Tls] = []
        self._unread: list[bytes] = []
        self._unread_size = 0
        self._unsent: deque[memoryview] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._reading = self._writing = False
        self.ended = False
        """Whether the peer will say no more. What it said before may still be unread."""
        self.failure: OSError | None = None
        """Why, unless it closed in good order."""
        self.on_end: Callable[[], object] | None = None
        self.heard_at = monotonic()
        self._adjust()

    @property
    def has_unread(self) -> bool:
        return bool(self._unread) or any(layer.is_mid_record for layer in self._layers)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_parked(self) -> bool:
        """Whether its task is in `wait`, with nothing to wake it so far."""
        return self._waiter is not None and not self._waiter.done()

    def pump(self) -> bool:
        """Take in what the kernel holds, and say whether there was any news."""
        news = False
        while self._reading:
            try:
                data = self._socket.recv(READ_SIZE)
            except BlockingIOError:
                break
            except OSError as error:
                data, self.failure = b"", error
            news = True
            if data:
                self.heard_at = monotonic()
                self._take(data, self._layers)
            else:
                self._end()
        if news:
            self.wake()
        return news

    async def wait(self, seconds: float | None = None) -> None:
        """Until something happens on the socket, or `wake` is called, or the time is up."""
        self._waiter = self._loop.create_future()
        timer = None if seconds is None else self._loop.call_later(seconds, self.wake)
        try:
            await self._waiter
        finally:
            self._waiter = None
            if timer is not None:
                timer.cancel()

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self) -> bytes:
        """All that has arrived. Empty means the end."""
        while not self._unread and not self.ended:
            await self.wait()
        data = self._all_unread()
        self._adjust()
        return data

    def put_back(self, data: bytes) -> None:
        if data:
            self._unread.insert(0, data)
            self._unread_size += len(data)

    def write(self, data: bytes) -> None:
        """Send it now, or as soon as the peer takes it. Bytes for a peer that has gone are dropped."""
        try:
            for layer in reversed(self._layers):
                data = layer.encrypt(data)
        except OSError:
            return
        if data:
            self._unsent.append(memoryview(data))
            self._send()

    async def flush(self) -> None:
        while self._unsent:
            await self.wait()

    def add_layer(self, tls: Tls) -> None:
        """Speak through this session from now on. Its handshake is done."""
        self._layers.append(tls)
        self._take(self._all_unread(), [tls])

    async def finish(self) -> None:
        """Tell the peer, in good order, that there is no more to come."""
        if self._layers:
            self._layers[-1].say_goodbye()
            self.write(b"")
        await self.flush()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool = False) -> None:
        self.on_end = None
        self._unsent.clear()
        self._end()
        if reset:
            with suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._socket.close()

    def _all_unread(self) -> bytes:
        pieces, self._unread, self._unread_size = self._unread, [], 0
        return b"".join(pieces)

    def _take(self, data: bytes, layers: list[Tls]) -> None:
        for layer in layers:
            data = layer.decrypt(data)
        if data:
            self._unread.append(data)
            self._unread_size += len(data)
        for layer in layers:
            if layer.ended:
                self.failure = layer.failure
                self._end()
        self._adjust()

    def _end(self) -> None:
        self.ended = True
        self._adjust()
        notify, self.on_end = self.on_end, None
        if notify is not None:
            notify()

    def _send(self) -> None:
        while self._unsent:
            try:
                count = self._socket.send(self._unsent[0])
            except BlockingIOError:
                break
            except OSError as error:
                self.failure = error  # Reading finds the end, after whatever the peer said first.
                self._unsent.clear()
                break
            if rest := self._unsent.popleft()[count:]:
                self._unsent.appendleft(rest)
        self._adjust()
        if not self._unsent:
            self.wake()

    def _adjust(self) -> None:
        """Have the loop watch for just the events that matter now."""
        reading, writing = not self.ended and self._unread_size < READ_AHEAD, bool(self._unsent)
        if reading and not self._reading:
            self._loop.add_reader(self._socket.fileno(), self.pump)
        elif self._reading and not reading:
            self._loop.remove_reader(self._socket.fileno())
        if writing and not self._writing:
            self._loop.add_writer(self._socket.fileno(), self._send)
        elif self._writing and not writing:
            self._loop.remove_writer(self._socket.fileno())
        self._reading, self._writing = reading, writing
