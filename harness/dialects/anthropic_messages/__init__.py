"""Anthropic's Messages, from Anthropic or a gateway."""

from collections.abc import Mapping

from harness.core.conversation import Conversation
from harness.core.exchange import HttpReply, HttpRequest, Json, header
from harness.core.usage import Reading
from harness.dialects import sse
from harness.dialects.anthropic_messages import history, reading, writing
from harness.dialects.base import Dialect
from harness.dialects.editing import edit
from harness.dialects.replies import Failure, Turn
from harness.dialects.values import dump, mapping


class AnthropicMessages(Dialect):
    name = "anthropic_messages"

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method != "POST":
            return False
        body = mapping(request.body)
        if path.endswith("/v1/messages") and header(request.headers, "anthropic-version"):
            return True
        # Chat and mail services have this path too, but name no model.
        return path.endswith("/messages") and "model" in body and isinstance(body.get("messages"), list)

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        return reading.read(request, reply)

    def conversation(self, request: HttpRequest) -> Conversation:
        return history.conversation(request.body)

    def history_errors(self, request: HttpRequest) -> list[str]:
        return history.errors(request.body)

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        return edit(reply, lambda document: writing.rename_calls(document, ids))

    def stream_error(self) -> bytes:
        return sse.frame(dump(writing.error_body(529, None)), "error")

    def _body(self, turn: Turn) -> Json:
        return writing.body(turn)

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        return writing.frames(turn)

    def _error_body(self, what: Failure, message: str | None) -> Json:
        return writing.error_body(what, message)
