"""One module for each provider's wire format."""

from functools import lru_cache
from urllib.parse import unquote, urlsplit

from harness.core.exchange import HttpRequest
from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.base import Dialect
from harness.dialects.bedrock import BEDROCK
from harness.dialects.embeddings import Embeddings
from harness.dialects.gemini import Gemini, GeminiList
from harness.dialects.hosts import AnthropicOnVertex, AzureChat, AzureCompletions, AzureResponses
from harness.dialects.ollama import OllamaChat, OllamaGenerate
from harness.dialects.openai_chat import OpenAIChat
from harness.dialects.openai_completions import OpenAICompletions
from harness.dialects.openai_responses import OpenAIResponses
from harness.dialects.unread import Unread

__all__ = ["DIALECTS", "Dialect", "Unread", "recognise"]

# The first to claim a request has it.
DIALECTS: tuple[Dialect, ...] = (
    AzureChat(),
    OpenAIChat(),
    AnthropicMessages(),
    AnthropicOnVertex(),
    AzureResponses(),
    OpenAIResponses(),
    AzureCompletions(),
    OpenAICompletions(),
    GeminiList(),
    Gemini(),
    *BEDROCK,
    OllamaChat(),
    OllamaGenerate(),
    Embeddings(r"/openai/deployments/[^/]+/embeddings$", "input", AzureChat()),
    Embeddings(r"/embeddings$", "input", OpenAIChat()),
    Embeddings(r":(embedContent|batchEmbedContents)$", None, Gemini()),
    Embeddings(r"/models/[^/]*embedding[^/]*:predict$", None, Gemini()),
    Embeddings(r"/api/embed(dings)?$", "model", OllamaChat()),
    Unread(),  # Last, since it claims any model call.
)


def recognise(request: HttpRequest) -> Dialect | None:
    """The dialect of a model call, or None for any other request."""
    path = _path(request.url)
    for dialect in DIALECTS:
        if dialect.claims(request, path):
            return dialect
    return None


@lru_cache(maxsize=64)
def _path(url: str) -> str:
    try:
        return unquote(urlsplit(url).path).rstrip("/")
    except ValueError:
        return ""
