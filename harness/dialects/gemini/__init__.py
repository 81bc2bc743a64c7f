"""The dialects for Gemini's generateContent API, served by Google AI or Vertex AI.

`history` reads requests, `reading` reads replies, and `writing` writes replies and errors.
"""

from urllib.parse import unquote

from harness.core.exchange import HttpReply, HttpRequest
from harness.core.lazy import lazy_regex
from harness.dialects import sse
from harness.dialects.base import Dialect
from harness.dialects.gemini import history, reading, writing
from harness.dialects.providers import vertex_location
from harness.dialects.replies import Failure, Turn, json_reply
from harness.dialects.values import dump, encode

_ASKS_FOR_EVENTS = lazy_regex(r"[?&]\$?alt=sse")


class Gemini(Dialect):
    """Gemini's generateContent, either plain or streamed as server-sent events."""

    name = "gemini"
    read = staticmethod(reading.read)
    conversation = staticmethod(history.conversation)
    history_errors = staticmethod(history.errors)
    _rename_calls = staticmethod(writing.rename_calls)
    _body = staticmethod(writing.body)
    _error_body = staticmethod(writing.error_body)

    def claims(self, request: HttpRequest, path: str) -> bool:
        return request.method == "POST" and path.endswith((":generateContent", ":streamGenerateContent"))

    def stream_error(self) -> bytes:
        return sse.frame(dump(writing.error_body(503)))

    def wants_stream(self, request: HttpRequest) -> bool:
        return ":streamGenerateContent" in unquote(request.url)

    def error(
        self, failure: Failure, retry_after: float | None = None, request: HttpRequest | None = None
    ) -> HttpReply:
        # Vertex AI takes a token, and answers a bad one with 401. The Gemini API takes a key.
        if failure == 401 and not (request and vertex_location(request.url)):
            return json_reply(400, writing.bad_key_body())
        body = writing.error_body(failure, retry_after)  # Google asks for a wait only in the body.
        return json_reply(body["error"]["code"], body)

    def _frames(self, turn: Turn) -> list[bytes]:
        return [sse.frame(dump(piece)) for piece in writing.pieces(turn)]


class GeminiList(Gemini):
    """A Gemini stream without `alt=sse`, which is one JSON list that arrives an item at a time."""

    stream_type = "application/json"

    def claims(self, request: HttpRequest, path: str) -> bool:
        is_list = self.wants_stream(request) and not _ASKS_FOR_EVENTS.search(unquote(request.url))
        return is_list and super().claims(request, path)

    def stream_error(self) -> bytes:
        return b",\r\n" + encode(writing.error_body(503)) + b"]"

    def _frames(self, turn: Turn) -> list[bytes]:
        first, *rest = map(encode, writing.pieces(turn))
        frames = [b"[" + first, *(b",\r\n" + piece for piece in rest)]
        if turn.finish is not None:
            frames.append(b"]")
        return frames
