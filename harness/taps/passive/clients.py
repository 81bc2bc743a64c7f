"""Copies the HTTP traffic of a captured request, as its client sends and reads it.

Nothing is read ahead, so streams keep their pace. The client gets its own objects and exceptions.

A request that streams an upload with aiohttp cannot be copied, so its capture is dropped.
"""

import functools
import io
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from harness.core.exchange import Ending, Headers, WireRequest, decode_headers, header
from harness.taps.inside.patches import Patches

from . import blocks
from .tape import Tape, TapedCall, describe_bug

_NEVER_CONNECTED = frozenset(
    {"ConnectError", "ConnectTimeout", "PoolTimeout", "ProxyError", "LocalProtocolError"}
    | {"ConnectionRefusedError", "NewConnectionError", "ConnectTimeoutError", "gaierror"}
)
_CALL = "harness_call"
"""The attribute of a connection or an aiohttp response that holds its call."""


def install(patches: Patches) -> None:
    """Patch each client as soon as it has been imported."""
    for name, patch in (
        ("httpx", _patch_httpx),
        ("httpx2", _patch_httpx),
        ("http.client", _patch_http_client),
        ("aiohttp", _patch_aiohttp),
    ):
        patches.when_imported(name, functools.partial(_try_patch, patch, patches))


def _try_patch(patch: Callable[[Patches, Any], None], patches: Patches, module: Any) -> None:
    try:
        patch(patches, module)
    except Exception as error:  # It would fail the service's own import.
        blocks.warn(f"The calls of {module.__name__} cannot be captured. {describe_bug(error)}")


def _begin(describe: Callable[[], WireRequest]) -> TapedCall | None:
    """Begin a call, if the executing code belongs to a request that is being captured."""
    if (place := blocks.recording()) is not None and place.block.tape is not None:
        with place.block.tape.shielded():
            return place.open(describe())
    return None


@contextmanager
def _finishing_on_error(call: TapedCall) -> Iterator[None]:
    try:
        yield
    except GeneratorExit:
        raise  # Closing the response reports the ending.
    except BaseException as error:
        with call.tape.shielded():
            call.finish(_ending_for(error), f"{type(error).__name__}: {error}")
        raise


def _ending_for(error: BaseException) -> Ending:
    name = type(error).__name__
    if name in _NEVER_CONNECTED:
        return "unreachable"
    return "dropped" if isinstance(error, Exception) and "Timeout" not in name else "stalled"


def _abandon_when_collected(body: object, call: TapedCall) -> None:
    """End the call if its response is dropped without being read or closed."""
    weakref.finalize(body, call.finish, "abandoned").atexit = False


def _patch_httpx(patches: Patches, httpx: Any) -> None:
    real_sync = httpx.HTTPTransport.handle_request
    real_async = httpx.AsyncHTTPTransport.handle_async_request

    class Copy(httpx.SyncByteStream, httpx.AsyncByteStream):  # type: ignore[misc]
        """The body of a request or of a reply."""

        def __init__(self, stream: Any, call: TapedCall, *, is_reply: bool) -> None:
            self._stream, self._call, self._is_reply = stream, call, is_reply
            self._report = call.data if is_reply else call.sent

        def __iter__(self) -> Iterator[bytes]:
            with _finishing_on_error(self._call):
                for chunk in self._stream:
                    self._report(chunk)
                    yield chunk
            self._finish("complete")

        async def __aiter__(self) -> AsyncIterator[bytes]:
            with _finishing_on_error(self._call):
                async for chunk in self._stream:
                    self._report(chunk)
                    yield chunk
            self._finish("complete")

        def close(self) -> None:
            self._finish("abandoned")
            self._stream.close()

        async def aclose(self) -> None:
            self._finish("abandoned")
            await self._stream.aclose()

        def _finish(self, ending: Ending) -> None:
            if self._is_reply:
                self._call.finish(ending)

    def describe(request: Any) -> WireRequest:
        url = request.url
        address = b"%s://%s%s" % (url.raw_scheme, url.netloc, url.raw_path)
        return WireRequest(request.method, address.decode(), decode_headers(request.headers.raw), b"")

    @contextmanager
    def sending(request: Any, call: TapedCall) -> Iterator[None]:
        stream = request.stream
        with call.tape.shielded():
            if isinstance(stream, httpx.ByteStream):
                call.sent(b"".join(stream))
            else:
                request.stream = Copy(stream, call, is_reply=False)
        try:
            with _finishing_on_error(call):
                yield
        finally:
            if isinstance(request.stream, Copy):
                request.stream = stream

    def follow(response: Any, call: TapedCall) -> Any:
        with call.tape.shielded():
            call.head(response.status_code, decode_headers(response.headers.raw))
            if response.is_closed:  # A mock under the transport has read it already.
                call.data(response.content)
                call.finish("complete")
            response.stream = Copy(response.stream, call, is_reply=True)
            _abandon_when_collected(response.stream, call)
        return response

    @functools.wraps(real_sync)
    def handle_request(transport: Any, request: Any) -> Any:
        if (call := _begin(lambda: describe(request))) is None:
            return real_sync(transport, request)
        with sending(request, call):
            return follow(real_sync(transport, request), call)

    @functools.wraps(real_async)
    async def handle_async_request(transport: Any, request: Any) -> Any:
        if (call := _begin(lambda: describe(request))) is None:
            return await real_async(transport, request)
        with sending(request, call):
            return follow(await real_async(transport, request), call)

    patches.set(httpx.HTTPTransport, "handle_request", handle_request)
    patches.set(httpx.AsyncHTTPTransport, "handle_async_request", handle_async_request)


