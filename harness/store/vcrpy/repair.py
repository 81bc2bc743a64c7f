"""Puts back what vcrpy and its filters leave out: a body's type, its encoding and a stream's frames."""

import re
from dataclasses import replace

from harness.core.exchange import Chunk, Headers, HttpReply, WireRequest, header
from harness.dialects import eventstream
from harness.engine.encodings import Undecodable, decode
from harness.engine.intake import assemble
from harness.store.vcrpy.documents import GZIP

_ZSTD = b"\x28\xb5\x2f\xfd"
_SSE = "text/event-stream"
_FRAMES = {
    _SSE: re.compile(rb".*?(?:\r\n\r\n|\n\n|\r\r)|.+", re.DOTALL),
    "application/x-ndjson": re.compile(rb"[^\n]*\n|[^\n]+"),
}
_BOUNDARY = re.compile(rb"--([!-~]{1,70})\r\n")
_FORM = re.compile(rb"[\w%.+\[\]-]+=[!-%'-~]*(?:&[!-%'-~]*)*")
_MESSAGE = re.compile(rb'"type": ?"message(?:_start)?"')
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1a]")


def with_request_type(headers: Headers, content: bytes) -> Headers:
    """A form and an upload are matched by their parts, which only their Content-Type announces."""
    if boundary := _BOUNDARY.match(content):
        # The header's own boundary is no guide: filters rewrite one of the two, or drop the header.
        kind = _media_type(headers) if "multipart/" in _media_type(headers) else "multipart/form-data"
        if content.rstrip().endswith(b"--" + boundary[1] + b"--"):
            return _typed(headers, f"{kind}; boundary={boundary[1].decode()}")
    if not _media_type(headers) and _FORM.fullmatch(content):
        return _typed(headers, "application/x-www-form-urlencoded")
    return headers


def recognisable(request: WireRequest, reply: HttpReply) -> WireRequest:
    """With both its body and its headers filtered, a call to Anthropic would pass for a free one."""
    if header(request.headers, "anthropic-version") or request.content or not _MESSAGE.search(reply.body):
        return request
    return replace(request, headers=(*request.headers, ("anthropic-version", "filtered")))


def restored_reply(method: str, status: int, headers: Headers, stored: bytes) -> HttpReply:
    body = _decoded(headers, stored)
    if not _media_type(headers) and (guess := _guessed_type(body)):
        headers = _typed(headers, guess)
    frames = _frames(_media_type(headers), body)
    # vcrpy does not say what was a stream, and `assemble` goes by the length.
    dropped = {"content-encoding"} if method == "HEAD" else {"content-encoding", "content-length"}
    kept = tuple(pair for pair in headers if pair[0] not in dropped)
    length = () if frames or method == "HEAD" else (("content-length", str(len(body))),)
    return assemble(method, status, kept + length, [Chunk(0.0, frame) for frame in frames or [body]])


def _media_type(headers: Headers) -> str:
    """Empty where the header is missing, or a filter has put a word such as REDACTED in it."""
    media_type = (header(headers, "content-type") or "").partition(";")[0].strip().lower()
    return media_type if "/" in media_type else ""


def _typed(headers: Headers, content_type: str) -> Headers:
    return (*(pair for pair in headers if pair[0] != "content-type"), ("content-type", content_type))


def _decoded(headers: Headers, body: bytes) -> bytes:
    """Some clients' bodies are stored decoded with the header left on, and filters do the reverse."""
    if _is_text(body):
        return body
    named = ", ".join(value for name, value in headers if name == "content-encoding")
    candidates = [named] if named else []
    media_type = _media_type(headers)
    if not media_type or "json" in media_type or media_type.startswith("text/"):
        candidates.append("gzip" if body.startswith(GZIP) else "zstd" if body.startswith(_ZSTD) else "br")
    for encoding in candidates:
        try:
            decoded = decode(body, encoding)
        except Undecodable:
            continue
        is_sure = encoding == named and (body.startswith((GZIP, _ZSTD)) or bool(decoded))
        if is_sure or (decoded and _is_text(decoded)):
            return decoded
    return body


def _is_text(body: bytes) -> bool:
    try:
        return _CONTROL.search(body.decode(), 0, 64) is None
    except UnicodeDecodeError:
        return False


def _guessed_type(body: bytes) -> str | None:
    if re.match(rb"\s*(?::[^\n]*\s+)*(?:data|event|id|retry):", body):
        return _SSE
    if re.match(rb"\{[^\n]*\}\r?\n\{", body):
        return "application/x-ndjson"
    if re.match(rb"\s*[\[{]", body):
        return "application/json"
    return eventstream.CONTENT_TYPE if b":message-type" in body[:256] and _messages(body) else None


def _frames(media_type: str, body: bytes) -> list[bytes]:
    """Empty for a body that is not a stream."""
    if media_type == eventstream.CONTENT_TYPE:
        return _messages(body) or [body]
    return _FRAMES[media_type].findall(body) if media_type in _FRAMES else []


def _messages(body: bytes) -> list[bytes]:
    """Each message of an AWS event stream begins with its length."""
    messages, at = [], 0
    while at < len(body):
        length = int.from_bytes(body[at : at + 4])
        if not 16 <= length <= len(body) - at:
            return []
        messages.append(body[at : at + length])
        at += length
    return messages
