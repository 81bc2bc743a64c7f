"""Raises the token counts that a reply reports, in any dialect, and leaves the rest of the reply as it is."""

from dataclasses import replace

from harness.core.exchange import HttpReply, Json
from harness.dialects.editing import edit

# The fields that may lead to the counts. Content is never searched, since a tool call may have any fields.
_CONTAINERS = (
    "usage",
    "usageMetadata",
    "message",
    "response",
    "metadata",
    "results",
    "x_groq",
    "amazon-bedrock-invocationMetrics",
)
_COUNTS = (
    *("prompt_tokens", "completion_tokens", "input_tokens", "output_tokens"),  # OpenAI, Anthropic
    *("promptTokenCount", "candidatesTokenCount"),  # Gemini
    *("inputTokens", "outputTokens", "inputTokenCount", "outputTokenCount"),  # Bedrock
    *("inputTextTokenCount", "tokenCount", "prompt_token_count", "generation_token_count"),  # Its own models
    *("prompt_eval_count", "eval_count"),  # Ollama
)
_TOTALS = ("total_tokens", "totalTokenCount", "totalTokens")
_HEADERS = ("x-amzn-bedrock-input-token-count", "x-amzn-bedrock-output-token-count")


def with_more_tokens(reply: HttpReply, extra: int) -> HttpReply:
    """Return the reply with `extra` added to its input count and to its output count."""
    headers = tuple(
        (name, str(int(value) + extra) if name in _HEADERS and value.isdecimal() else value)
        for name, value in reply.headers
    )
    return edit(replace(reply, headers=headers), lambda document: _add(document, extra))


def _add(value: Json, extra: int) -> None:
    if isinstance(value, list):
        for item in value:
            _add(item, extra)
    if not isinstance(value, dict):
        return
    counts = [name for name in _COUNTS if type(value.get(name)) is int]
    for name in counts:
        value[name] += extra
    for name in _TOTALS:
        if type(value.get(name)) is int:
            value[name] += extra * max(len(counts), 1)
    for name in _CONTAINERS:
        _add(value.get(name), extra)
