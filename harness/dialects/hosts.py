"""Clouds that serve another maker's format, behind a gateway that refuses calls in words of its own."""

from collections.abc import Mapping

from harness.core.exchange import HttpRequest, Json, header
from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.base import Dialect
from harness.dialects.gemini.writing import error_body as googles_error
from harness.dialects.openai_chat import OpenAIChat
from harness.dialects.openai_completions import OpenAICompletions
from harness.dialects.openai_responses import OpenAIResponses
from harness.dialects.replies import Failure
from harness.dialects.values import mapping

_AZURE_ERRORS: Mapping[Failure, tuple[str, str]] = {
    401: ("401", "Access denied due to invalid subscription key or wrong API endpoint."),
    403: ("403", "Access denied due to Virtual Network/Firewall rules."),
    404: ("DeploymentNotFound", "The API deployment for this resource does not exist."),
    429: ("429", "Requests have exceeded the rate limit of your current pricing tier. Please retry later."),
}


class _OnAzure(Dialect):
    def claims(self, request: HttpRequest, path: str) -> bool:
        is_azure = (
            "/openai/deployments/" in path
            or "api-version=" in request.url
            or ".azure.com/" in request.url
            or header(request.headers, "api-key") is not None
        )
        return is_azure and super().claims(request, path)  # type: ignore[safe-super]

    def _error_body(self, what: Failure) -> Json:
        if what not in _AZURE_ERRORS:
            return super()._error_body(what)  # type: ignore[safe-super]
        code, words = _AZURE_ERRORS[what]
        return {"error": {"code": code, "message": words}}


class AzureChat(_OnAzure, OpenAIChat):
    pass


class AzureCompletions(_OnAzure, OpenAICompletions):
    pass


class AzureResponses(_OnAzure, OpenAIResponses):
    pass


class AnthropicOnVertex(AnthropicMessages):
    def claims(self, request: HttpRequest, path: str) -> bool:
        is_route = path.endswith((":rawPredict", ":streamRawPredict")) and "/count-tokens:" not in path
        return request.method == "POST" and is_route and "anthropic_version" in mapping(request.body)

    def _error_body(self, what: Failure) -> Json:
        return googles_error(what) if what in (401, 403, 404, 429) else super()._error_body(what)
