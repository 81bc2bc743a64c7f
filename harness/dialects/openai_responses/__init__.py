"""The dialect for OpenAI's Responses API.

`history` reads requests, `reading` reads replies, and `writing` writes replies.
"""

import re

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.lazy import lazy_regex
from harness.core.usage import Usage
from harness.dialects.base import Dialect
from harness.dialects.openai_chat.writing import error_body
from harness.dialects.openai_responses import history, reading, writing
from harness.dialects.parsing import is_model_request
from harness.dialects.replies import Failure, Turn, stream_reply

_STREAM_IN_QUERY = lazy_regex(r"[?&]stream=true(&|$)", re.IGNORECASE)


class OpenAIResponses(Dialect):
    """OpenAI Responses, including the requests that fetch or cancel a stored response."""

    name = "openai_responses"
    read = staticmethod(reading.read)
    conversation = staticmethod(history.conversation)
    history_errors = staticmethod(history.errors)
    _rename_calls = staticmethod(writing.rename_calls)
    _body = staticmethod(writing.body)
    _frames = staticmethod(writing.frames)
    stream_error = staticmethod(writing.stream_error)

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method == "GET":
            return re.search(r"/responses/resp_[^/]+$", path) is not None
        if request.method != "POST":
            return False
        if re.search(r"/responses/resp_[^/]+/cancel$", path):
            return True
        fields = ["model", "previous_response_id"]
        if path.endswith("/v1/responses"):
            fields.append("prompt")
        return path.endswith(("/responses", "/responses/compact")) and is_model_request(
            request, path, *fields
        )

    def wants_stream(self, request: HttpRequest) -> bool:
        return super().wants_stream(request) or _STREAM_IN_QUERY.search(request.url) is not None

    def error(
        self, failure: Failure, retry_after: float | None = None, request: HttpRequest | None = None
    ) -> HttpReply:
        if failure == "context_overflow" and request and self.wants_stream(request):
            # The stream has begun by the time that the provider counts the tokens.
            turn = Turn.for_request(request, "", (), None, Usage())
            frames = writing.failed_frames(turn, self._error_body(failure)["error"])
            return stream_reply(frames, self.stream_type)
        return super().error(failure, retry_after)

    def _error_body(self, failure: Failure) -> Json:
        if failure != "context_overflow":
            return error_body(failure)
        text = "Your input exceeds the context window of this model. Please adjust your input and try again."
        return {"error": error_body(failure)["error"] | {"message": text, "param": "input"}}
