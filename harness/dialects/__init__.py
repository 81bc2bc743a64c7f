"""One module for each provider's wire format."""

from urllib.parse import unquote, urlsplit

from harness.core.exchange import HttpRequest
from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.base import Dialect
from harness.dialects.openai_chat import OpenAIChat
from harness.dialects.unread import Unread

__all__ = ["DIALECTS", "Dialect", "Unread", "recognise"]

DIALECTS: tuple[Dialect, ...] = (
    OpenAIChat(),
    AnthropicMessages(),
    Unread(),  # Last, since it claims any model call.
)


def recognise(request: HttpRequest) -> Dialect | None:
    """The dialect of a model call, or None for any other request."""
    try:
        path = unquote(urlsplit(request.url).path).rstrip("/")
    except ValueError:
        path = ""
    return next((dialect for dialect in DIALECTS if dialect.claims(request, path)), None)
