"""The dialect for Anthropic's Messages API.

`history` reads requests, `reading` reads replies, and `writing` writes replies and errors.
"""

from harness.core.exchange import HttpRequest, header
from harness.dialects import sse
from harness.dialects.anthropic_messages import history, reading, writing
from harness.dialects.base import Dialect
from harness.dialects.values import dump, mapping


class AnthropicMessages(Dialect):
    """Anthropic Messages, served by Anthropic or by a gateway."""

    name = "anthropic_messages"
    read = staticmethod(reading.read)
    conversation = staticmethod(history.conversation)
    history_errors = staticmethod(history.errors)
    _rename_calls = staticmethod(writing.rename_calls)
    _body = staticmethod(writing.body)
    _frames = staticmethod(writing.frames)
    _error_body = staticmethod(writing.error_body)

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method != "POST":
            return False
        body = mapping(request.body)
        if path.endswith("/v1/messages") and header(request.headers, "anthropic-version"):
            return True
        # Chat and mail services have this path too, but name no model.
        return path.endswith("/messages") and "model" in body and isinstance(body.get("messages"), list)

    def stream_error(self) -> bytes:
        return sse.frame(dump(writing.error_body(529)), "error")
