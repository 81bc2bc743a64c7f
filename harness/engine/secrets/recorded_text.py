"""Tells whether a cassette that was redacted under earlier rules holds a value as plain text.

A replay must leave such a value as it is, or the agent's requests and output would no longer match.
"""

import base64
from contextlib import suppress
from functools import cached_property

from harness.core.cassette import Cassette
from harness.core.exchange import HttpRequest, Json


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
        cassette = self._cassette
        pending: list[tuple[str, Json]] = [("", cassette.outcome and cassette.outcome.output)]
        for exchange in (
            *cassette.trunk,
            *(item for branch in cassette.branches for item in branch.exchanges),
        ):
            request = exchange.request
            if isinstance(request, HttpRequest):
                pending += [("", request.url), (request.form, request.body), *request.headers]
            else:
                pending.append(("", request.arguments))
        seen: set[int] = set()  # Requests share their histories.
        texts = [""]
        while pending:
            name, value = pending.pop()
            if isinstance(value, str):
                texts += [name, value]
                if name == "base64":
                    with suppress(ValueError):
                        texts.append(base64.b64decode(value).decode(errors="surrogateescape"))
            elif isinstance(value, dict | list) and id(value) not in seen:
                seen.add(id(value))
                pending += value.items() if isinstance(value, dict) else [(name, item) for item in value]
        return "\0".join([*texts, ""])
