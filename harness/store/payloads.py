"""Requests and replies to and from their records, for cassettes and journals alike."""

import base64
import codecs
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import starmap
from urllib.parse import urlsplit

from harness.core import limits
from harness.core.exchange import (
    Chunk,
    FunctionReply,
    FunctionRequest,
    Headers,
    HttpReply,
    HttpRequest,
    Json,
    Raised,
    Reply,
    Request,
    set_only,
)
from harness.core.fast_json import loads
from harness.core.mcp import PREFIX, McpReply, McpRequest, error_object, failure
from harness.store.chains import Chains
from harness.store.deltas import Deltas, expand, expand_grown
from harness.store.records import (
    FunctionReplyRecord,
    FunctionRequestRecord,
    HttpReplyRecord,
    HttpRequestRecord,
    McpReplyRecord,
    McpRequestRecord,
)

_LAYOUTS: dict[str, dict[str, Json]] = {
    "compact": {"separators": (",", ":")},
    "spaced": {},
    "indented": {"indent": 2},
}
_BODIES: dict[str, tuple[type, str]] = {
    "none": (type(None), "absent"),
    "text": (str, "a string"),
    "base64": (str, "a string"),
    "form": (dict, "an object"),
    "multipart": (list, "a list"),
}
_NOT_IN_A_NAME = re.compile(r"[:\s]|^$")


class RequestWriter:
    def __init__(self) -> None:
        self.chains = Chains()
        self._deltas = Deltas(self.chains)
        self._headers: dict[int, Headers] = {}

    def start_afresh(self) -> None:
        """After a record that was not written, so that no later one builds on it."""
        self._deltas = Deltas(self.chains)

    def write(self, index: int, request: Request) -> dict[str, Json]:
        if isinstance(request, FunctionRequest):
            base, stored = self._deltas.shrink(request.name, index, request.arguments)
            if isinstance(request, McpRequest):
                name = None if request.tool == request.method else request.tool
                call = set_only(server=request.server, method=request.method, name=name, base=base)
                return {**call, "arguments": stored, **set_only(params=request.params or None)}
            return set_only(function=request.name, base=base, arguments=stored)
        # By host, since some providers put the model or the conversation in the path.
        group = request.method, *request.url.split("/", 3)[:3]
        base, stored = self._deltas.shrink(group, index, request.body)
        self._headers[index] = request.headers
        same = base is not None and self._headers[base] == request.headers
        return set_only(
            method=request.method,
            url=request.url,
            form=None if request.form == "none" else request.form,
            base=base,
            body=stored,
            headers={"$same": True} if same else _lines(request.headers),
        )


class RequestReader:
    """Raises ValueError for a record that refers to something that is not there."""

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._chains = Chains()

    def read(
        self, index: int, record: HttpRequestRecord | FunctionRequestRecord | McpRequestRecord
    ) -> Request:
        base = None if record.base is None else self._requests.get(record.base)
        if record.base is not None and base is None:
            raise ValueError(f"it builds on exchange {record.base}, which does not come before it")
        request: Request
        if not isinstance(record, HttpRequestRecord):
            known = [base.arguments] if isinstance(base, FunctionRequest) else []
            arguments = self._expand(index, record.base, record.arguments, *known)
            if not isinstance(arguments, dict):
                raise ValueError("its arguments are not an object")
            if isinstance(record, McpRequestRecord):
                name = PREFIX + (record.method if record.name is None else record.name)
                request = McpRequest(name, arguments, record.server, record.method, record.params)
            else:
                request = FunctionRequest(record.function, arguments)
        else:
            urlsplit(record.url)  # Refused here, where its line is known.
            earlier = base if isinstance(base, HttpRequest) else None
            if isinstance(record.headers, list):
                headers = _pairs(record.headers)
            elif earlier is None:
                raise ValueError("its headers refer to an earlier request, but it names none")
            else:
                headers = earlier.headers
            body = self._expand(index, record.base, record.body, *([earlier.body] if earlier else []))
            if (wanted := _BODIES.get(record.form)) and not isinstance(body, wanted[0]):
                raise ValueError(f"its request's form is {record.form!r}, so its body must be {wanted[1]}")
            request = HttpRequest(record.method, record.url, headers, record.form, body)
        self._requests[index] = request
        return request

    def _expand(self, index: int, base: int | None, stored: Json, *earlier: Json) -> Json:
        if base is None or not earlier:
            return expand(stored)
        grown = expand_grown(stored, *earlier)
        chains = self._chains
        if (
            cause := chains.grow(index, base, grown[1])
            if grown
            else chains.link(index, base, stored, *earlier)
        ):
            raise ValueError(cause)
        return grown[0] if grown else expand(stored, *earlier)


