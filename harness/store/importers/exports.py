"""Takes the cassette out of a trace that `harness export` wrote, so that importing it loses nothing."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.core.cassette import Cassette
from harness.core.errors import FileError
from harness.core.exchange import HttpRequest
from harness.engine.secrets.late import without_known_secrets
from harness.engine.secrets.redaction import Redactor, highest_number
from harness.engine.secrets.scrubber import Scrubber
from harness.store.cassette_format import EXPORT_ATTRIBUTE, parse, to_lines
from harness.store.importers.base import UnusableTrace
from harness.store.importers.spans import Span
from harness.store.vcrpy.reading import NO_SCRATCH, Secrets


def exported_cassette(spans: Sequence[Span], redact: Secrets) -> Cassette | None:
    """Return the cassette that these spans carry, or None if they are not an export of the harness's."""
    text = next(filter(None, (span.attributes.get(EXPORT_ATTRIBUTE) for span in spans)), None)
    if not isinstance(text, str):
        return None
    try:
        cassette = parse(Path(EXPORT_ATTRIBUTE), text)
    except FileError:
        raise UnusableTrace(
            f"Its attribute {EXPORT_ATTRIBUTE} is cut off, damaged or from a newer release. Import the file "
            "that `harness export` wrote, or raise the limit on the length of attributes where it was stored."
        ) from None
    return _redacted(cassette, redact) if redact else cassette


def _redacted(cassette: Cassette, redact: Secrets) -> Cassette:
    """Remove extra secrets. Those that are found automatically were removed when it was recorded."""
    redactor = Redactor(dict(os.environ), redact, cassette.highest_secret + 1)
    scrubber = Scrubber(redactor, NO_SCRATCH)
    # Searching each part teaches the redactor the values that a pattern or a field's name stands for.
    for exchange in (*cassette.trunk, *(step for branch in cassette.branches for step in branch.exchanges)):
        request = exchange.request
        if isinstance(request, HttpRequest):
            redactor.headers(request.headers)
            scrubber.json([request.url, request.body])
        else:
            scrubber.json(request.arguments)
        if exchange.reply:
            scrubber.reply(exchange.reply)
    scrubber.json([cassette.header.task, cassette.outcome and cassette.outcome.output])
    clean = without_known_secrets(cassette, redactor)
    return replace(clean, highest_secret=highest_number(b"".join(to_lines(clean)).decode()))
