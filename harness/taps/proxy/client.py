"""HTTP with the agent."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from time import monotonic
from typing import TypeAlias

import h11

from harness.core import limits
from harness.core.exchange import Headers
from harness.taps.proxy.link import Link

RawHeaders: TypeAlias = list[tuple[bytes, bytes]]
"""Spelled as they were sent."""

FIRST_REQUEST_WAIT = 0.25
"""A new connection's first request may sit in the client's kernel this long, for a delayed ACK."""
LINGER = 1.0
READ_BEFORE_RESET = 0.05
MAX_SCANNED_LINE = 4096

_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-connection", b"transfer-encoding", b"upgrade"}
_REQUEST_LINE = re.compile(rb"\S+ \S+ HTTP/\d\.\d\r?\n|[A-Za-z_-]*( [ -~]*\r?)?\Z")
"""Matches a request's first line, or the beginning of one."""


class ClientDisconnected(Exception):
    """The client has hung up."""


class Client:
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
        self.link.receive_pending()
        return self.link.ended or self.link.failure is not None

    async def idle(self, seconds: float | None) -> None:
        """Keep the client waiting for at most that many real seconds."""
        with self._idling():
            await self.link.wait(seconds)

    async def peek(self) -> bytes:
        data = await self._read_when_idle()
        self.link.put_back(data)
        return data

    async def read_head(self) -> h11.Request:
        """Raises `h11.RemoteProtocolError` as soon as it is clear that this is not HTTP, or `PastLimit`."""
        while not isinstance(event := self._http.next_event(), h11.Request):
            begun = self._http.trailing_data[0]
            if not _REQUEST_LINE.match(begun):
                raise h11.RemoteProtocolError("it does not begin with a request line")
            if (room := limits.HEAD - len(begun)) <= 0:
                limit = limits.in_mib(limits.HEAD)
                raise limits.PastLimit(f"its first line and headers are longer than the limit of {limit}")
            data = await (self._read() if begun else self._read_when_idle())
            # A body stays out of h11 where it can, since h11 would copy it three times.
            found = data.find(b"\r\n\r\n", 0, room)
            end = room if found < 0 else found + 4
            self._http.receive_data(data[:end])
            self.link.put_back(data[end:])
        self._method = event.method
        framing = dict(event.headers)
        self._length = None if b"transfer-encoding" in framing else int(framing.get(b"content-length", 0))
        return event

    async def scan_oversized_head(self) -> AsyncIterator[str]:
        """How each line begins, in a head that is past the limit. It gives up on an endless one."""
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
        """The body and its trailers. Raises `PastLimit` without waiting for the end of too large a one."""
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
        self.link.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self._reset_parser()

    def next_request(self) -> bool:
        """Get ready for another request, if the connection can carry one."""
        if self._http.our_state is not h11.DONE:
            return False
        self._idle_delay = 0.0
        self._reset_parser()
        return True

    def may_have_body(self, status: int) -> bool:
        return self._method != b"HEAD" and status not in (204, 304)

    def frame_head(self, status: int, headers: RawHeaders) -> bytes:
        """Without a Content-Length, the body will be chunked, or for HTTP/1.0 ended by closing."""
        kept = [(name, value) for name, value in headers if name.lower() not in _HOP_BY_HOP]
        has_length = any(name.lower() == b"content-length" for name, _ in kept)
        self._ends_by_closing = not has_length and self._http.their_http_version == b"1.0"
        return self._http.send(h11.Response(status_code=status, headers=kept, reason=_reason_phrase(status)))

    def frame_data(self, data: bytes) -> bytes:
        return self._http.send(h11.Data(data=data))

    def frame_end(self) -> bytes:
        return self._http.send(h11.EndOfMessage())

    async def abort(self, *, begun: bool) -> None:
        """Leave the client with its own connection error, and with all of a reply that has `begun`."""
        await self.link.flush()
        if begun and self._ends_by_closing:
            await asyncio.sleep(READ_BEFORE_RESET)
        # A reset can discard what is still unread, so it is used only where a close would not show.
        self.link.close(reset=not begun or self._ends_by_closing)

    async def refuse(self, status: int, message: str) -> None:
        body = f"replay-harness: {message}\n".encode()
        head = [
            f"HTTP/1.1 {status} {_reason_phrase(status)}",
            "Content-Type: text/plain; charset=utf-8",
            f"Content-Length: {len(body)}",
            "Connection: close",
        ]
        if status == 407:
            head.append('Proxy-Authenticate: Basic realm="replay-harness"')
        self.link.write("\r\n".join([*head, "", ""]).encode() + (b"" if self._method == b"HEAD" else body))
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


def decode_headers(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return tuple((name.decode("ascii").lower(), value.decode("latin-1")) for name, value in headers)


def encode_headers(headers: Headers) -> RawHeaders:
    return [(name.encode(), _encode_header_value(value).strip()) for name, value in headers]


def _encode_header_value(value: str) -> bytes:
    try:
        return value.encode("latin-1")
    except UnicodeEncodeError:
        return value.encode()


def _new_parser() -> h11.Connection:
    return h11.Connection(h11.SERVER, max_incomplete_event_size=limits.HEAD)


def _reason_phrase(status: int) -> str:
    """A server's own phrase is not recorded. Agents quote it, so it must be the same in both modes."""
    try:
        return HTTPStatus(status).phrase
    except ValueError:
        return ""
