"""JSON-RPC messages, in the three framings that MCP uses: lines, server-sent events and a whole body."""

import json
from typing import NamedTuple, TypeAlias

from harness.core import limits
from harness.core.exchange import Json
from harness.dialects import sse

Message: TypeAlias = dict[str, Json]
_MESSAGE = "a message"


class Line(NamedTuple):
    raw: bytes
    """As it came, line end and all."""
    value: Json
    """None if it is not JSON."""


def decoded(data: bytes | str) -> Json:
    """None if it is not JSON. Raises `PastLimit` for what may be a message, but cannot be taken as one."""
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
    if not isinstance(value, dict) or value.get("jsonrpc") != "2.0":
        return False
    if "method" in value:
        return isinstance(value["method"], str) and isinstance(value.get("params") or {}, dict)
    return "result" in value or isinstance(value.get("error"), dict)


def is_request(message: Message) -> bool:
    return "method" in message and message.get("id") is not None


class LineReader:
    """Takes a stream in pieces of any size."""

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[Line]:
        self._unfinished += data
        if len(self._unfinished) > limits.BODY:
            raise limits.too_large(_MESSAGE)
        if b"\n" not in data:
            return []
        *lines, rest = bytes(self._unfinished).split(b"\n")
        self._unfinished = bytearray(rest)
        return [Line(line + b"\n", decoded(line)) for line in lines]


class EventReader:
    """Takes a stream of server-sent events in pieces of any size, and gives the messages among them."""

    def __init__(self) -> None:
        self.is_resumable = False
        """Whether an event had an id, with which the client can ask for the rest."""
        self._unfinished = bytearray()
        self._after_return = False

    def feed(self, data: bytes) -> list[Message]:
        if not data:
            return []
        # A CRLF may be split, and its second half must not count as a blank line.
        text = data.removeprefix(b"\n") if self._after_return else data
        self._after_return = data.endswith(b"\r")
        looked_at = max(len(self._unfinished) - 1, 0)
        self._unfinished += text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if len(self._unfinished) > limits.BODY:
            raise limits.too_large(_MESSAGE)
        end = self._unfinished.rfind(b"\n\n", looked_at)
        if end < 0:
            return []
        frames = bytes(self._unfinished[: end + 2])
        del self._unfinished[: end + 2]
        self.is_resumable |= b"\nid:" in b"\n" + frames
        values = (decoded(event.data) for event in sse.events(frames) if event.name in (None, "message"))
        return [value for value in values if is_message(value)]
