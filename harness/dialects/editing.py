"""Changes the JSON inside a reply, and keeps its framing and its chunks' times."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from harness.core.exchange import Chunk, HttpReply, Json
from harness.dialects import eventstream, sse
from harness.dialects.values import encode, parse


class Splice(NamedTuple):
    start: int
    end: int
    data: bytes


class _Document(NamedTuple):
    value: Json
    start: int
    end: int
    is_event: bool = False


def edit(reply: HttpReply, change: Callable[[Json], None]) -> HttpReply:
    """Lets `change` alter each JSON document in place: the whole body, or each event or line of it."""
    body = reply.body
    if eventstream.is_one(body):
        return as_events(reply, lambda events: edit(events, change))
    splices = []
    for value, start, end, is_event in _documents(body):
        try:
            before = encode(value)
            change(value)
            after = encode(value)
        except RecursionError:
            continue  # No client could read it either.
        if after != before:
            if is_event:
                after = sse.replace_data(body[start:end], after)
            splices.append(Splice(start, end, after))
    return splice(reply, splices)


def as_events(reply: HttpReply, change: Callable[[HttpReply], HttpReply]) -> HttpReply:
    """Shows a binary event stream to `change` as server-sent events, and frames what comes back afresh.

    Each message is one chunk, and `change` has to keep it so.
    """
    body = reply.body
    messages = eventstream.messages(body)
    texts = [sse.frame(message.data.decode(errors="replace")) for message in messages]
    changed = change(replace(reply, chunks=tuple(Chunk(0.0, text) for text in texts)))
    splices = [
        Splice(message.start, message.end, eventstream.with_data(body, message, _data_of(after.data)))
        for message, before, after in zip(messages, texts, changed.chunks, strict=True)
        if after.data != before
    ]
    # No client reads a frame that broke off, and `change` cannot look into it, so its words are not kept.
    if (words := body.find(b'{"', messages[-1].end if messages else 0)) >= 0:
        splices.append(Splice(words, len(body), b""))
    return splice(reply, splices)


def _data_of(frame: bytes) -> bytes:
    return "".join(event.data for event in sse.events(frame)).encode()


def unfinished_from(body: bytes) -> int:
    """Where the part of the body that follows its last whole document begins."""
    return max((document.end for document in _documents(body)), default=0)


def splice(reply: HttpReply, splices: list[Splice]) -> HttpReply:
    """Replaces ranges of the body, given in order. Each arrives with the chunk that completed the old one."""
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
