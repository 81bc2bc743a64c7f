"""Reads and writes server-sent events (SSE), the format of most streamed replies.

A stream is a series of frames. A frame is a few `field: value` lines and a closing blank line. It is an
event if it has a `data` field. Lines end with LF, CRLF or CR, and a line that starts with ":" is a comment.

No other module knows this syntax. `_parse_lines` is the one parser, and the readers here are built on it.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator

from harness.core import limits
from harness.core.lazy import dataclass, lazy_regex

CONTENT_TYPE = "text/event-stream"
DONE = "[DONE]"
"""The data of the last event in an OpenAI-style stream."""

_MAY_BE_STREAM = lazy_regex(r"\ufeff?\s*+(?:data|event|id|retry|):")
_FIELD_AFTER_COMMENTS = lazy_regex(rb"\s*(?::[^\n]*\s+)*(?:data|event|id|retry):")
_NAME_OR_DONE = lazy_regex(r"event: ?[\w.]*|data: ?\[DONE\]")


@dataclass(slots=True)
class Event:
    """An event, and the position of its frame in the body."""

    name: str | None
    data: str
    start: int
    """The byte offset at which the frame begins."""
    end: int
    """The byte offset just past the blank line that closes the frame."""


def _parse_lines(body: bytes, start: int = 0) -> Iterator[tuple[bytes | None, bytes, int, int]]:
    """Yield each line's field, its value, its start offset, and the offset just past its line ending.

    The field is None for a blank line, and empty for a comment.
    """
    # Unlike str.splitlines, bytes.splitlines breaks only at LF, CRLF and CR, as the format requires.
    for line in body[start:].splitlines(keepends=True):
        end = start + len(line)
        if content := line.rstrip(b"\r\n"):
            field, _, value = content.partition(b":")
            yield field, value.removeprefix(b" "), start, end
        else:
            yield None, b"", start, end
        start = end


def _skip_bom(body: bytes) -> int:
    return len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0


# Reading


def events(body: bytes) -> list[Event]:
    """Return the events that a client would receive. Frames that are unclosed or have no data are skipped."""
    found = []
    name: str | None = None
    values: list[bytes] = []
    start = _skip_bom(body)
    for field, value, _, end in _parse_lines(body, start):
        if field is None:
            if values:
                found.append(Event(name, b"\n".join(values).decode("utf-8", "replace"), start, end))
            name, values, start = None, [], end
        elif field == b"data":
            values.append(value)
        elif field == b"event":
            name = value.decode("utf-8", "replace") or None
    return found


def data(body: bytes) -> list[str]:
    """Return the data of each event."""
    # Most streams have exactly one data line in each frame, and those can be split without parsing.
    if body.startswith(b"data: ") and body.endswith(b"\n\n") and b"\r" not in body:
        found = body[6:-2].decode(errors="replace").split("\n\ndata: ")
        if body.count(b"\n") == 2 * len(found):
            return found
    return [event.data for event in events(body)]


def unclosed_data(rest: bytes) -> bytes:
    """Return the payload of the bytes after the last event: an unclosed data line, or bare text."""
    return rest.strip().removeprefix(b"data:")


def split_frames(body: bytes) -> list[bytes]:
    """Split a body after each frame, keeping every byte. The last piece may be an unclosed frame."""
    frames = []
    frame_start = 0
    for field, _, start, end in _parse_lines(body):
        if field is None and start > frame_start:
            frames.append(body[frame_start:end])
            frame_start = end
    if frame_start < len(body):
        frames.append(body[frame_start:])
    return frames


class StreamReader:
    """Reads events from a stream that arrives in pieces of any size."""

    def __init__(self) -> None:
        self.has_ids = False
        """Whether any complete frame so far has had an `id` field."""
        self._buffer = bytearray()
        self._ended_with_cr = False

    def feed(self, piece: bytes) -> list[Event]:
        """Return the events that this piece completes. Raise `PastLimit` if a frame grows too large."""
        if not piece:
            return []
        # A CRLF may be split between two pieces, and its LF must not count as a blank line.
        text = piece.removeprefix(b"\n") if self._ended_with_cr else piece
        self._ended_with_cr = piece.endswith(b"\r")
        searched = max(len(self._buffer) - 1, 0)
        self._buffer += text.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        if len(self._buffer) > limits.BODY:
            raise limits.too_large("a message")
        end = self._buffer.rfind(b"\n\n", searched)
        if end < 0:
            return []
        frames = bytes(self._buffer[: end + 2])
        del self._buffer[: end + 2]
        if not self.has_ids and b"id:" in frames:
            self.has_ids = any(field == b"id" for field, _, _, _ in _parse_lines(frames))
        return events(frames)


# Reading for redaction, which must also see the text that a client would discard


def text_lines(text: str) -> Iterator[tuple[bool, int, int, int]]:
    """Yield each line of a decoded body as `(is_data, line_start, content_start, content_end)`.

    The content is the value of a data line, or the whole of any other line. Lines of unclosed frames are
    included, and a byte order mark is skipped at the start of any line.
    """
    narrow = text.encode("ascii", "replace")  # One byte for each character, so the offsets are the same.
    for _, value, line_start, line_end in _parse_lines(narrow):
        start, end = line_start, line_end
        while end > start and text[end - 1] in "\r\n":
            end -= 1
        if text.startswith("\ufeff", start):
            start += 1
        if text.startswith("data:", start):
            yield True, line_start, end - len(value), end
        else:
            yield False, line_start, start, end


def json_data(text: str) -> list[str] | None:
    """Return the value of each data line, or None unless the stream has the most common form.

    In that form, lines end with LF, and each is blank, an event name, the end marker, or the data of a
    JSON object. The caller can then be sure that the values are all that the stream contains.
    """
    if "\r" in text:
        return None
    values = []
    for field, value, start, end in _parse_lines(text.encode("ascii", "replace")):
        if field is None:
            continue
        if text.startswith("data: {", start):
            values.append(text[start + 6 : start + 6 + len(value)])
        elif not _NAME_OR_DONE.fullmatch(text[start:end].removesuffix("\n")):
            return None
    return values


# Recognising a stream by its bytes, since Content-Type is often wrong or missing


def starts_with_event(body: bytes) -> bool:
    """Return whether the very first bytes are a `data` or `event` field. This is the cheapest test."""
    return body.startswith((b"data:", b"event:"))


def is_stream(body: bytes) -> bool:
    """Return whether the body starts with an SSE field, after any white space and comments."""
    return _FIELD_AFTER_COMMENTS.match(body) is not None


def may_be_stream(text: str) -> bool:
    """Return whether the text starts with an SSE field or a comment. This is the most lenient test."""
    return _MAY_BE_STREAM.match(text) is not None


def ends_with_done(body: bytes) -> bool:
    """Return whether the body ends with the end marker, with or without a closing blank line."""
    return body.rstrip().endswith((b"data: [DONE]", b"data:[DONE]"))


# Writing


def frame(data: str, name: str | None = None) -> bytes:
    """Return the frame for one event, including its closing blank line."""
    lines = [] if name is None else [f"event: {name}\n"]
    lines += [f"data: {line}\n" for line in re.split(r"\r\n|\r|\n", data)]
    # A lone surrogate has no UTF-8 form, so it is written as a JSON escape.
    return ("".join(lines) + "\n").encode(errors="backslashreplace")


def replace_data(frame: bytes, data: bytes) -> bytes:
    """Return the frame with its data replaced by one line. Other fields and line endings are kept."""
    lines = []
    is_replaced = False
    for field, _, start, end in _parse_lines(frame):
        line = frame[start:end]
        if field != b"data":
            lines.append(line)
        elif not is_replaced:
            ending = line[len(line.rstrip(b"\r\n")) :]
            lines.append(b"data: " + data + ending)
            is_replaced = True
    return b"".join(lines)


def end_after_first_data(body: bytes, change: Callable[[bytes], bytes]) -> bytes:
    """Return the stream up to its first data line, with `change` applied to that line and the frame closed.

    If the stream has no data line, one is added, made from an empty value.
    """
    for field, value, start, _ in _parse_lines(body, _skip_bom(body)):
        if field == b"data":
            return body[:start] + b"data: " + change(value) + b"\n\n"
    return body + b"data: " + change(b"") + b"\n\n"
