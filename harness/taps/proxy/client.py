"""The proxy's HTTP/1.1 conversation with the agent: reading its requests and framing the replies."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import TypeAlias

import h11

from harness.core import limits
from harness.core.exchange import Headers
from harness.core.lazy import lazy_regex
from harness.taps.inside.clock.real import monotonic
from harness.taps.proxy.link import Link

RawHeaders: TypeAlias = list[tuple[bytes, bytes]]
"""Headers as bytes, with their names in the case in which they were sent."""

FIRST_REQUEST_WAIT = 0.25
"""Seconds before a new connection counts as idle. A delayed ACK can hold up its first request this long."""
LINGER = 1.0
"""Seconds to keep reading from a refused client before closing."""
READ_BEFORE_RESET = 0.05
"""Seconds that a client gets to read a partial reply before its connection is reset."""
MAX_SCANNED_LINE = 4096
"""How many bytes of each line `scan_oversized_head` keeps."""

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
_REQUEST_LINE = lazy_regex(rb"\S+ \S+ HTTP/\d\.\d\r?\n|[A-Za-z_-]*( [ -~]*\r?)?\Z")
"""Matches a request's first line, or the beginning of one."""


class ClientDisconnected(Exception):
    """The client has closed the connection."""


class Client:
    """The agent's side of one connection to the proxy."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.due: float | None = None
        """When a delayed delivery is due, on the run's clock."""
        self._http = _new_parser()
        self._idle_from: float | None = None
        self._idle_delay = FIRST_REQUEST_WAIT
        self._method = b""
        self._length: int | None = None
        self._ends_by_closing = False

    @property
    def is_idle(self) -> bool:
        """Whether nothing more will happen here until the client acts or the run's clock moves."""
        link = self.link
        if self._idle_from is None or monotonic() < self._idle_from:
            return False
        return link.is_waiting and not (link.ended or link.has_unread or link.has_unsent)

    @property
    def has_disconnected(self) -> bool:
        """Whether the client has closed the connection. This first reads whatever has arrived."""
        self.link.receive_pending()
        return self.link.ended or self.link.failure is not None

    async def idle(self, seconds: float | None) -> None:
        """Wait for activity for at most that many real seconds, and count as idle meanwhile."""
        with self._idling():
            await self.link.wait(seconds)

    async def peek(self) -> bytes:
        """Wait for bytes from the client, and return them without consuming them."""
        data = await self._read_when_idle()
        self.link.put_back(data)
        return data

    async def read_head(self) -> h11.Request:
        """Read a request's first line and headers.

        Raises `h11.RemoteProtocolError` as soon as it is clear that the bytes are not HTTP, and `PastLimit`
        if the head is too large.
        """
        while not isinstance(event := self._http.next_event(), h11.Request):
            begun = self._http.trailing_data[0]
            if not _REQUEST_LINE.match(begun):
                raise h11.RemoteProtocolError("it does not begin with a request line")
            if (room := limits.HEAD - len(begun)) <= 0:
                limit = limits.in_mib(limits.HEAD)
                raise limits.PastLimit(f"its first line and headers are longer than the limit of {limit}")
            data = await (self._read() if begun else self._read_when_idle())
            # Give h11 only the head where possible, since it would copy the body three times.
            found = data.find(b"\r\n\r\n", 0, room)
            end = room if found < 0 else found + 4
            self._http.receive_data(data[:end])
            self.link.put_back(data[end:])
        self._method = event.method
        framing = dict(event.headers)
        if b"transfer-encoding" in framing:
            self._length = None
        else:
            self._length = int(framing.get(b"content-length", 0))
        return event

    async def scan_oversized_head(self) -> AsyncIterator[str]:
        """Yield the start of each line in a head that is past the limit. Give up if it seems endless."""
        data, line, size = self._http.trailing_data[0], b"", 0
        while (size := size + len(data)) <= limits.BODY:
            *complete_lines, line = (line + data).split(b"\n")
            for complete_line in complete_lines:
                if not complete_line.strip():
                    return
                yield complete_line[:MAX_SCANNED_LINE].decode("latin-1")
            if len(line) > MAX_SCANNED_LINE:
                line = line[:MAX_SCANNED_LINE]
                yield line.decode("latin-1")
            data = await self._read()

    async def read_body(self) -> tuple[bytes, RawHeaders]:
        """Return a request's body and trailers. Raises `PastLimit` as soon as the body is too large."""
        if self._http.they_are_waiting_for_100_continue:
            continue_response = h11.InformationalResponse(status_code=100, headers=[], reason=b"Continue")
            self.link.write(self._http.send(continue_response))
        if self._length and not self._http.trailing_data[0]:
            return await self._read_exactly(self._length), []
        pieces, size = [], 0
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                pieces.append(event.data)
                if (size := size + len(event.data)) > limits.BODY:
                    raise limits.too_large("its body")
            else:
                self._http.receive_data(await self._read())
        return b"".join(pieces), event.headers.raw_items()

    def open_tunnel(self) -> None:
        """Accept a CONNECT request, and get ready for what the client sends through the tunnel."""
        self.link.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self._reset_parser()

    def next_request(self) -> bool:
        """Get ready for another request. Return False if the connection cannot carry one."""
        if self._http.our_state is not h11.DONE:
            return False
        self._idle_delay = 0.0
        self._reset_parser()
        return True

    def may_have_body(self, status: int) -> bool:
        """Return whether HTTP allows a body in a reply to the current request with this status."""
        return self._method != b"HEAD" and status not in (204, 304)

    def frame_head(self, status: int, headers: RawHeaders) -> bytes:
        """Return the bytes of a reply's status line and headers.

        Without a Content-Length the body will be chunked or, for HTTP/1.0, ended by closing the connection.
        """
        kept = [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]
        has_length = any(name.lower() == b"content-length" for name, _ in kept)
        self._ends_by_closing = not has_length and self._http.their_http_version == b"1.0"
        return self._http.send(h11.Response(status_code=status, headers=kept, reason=_reason_phrase(status)))

    def frame_data(self, data: bytes) -> bytes:
        """Return the bytes that carry one piece of the reply's body."""
        return self._http.send(h11.Data(data=data))

    def frame_end(self) -> bytes:
        """Return the bytes that end the reply's body."""
        return self._http.send(h11.EndOfMessage())

    async def abort(self, *, begun: bool) -> None:
        """Close the connection so that the client raises its own connection error.

        If a reply has `begun`, the client still receives all that was sent of it.
        """
        await self.link.flush()
        if begun and self._ends_by_closing:
            await asyncio.sleep(READ_BEFORE_RESET)
        # A reset can discard unread data, so it is used only where a plain close would not be an error.
        self.link.close(reset=not begun or self._ends_by_closing)

    async def refuse(self, status: int, message: str) -> None:
        """Send a plain-text error reply and end the connection."""
        body = f"replay-harness: {message}\n".encode()
        head = [
            f"HTTP/1.1 {status} {_reason_phrase(status)}",
            "Content-Type: text/plain; charset=utf-8",
            f"Content-Length: {len(body)}",
            "Connection: close",
        ]
        if status == 407:
            head.append('Proxy-Authenticate: Basic realm="replay-harness"')
        if self._method == b"HEAD":
            body = b""
        self.link.write("\r\n".join([*head, "", ""]).encode() + body)
        await self.link.finish()
        # Closing on an upload that is still arriving would reset the connection and lose the message.
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER):
                while await self.link.read():
                    pass

    async def _read_exactly(self, length: int) -> bytes:
        if length > limits.BODY:
            raise limits.too_large("its body")
        pieces = []
        while length:
            data = await self._read()
            pieces.append(data[:length])
            self.link.put_back(data[length:])
            length -= len(pieces[-1])
        return b"".join(pieces)

    def _reset_parser(self) -> None:
        self.link.put_back(self._http.trailing_data[0])
        self._http, self._method = _new_parser(), b""

    async def _read(self) -> bytes:
        data = await self.link.read()
        if not data:
            raise ClientDisconnected
        return data

    async def _read_when_idle(self) -> bytes:
        with self._idling(after=self._idle_delay):
            return await self._read()

    @contextmanager
    def _idling(self, after: float = 0.0) -> Iterator[None]:
        self._idle_from = monotonic() + after
        try:
            yield
        finally:
            self._idle_from = None


def encode_headers(headers: Headers) -> RawHeaders:
    """Return stored headers as the bytes to send."""
    return [(name.encode(), _encode_header_value(value).strip()) for name, value in headers]


def _encode_header_value(value: str) -> bytes:
    try:
        return value.encode("latin-1")
    except UnicodeEncodeError:
        return value.encode()


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=limits.HEAD)


def _reason_phrase(status: int) -> str:
    """Return the standard phrase for a status.

    The server's own phrase is not recorded. Agents quote the phrase, so it must be the same in a recording
    and a replay.
    """
    try:
        return HTTPStatus(status).phrase
    except ValueError:
        return ""