class _Framing:
    """Takes an HTTP/1.1 body as it is on the wire, in any pieces, and passes on its content."""

    def __init__(self, headers: Headers, report: Callable[[bytes], None]) -> None:
        self._report = report
        self._is_chunked = "chunked" in (header(headers, "transfer-encoding") or "").lower()
        self._line = b""
        self._left = 0
        self.has_ended = False
        """Whether the last chunk has passed."""

    def feed(self, data: bytes) -> None:
        if not self._is_chunked:
            return self._report(data)
        rest = io.BytesIO(data)
        while not self.has_ended and (piece := rest.read(self._left) if self._left else rest.readline()):
            if self._left:
                self._left -= len(piece)
                self._report(piece)
            elif not piece.endswith(b"\n"):
                self._line += piece
            else:
                size, self._line = (self._line + piece).partition(b";")[0].strip(), b""
                if size:
                    self._left = int(size, 16)
                    self.has_ended = self._left == 0


class _Upload:
    """Follows what an http.client connection sends for one request. The head comes first, in one piece."""

    def __init__(self, place: blocks.Place, tape: Tape, scheme: str) -> None:
        self.call: TapedCall | None = None
        self.tape = tape
        self.is_sending = False
        self._place, self._scheme = place, scheme

    def feed(self, data: Any) -> None:
        if not isinstance(data, bytes | bytearray | memoryview):
            return self.tape.spoil("It passes a file to HTTPConnection.send. Pass it to `request` instead.")
        if self.call is None:
            head, _, data = bytes(data).partition(b"\r\n\r\n")
            first, *lines = head.split(b"\r\n")
            method, target, _ = first.decode("latin-1").split(" ")
            if method == "CONNECT":
                return None
            fields = (line.partition(b":") for line in lines)
            headers = decode_headers((name, value.strip()) for name, _, value in fields)
            if target.startswith("/"):
                target = f"{self._scheme}://{header(headers, 'host')}{target}"
            self.call = self._place.open(WireRequest(method, target, headers, b""))
            self._framing = _Framing(headers, self.call.sent)
        self._framing.feed(data)


class _ReplyFile:
    """Stands in for the file from which http.client and urllib3 read a reply's body."""

    def __init__(self, file: Any, call: TapedCall, headers: Headers, length: int | None) -> None:
        self._file, self._call, self._left = file, call, length
        self._framing = _Framing(headers, call.data)
        self._ends_at_close = length is None and header(headers, "transfer-encoding") is None
        if length == 0:
            call.finish("complete")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def read(self, size: int | None = -1) -> bytes:
        data = self._read(self._file.read, size)
        if size is None or size < 0:
            self._copy(b"")
        return data

    def read1(self, size: int = -1) -> bytes:
        return self._read(self._file.read1, size)

    def readline(self, size: int | None = -1) -> bytes:
        return self._read(self._file.readline, size)

    def readinto(self, buffer: Any) -> int:
        with _finishing_on_error(self._call):
            size: int = self._file.readinto(buffer)
        if len(buffer):
            self._copy(memoryview(buffer).cast("B")[:size].tobytes())
        return size

    def close(self) -> None:
        self._call.finish("abandoned")
        self._file.close()

    def _read(self, read: Callable[[Any], bytes], size: int | None) -> bytes:
        with _finishing_on_error(self._call):
            data = read(size)
        if size != 0:
            self._copy(data)
        return data

    def _copy(self, data: bytes) -> None:
        """Report what was read. No data means that the server has closed the connection."""
        with self._call.tape.shielded():
            self._framing.feed(data)
            if self._left is not None:
                self._left -= len(data)
            if self._framing.has_ended or self._left == 0 or (self._ends_at_close and not data):
                self._call.finish("complete")
            elif not data:
                self._call.finish("dropped", "the server closed the connection")


