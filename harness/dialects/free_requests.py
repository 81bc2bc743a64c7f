"""Recognises requests that count a prompt's tokens or moderate it. They are free, and not model calls."""

from urllib.parse import unquote

from harness.core.exchange import HttpRequest
from harness.core.lazy import lazy_regex
from harness.dialects.values import mapping

_COUNT_ROUTE = lazy_regex(r"[/:](?:count[-_]?[tT]okens(?::rawPredict)?|input_tokens)$")
_MODEL_IN_PATH = lazy_regex(r"/models?/(.+)[/:]count[-_]?[tT]okens$")


def counted_model(request: HttpRequest) -> str | None:
    """Return the model that a token-counting request names, or None for any other request."""
    path = unquote(request.url.partition("?")[0])
    if not _COUNT_ROUTE.search(path):
        return None
    if match := _MODEL_IN_PATH.search(path):
        return match[1]
    model = mapping(request.body).get("model")
    return model if isinstance(model, str) else None


def is_free_request(request: HttpRequest) -> bool:
    """Return whether a POST only counts tokens or moderates text, and so has no side effect.

    The route alone is not enough to decide, because a tool could have the same route.
    """
    is_moderation = request.url.partition("?")[0].endswith("/v1/moderations")
    if is_moderation and mapping(request.body).keys() - {"model"} == {"input"}:
        return True
    return counted_model(request) is not None
