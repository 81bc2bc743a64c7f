"""The dialect for embedding calls to any provider."""

import re
from dataclasses import replace

from harness.core.exchange import HttpReply, HttpRequest, Json
from harness.core.usage import Reading
from harness.dialects import parsing
from harness.dialects.base import Dialect
from harness.dialects.replies import Failure
from harness.dialects.unsupported import Unsupported
from harness.dialects.values import count, mapping, mappings


class Embeddings(Unsupported):
    """Reads an embedding call's usage and writes its errors. There is no turn for a fault to rewrite."""

    name = "embeddings"

    def __init__(self, route: str, field: str | None, host: Dialect) -> None:
        """Match POSTs to `route`, and write errors in the format of `host`.

        If `field` is given, the body must have it. That rules out a tool with the same route.
        """
        self._route = re.compile(route)
        self._field = field
        self._host = host

    def claims(self, request: HttpRequest, path: str) -> bool:
        if request.method != "POST" or not self._route.search(path):
            return False
        return self._field is None or parsing.is_model_request(request, path, self._field)

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        reading = super().read(request, reply)
        document = mapping(reply and parsing.json_object(reply.body))
        tokens = _tokens(document) or None
        return replace(
            reading,
            usage=replace(reading.usage, input_tokens=tokens, output_tokens=tokens and 0),
            reported_cost=parsing.reported_cost(mapping(document.get("usage"))),
        )

    def error(
        self, failure: Failure, retry_after: float | None = None, request: HttpRequest | None = None
    ) -> HttpReply:
        return self._host.error(failure, retry_after, request)


def _tokens(document: dict[str, Json]) -> int | None:
    usage, metadata = mapping(document.get("usage")), mapping(document.get("usageMetadata"))
    per_input = [  # Vertex AI
        count(mapping(mapping(prediction.get("embeddings")).get("statistics")).get("token_count"))
        for prediction in mappings(document.get("predictions"))
    ]
    return count(
        usage.get("prompt_tokens"),
        usage.get("total_tokens"),  # Voyage, Jina
        metadata.get("promptTokenCount"),
        document.get("prompt_eval_count"),  # Ollama
        None if None in per_input else sum(filter(None, per_input)),
    )