def _patch_http_client(patches: Patches, client: Any) -> None:
    cls = client.HTTPConnection
    real_putrequest, real_send, real_getresponse = cls.putrequest, cls.send, cls.getresponse

    @functools.wraps(real_putrequest)
    def putrequest(connection: Any, *args: Any, **kwargs: Any) -> Any:
        vars(connection).pop(_CALL, None)  # A pooled connection serves one request after another.
        if (place := blocks.recording()) is not None and place.block.tape is not None:
            scheme = "https" if connection.default_port == client.HTTPS_PORT else "http"
            vars(connection)[_CALL] = _Upload(place, place.block.tape, scheme)
        return real_putrequest(connection, *args, **kwargs)

    @functools.wraps(real_send)
    def send(connection: Any, data: Any) -> Any:
        upload = vars(connection).get(_CALL)
        if upload is None or upload.is_sending:  # The first `send` connects, and may open a tunnel.
            return real_send(connection, data)
        with upload.tape.shielded():
            upload.feed(data)
        if upload.call is None:
            return real_send(connection, data)
        upload.is_sending = True
        try:
            with _finishing_on_error(upload.call):
                return real_send(connection, data)
        finally:
            upload.is_sending = False

    @functools.wraps(real_getresponse)
    def getresponse(connection: Any, *args: Any, **kwargs: Any) -> Any:
        upload = vars(connection).pop(_CALL, None)
        if upload is None or (call := upload.call) is None:
            return real_getresponse(connection, *args, **kwargs)
        with _finishing_on_error(call):
            response = real_getresponse(connection, *args, **kwargs)
        with call.tape.shielded():
            headers = tuple((name.lower(), value) for name, value in response.getheaders())
            call.head(response.status, headers)
            response.fp = _ReplyFile(response.fp, call, headers, response.length)
        return response

    patches.set(cls, "putrequest", putrequest)
    patches.set(cls, "send", send)
    patches.set(cls, "getresponse", getresponse)


def _patch_aiohttp(patches: Patches, aiohttp: Any) -> None:
    real_send, real_start = aiohttp.ClientRequest.send, aiohttp.ClientResponse.start
    iterators = ("__aiter__", "iter_chunked", "iter_any", "iter_chunks")

    class Content:
        """Stands in for the `StreamReader` of a response."""

        def __init__(self, reader: Any, call: TapedCall) -> None:
            self._reader, self._call = reader, call

        @property  # type: ignore[misc]
        def __class__(self) -> type:
            return type(self._reader)  # aiohttp checks the class of a body that is passed on as an upload.

        def __aiter__(self) -> Any:
            return aiohttp.StreamReader.__aiter__(self)

        def __getattr__(self, name: str) -> Any:
            if name in iterators:
                return functools.partial(getattr(aiohttp.StreamReader, name), self)
            member = getattr(self._reader, name)
            if name == "read_nowait":
                return lambda *args: self._copy(member(*args))
            return functools.partial(self._read, member) if name.startswith("read") else member

        async def _read(self, read: Any, *args: Any, **kwargs: Any) -> Any:
            with _finishing_on_error(self._call):
                return self._copy(await read(*args, **kwargs))

        def _copy(self, result: Any) -> Any:
            self._call.data(result[0] if isinstance(result, tuple) else result)
            if self._reader.at_eof():
                self._call.finish("complete")
            return result

    def describe(request: Any) -> WireRequest:
        headers = tuple((name.lower(), value) for name, value in request.headers.items())
        return WireRequest(request.method, str(request.url.with_fragment(None)), headers, b"")

    @functools.wraps(real_send)
    async def send(request: Any, *args: Any, **kwargs: Any) -> Any:
        if request.method == "CONNECT" or (call := _begin(lambda: describe(request))) is None:
            return await real_send(request, *args, **kwargs)
        with call.tape.shielded():
            if isinstance(request.body, aiohttp.BytesPayload):
                call.sent(request.body.decode("latin-1").encode("latin-1"))
            elif request.body:
                call.tape.spoil("It streams an upload with aiohttp. Pass bytes, or list the tool in `tools`.")
        with _finishing_on_error(call):
            response = await real_send(request, *args, **kwargs)
        with call.tape.shielded():
            vars(response)[_CALL] = call, request.session.auto_decompress
        return response

    @functools.wraps(real_start)
    async def start(response: Any, *args: Any, **kwargs: Any) -> Any:
        if _CALL not in vars(response):
            return await real_start(response, *args, **kwargs)
        call, decompresses = vars(response)[_CALL]
        with _finishing_on_error(call):
            result = await real_start(response, *args, **kwargs)
        with call.tape.shielded():
            headers = decode_headers(response.raw_headers)
            if decompresses and header(headers, "content-encoding"):
                headers = tuple(pair for pair in headers if pair[0] != "content-encoding")
            call.head(response.status, headers)
            if response.content.at_eof():
                call.finish("complete")
            else:
                response.content = Content(response.content, call)
                _abandon_when_collected(response, call)
        return result

    def abandoning(real: Any) -> Any:
        @functools.wraps(real)
        def close(response: Any) -> Any:
            if _CALL in vars(response) and type(response.content) is Content:
                vars(response)[_CALL][0].finish("abandoned")
            return real(response)

        return close

    patches.set(aiohttp.ClientRequest, "send", send)
    patches.set(aiohttp.ClientResponse, "start", start)
    for name in ("release", "close"):
        patches.set(aiohttp.ClientResponse, name, abandoning(getattr(aiohttp.ClientResponse, name)))
