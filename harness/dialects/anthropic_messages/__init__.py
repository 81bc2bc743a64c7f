"""Anthropic's Messages, from Anthropic, Vertex AI or a gateway."""

from harness.core.exchange import HttpReply, HttpRequest, header
from harness.core.usage import Reading
from harness.dialects.anthropic_messages import reading
from harness.dialects.base import Dialect
from harness.dialects.values import mapping


class AnthropicMessages(Dialect):
    name = "anthropic_messages"

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method != "POST":
            return False
        body = mapping(request.body)
        if path.endswith((":rawPredict", ":streamRawPredict")):
            return "anthropic_version" in body and "/count-tokens:" not in path
        if path.endswith("/v1/messages") and header(request.headers, "anthropic-version"):
            return True
        # Chat and mail services have this path too, but name no model.
        return path.endswith("/messages") and "model" in body and isinstance(body.get("messages"), list)

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        return reading.read(request, reply)
