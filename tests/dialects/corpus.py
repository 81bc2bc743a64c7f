"""Real provider traffic, read from the vcrpy files in ../shared/corpus."""

import gzip
import json
import os
from functools import cache
from pathlib import Path

import brotli
import pytest
import yaml

from harness.core.exchange import Chunk, HttpReply, HttpRequest

SHARED = Path(__file__).resolve().parents[3] / "shared"
CORPUS = SHARED / "corpus"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
    """Reads a Python tag as a string of no meaning, and never as the object that it names."""


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda loader, tag, node: tag)


def exchanges(*dialects):
    """(expected row, request, reply) for the named dialects, or for all."""
    if not (CORPUS / "expected.jsonl").exists():
        stop = pytest.fail if os.environ.get("CI") and SHARED.exists() else pytest.skip
        stop("The corpus of real traffic is not in ../shared/corpus.")
    rows = [json.loads(line) for line in (CORPUS / "expected.jsonl").read_text().splitlines()]
    rows = [row for row in rows if not dialects or row["dialect"] in dialects]
    return [(row, *_cassette(row["file"])[row["index"]]) for row in rows]


@cache
def _cassette(name):
    data = (CORPUS / name).read_bytes()
    tape = yaml.load(gzip.decompress(data) if name.endswith(".gz") else data, _Loader)
    if "interactions" in tape:
        pairs = [(item["request"], item["response"]) for item in tape["interactions"]]
    else:
        pairs = zip(tape["requests"], tape["responses"], strict=True)
    return [(_request(request), _reply(response)) for request, response in pairs]


def _headers(message):
    return tuple(
        (name.lower(), str(value))
        for name, values in (message.get("headers") or {}).items()
        for value in (values if isinstance(values, list) else [values])
    )


def _request(message):
    body = message.get("parsed_body", message.get("body"))
    form = "json" if body else "none"
    if body and isinstance(body, str | bytes):
        try:
            body = json.loads(body)
        except ValueError:
            form, body = "text", body if isinstance(body, str) else body.decode("latin-1")
    return HttpRequest(message["method"].upper(), message["uri"], _headers(message), form, body or None)


def _reply(message):
    headers = _headers(message)
    if "parsed_body" in message:
        body = json.dumps(message["parsed_body"], default=str)
    else:
        body = message.get("content", message.get("body"))
        body = (body.get("string") if isinstance(body, dict) else body) or b""
    if isinstance(body, str):
        body = body.encode()
    elif body.startswith(b"\x1f\x8b"):
        body = gzip.decompress(body)
    elif ("content-encoding", "br") in headers and not body.startswith(b"{"):
        body = brotli.decompress(body)
    status = message.get("status_code") or message["status"]["code"]
    return HttpReply(status, headers, (Chunk(0.0, body),))
