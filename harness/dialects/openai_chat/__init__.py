"""OpenAI's Chat Completions, and the many hosts that copy it."""

from collections.abc import Mapping

from harness.core.conversation import Conversation
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Reading
from harness.dialects import sse
from harness.dialects.base import Dialect
from harness.dialects.editing import edit
from harness.dialects.openai_chat import history, reading, writing
from harness.dialects.replies import Failure, Turn
from harness.dialects.values import dump, mapping, mappings


class OpenAIChat(Dialect):
    name = "openai_chat"

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method != "POST":
            return False
        # Databricks, SageMaker and Vertex AI's partner models have routes of their own.
        has_own_route = path.endswith(("/invocations", ":rawPredict", ":streamRawPredict"))
        if has_own_route and "/count-tokens:" not in path:
            body = mapping(request.body)
            return "anthropic_version" not in body and any(
                "role" in one for one in mappings(body.get("messages"))
            )
        return path.endswith(("/chat/completions", "/fim/completions"))

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        return reading.read(request, reply)

    def conversation(self, request: HttpRequest) -> Conversation:
        return history.conversation(request.body)

    def history_errors(self, request: HttpRequest) -> list[str]:
        return history.errors(request.body)

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        return edit(reply, lambda document: writing.rename_calls(document, ids))

    def stream_error(self) -> bytes:
        return sse.frame(dump(writing.error_body(500, None)))

    def _body(self, turn: Turn) -> Json:
        return writing.body(turn)

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        return writing.frames(turn)

    def _error_body(self, what: Failure, message: str | None) -> Json:
        return writing.error_body(what, message)
