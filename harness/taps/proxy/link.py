"""Non-blocking reads and writes on one socket, with or without TLS.

asyncio's streams are not used, for two reasons. They hide what the kernel and TLS have buffered, which the
clock must know before it skips ahead. They also cannot start TLS on bytes that have already been read.
"""

import asyncio
import socket
import ssl
import struct
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from harness.taps.inside.clock.real import monotonic

READ_SIZE = 1 << 18
READ_AHEAD = 1 << 20
RECORD_HEADER_SIZE = 5


class TlsSession:
    """One side of a TLS session, working on bytes and not on a socket.

    It is the client side if there is a `hostname` to verify, and otherwise the server side.
    """

    def __init__(self, context: ssl.SSLContext, hostname: str | None = None) -> None:
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._session = context.wrap_bio(self._incoming, self._outgoing, hostname is None, hostname)
        self._partial_record = bytearray()
        self.ended = False
        self.failure: ssl.SSLError | None = None

    @property
    def protocol(self) -> str | None:
        """The application protocol that the handshake agreed on, if any."""
        return self._session.selected_alpn_protocol()

    @property
    def is_mid_record(self) -> bool:
        """Whether only part of a TLS record has arrived."""
        return bool(self._partial_record)

    def handshake(self, data: bytes) -> bool:
        """Take the handshake as far as `data` allows, and return whether it is done."""
        self._feed(data)
        try:
            self._session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def decrypt(self, data: bytes) -> bytes:
        """Take bytes from the peer, and return the plaintext that is now available."""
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
        """Return the bytes to send to the peer for this plaintext."""
        if data:
            self._session.write(data)
        return self.output()

    def output(self) -> bytes:
        """Return the bytes that are waiting to be sent to the peer."""
        return self._outgoing.read()

    def send_close_notify(self) -> None:
        """Queue the alert that ends the session, without waiting for the peer's."""
        with suppress(ssl.SSLError):  # `unwrap` raises because the peer has not replied yet.
            self._session.unwrap()

    def _feed(self, data: bytes) -> None:
        self._incoming.write(data)
        # OpenSSL does not reveal when it holds part of a record, so track the record lengths here.
        self._partial_record += data
        while len(self._partial_record) >= RECORD_HEADER_SIZE:
            size = RECORD_HEADER_SIZE + int.from_bytes(self._partial_record[3:RECORD_HEADER_SIZE])
            if len(self._partial_record) < size:
                break
            del self._partial_record[:size]


class Link:
    """A socket with buffers in both directions, and any number of TLS layers.

    It reads ahead, so that it notices a disconnection at once. Only one task at a time may wait on it.
    """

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
        """Whether the peer has stopped sending. Its earlier bytes may still be unread."""
        self.failure: OSError | None = None
        """The error that ended the connection, or None if it is open or was closed cleanly."""
        self.on_end: Callable[[], object] | None = None
        """Called once when the peer stops sending."""
        self.last_received_at = monotonic()
        self._update_watchers()

    @property
    def has_unread(self) -> bool:
        """Whether any received bytes, or part of a TLS record, have not been read yet."""
        return bool(self._unread) or any(layer.is_mid_record for layer in self._layers)

    @property
    def has_unsent(self) -> bool:
        """Whether any written bytes have not been handed to the kernel yet."""
        return bool(self._unsent)

    @property
    def is_waiting(self) -> bool:
        """Whether a task is in `wait` and has not been woken."""
        return self._waiter is not None and not self._waiter.done()

    def receive_pending(self) -> bool:
        """Buffer what the kernel has received. Return whether any bytes, or the end, arrived."""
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
        """Wait until something happens on the socket, `wake` is called, or the time is up."""
        self._waiter = self._loop.create_future()
        timer = None if seconds is None else self._loop.call_later(seconds, self.wake)
        try:
            await self._waiter
        finally:
            self._waiter = None
            if timer is not None:
                timer.cancel()

    def wake(self) -> None:
        """Wake the task that is in `wait`, if there is one."""
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def read(self) -> bytes:
        """Wait for bytes, and return all that have arrived. An empty result means the end."""
        while not self._unread and not self.ended:
            await self.wait()
        data = self._take_unread()
        self._update_watchers()
        return data

    def put_back(self, data: bytes) -> None:
        """Put bytes back, so that the next `read` returns them first."""
        if data:
            self._unread.insert(0, data)
            self._unread_size += len(data)

    def write(self, data: bytes) -> None:
        """Send bytes now, or as soon as the peer takes them. They are dropped if the peer has gone."""
        try:
            for layer in reversed(self._layers):
                data = layer.encrypt(data)
        except OSError:
            return
        if data:
            self._unsent.append(memoryview(data))
            self._send()

    async def flush(self) -> None:
        """Wait until all written bytes have been handed to the kernel."""
        while self._unsent:
            await self.wait()

    def add_layer(self, tls: TlsSession) -> None:
        """Encrypt and decrypt with this session from now on. Its handshake must be done."""
        self._layers.append(tls)
        self._buffer(self._take_unread(), [tls])

    async def finish(self) -> None:
        """Send what remains, and then tell the peer cleanly that nothing more will come."""
        if self._layers:
            self._layers[-1].send_close_notify()
            self.write(b"")
        await self.flush()
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, *, reset: bool = False) -> None:
        """Close the socket and drop unsent bytes. With `reset`, the peer gets a TCP reset."""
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
                self.failure = error  # Reading will find the end, after the peer's remaining bytes.
                self._unsent.clear()
                break
            if rest := self._unsent.popleft()[count:]:
                self._unsent.appendleft(rest)
        self._update_watchers()
        if not self._unsent:
            self.wake()

    def _update_watchers(self) -> None:
        """Make the event loop watch the socket for exactly the events that matter now."""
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
