"""Requests that count a prompt's tokens, or moderate it. They are free, so they are not model calls."""

import re
from urllib.parse import unquote

from harness.core.exchange import HttpRequest
from harness.dialects.values import mapping

_COUNTS = re.compile(r"[/:](?:count[-_]?[tT]okens(?::rawPredict)?|input_tokens)$")
_IN_PATH = re.compile(r"/models?/(.+)[/:]count[-_]?[tT]okens$")


def counted_model(request: HttpRequest) -> str | None:
    path = unquote(request.url.partition("?")[0])
    if not _COUNTS.search(path):
        return None
    named = found[1] if (found := _IN_PATH.search(path)) else mapping(request.body).get("model")
    return named if isinstance(named, str) else None


def only_inspects(request: HttpRequest) -> bool:
    """Whether a POST is one of these, and so no effect. The route alone could be a tool's."""
    is_moderation = request.url.partition("?")[0].endswith("/v1/moderations")
    if is_moderation and mapping(request.body).keys() - {"model"} == {"input"}:
        return True
    return counted_model(request) is not None
