"""OpenAI's Chat Completions, and the many hosts that copy it."""

from harness.core.exchange import HttpReply, HttpRequest
from harness.core.usage import Reading
from harness.dialects.base import Dialect
from harness.dialects.openai_chat import reading


class OpenAIChat(Dialect):
    name = "openai_chat"

    def claims(self, request: HttpRequest, path: str) -> bool:
        return request.method == "POST" and path.endswith("/chat/completions")

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        return reading.read(request, reply)
