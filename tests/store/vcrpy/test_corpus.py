"""Other projects' real vcrpy files, from ../shared/corpus."""

import hashlib
import json
from itertools import groupby

import httpx
import pytest
from click.testing import CliRunner

import harness
from harness.cli import harness as command
from harness.engine.unseen_tools import unseen_tools
from harness.store import cassettes
from harness.store.vcrpy import layouts
from harness.store.vcrpy.documents import read_document
from tests.dialects.corpus import CORPUS

FIELDS = ("model", "input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "tool_calls")


def run(*words):
    result = CliRunner().invoke(command, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def digests(cassette, source):
    """Of what a client gets when it sends the file's own requests."""
    requests = list(map(layouts.read_request, layouts.interactions(read_document(source))))
    if not any(
        request.url.startswith("http") for request in requests
    ):  # A filter took the URL, so nothing can ask.
        return [
            hashlib.sha256(exchange.reply.body).hexdigest() for exchange in cassettes.load(cassette).trunk
        ]

    def agent():
        for request in requests:
            headers = [pair for pair in request.headers if pair[0] in ("content-type", "anthropic-version")]
            sent = httpx.Request(request.method, request.url, headers=headers, content=request.content)
            yield hashlib.sha256(TRANSPORT.handle_request(sent).read()).hexdigest()

    # This agent has no code behind the tools, since their results are already in its requests.
    tools = unseen_tools(cassettes.load(cassette).trunk)
    with harness.Replay(cassette, live=tools, allow_no_model=True) as replay:
        return replay.run(lambda: list(agent())).output


TRANSPORT = httpx.HTTPTransport(verify=False)  # It never connects, and roots take long to load.


@pytest.mark.slow
@pytest.mark.skipif(not CORPUS.is_dir(), reason="The corpus of real traffic is not in ../shared/corpus.")
def test_every_file_imports_verifies_shows_and_replays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = [json.loads(line) for line in (CORPUS / "expected.jsonl").read_text().splitlines()]
    cassette, wrong = tmp_path / "c.jsonl", []
    files = [(name, list(rows)) for name, rows in groupby(expected, lambda row: row["file"])]
    for name, rows in files:
        run("import", CORPUS / name, "-o", cassette)
        run("verify", cassette)
        shown, replayed = json.loads(run("show", cassette, "--json")), digests(cassette, CORPUS / name)
        for row, exchange, digest in zip(rows, shown["exchanges"], replayed, strict=True):
            found = {**exchange, "body_sha256": digest}
            fields = (*FIELDS, "body_sha256")
            wrong += [
                (name, row["index"], field) for field in fields if row[field] not in (None, found[field])
            ]
    assert len(files) >= 200
    assert wrong == []
