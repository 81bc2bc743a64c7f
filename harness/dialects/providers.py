"""Tells which provider a request goes to, and whether a request that no dialect reads may be billed."""

from functools import lru_cache
from urllib.parse import unquote, urlsplit

from harness.core.exchange import HttpRequest, header
from harness.core.lazy import lazy_regex
from harness.dialects.parsing import bedrock_model

OLLAMA = "ollama"

_OLLAMA_ROUTE = lazy_regex(r":11434/|/api/(chat|generate|embed|embeddings)/?(\?|$)")
_VERTEX_LOCATION = lazy_regex(r"/locations/([^/]+)/(?:publishers|endpoints)/")
_VERTEX_HOST = lazy_regex(r"(?:([a-z0-9-]+)-)?aiplatform\.(?:([a-z]+)\.rep\.)?googleapis\.com")
_HOSTS = lazy_regex(
    r"(.+\.)?(api\.openai\.com|(openai|services\.ai|inference\.ai)\.azure\.com|api\.anthropic\.com"
    r"|(generativelanguage|claude|([a-z0-9-]+-)?aiplatform(\.[a-z]+\.rep)?)\.googleapis\.com"
    r"|bedrock(-[a-z-]+)?\.[a-z0-9-]+\.(amazonaws\.com|api\.aws)|(api|codestral)\.mistral\.ai"
    r"|api\.cohere\.(com|ai)|api\.(groq|deepseek|replicate|voyageai|deepgram|assemblyai)\.com|openrouter\.ai"
    r"|api\.(x|z|fireworks|perplexity|cerebras|sambanova|moonshot|novita|jina|stability|meta)\.ai"
    r"|api\.together\.(xyz|ai)|api\.(elevenlabs|minimax)\.io|api\.deepinfra\.com|fal\.run|open\.bigmodel\.cn"
    r"|(router|api-inference)\.huggingface\.co|dashscope(-intl)?\.aliyuncs\.com|integrate\.api\.nvidia\.com)"
)
# A provider's own SDK shows where a request is going, whatever gateway is on the way.
_SDKS = lazy_regex(
    r"(Async)?(Azure)?OpenAI/|(Async)?Anthropic\w*/|(Async)?Groq/|google-genai-sdk/|mistral-client-"
)
_BEDROCK_ROUTES = lazy_regex(
    r"/(knowledgebases/[^/]+/retrieve|guardrail/.+/version/[^/]+/apply|guardrail-checks/invoke)$"
)
# These routes store or configure something, or only count, and start no work that is billed.
_FREE_ROUTES = lazy_regex(
    r"[/:](count[-_]?[tT]okens(:rawPredict)?|computeTokens|input_tokens|(de)?tokenize|moderations"
    r"|cancel|archive|pause|token)$"
    r"|/(organizations?|uploads?|vaults|skills|webhook_endpoints|memory_stores|api_keys)(/|$)"
    r"|(/v1\w*|/openai)/(files|assistants|agents|environments|conversations|threads|vector_stores)"
    r"(/(?!sessions|automations|completions|runs)[^/]+(/(items|messages|files|file_batches)(/[^/]+)?)?)?$"
)


@lru_cache(maxsize=64)
def billing_site(url: str) -> str:
    """Return a name for whoever bills a call to this URL. It stays the same when only a port changes."""
    host = _host(url)
    if is_ollama(url):
        return OLLAMA
    if place := vertex_location(url) or bedrock_model(url):
        return f"{host}/{place}"
    return host


def is_ollama(url: str) -> bool:
    """Return whether a model call goes to Ollama, to judge by its route or its port."""
    return _OLLAMA_ROUTE.search(url) is not None


def vertex_location(url: str) -> str | None:
    """Return the location of a call to Vertex AI, such as "global", or None for any other call."""
    if match := _VERTEX_LOCATION.search(url):
        return match[1]
    if match := _VERTEX_HOST.fullmatch(_host(url)):
        return match[1] or match[2] or "global"
    return "global" if "/publishers/google/models/" in url else None


def is_provider(request: HttpRequest) -> bool:
    """Return whether a request goes to a model provider, to judge by its host or by the SDK that sent it."""
    return (
        _HOSTS.fullmatch(_host(request.url)) is not None
        or _BEDROCK_ROUTES.search(request.url) is not None
        or header(request.headers, "anthropic-version") is not None
        or _SDKS.match(header(request.headers, "user-agent") or "") is not None
    )


def may_be_billed(request: HttpRequest) -> bool:
    """Return whether a request that is no known model call is a POST for which a provider may charge."""
    if request.method != "POST" or not is_provider(request):
        return False
    return _FREE_ROUTES.search(unquote(request.url.partition("?")[0]).rstrip("/")) is None


@lru_cache(maxsize=64)
def _host(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""