def write_reply(reply: Reply | None, *, readable: bool = True) -> dict[str, Json] | None:
    if reply is None:
        return None
    if isinstance(reply, McpReply):
        return set_only(
            messages=reply.items, result=reply.value, error=reply.error and error_object(reply.error)
        )
    if isinstance(reply, FunctionReply):
        error = reply.error and write_raised(reply.error)
        return set_only(value=reply.value, error=error, items=reply.items)
    body = {"chunks": _write_chunks(reply.chunks)} if reply.streamed else _write_body(reply.body, readable)
    return {"status": reply.status, **body, "headers": _lines(reply.headers)}


def read_reply(
    record: HttpReplyRecord | FunctionReplyRecord | McpReplyRecord | None, duration: float
) -> Reply | None:
    if record is None:
        return None
    if isinstance(record, McpReplyRecord):
        error_given: Json = record.error  # It and the messages are plain JSON: see `Verbatim`.
        return McpReply(
            record.result, error_given and failure(error_given), tuple(record.messages or ()) or None
        )
    if isinstance(record, FunctionReplyRecord):
        error = Raised(**dict(record.error)) if record.error else None
        return FunctionReply(record.value, error, None if record.items is None else tuple(record.items))
    if sum(part is not None for part in (record.body, record.text, record.base64, record.chunks)) > 1:
        raise ValueError("its reply has more than one of body, text, base64 and chunks")
    if record.chunks is not None:
        chunks = tuple(
            [
                Chunk(at, data.encode() if isinstance(data, str) else _binary(data.base64))
                for at, data in record.chunks
            ]
        )
        return HttpReply(record.status, _pairs(record.headers), chunks, streamed=True)
    if record.body is not None:
        body = _laid_out(record.body, record.layout or "compact")
    else:
        body = _binary(record.base64) if record.base64 else (record.text or "").encode()
    return HttpReply(record.status, _pairs(record.headers), (Chunk(duration, body),) if body else ())


def write_raised(error: Raised) -> dict[str, Json]:
    return set_only(type=error.type, message=error.message, state=error.state)


def _lines(headers: Headers) -> list[str]:
    return list(starmap(_line, headers))


@lru_cache(maxsize=256)
def _line(name: str, value: str) -> str:
    """A client may hand over a header that HTTP forbids, and the file must open all the same."""
    line = f"{_NOT_IN_A_NAME.sub('-', name)}: {value}"
    return line.replace("\r", " ").replace("\n", " ").encode(errors="backslashreplace").decode()


def _pairs(lines: Sequence[str]) -> Headers:
    return tuple(map(_pair, lines))


@lru_cache(maxsize=256)
def _pair(line: str) -> tuple[str, str]:
    name, _, value = line.partition(": ")
    return name.lower(), value


def _binary(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _laid_out(value: Json, layout: str) -> bytes:
    return _encoder(layout).encode(value).encode() + (b"\n" if layout.endswith("-newline") else b"")


@lru_cache
def _encoder(layout: str) -> json.JSONEncoder:
    style, *flags = layout.split("-")
    options = _LAYOUTS[style]
    return json.JSONEncoder(ensure_ascii="ascii" in flags, allow_nan=False, check_circular=False, **options)


def _write_body(body: bytes, readable: bool) -> dict[str, Json]:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(body).decode()}
    if readable and text.startswith(("{", "[")):
        # JSON reads far better than a string full of escapes, but only if the very bytes come back.
        flags = "-ascii" * ("\\u" in text and text.isascii()) + "-newline" * text.endswith("\n")
        try:
            value = loads(body)
            for layout in (
                () if limits.is_deeper(value, limits.NESTING) else (one + flags for one in _LAYOUTS)
            ):
                if _laid_out(value, layout) == body:
                    return {"body": value, "layout": layout}
        except (ValueError, RecursionError):
            pass
    return {"text": text} if text else {}


def _write_chunks(chunks: Sequence[Chunk]) -> list[Json]:
    data: list[Json]
    try:
        data = _decoded(chunks)
    except UnicodeDecodeError:
        data = [{"base64": base64.b64encode(chunk.data).decode()} for chunk in chunks]
    return [[round(chunk.at, 3), one] for chunk, one in zip(chunks, data, strict=True) if one]


def _decoded(chunks: Sequence[Chunk]) -> list[str]:
    """A character that the network split goes whole into the later chunk, to keep the text readable."""
    try:
        return [chunk.data.decode() for chunk in chunks]
    except UnicodeDecodeError:
        decoder = codecs.getincrementaldecoder("utf-8")()
        texts = [decoder.decode(chunk.data) for chunk in chunks]
        decoder.decode(b"", final=True)
        return texts
