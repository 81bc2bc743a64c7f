"""Reads and writes the wire formats of model providers. Each format is called a dialect.

`recognise` picks the dialect for a request, and `base.Dialect` is the interface that all dialects implement.
Nothing in this package does any I/O.

- Providers: `openai_chat`, `openai_responses`, `openai_completions`, `anthropic_messages`, `gemini`,
  `bedrock`, `ollama`, `embeddings`, the cloud gateways in `hosts`, and the fallback in `unsupported`.
- Traces: `traced` reads the model calls of an imported trace, which have no wire format.
- Framing: `sse` for server-sent events, `eventstream` for AWS, and `jsonrpc` and `mcp` for MCP.
- Shared by the dialects: `values` for lenient JSON access, `parsing` to read replies, `histories` to read
  requests, `replies` to write replies, and `cuts` to truncate them.
- Applied to any dialect: `editing` changes a reply in place, `reasoning` removes hidden reasoning,
  `token_counts` raises a reply's usage, and `hosted_calls` finds the MCP tools that a provider called itself.
- Billing: `providers` tells who bills a request, `free_requests` recognises token counting and moderation,
  and `stream_usage` asks a stream for its usage, by editing the request with `wire`.
"""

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
from harness.dialects.traced import Traced
from harness.dialects.unsupported import Unsupported

__all__ = ["DIALECTS", "Dialect", "Unsupported", "recognise"]

# Order matters: a request belongs to the first dialect that claims it.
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
    Traced(),
    Unsupported(),  # This must be last, because it claims any model call.
)


def recognise(request: HttpRequest) -> Dialect | None:
    """Return the dialect of a model call, or None for any other request."""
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
