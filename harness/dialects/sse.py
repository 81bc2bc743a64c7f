"""Server-sent events: the framing of most streamed replies."""

import re
from codecs import BOM_UTF8
from typing import NamedTuple


class Event(NamedTuple):
    name: str | None
    data: str
    start: int
    """Where its frame begins in the body, in bytes."""
    end: int
    """Just past the blank line that closes its frame."""


def events(body: bytes) -> list[Event]:
    """The events that a client would get. A frame with no data, or with no closing blank line, is none."""
    found: list[Event] = []
    name: str | None = None
    data: list[bytes] = []
    start = offset = len(BOM_UTF8) if body.startswith(BOM_UTF8) else 0
    # Unlike str.splitlines, this breaks at LF, CRLF and CR only, as the format does.
    for raw in body[start:].splitlines(keepends=True):
        offset += len(raw)
        line = raw.rstrip(b"\r\n")
        if not line:
            if data:
                found.append(Event(name, b"\n".join(data).decode(errors="replace"), start, offset))
            name, data, start = None, [], offset
            continue
        field, _, value = line.partition(b":")
        if field == b"data":
            data.append(value.removeprefix(b" "))
        elif field == b"event":
            name = value.removeprefix(b" ").decode(errors="replace") or None
    return found


def data(body: bytes) -> list[str]:
    """Each event's data. Most streams are nothing but frames of one data line, which are quick to split."""
    if body.startswith(b"data: ") and body.endswith(b"\n\n") and b"\r" not in body:
        found = body[6:-2].decode(errors="replace").split("\n\ndata: ")
        if body.count(b"\n") == 2 * len(found):
            return found
    return [event.data for event in events(body)]


def frame(data: str, name: str | None = None) -> bytes:
    """One whole event, closing blank line included."""
    lines = [] if name is None else [f"event: {name}\n"]
    lines += [f"data: {line}\n" for line in re.split(r"\r\n|\r|\n", data)]
    # Half of a surrogate pair has no UTF-8 form; this writes it as JSON would.
    return ("".join(lines) + "\n").encode(errors="backslashreplace")
