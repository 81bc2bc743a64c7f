"""Reads from the run's proxy: each client raises its own timeout."""

import asyncio
import socket
import ssl
import urllib.request

import httpx
import pytest
import requests
import trustme

from harness.taps.inside.scope import RunEnded
from tests.taps.inside.test_clock_rig import HOUR, Proxy, Run

HALF = b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\nconnection: close\r\n\r\nha"


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    authority, path = trustme.CA(), str(tmp_path_factory.mktemp("tls") / "ca.pem")
    authority.cert_pem.write_to_path(path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    return context, path


def with_urllib(url, ca):
    with urllib.request.urlopen(url, timeout=HOUR, context=ssl.create_default_context(cafile=ca)) as reply:
        return reply.read()


def with_requests(url, ca):
    return requests.get(url, timeout=HOUR, verify=ca).content


def with_httpx(url, ca):
    return httpx.get(url, timeout=HOUR, verify=ssl.create_default_context(cafile=ca)).content


def with_async_httpx(url, ca):
    async def get():
        async with httpx.AsyncClient(timeout=HOUR, verify=ssl.create_default_context(cafile=ca)) as client:
            return (await client.get(url)).content

    return asyncio.run(get())


CLIENTS = {
    with_urllib: (socket.timeout, socket.timeout),
    with_requests: (requests.ReadTimeout, requests.ConnectionError),
    with_httpx: (httpx.ReadTimeout, httpx.ReadTimeout),
    with_async_httpx: (httpx.ReadTimeout, httpx.ReadTimeout),
}


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("get", CLIENTS)
class TestClients:
    @pytest.mark.parametrize("mid_stream", [False, True])
    def test_a_held_reply_times_out(self, get, scheme, mid_stream, tls):
        proxy = Proxy(HALF if mid_stream else b"", tls[0] if scheme == "https" else None)
        with proxy, Run(holding=True, proxy=proxy) as run, pytest.raises(CLIENTS[get][mid_stream]):
            get(f"{scheme}://127.0.0.1:{proxy.port}/", tls[1])
        assert run.hours == 1

    def test_a_whole_reply_arrives(self, get, scheme, tls):
        with Proxy(HALF + b"lf", tls[0] if scheme == "https" else None) as proxy, Run(proxy=proxy) as run:
            assert get(f"{scheme}://127.0.0.1:{proxy.port}/", tls[1]) == b"half"
        assert run.skips == []


def test_an_sdk_retries_backs_off_and_times_out():
    import openai

    with Proxy() as proxy, Run(holding=True, proxy=proxy) as run:
        client = openai.OpenAI(api_key="none", base_url=f"http://127.0.0.1:{proxy.port}/v1", timeout=HOUR)
        with client, pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(model="m", messages=[])
    assert (proxy.requests, run.hours) == (3, 3)


def test_a_read_with_no_timeout_hangs():
    with Proxy() as proxy, Run(holding=True, proxy=proxy) as run:
        sock = socket.create_connection(("127.0.0.1", proxy.port))
        with sock, pytest.raises(RunEnded):
            sock.recv(1)
    assert run.waits_at_hang == ["MainThread waits for a reply, with no time limit"]


def test_reads_that_do_not_block_are_untouched():
    with (
        Proxy() as proxy,
        Run(proxy=proxy) as run,
        socket.create_connection(("127.0.0.1", proxy.port)) as sock,
    ):
        assert sock.recv(0) == b""
        assert sock.recv_into(bytearray()) == 0
        with pytest.raises(BlockingIOError):
            sock.recv(1, socket.MSG_DONTWAIT)
        sock.setblocking(False)
        with pytest.raises(BlockingIOError):
            sock.recv(1)
    assert run.skips == []
