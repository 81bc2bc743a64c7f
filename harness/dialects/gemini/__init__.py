"""Gemini's generateContent, from Google AI or Vertex AI."""

import re
from collections.abc import Mapping
from urllib.parse import unquote

from harness.core.conversation import Conversation
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Reading
from harness.dialects import sse
from harness.dialects.base import Dialect
from harness.dialects.editing import edit
from harness.dialects.gemini import history, reading, writing
from harness.dialects.replies import Failure, Turn, json_reply, retry_headers
from harness.dialects.values import dump, encode

_ASKS_FOR_EVENTS = re.compile(r"[?&]\$?alt=sse")


class Gemini(Dialect):
    name = "gemini"

    def claims(self, request: HttpRequest, path: str) -> bool:
        return request.method == "POST" and path.endswith((":generateContent", ":streamGenerateContent"))

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        return reading.read(request, reply)

    def conversation(self, request: HttpRequest) -> Conversation:
        return history.conversation(request.body)

    def history_errors(self, request: HttpRequest) -> list[str]:
        return history.errors(request.body)

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        return edit(reply, lambda document: writing.rename_calls(document, ids))

    def stream_error(self) -> bytes:
        return sse.frame(dump(writing.error_body(503, None)))

    def wants_stream(self, request: HttpRequest) -> bool:
        return ":streamGenerateContent" in unquote(request.url)

    def error(
        self, what: Failure, retry_after: float | None = None, *, message: str | None = None
    ) -> HttpReply:
        body = writing.error_body(what, message, retry_after)
        return json_reply(body["error"]["code"], body, retry_headers(retry_after))

    def _body(self, turn: Turn) -> Json:
        return writing.body(turn)

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        return [sse.frame(dump(piece)) for piece in writing.pieces(turn)]

    def _error_body(self, what: Failure, message: str | None) -> Json:
        return writing.error_body(what, message)


class GeminiList(Gemini):
    """Without `alt=sse`, a stream is one JSON list that arrives an item at a time."""

    stream_type = "application/json"

    def claims(self, request: HttpRequest, path: str) -> bool:
        is_list = self.wants_stream(request) and not _ASKS_FOR_EVENTS.search(unquote(request.url))
        return is_list and super().claims(request, path)

    def stream_error(self) -> bytes:
        return b",\r\n" + encode(writing.error_body(503, None)) + b"]"

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        first, *rest = map(encode, writing.pieces(turn))
        written = [b"[" + first, *(b",\r\n" + piece for piece in rest)]
        return written if turn.finish is None else [*written, b"]"]
