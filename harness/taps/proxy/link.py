"""Bytes on one socket.

asyncio's own streams will not do: they hide what the kernel and TLS still hold, which the clock must
know, and they cannot start TLS on bytes that have already been looked at.
"""

import asyncio
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

READ_SIZE = 1 << 18
READ_AHEAD = 1 << 20
RECORD_HEADER_SIZE = 5


class TlsSession:
    def __init__(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        """The client's side if there is a `hostname` to verify, else the server's."""
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, hostname is None, hostname)
        self._partial_record = bytearray()
        self.ended = False
        self.failure: ssl.SSLError | None = None

    @property
    def protocol(self) -> str | None:
        return self._session.selected_alpn_protocol()

    @property
    def is_mid_record(self) -> bool:
        return bool(self._partial_record)

    def handshake(self, data: bytes) -> bool:
        """Take the handshake as far as `data` allows, and say whether it is done."""
        self._feed(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def decrypt(self, data: bytes) -> bytes:
        self._feed(data)
        pieces = []
        try:
            while piece := self._session.read(1 << 14):
                pieces.append(piece)
            self.ended = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self.ended = True
        except ssl.SSLError as error:
            self.ended, self.failure = True, error
        return b"".join(pieces)

    def encrypt(self, data: bytes) -> bytes:
        if data:
            self._session.write(data)
        return self.output()

    def output(self) -> bytes:
        return self._outgoing.read()

    def send_close_notify(self) -> None:
        with suppress(ssl.SSLError):  # It would go on to wait for the peer's goodbye.
            self._session.unwrap()

    def _feed(self, data: bytes) -> None:
        self._incoming.write(data)
        # OpenSSL does not tell when it holds half a record, so follow the records' lengths here.
        self._partial_record += data
        while len(self._partial_record) >= RECORD_HEADER_SIZE:
            size = RECORD_HEADER_SIZE + int.from_bytes(self._partial_record[3:RECORD_HEADER_SIZE])
            if len(self._partial_record) < size:
                break
            del self._partial_record[:size]


class Link:
    """It reads ahead, so that it learns of a hang-up at once. One task at a time may wait on it."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        with suppress(OSError):  # Some systems refuse this once the peer has gone.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket = sock
        self._loop = asyncio.get_running_loop()
        self._layers: list[TlsSession] = []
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
        self.last_received_at = monotonic()
        self._update_watchers()

    @property
    def has_unread(self) -> bool:
        return bool(self._unread) or any(layer.is_mid_record for layer in self._layers)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_waiting(self) -> bool:
        """Whether its task is in `wait`, with nothing to wake it so far."""
        return self._waiter is not None and not self._waiter.done()

    def receive_pending(self) -> bool:
        """Take in what the kernel holds, and say whether there was any news."""
        changed = False
        while self._reading:
            try:
                data = self._socket.recv(READ_SIZE)
            except BlockingIOError:
                break
            except OSError as error:
                data, self.failure = b"", error
            changed = True
            if data:
                self.last_received_at = monotonic()
                self._buffer(data, self._layers)
            else:
                self._end()
        if changed:
            self.wake()
        return changed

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
        data = self._take_unread()
        self._update_watchers()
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

    def add_layer(self, tls: TlsSession) -> None:
        """Speak through this session from now on. Its handshake is done."""
        self._layers.append(tls)
        self._buffer(self._take_unread(), [tls])

    async def finish(self) -> None:
        """Tell the peer, in good order, that there is no more to come."""
        if self._layers:
            self._layers[-1].send_close_notify()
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

    def _take_unread(self) -> bytes:
        pieces, self._unread, self._unread_size = self._unread, [], 0
        return b"".join(pieces)

    def _buffer(self, data: bytes, layers: list[TlsSession]) -> None:
        for layer in layers:
            data = layer.decrypt(data)
        if data:
            self._unread.append(data)
            self._unread_size += len(data)
        for layer in layers:
            if layer.ended:
                self.failure = layer.failure
                self._end()
        self._update_watchers()

    def _end(self) -> None:
        self.ended = True
        self._update_watchers()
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
        self._update_watchers()
        if not self._unsent:
            self.wake()

    def _update_watchers(self) -> None:
        """Have the loop watch for just the events that matter now."""
        reading, writing = not self.ended and self._unread_size < READ_AHEAD, bool(self._unsent)
        if reading and not self._reading:
            self._loop.add_reader(self._socket.fileno(), self.receive_pending)
        elif self._reading and not reading:
            self._loop.remove_reader(self._socket.fileno())
        if writing and not self._writing:
            self._loop.add_writer(self._socket.fileno(), self._send)
        elif self._writing and not writing:
            self._loop.remove_writer(self._socket.fileno())
        self._reading, self._writing = reading, writing
