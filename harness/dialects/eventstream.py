"""Reads and writes AWS event streams: binary frames, each with typed headers, a payload and two checksums."""

import struct
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from harness.core.exchange import Json
from harness.dialects.values import encode, mapping, parse, string

CONTENT_TYPE = "application/vnd.amazon.eventstream"

_PRELUDE = struct.Struct(">III")
_STRING = 7
# The size of a header's value, by type code. Byte and string values carry their own length.
_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class Message(NamedTuple):
    """One frame of an event stream, and its byte range in the body."""

    headers: dict[str, str]
    """The headers that have string values."""
    payload: bytes
    start: int
    end: int

    @property
    def name(self) -> str:
        """The event type or exception type, or an empty string."""
        return self.headers.get(":event-type") or self.headers.get(":exception-type") or ""

    @property
    def data(self) -> bytes:
        """The payload. For a `chunk` event, this is the data that the payload wraps in base64."""
        if self.name == "chunk" and (wrapped := string(mapping(parse(self.payload)).get("bytes"))):
            with suppress(ValueError):
                return b64decode(wrapped)
        return self.payload

    @property
    def error(self) -> str | None:
        """The error text if this message is an exception or an error, and otherwise None."""
        if self.headers.get(":message-type") not in ("exception", "error"):
            return None
        document = mapping(parse(self.payload))
        text = string(document.get("message") or document.get("Message")) or self.headers.get(
            ":error-message"
        )
        return text or self.name or "The stream sent an error."


def is_stream(body: bytes) -> bool:
    """Return whether the body starts with an event stream frame. Content-Type is often wrong or missing."""
    return _lengths(body, 0) is not None


def messages(body: bytes) -> list[Message]:
    """Return the messages that a client would receive: those before the first cut or damaged frame."""
    found: list[Message] = []
    start = 0
    while lengths := _lengths(body, start):
        end, payload = start + lengths[0], start + _PRELUDE.size + lengths[1]
        if body[end - 4 : end] != crc32(body[start : end - 4]).to_bytes(4):
            break
        headers = _read_headers(body[start + _PRELUDE.size : payload])
        found.append(Message(headers, body[payload : end - 4], start, end))
        start = end
    return found


def event(name: str, value: Json) -> bytes:
    """Return the frame for a named event with a JSON payload."""
    return frame({":event-type": name, ":message-type": "event"}, encode(value))


def chunk(data: bytes) -> bytes:
    """Return the frame for a `chunk` event, which wraps its data in base64."""
    return event("chunk", {"bytes": b64encode(data).decode()})


def exception(name: str, text: str) -> bytes:
    """Return the frame for an exception of the given type."""
    return frame({":exception-type": name, ":message-type": "exception"}, encode({"message": text}))


def frame(headers: Mapping[str, str], payload: bytes) -> bytes:
    """Return a frame with these string headers and a JSON payload."""
    block = b""
    for name, value in {**headers, ":content-type": "application/json"}.items():
        key, text = name.encode(), value.encode()
        block += bytes([len(key)]) + key + struct.pack(">BH", _STRING, len(text)) + text
    return _with_checksums(block, payload)


def with_data(body: bytes, message: Message, data: bytes) -> bytes:
    """Return the message's frame with its data replaced and its headers unchanged."""
    if message.data != message.payload:
        data = encode(parse(message.payload) | {"bytes": b64encode(data).decode()})
    return _with_checksums(body[message.start + _PRELUDE.size : message.end - 4 - len(message.payload)], data)


def _with_checksums(headers: bytes, payload: bytes) -> bytes:
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(payload) + 4, len(headers))
    content = lengths + crc32(lengths).to_bytes(4) + headers + payload
    return content + crc32(content).to_bytes(4)


def _lengths(body: bytes, start: int) -> tuple[int, int] | None:
    """Return the total length and header length of the frame at `start`, or None if there is no valid one."""
    if len(body) < start + _PRELUDE.size:
        return None
    total, headers, checksum = _PRELUDE.unpack_from(body, start)
    is_valid = checksum == crc32(body[start : start + 8]) and total >= _PRELUDE.size + headers + 4
    return (total, headers) if is_valid else None


def _read_headers(block: bytes) -> dict[str, str]:
    headers = {}
    offset = 0
    while offset < len(block) and (type_offset := offset + 1 + block[offset]) < len(block):
        name, kind, offset = block[offset + 1 : type_offset], block[type_offset], type_offset + 1
        size = _SIZES.get(kind)
        if size is None:
            size, offset = int.from_bytes(block[offset : offset + 2]), offset + 2
        if kind == _STRING:
            headers[name.decode(errors="replace")] = block[offset : offset + size].decode(errors="replace")
        offset += size
    return headers
