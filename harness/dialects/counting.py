"""Requests that count a prompt's tokens. They name a model, but are free, so they are not model calls."""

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
