"""Converts requests and replies to and from the records that cassettes and journals store."""

import base64
import codecs
import json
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
    known_layout,
    note_layout,
    set_only,
)
from harness.core.fast_json import loads
from harness.core.lazy import lazy_regex
from harness.core.long_histories import LongHistories
from harness.core.mcp import PREFIX, McpReply, McpRequest, error_object, failure
from harness.store.deltas import DeltaBudget, Deltas, expand, expand_appended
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
_BODY_TYPES: dict[str, tuple[type, str]] = {
    "none": (type(None), "absent"),
    "text": (str, "a string"),
    "base64": (str, "a string"),
    "form": (dict, "an object"),
    "multipart": (list, "a list"),
}
_INVALID_IN_HEADER_NAME = lazy_regex(r"[:\s]|^$")


class RequestWriter:
    """Turns the requests of one file into records, each as a delta from an earlier request if possible."""

    def __init__(self) -> None:
        self.budget = DeltaBudget()
        self._deltas = Deltas(self.budget)
        self._headers: dict[int, Headers] = {}

    def forget_bases(self) -> None:
        """Stop building on earlier requests. Call this when a record could not be written."""
        self._deltas = Deltas(self.budget)

    def write(self, index: int, request: Request) -> dict[str, Json]:
        """Return the record for the request of exchange `index`."""
        if isinstance(request, FunctionRequest):
            base, stored = self._deltas.shrink(request.name, index, request.arguments)
            if isinstance(request, McpRequest):
                name = None if request.tool == request.method else request.tool
                call = set_only(server=request.server, method=request.method, name=name, base=base)
                return {**call, "arguments": stored, **set_only(params=request.params or None)}
            defaults = list(request.defaults) or None
            return set_only(function=request.name, base=base, arguments=stored, defaults=defaults)
        # Group by host and not by URL, since some providers put the model or the conversation in the path.
        group = request.method, *request.url.split("/", 3)[:3]
        base, stored = self._deltas.shrink(group, index, request.body)
        self._headers[index] = request.headers
        has_same_headers = base is not None and self._headers[base] == request.headers
        record: dict[str, Json] = {"method": request.method, "url": request.url}
        if request.form != "none":
            record["form"] = request.form
        if base is not None:
            record["base"] = base
        if stored is not None:
            record["body"] = stored
        record["headers"] = {"$same": True} if has_same_headers else _header_lines(request.headers)
        return record


class RequestReader:
    """Turns the request records of one file back into requests. It must be given them in file order."""

    def __init__(self) -> None:
        self._requests: dict[int, Request] = {}
        self._budget = DeltaBudget()
        self._histories = LongHistories()

    def read(
        self, index: int, record: HttpRequestRecord | FunctionRequestRecord | McpRequestRecord
    ) -> Request:
        """Return the request of exchange `index`. Raise ValueError if it refers to something missing."""
        base = None
        if record.base is not None:
            base = self._requests.get(record.base)
            if base is None:
                raise ValueError(f"it builds on exchange {record.base}, which does not come before it")
        request: Request
        if isinstance(record, HttpRequestRecord):
            request = self._read_http(index, record, base)
        else:
            request = self._read_call(index, record, base)
        self._requests[index] = request
        return request

    def _read_http(self, index: int, record: HttpRequestRecord, base: Request | None) -> HttpRequest:
        urlsplit(record.url)  # Reject an invalid URL here, where the error can name its line.
        if isinstance(record.headers, list):
            headers = _parse_headers(record.headers)
        elif isinstance(base, HttpRequest):
            headers = base.headers
        else:
            raise ValueError("its headers refer to an earlier request, but it names none")
        appends_to = None
        if record.base is not None and isinstance(base, HttpRequest):
            earlier = base.body
            body, only_appends = self._expand(index, record.base, record.body, earlier)
            appends_to = earlier if only_appends else None
        else:
            body = expand(record.body)
        if record.form in _BODY_TYPES:
            body_type, description = _BODY_TYPES[record.form]
            if not isinstance(body, body_type):
                raise ValueError(f"its request's form is {record.form!r}, so its body must be {description}")
        request = HttpRequest(record.method, record.url, headers, record.form, body)
        return self._histories.share(request, appends_to=appends_to)

    def _read_call(
        self, index: int, record: FunctionRequestRecord | McpRequestRecord, base: Request | None
    ) -> FunctionRequest:
        if record.base is not None and isinstance(base, FunctionRequest):
            arguments, _ = self._expand(index, record.base, record.arguments, base.arguments)
        else:
            arguments = expand(record.arguments)
        if not isinstance(arguments, dict):
            raise ValueError("its arguments are not an object")
        if isinstance(record, McpRequestRecord):
            name = PREFIX + (record.method if record.name is None else record.name)
            return McpRequest(name, arguments, record.server, record.method, record.params)
        return FunctionRequest(record.function, arguments, defaults=record.defaults)

    def _expand(self, index: int, base_index: int, stored: Json, base: Json) -> tuple[Json, bool]:
        """Expand a delta within the file's limits. Also return whether it only appends to lists."""
        if appended := expand_appended(stored, base):
            value, reused_items = appended
            if refusal := self._budget.charge_appended(index, base_index, reused_items):
                raise ValueError(refusal)
            return value, True
        if refusal := self._budget.charge(index, base_index, stored, base):
            raise ValueError(refusal)
        return expand(stored, base), False


