"""The rules for secrets find nothing new in real traffic, so they change no match and no token count."""

import hashlib
import json
import os
from collections import defaultdict
from itertools import groupby
from unittest import mock

import pytest

from harness.core.placeholders import PLACEHOLDER
from harness.engine.model_calls import read
from harness.store import cassettes
from tests.dialects.corpus import CORPUS

# Digests of each project's redacted URLs and request bodies. If a rule changes one, look at each new hit.
REQUESTS = {
    "chatlas": "ee34e974ebf92630",
    "crewAI": "0d078d3bd2ad8ed9",
    "langchain-aws": "22929779b559b631",
    "llm": "8a966247bd0f9143",
    "mirascope": "ab0fc6d8a37493f5",
    "openinference": "3fe264d0ce214ebb",
    "openllmetry": "4652a63367e96d03",
    "opentelemetry-python-contrib": "689fe375f1f2d5a5",
    "pydantic-ai": "5480aadfb099ddd5",
}


@pytest.mark.slow
@pytest.mark.skipif(not CORPUS.is_dir(), reason="The corpus of real traffic is not in ../shared/corpus.")
def test_redaction_changes_no_request_and_no_token_count():
    expected = [json.loads(line) for line in (CORPUS / "expected.jsonl").read_text().splitlines()]
    digests, wrong = defaultdict(hashlib.sha256), []
    for name, rows in groupby(expected, lambda row: row["file"]):
        with mock.patch.dict(os.environ, clear=True):
            trunk = cassettes.load(CORPUS / name).trunk
        for row, exchange in zip(rows, trunk, strict=True):
            request = exchange.request.url + json.dumps(exchange.request.body)
            digests[name.partition("/")[0]].update(PLACEHOLDER.sub("@@", request).encode())
            reading = read(exchange.kind, exchange.request, exchange.reply)
            for field in ("input_tokens", "output_tokens"):
                if row[field] is not None and row[field] != getattr(reading.usage, field):
                    wrong.append((name, row["index"], field))
    assert {project: digest.hexdigest()[:16] for project, digest in digests.items()} == REQUESTS
    assert wrong == []
