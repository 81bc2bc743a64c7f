"""What hosts report in much the same way whatever the dialect: errors, tiers and their own cost."""

import re
from decimal import Decimal
from urllib.parse import unquote

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.dialects import sse
from harness.dialects.values import amount, as_text, count, mapping, mappings, parse, string

_STANDARD_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand")
_GOOGLE_MODEL = re.compile(r"/(?:models|tunedModels)/([^/:?]+)(?::|%3A)[a-z][A-Za-z]+(?:\?|$)")
_DEPLOYMENT = re.compile(r"/(?:endpoints|deployments)/([^/:?]+)[:/]")
_BEDROCK_MODEL = re.compile(r"/model/([^?]+)/(?:converse|invoke)")


def model_asked_for(request: HttpRequest) -> str | None:
    if match := _GOOGLE_MODEL.search(request.url):
        return unquote(match[1])
    if model := string(mapping(request.body).get("model")) or bedrock_model(request.url):
        return model
    match = _DEPLOYMENT.search(request.url)
    return unquote(match[1]) if match else None


def asks_with(request: HttpRequest, path: str, *fields: str) -> bool:
    """Whether a POST to a route that a tool might have too is a model call.

    An imported file may have had its bodies filtered out. Then only the usual version in the route tells.
    """
    if request.form == "none":
        return request.method == "POST" and re.search(r"/v1/[a-z]+$|/openai/deployments/", path) is not None
    return request.method == "POST" and any(field in mapping(request.body) for field in fields)


def bedrock_model(url: str) -> str | None:
    match = _BEDROCK_MODEL.search(url)
    return unquote(match[1]) if match else None


def whole_object(body: bytes) -> dict[str, Json] | None:
    """The body, if it is one JSON object. Content-Type cannot tell: it is often wrong or missing."""
    if sse.starts_with_event(body):
        return None
    value = parse(body)
    return value if isinstance(value, dict) else None


def error_in(document: dict[str, Json]) -> str | None:
    error = document.get("error")
    if not error:
        return None
    return string(error) or string(mapping(error).get("message")) or as_text(error)


def status_error(reply: HttpReply) -> str | None:
    """Why the host refused the call, if it did."""
    if reply.status < 400:
        return None
    value = parse(reply.body)
    document = next(iter(mappings(value)), mapping(value))  # Google wraps its error in a list.
    words = string(document.get("message") or document.get("Message")) or string(document.get("detail"))
    return error_in(document) or words or f"HTTP {reply.status}"


def service_tier(named: Json) -> str | None:
    tier = string(named).lower()
    return None if tier in _STANDARD_TIERS else tier


def totals(input_tokens: int | None, output_tokens: int | None) -> tuple[int | None, int | None]:
    """No call has an empty input: hosts that do not count tokens fill in zeros."""
    if input_tokens == 0:
        return None, output_tokens or None
    return input_tokens, output_tokens


def with_hidden(input_tokens: int | None, output_tokens: int | None, total: int | None) -> int | None:
    """The output. Gemini and xAI bill for reasoning, but show it only in the total."""
    if input_tokens is None or output_tokens is None or total is None:
        return output_tokens
    return max(output_tokens, total - input_tokens)


def web_searches(usage: dict[str, Json]) -> int | None:
    tools = mapping(usage.get("server_tool_use") or usage.get("server_tool_use_details"))
    return count(tools.get("web_search_requests"))


def reported_cost(usage: dict[str, Json]) -> Decimal | None:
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
