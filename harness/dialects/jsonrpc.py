"""Reads JSON-RPC messages in the three framings that MCP uses: lines, server-sent events and a whole body."""

import json
from typing import NamedTuple, TypeAlias

from harness.core import limits
from harness.core.exchange import Json
from harness.dialects import sse

Message: TypeAlias = dict[str, Json]
_MESSAGE = "a message"


class Line(NamedTuple):
    """One line of a stdio stream."""

    raw: bytes
    """The bytes as they arrived, including the line ending."""
    value: Json
    """The parsed JSON, or None if the line is not JSON."""


def decoded(data: bytes | str) -> Json:
    """Parse JSON, or return None if the data is not JSON. Raise `PastLimit` if it is nested too deeply."""
    try:
        value = json.loads(data if isinstance(data, str) else data.decode("utf-8-sig", errors="replace"))
    except ValueError:
        return None
    except RecursionError:
        raise limits.too_deep(_MESSAGE, limits.NESTING) from None
    if limits.is_deeper(value, limits.NESTING):
        raise limits.too_deep(_MESSAGE, limits.NESTING)
    return value


def is_message(value: Json) -> bool:
    """Return whether a value is a JSON-RPC 2.0 request, notification or response."""
    if not isinstance(value, dict) or value.get("jsonrpc") != "2.0":
        return False
    if "method" in value:
        return isinstance(value["method"], str) and isinstance(value.get("params") or {}, dict)
    return "result" in value or isinstance(value.get("error"), dict)


def is_request(message: Message) -> bool:
    """Return whether a message is a request, which expects a response."""
    return "method" in message and message.get("id") is not None


class LineReader:
    """Reads lines from a stream that arrives in pieces of any size."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[Line]:
        """Return the lines that this piece completes. Raise `PastLimit` if a line grows too large."""
        self._unfinished += data
        if len(self._unfinished) > limits.BODY:
            raise limits.too_large(_MESSAGE)
        if b"\n" not in data:
            return []
        *lines, rest = bytes(self._unfinished).split(b"\n")
        self._unfinished = bytearray(rest)
        return [Line(line + b"\n", decoded(line)) for line in lines]


class EventReader:
    """Reads JSON-RPC messages from a stream of server-sent events that arrives in pieces of any size."""

    def __init__(self) -> None:
        self._reader = sse.StreamReader()

    @property
    def is_resumable(self) -> bool:
        """Whether an event had an id, which the client can use to ask for the rest of the stream."""
        return self._reader.has_ids

    def feed(self, data: bytes) -> list[Message]:
        """Return the messages that this piece completes."""
        values = (decoded(event.data) for event in self._reader.feed(data) if event.name in (None, "message"))
        return [value for value in values if is_message(value)]