def write_reply(reply: Reply | None, *, readable: bool = True) -> dict[str, Json] | None:
    """Return the record for a reply. With `readable`, a JSON body is stored as JSON and not as a string."""
    if reply is None:
        return None
    if isinstance(reply, McpReply):
        return set_only(
            messages=reply.items, result=reply.value, error=reply.error and error_object(reply.error)
        )
    if isinstance(reply, FunctionReply):
        error = reply.error and _write_raised(reply.error)
        return set_only(value=reply.value, error=error, items=reply.items)
    if reply.streamed:
        body: dict[str, Json] = {"chunks": _write_chunks(reply.chunks)}
    elif readable and (layout := known_layout(reply)):
        body = {"body": loads(reply.body), "layout": layout}
    else:
        body = _write_body(reply.body, readable)
    return {"status": reply.status, **body, "headers": _header_lines(reply.headers)}


def read_reply(
    record: HttpReplyRecord | FunctionReplyRecord | McpReplyRecord | None, duration: float
) -> Reply | None:
    """Return the reply that a record stores. `duration` is when a body that was not streamed arrived."""
    if record is None:
        return None
    if isinstance(record, McpReplyRecord):
        raw_error: Json = record.error  # Validation leaves the error and the messages as plain JSON.
        return McpReply(record.result, raw_error and failure(raw_error), tuple(record.messages or ()) or None)
    if isinstance(record, FunctionReplyRecord):
        error = Raised(**vars(record.error)) if record.error else None
        return FunctionReply(record.value, error, None if record.items is None else tuple(record.items))
    if (record.body, record.text, record.base64, record.chunks).count(None) < 3:
        raise ValueError("its reply has more than one of body, text, base64 and chunks")
    if record.chunks is not None:
        chunks = tuple(
            [
                Chunk(at, data.encode() if isinstance(data, str) else _from_base64(data.base64))
                for at, data in record.chunks
            ]
        )
        return HttpReply(record.status, _parse_headers(record.headers), chunks, streamed=True)
    if record.body is not None:
        layout = record.layout or "compact"
        chunk = Chunk(duration, _format_json(record.body, layout))
        reply = HttpReply(record.status, _parse_headers(record.headers), (chunk,))
        if isinstance(record.body, dict | list):
            note_layout(reply, layout)
        return reply
    body = _from_base64(record.base64) if record.base64 else (record.text or "").encode()
    return HttpReply(record.status, _parse_headers(record.headers), (Chunk(duration, body),) if body else ())


def _write_raised(error: Raised) -> dict[str, Json]:
    return set_only(type=error.type, message=error.message, state=error.state)


def _header_lines(headers: Headers) -> list[str]:
    return list(starmap(_header_line, headers))


@lru_cache(maxsize=256)
def _header_line(name: str, value: str) -> str:
    """Format a header. A client may send one that HTTP forbids, so make it valid enough to load again."""
    line = f"{_INVALID_IN_HEADER_NAME.sub('-', name)}: {value}"
    return line.replace("\r", " ").replace("\n", " ").encode(errors="backslashreplace").decode()


def _parse_headers(lines: Sequence[str]) -> Headers:
    return tuple(map(_parse_header, lines))


@lru_cache(maxsize=256)
def _parse_header(line: str) -> tuple[str, str]:
    name, _, value = line.partition(": ")
    return name.lower(), value


def _from_base64(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _format_json(value: Json, layout: str) -> bytes:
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
    if readable and text.startswith(("{", "[")) and (record := _write_json_body(body, text)):
        return record
    return {"text": text} if text else {}


def _write_json_body(body: bytes, text: str) -> dict[str, Json] | None:
    """Return a body as JSON with its layout, or None if no layout reproduces its exact bytes.

    JSON is much easier to review than a string full of escapes.
    """
    flags = ""
    if "\\u" in text and text.isascii():
        flags += "-ascii"
    if text.endswith("\n"):
        flags += "-newline"
    try:
        value = loads(body)
        if limits.is_deeper(value, limits.NESTING):
            return None
        for style in _LAYOUTS:
            if _format_json(value, style + flags) == body:
                return {"body": value, "layout": style + flags}
    except (ValueError, RecursionError):
        pass
    return None


def _write_chunks(chunks: Sequence[Chunk]) -> list[Json]:
    data: list[Json]
    try:
        data = _decode_chunks(chunks)
    except UnicodeDecodeError:
        data = [{"base64": base64.b64encode(chunk.data).decode()} for chunk in chunks]
    return [[round(chunk.at, 3), content] for chunk, content in zip(chunks, data, strict=True) if content]


def _decode_chunks(chunks: Sequence[Chunk]) -> list[str]:
    """Decode each chunk. A character split across two chunks goes into the later one, to stay readable."""
    try:
        return [chunk.data.decode() for chunk in chunks]
    except UnicodeDecodeError:
        decoder = codecs.getincrementaldecoder("utf-8")()
        texts = [decoder.decode(chunk.data) for chunk in chunks]
        decoder.decode(b"", final=True)
        return texts
