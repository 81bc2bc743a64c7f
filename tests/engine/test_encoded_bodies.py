"""Compressed and binary bodies, from the wire to the cassette and back."""

import gzip
import importlib
import sys

import httpx
import pytest

from tests.engine.agents import both_ways, by_httpx, mirror, trust
from tests.support.server import Answer

TEXT = "The north cape trail is closed. " * 20
LIBRARIES = {"gzip": "gzip", "br": "brotli", "zstd": "zstandard"}


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("encoding", LIBRARIES)
def test_encoding_is_undone_in_the_cassette_so_a_replay_needs_no_decoder(tape, serve, encoding, streamed):
    packed = importlib.import_module(LIBRARIES[encoding]).compress(TEXT.encode())
    stream = [packed[:9], packed[9:]] if streamed else None
    site = serve(lambda seen: Answer(packed, headers={"content-encoding": encoding}, stream=stream))
    script = (
        "import sys, urllib.request\n"
        "sys.modules.update(dict.fromkeys(['brotli', 'zstandard', 'gzip']))\n"
        f"print(urllib.request.urlopen('{site.url}').read().decode(), end='')"
    )
    recorded = tape.record(lambda: httpx.get(site.url, verify=trust()).read().decode())
    assert recorded.output == TEXT and "north cape trail" in tape.path.read_text()
    assert tape.replay([sys.executable, "-c", script]).output == TEXT


def test_encoding_of_a_request_does_not_count(tape, serve):
    site = serve(lambda seen: "ok")

    def agent(text, time):
        return lambda: by_httpx(site.url, gzip.compress(text, mtime=time), {"content-encoding": "gzip"})

    tape.record(agent(b"twelve", 1))
    assert tape.replay(agent(b"twelve", 2)).output == b"ok"
    assert "[-twelve-]{+ten+}" in tape.miss(agent(b"ten", 1))


@both_ways
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_encoding_of_all_256_byte_values_up_and_down(tape, serve, send, streamed):
    every = bytes(range(256))
    site = serve((lambda seen: Answer(stream=[seen.body[:200], seen.body[200:]])) if streamed else mirror)
    assert tape.round_trip(lambda: send(site.url, every)).output == every
    assert [seen.body for seen in site.seen] == [every]
    tape.miss(lambda: send(site.url, every[:-1] + b"\xfe"))
