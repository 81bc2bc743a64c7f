"""Helpers that the dialects share for reading a call: its model, errors, service tier, tokens and cost."""

import re
from dataclasses import field
from decimal import Decimal
from urllib.parse import unquote

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.lazy import dataclass, lazy_regex
from harness.core.usage import ToolCall
from harness.dialects import sse
from harness.dialects.values import amount, as_text, count, mapping, mappings, parse, string

_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand")
_GOOGLE_MODEL = lazy_regex(r"/(?:models|tunedModels)/([^/:?]+)(?::|%3A)[a-z][A-Za-z]+(?:\?|$)")
_DEPLOYMENT = lazy_regex(r"/(?:endpoints|deployments)/([^/:?]+)[:/]")
_BEDROCK_MODEL = lazy_regex(r"/model/([^?]+)/(?:converse|invoke)")


def model_asked_for(request: HttpRequest) -> str | None:
    """Return the model that a request names in its URL or body, or None."""
    if match := _GOOGLE_MODEL.search(request.url):
        return unquote(match[1])
    if model := string(mapping(request.body).get("model")) or bedrock_model(request.url):
        return model
    match = _DEPLOYMENT.search(request.url)
    return unquote(match[1]) if match else None


def output_limit(request: HttpRequest) -> int | None:
    """Return the most output tokens that a request allows, or None if it sets no limit."""
    body = mapping(request.body)
    return count(
        *(body.get(name) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")),
        mapping(body.get("generationConfig")).get("maxOutputTokens"),
        mapping(body.get("inferenceConfig")).get("maxTokens"),
    )


def long_cache_writes(request_body: Json, details: dict[str, Json]) -> int | None:
    """Return how many of the cache writes in OpenAI's input token details are kept for 12 hours."""
    if "cache_write_tokens" not in details:
        return None
    if lifetimes := mapping(details.get("cache_write_tokens_details")):
        return count(lifetimes.get("ttl_12h_tokens")) or None
    is_long = mapping(mapping(request_body).get("prompt_cache_options")).get("ttl") == "12h"
    return count(details["cache_write_tokens"]) if is_long else None


def is_model_request(request: HttpRequest, path: str, *fields: str) -> bool:
    """Return whether a request is a model call, on a route that a tool could also have.

    It is one if it is a POST whose body has any of `fields`. An imported file may have had its bodies
    filtered out, and then the route must have the form that providers usually give it.
    """
    if request.form == "none":
        return request.method == "POST" and re.search(r"/v1/[a-z]+$|/openai/deployments/", path) is not None
    return request.method == "POST" and any(field in mapping(request.body) for field in fields)


def bedrock_model(url: str) -> str | None:
    """Return the model id in a Bedrock URL, or None."""
    match = _BEDROCK_MODEL.search(url)
    return unquote(match[1]) if match else None


def json_object(body: bytes) -> dict[str, Json] | None:
    """Return the parsed body if it is a single JSON object. Content-Type is often wrong or missing."""
    if sse.starts_with_event(body):
        return None
    value = parse(body)
    return value if isinstance(value, dict) else None


def error_in(document: dict[str, Json]) -> str | None:
    """Return the message in a document's `error` field, or None if it has no error."""
    error = document.get("error")
    if not error:
        return None
    return string(error) or string(mapping(error).get("message")) or as_text(error)


def status_error(reply: HttpReply) -> str | None:
    """Return the provider's error message if the reply has an error status, and otherwise None."""
    if reply.status < 400:
        return None
    value = parse(reply.body)
    document = next(iter(mappings(value)), mapping(value))  # Google wraps its error in a list.
    message = string(document.get("message") or document.get("Message")) or string(document.get("detail"))
    return error_in(document) or message or f"HTTP {reply.status}"


def service_tier(value: Json) -> str | None:
    """Return a service tier's name in lower case, or None for the standard tier."""
    tier = string(value).lower()
    return None if tier in _STANDARD_TIERS else tier


def totals(input_tokens: int | None, output_tokens: int | None) -> tuple[int | None, int | None]:
    """Return the input and output token counts, with placeholder zeros changed to None.

    No real call has zero input tokens, but hosts that do not count tokens fill in zeros.
    """
    if input_tokens == 0:
        return None, output_tokens or None
    return input_tokens, output_tokens


def with_hidden_reasoning(
    input_tokens: int | None, output_tokens: int | None, total: int | None
) -> int | None:
    """Return the output tokens, including reasoning that Gemini and xAI bill but show only in the total."""
    if input_tokens is None or output_tokens is None or total is None:
        return output_tokens
    return max(output_tokens, total - input_tokens)


def web_searches(usage: dict[str, Json]) -> int | None:
    """Return the number of web searches that a usage object reports, or None."""
    tools = usage.get("server_tool_use") or usage.get("server_tool_use_details")
    return count(tools.get("web_search_requests")) if isinstance(tools, dict) else None


def reported_cost(usage: dict[str, Json]) -> Decimal | None:
    """Return the cost in US dollars that the host reports in a usage object, or None."""
    if (ticks := count(usage.get("cost_in_usd_ticks"))) is not None:  # xAI
        return Decimal(f"{ticks}e-10")
    cost = usage.get("cost")
    if isinstance(cost, dict):  # Perplexity
        return amount(cost.get("total_cost"))
    charged = amount(cost)
    if charged is not None and usage.get("is_byok") is True:
        # With the user's own key, OpenRouter's figure is only its fee. The provider bills the rest.
        upstream = amount(mapping(usage.get("cost_details")).get("upstream_inference_cost"))
        return None if upstream is None else charged + upstream
    return charged


@dataclass
class CallBlock:
    """A tool call that is streamed as a block, which is opened, filled by deltas and then closed."""

    start: dict[str, Json]
    closed: bool = False
    deltas: list[str] = field(default_factory=list)

    def tool_call(self, id_field: str) -> ToolCall:
        """Return the call as received so far. `id_field` is this format's name for the call's id."""
        arguments = "".join(self.deltas)
        # A block opens with an empty input, which counts only if the block closes without any deltas.
        if not arguments and self.closed:
            arguments = as_text(self.start.get("input", {}))
        return ToolCall(string(self.start.get(id_field)), string(self.start.get("name")), arguments)
