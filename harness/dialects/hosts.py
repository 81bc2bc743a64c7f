"""Dialects for cloud gateways (Azure, Vertex AI) that serve another vendor's format with their own errors."""

from collections.abc import Mapping

from harness.core.exchange import HttpRequest, Json, header
from harness.dialects.anthropic_messages import AnthropicMessages
from harness.dialects.base import Dialect
from harness.dialects.gemini.writing import error_body as google_error_body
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
    """A mixin that restricts an OpenAI dialect to Azure requests, and adds Azure's errors."""

    def claims(self, request: HttpRequest, path: str) -> bool:
        is_azure = (
            "/openai/deployments/" in path
            or "api-version=" in request.url
            or ".azure.com/" in request.url
            or header(request.headers, "api-key") is not None
        )
        return is_azure and super().claims(request, path)  # type: ignore[safe-super]

    def _error_body(self, failure: Failure) -> Json:
        if failure not in _AZURE_ERRORS:
            return super()._error_body(failure)  # type: ignore[safe-super]
        code, message = _AZURE_ERRORS[failure]
        return {"error": {"code": code, "message": message}}


class AzureChat(_OnAzure, OpenAIChat):
    """OpenAI Chat Completions on Azure."""


class AzureCompletions(_OnAzure, OpenAICompletions):
    """OpenAI's legacy Completions on Azure."""


class AzureResponses(_OnAzure, OpenAIResponses):
    """OpenAI Responses on Azure."""


class AnthropicOnVertex(AnthropicMessages):
    """Anthropic Messages on Vertex AI."""

    usual_retry_after = None

    def claims(self, request: HttpRequest, path: str) -> bool:
        is_route = path.endswith((":rawPredict", ":streamRawPredict")) and "/count-tokens:" not in path
        return request.method == "POST" and is_route and "anthropic_version" in mapping(request.body)

    def _error_body(self, failure: Failure) -> Json:
        if failure in (401, 403, 404, 429):
            return google_error_body(failure)
        return super()._error_body(failure)
