"""Embeddings, from any host. They have usage and errors, but no turn that a fault could rewrite."""

import re
from dataclasses import replace

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Reading
from harness.dialects import reports
from harness.dialects.base import Dialect
from harness.dialects.replies import Failure
from harness.dialects.unread import Unread
from harness.dialects.values import count, mapping, mappings


class Embeddings(Unread):
    name = "embeddings"

    def __init__(self, route: str, field: str | None, host: Dialect) -> None:
        """`field` tells the call from a tool's with the same route. Errors take the shape of `host`'s."""
        self._route = re.compile(route)
        self._field = field
        self._host = host

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method != "POST" or not self._route.search(path):
            return False
        return self._field is None or reports.asks_with(request, path, self._field)

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        reading = super().read(request, reply)
        document = mapping(reply and reports.whole_object(reply.body))
        tokens = _tokens(document) or None
        return replace(
            reading,
            usage=replace(reading.usage, input_tokens=tokens, output_tokens=tokens and 0),
            reported_cost=reports.reported_cost(mapping(document.get("usage"))),
        )

    def _error_body(self, what: Failure) -> Json:
        return self._host._error_body(what)


def _tokens(document: dict[str, Json]) -> int | None:
    usage, metadata = mapping(document.get("usage")), mapping(document.get("usageMetadata"))
    each = [  # Vertex AI
        count(mapping(mapping(prediction.get("embeddings")).get("statistics")).get("token_count"))
        for prediction in mappings(document.get("predictions"))
    ]
    return count(
        usage.get("prompt_tokens"),
        usage.get("total_tokens"),  # Voyage, Jina
        metadata.get("promptTokenCount"),
        document.get("prompt_eval_count"),  # Ollama
        None if None in each else sum(filter(None, each)),
    )
