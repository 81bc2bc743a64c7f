"""OpenAI's Responses, with the calls that fetch or cancel a stored response."""

import re
from collections.abc import Mapping

from harness.core.conversation import Conversation
from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Reading
from harness.dialects.base import Dialect
from harness.dialects.editing import edit
from harness.dialects.openai_chat.writing import error_body
from harness.dialects.openai_responses import history, reading, writing
from harness.dialects.replies import Failure, Turn
from harness.dialects.reports import asks_with

_STREAM_IN_QUERY = re.compile(r"[?&]stream=true(&|$)", re.IGNORECASE)


class OpenAIResponses(Dialect):
    name = "openai_responses"

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method == "GET":
            return re.search(r"/responses/resp_[^/]+$", path) is not None
        if request.method != "POST":
            return False
        if re.search(r"/responses/resp_[^/]+/cancel$", path):
            return True
        fields = ["model", "previous_response_id", *["prompt"] * path.endswith("/v1/responses")]
        return path.endswith(("/responses", "/responses/compact")) and asks_with(request, path, *fields)

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        return reading.read(request, reply)

    def conversation(self, request: HttpRequest) -> Conversation:
        return history.conversation(request.body)

    def history_errors(self, request: HttpRequest) -> list[str]:
        return history.errors(request.body)

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        return edit(reply, lambda document: writing.rename_calls(document, ids))

    def stream_error(self) -> bytes:
        return writing.stream_error()

    def wants_stream(self, request: HttpRequest) -> bool:
        return super().wants_stream(request) or _STREAM_IN_QUERY.search(request.url) is not None

    def _body(self, turn: Turn) -> Json:
        return writing.body(turn)

    def _frames(self, request: HttpRequest, turn: Turn) -> list[bytes]:
        return writing.frames(turn)

    def _error_body(self, what: Failure, message: str | None) -> Json:
        if what != "context_overflow":
            return error_body(what, message)
        words = "Your input exceeds the context window of this model. Please adjust your input and try again."
        return {
            "error": error_body(what, words if message is None else message)["error"] | {"param": "input"}
        }
