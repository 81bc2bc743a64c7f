"""The dialect for OpenAI's Chat Completions API.

`history` reads requests, `reading` reads replies, and `writing` writes replies and errors.
"""

from harness.core.exchange import HttpRequest
from harness.dialects.base import Dialect
from harness.dialects.openai_chat import history, reading, writing
from harness.dialects.values import mapping, mappings


class OpenAIChat(Dialect):
    """OpenAI Chat Completions, served by OpenAI or by any of the many compatible hosts."""

    name = "openai_chat"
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
        # Databricks, SageMaker and Vertex AI's partner models have routes of their own.
        has_own_route = path.endswith(("/invocations", ":rawPredict", ":streamRawPredict"))
        if has_own_route and "/count-tokens:" not in path:
            body = mapping(request.body)
            return "anthropic_version" not in body and any(
                "role" in message for message in mappings(body.get("messages"))
            )
        return path.endswith(("/chat/completions", "/fim/completions"))
