"""AWS's event stream: binary frames, each with typed headers, a payload and two checksums."""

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
# The size of a header's value, by its type. Bytes and strings state their own.
_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class Message(NamedTuple):
    headers: dict[str, str]
    """Those that are strings."""
    payload: bytes
    start: int
    end: int

    @property
    def name(self) -> str:
        return self.headers.get(":event-type") or self.headers.get(":exception-type") or ""

    @property
    def data(self) -> bytes:
        """What it says. A `chunk` wraps that in base64."""
        if self.name == "chunk" and (wrapped := string(mapping(parse(self.payload)).get("bytes"))):
            with suppress(ValueError):
                return b64decode(wrapped)
        return self.payload

    @property
    def error(self) -> str | None:
        if self.headers.get(":message-type") not in ("exception", "error"):
            return None
        said = mapping(parse(self.payload))
        words = string(said.get("message") or said.get("Message")) or self.headers.get(":error-message")
        return words or self.name or "The stream sent an error."


def is_one(body: bytes) -> bool:
    """Content-Type cannot tell: it is often wrong or missing."""
    return _lengths(body, 0) is not None


def messages(body: bytes) -> list[Message]:
    """The messages that a client would get: those before the first that is cut off or damaged."""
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
    return frame({":event-type": name, ":message-type": "event"}, encode(value))


def chunk(data: bytes) -> bytes:
    return event("chunk", {"bytes": b64encode(data).decode()})


def exception(name: str, words: str) -> bytes:
    return frame({":exception-type": name, ":message-type": "exception"}, encode({"message": words}))


def frame(headers: Mapping[str, str], payload: bytes) -> bytes:
    block = b""
    for name, value in {**headers, ":content-type": "application/json"}.items():
        key, text = name.encode(), value.encode()
        block += bytes([len(key)]) + key + struct.pack(">BH", _STRING, len(text)) + text
    return _sealed(block, payload)


def with_data(body: bytes, message: Message, data: bytes) -> bytes:
    """That message's frame with other data, and with its headers as they were."""
    if message.data != message.payload:
        data = encode(parse(message.payload) | {"bytes": b64encode(data).decode()})
    return _sealed(body[message.start + _PRELUDE.size : message.end - 4 - len(message.payload)], data)


def _sealed(headers: bytes, payload: bytes) -> bytes:
    lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(payload) + 4, len(headers))
    whole = lengths + crc32(lengths).to_bytes(4) + headers + payload
    return whole + crc32(whole).to_bytes(4)


def _lengths(body: bytes, start: int) -> tuple[int, int] | None:
    """Of the frame that starts there, and of its headers."""
    if len(body) < start + _PRELUDE.size:
        return None
    total, headers, checksum = _PRELUDE.unpack_from(body, start)
    sound = checksum == crc32(body[start : start + 8]) and total >= _PRELUDE.size + headers + 4
    return (total, headers) if sound else None


def _read_headers(block: bytes) -> dict[str, str]:
    headers = {}
    at = 0
    while at < len(block) and (typed := at + 1 + block[at]) < len(block):
        name, kind, at = block[at + 1 : typed], block[typed], typed + 1
        size = _SIZES.get(kind)
        if size is None:
            size, at = int.from_bytes(block[at : at + 2]), at + 2
        if kind == _STRING:
            headers[name.decode(errors="replace")] = block[at : at + size].decode(errors="replace")
        at += size
    return headers
