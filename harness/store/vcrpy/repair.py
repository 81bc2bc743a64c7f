"""Restores what vcrpy and its filters leave out: a body's type, its encoding and a stream's frames."""

import re
from dataclasses import replace

from harness.core.exchange import Chunk, Headers, HttpReply, WireRequest, header
from harness.core.lazy import lazy_regex
from harness.dialects import eventstream, sse
from harness.engine.encodings import Undecodable, decode
from harness.engine.intake import assemble
from harness.store.file_starts import GZIP

_ZSTD = b"\x28\xb5\x2f\xfd"
_FRAMES = {
    "application/x-ndjson": lazy_regex(rb"[^\n]*\n|[^\n]+"),
}
_BOUNDARY = lazy_regex(rb"--([!-~]{1,70})\r\n")
_FORM = lazy_regex(rb"[\w%.+\[\]-]+=[!-%'-~]*(?:&[!-%'-~]*)*")
_ANTHROPIC_MESSAGE = lazy_regex(rb'"type": ?"message(?:_start)?"')
_CONTROL = lazy_regex(r"[\0-\x08\x0e-\x1a]")


def with_request_type(headers: Headers, content: bytes) -> Headers:
    """Return the headers with a Content-Type worked out from the body, if that is a form or an upload.

    Forms and uploads are matched field by field, and only their Content-Type identifies them.
    """
    if boundary := _BOUNDARY.match(content):
        # Take the boundary from the body. Filters may rewrite it in only one place, or drop the header.
        kind = _media_type(headers) if "multipart/" in _media_type(headers) else "multipart/form-data"
        if content.rstrip().endswith(b"--" + boundary[1] + b"--"):
            return _with_content_type(headers, f"{kind}; boundary={boundary[1].decode()}")
    if not _media_type(headers) and _FORM.fullmatch(content):
        return _with_content_type(headers, "application/x-www-form-urlencoded")
    return headers


def with_provider_header(request: WireRequest, reply: HttpReply) -> WireRequest:
    """Add `anthropic-version` to an empty request if its reply came from Anthropic.

    With both its body and its headers filtered out, the call would not be recognised, and would look free.
    """
    if (
        header(request.headers, "anthropic-version")
        or request.content
        or not _ANTHROPIC_MESSAGE.search(reply.body)
    ):
        return request
    return replace(request, headers=(*request.headers, ("anthropic-version", "filtered")))


def repair_reply(method: str, status: int, headers: Headers, stored: bytes) -> HttpReply:
    """Return a stored reply with its body decompressed, its type set and any stream split into frames."""
    body = _decompress(headers, stored)
    if not _media_type(headers) and (guess := _guess_content_type(body)):
        headers = _with_content_type(headers, guess)
    frames = _frames(_media_type(headers), body)
    headers = tuple(pair for pair in headers if pair[0] != "content-encoding")
    if method != "HEAD":
        # vcrpy does not record which replies were streams. `assemble` takes one with no length as a stream.
        headers = tuple(pair for pair in headers if pair[0] != "content-length")
        if not frames:
            headers += (("content-length", str(len(body))),)
    return assemble(method, status, headers, [Chunk(0.0, frame) for frame in frames or [body]])


def _media_type(headers: Headers) -> str:
    """Return the media type, or "" if the header is missing or holds a filter's word such as REDACTED."""
    media_type = (header(headers, "content-type") or "").partition(";")[0].strip().lower()
    return media_type if "/" in media_type else ""


def _with_content_type(headers: Headers, content_type: str) -> Headers:
    return (*(pair for pair in headers if pair[0] != "content-type"), ("content-type", content_type))


def _decompress(headers: Headers, body: bytes) -> bytes:
    """Decompress a body if it is compressed, whatever its Content-Encoding says.

    Some clients store a decompressed body with the header, and filters leave a compressed one without it.
    """
    if _is_text(body):
        return body
    declared = ", ".join(value for name, value in headers if name == "content-encoding")
    candidates = [declared] if declared else []
    media_type = _media_type(headers)
    if not media_type or "json" in media_type or media_type.startswith("text/"):
        candidates.append(_guess_encoding(body))
    for encoding in candidates:
        try:
            decoded = decode(body, encoding)
        except Undecodable:
            continue
        is_certain = encoding == declared and (body.startswith((GZIP, _ZSTD)) or bool(decoded))
        if is_certain or (decoded and _is_text(decoded)):
            return decoded
    return body


def _guess_encoding(body: bytes) -> str:
    if body.startswith(GZIP):
        return "gzip"
    if body.startswith(_ZSTD):
        return "zstd"
    return "br"  # Brotli has no magic number.


def _is_text(body: bytes) -> bool:
    try:
        return _CONTROL.search(body.decode(), 0, 64) is None
    except UnicodeDecodeError:
        return False


def _guess_content_type(body: bytes) -> str | None:
    if sse.is_stream(body):
        return sse.CONTENT_TYPE
    if re.match(rb"\{[^\n]*\}\r?\n\{", body):
        return "application/x-ndjson"
    if re.match(rb"\s*[\[{]", body):
        return "application/json"
    if b":message-type" in body[:256] and _aws_messages(body):
        return eventstream.CONTENT_TYPE
    return None


def _frames(media_type: str, body: bytes) -> list[bytes]:
    """Split a stream into its frames. Return an empty list for a body that is not a stream."""
    if media_type == eventstream.CONTENT_TYPE:
        return _aws_messages(body) or [body]
    if media_type == sse.CONTENT_TYPE:
        return sse.split_frames(body)
    return _FRAMES[media_type].findall(body) if media_type in _FRAMES else []


def _aws_messages(body: bytes) -> list[bytes]:
    """Split an AWS event stream by the length that starts each message. Return [] if it is malformed."""
    messages, offset = [], 0
    while offset < len(body):
        length = int.from_bytes(body[offset : offset + 4])
        if not 16 <= length <= len(body) - offset:
            return []
        messages.append(body[offset : offset + length])
        offset += length
    return messages
