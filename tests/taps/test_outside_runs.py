"""A model call outside any run never reaches the provider, and every other request does."""

import asyncio
import http.client
import json
import socket
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp
import anthropic
import httpx
import openai
import pytest
import requests
import trustme

from harness import CheckFailed
from harness.taps.outside_runs import refusing_model_calls
from tests.support.cli import shout
from tests.support.server import Server

CHAT = {"model": "scripted", "messages": [{"role": "user", "content": "Is it right?"}]}
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


@pytest.fixture(params=["http", "https"])
def server(request, authority, tmp_path, monkeypatch):
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(name, str(tmp_path / "ca.pem"))
    certificate = authority.issue_cert("127.0.0.1") if request.param == "https" else None
    with Server(lambda seen: {"ok": True}, certificate) as started:
        yield started


def with_httpx(url, body):
    httpx.post(url, json=body, verify=ssl.create_default_context())


def with_async_httpx(url, body):
    async def post():
        async with httpx.AsyncClient(verify=ssl.create_default_context()) as client:
            await client.post(url, json=body)

    asyncio.run(post())


def with_requests(url, body):
    requests.post(url, json=body)


def with_chunks(url, body):
    requests.post(url, data=iter([json.dumps(body).encode()]), headers=JSON)


def with_urllib(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), JSON)
    urllib.request.urlopen(request, context=ssl.create_default_context()).close()


def with_aiohttp(url, body):
    async def post():
        async with aiohttp.ClientSession() as session:
            await session.post(url, json=body, ssl=ssl.create_default_context())

    asyncio.run(post())


def with_a_raw_socket(url, body):
    parts, data = urlsplit(url), json.dumps(body).encode()
    sock = socket.create_connection((parts.hostname, parts.port))
    if parts.scheme == "https":
        sock = ssl.create_default_context().wrap_socket(sock, server_hostname=parts.hostname)
    with sock:
        head = f"POST {parts.path} HTTP/1.1\r\nHost: {parts.netloc}\r\nContent-Length: {len(data)}\r\n\r\n"
        sock.sendall(head.encode())
        sock.sendall(data)
        with http.client.HTTPResponse(sock) as reply:
            reply.begin()
            reply.read()


def in_a_thread(url, body):
    with ThreadPoolExecutor() as pool:
        pool.submit(with_requests, url, body).result()


CLIENTS = [
    with_httpx,
    with_async_httpx,
    with_requests,
    with_chunks,
    with_urllib,
    with_aiohttp,
    with_a_raw_socket,
    in_a_thread,
]


@pytest.mark.parametrize("post", CLIENTS)
def test_a_model_call_is_refused_and_a_lookalike_is_sent_whole(server, post):
    survey = {"answers": ["yes"] * 1000}
    with refusing_model_calls() as refusals:
        post(f"{server.url}/v1/responses", survey)
        post(f"{server.url}/orders", survey)
        assert refusals == []
        with suppress(Exception):
            post(f"{server.url}/v1/chat/completions?key=hunter2", CHAT)
    assert [(seen.path, seen.json) for seen in server.seen] == [
        ("/v1/responses", survey),
        ("/orders", survey),
    ]
    assert "/v1/chat/completions) outside any run" in refusals[0]
    assert "hunter2" not in refusals[0]


def test_the_sdks_are_refused_until_the_block_ends(serve):
    model = serve(shout)
    settings = {"base_url": f"{model.url}/v1", "api_key": "dummy", "max_retries": 0}
    calls = [
        lambda: openai.OpenAI(**settings).chat.completions.create(**CHAT),
        lambda: asyncio.run(openai.AsyncOpenAI(**settings).chat.completions.create(**CHAT)),
        lambda: anthropic.Anthropic(**settings).messages.create(max_tokens=9, **CHAT),
    ]
    with refusing_model_calls() as refusals:
        for call in calls:
            with pytest.raises((CheckFailed, openai.APIConnectionError, anthropic.APIConnectionError)):
                call()
    assert (len(refusals), model.seen) == (3, [])
    calls[0]()
    assert len(model.seen) == 1


def test_http2_is_refused():
    pytest.importorskip("h2")
    with socket.create_server(("127.0.0.1", 0)) as listener, refusing_model_calls() as refusals:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
        with httpx.Client(http1=False, http2=True) as client, pytest.raises(CheckFailed):
            client.post(url, json=CHAT)
    assert len(refusals) == 1


@pytest.mark.parametrize("post", [with_httpx, with_requests, with_aiohttp])
def test_a_run_still_records_and_replays(tape, serve, post):
    model = serve(shout)
    with refusing_model_calls() as refusals:
        tape.round_trip(lambda: post(f"{model.url}/v1/chat/completions", CHAT))
    assert (refusals, len(model.seen)) == ([], 1)
