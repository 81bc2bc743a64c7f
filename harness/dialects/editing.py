"""Edits the JSON inside a reply while keeping the reply's framing and the timing of its chunks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from harness.core.exchange import Chunk, HttpReply, Json
from harness.dialects import eventstream, sse
from harness.dialects.values import encode, parse


class Splice(NamedTuple):
    """A byte range of a body, and the data that replaces it."""

    start: int
    end: int
    data: bytes


class _Document(NamedTuple):
    value: Json
    start: int
    end: int
    is_event: bool = False


def edit(reply: HttpReply, change: Callable[[Json], None]) -> HttpReply:
    """Return the reply after `change` has modified each JSON document in place.

    A document is the whole body, or one event or line of a stream.
    """
    body = reply.body
    if eventstream.is_stream(body):
        return edit_as_sse(reply, lambda events: edit(events, change))
    splices = []
    for value, start, end, is_event in _documents(body):
        try:
            before = encode(value)
            change(value)
            after = encode(value)
        except RecursionError:
            continue  # It is nested too deeply for any client to read.
        if after != before:
            if is_event:
                after = sse.replace_data(body[start:end], after)
            splices.append(Splice(start, end, after))
    return splice(reply, splices)


def edit_as_sse(reply: HttpReply, change: Callable[[HttpReply], HttpReply]) -> HttpReply:
    """Apply `change` to an AWS event stream as if it were server-sent events, and rebuild the frames.

    `change` receives one chunk for each message, and must return the same number of chunks.
    """
    body = reply.body
    messages = eventstream.messages(body)
    texts = [sse.frame(message.data.decode(errors="replace")) for message in messages]
    changed = change(replace(reply, chunks=tuple(Chunk(0.0, text) for text in texts)))
    splices = [
        Splice(message.start, message.end, eventstream.with_data(body, message, _event_data(after.data)))
        for message, before, after in zip(messages, texts, changed.chunks, strict=True)
        if after.data != before
    ]
    # An incomplete last frame is ignored by clients and hidden from `change`, so drop its payload.
    if (payload_start := body.find(b'{"', messages[-1].end if messages else 0)) >= 0:
        splices.append(Splice(payload_start, len(body), b""))
    return splice(reply, splices)


def _event_data(frame: bytes) -> bytes:
    return "".join(event.data for event in sse.events(frame)).encode()


def unfinished_start(body: bytes) -> int:
    """Return the offset just past the last complete JSON document in the body."""
    return max((document.end for document in _documents(body)), default=0)


def splice(reply: HttpReply, splices: list[Splice]) -> HttpReply:
    """Apply splices, which must be in order. New data goes in the chunk in which the old range ended."""
    if not splices:
        return reply
    body = reply.body
    chunks = []
    copied = end = done = 0
    for chunk in reply.chunks:
        end += len(chunk.data)
        pieces = []
        while done < len(splices) and splices[done].end <= end:
            pieces += [body[copied : splices[done].start], splices[done].data]
            copied = splices[done].end
            done += 1
        stop = min(end, splices[done].start) if done < len(splices) else end
        pieces.append(body[copied:stop])
        copied = stop
        if data := b"".join(pieces):
            chunks.append(Chunk(chunk.at, data))
    return replace(reply, chunks=tuple(chunks))


def _documents(body: bytes) -> Iterator[_Document]:
    if (whole := parse(body)) is not None:
        yield _Document(whole, 0, len(body))
    elif body.startswith(b"{"):
        start = 0
        for line in body.splitlines(keepends=True):
            if line.startswith(b"{") and (value := parse(line)) is not None:
                yield _Document(value, start, start + len(line.rstrip()))
            start += len(line)
    else:
        for event in sse.events(body):
            yield _Document(parse(event.data), event.start, event.end, is_event=True)
