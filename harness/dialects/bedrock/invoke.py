"""Invoke, for models that speak another dialect inside Bedrock's framing."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from harness.core.conversation import Conversation
from harness.core.exchange import Chunk, HttpReply, HttpRequest, Json
from harness.core.usage import Reading
from harness.dialects import eventstream, sse
from harness.dialects.base import Dialect
from harness.dialects.bedrock.service import Service, chunks, documents, metered
from harness.dialects.replies import Turn
from harness.dialects.values import as_text, mapping, mappings, parse


class Invoke(Service):
    def __init__(self, inner: Dialect, speaks_it: Callable[[dict[str, Json]], bool]) -> None:
        self._inner = inner
        self._speaks_it = speaks_it

    def claims(self, request: HttpRequest, path: str) -> bool:
        return super().claims(request, path) and self._speaks_it(mapping(request.body))

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        unwrapped = reply
        if reply is not None and eventstream.is_one(reply.body):
            events = b"".join(sse.frame(as_text(document)) for document in documents(reply))
            unwrapped = replace(reply, chunks=(Chunk(0.0, events),))
        return metered(request, reply, self._inner.read(request, unwrapped))

    def conversation(self, request: HttpRequest) -> Conversation:
        return self._inner.conversation(request)

    def history_errors(self, request: HttpRequest) -> list[str]:
        return self._inner.history_errors(request)

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        return self._inner.with_call_ids(reply, ids)

    def _body(self, turn: Turn) -> Json:
        return self._inner._body(turn)

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        events = sse.events(b"".join(self._inner._frames(request, turn)))
        return chunks([parse(event.data) for event in events if event.data != "[DONE]"], turn)


def is_anthropic(body: dict[str, Json]) -> bool:
    return "anthropic_version" in body and "messages" in body


def is_chat(body: dict[str, Json]) -> bool:
    return bool(mappings(body.get("messages")))
