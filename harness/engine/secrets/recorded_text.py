"""Tells whether a cassette that was redacted under earlier rules holds a value as plain text.

A replay must leave such a value as it is, or the agent's requests and output would no longer match.
"""

import base64
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain

from harness.core.cassette import Cassette
from harness.core.exchange import HttpRequest, Json
from harness.core.long_histories import NewItems


class RecordedText:
    """The strings in a cassette's requests and in its outcome. They are gathered on first use."""

    def __init__(self, cassette: Cassette) -> None:
        self._cassette = cassette

    def holds(self, text: str) -> bool:
        """Return whether any string contains this text."""
        return text in self._joined

    def holds_field(self, name: str, value: str) -> bool:
        """Return whether a field with this name has exactly this value."""
        return f"\0{name}\0{value}\0" in self._joined

    @cached_property
    def _joined(self) -> str:
        seen: set[int] = set()  # Requests share their histories.
        texts = [""]
        for part in self._parts():
            pending = [part]
            while pending:
                name, value = pending.pop()
                if isinstance(value, str):
                    texts += [name, value]
                    if name == "base64":
                        with suppress(ValueError):
                            texts.append(base64.b64decode(value).decode(errors="surrogateescape"))
                elif isinstance(value, list):
                    pending += [(name, item) for item in value if id(item) not in seen]
                elif isinstance(value, dict) and id(value) not in seen:
                    seen.add(id(value))
                    pending += value.items()
        return "\0".join([*texts, ""])

    def _parts(self) -> Iterator[tuple[str, Json]]:
        """Yield each value with its name. A body is given field by field, since its own id may be reused."""
        cassette, new_items = self._cassette, NewItems()
        yield "", cassette.outcome and cassette.outcome.output
        for exchange in chain(cassette.trunk, *(branch.exchanges for branch in cassette.branches)):
            request = exchange.request
            if isinstance(request, HttpRequest):
                body = new_items.of(request.body)
                yield from [("", request.url), *request.headers]
                yield from body.items() if isinstance(body, dict) else [(request.form, body)]
            else:
                yield "", request.arguments
