"""Clients on sockets of their own: HTTP is recorded, and anything else needs a `live` peer."""

import _socket
import asyncio
import http.client
import json
import logging.handlers
import re
import socket
import socketserver
import ssl
import sys
import threading
from contextlib import closing, contextmanager, suppress
from urllib.request import urlopen

import anyio
import pytest
import trustme
import uvloop

from harness.taps.inside.scope import current, entered
from tests.support.server import Server

REQUEST = "GET /hello HTTP/1.1\r\nHost: {}:{}\r\nConnection: close\r\n\r\n"


def context_for(server):
    return ssl.create_default_context() if server.url.startswith("https") else None


def by_socket(server, host="127.0.0.1"):
    sock = socket.create_connection((host, server.port), timeout=30)
    if context := context_for(server):
        sock = context.wrap_socket(sock, server_hostname=host)
    return ask(sock, server, host)


def ask(sock, server, host="127.0.0.1"):
    with sock:
        sock.sendall(REQUEST.format(host, server.port).encode())
        return body_of(b"".join(iter(lambda: sock.recv(4096), b"")))


def body_of(reply):
    return re.search(r"saw /\w+", reply.decode())[0]


def by_wrapping_first(server, host="127.0.0.1"):
    sock = socket.socket()
    if context := context_for(server):
        sock = context.wrap_socket(sock, server_hostname=host)
    sock.connect((host, server.port))
    return ask(sock, server, host)


async def with_streams(server, host):
    reader, writer = await asyncio.open_connection(host, server.port, ssl=context_for(server))
    writer.write(REQUEST.format(host, server.port).encode())
    reply = await reader.read()
    writer.close()
    return body_of(reply)


def by_asyncio(server, host="127.0.0.1"):
    return asyncio.run(with_streams(server, host))


def by_uvloop(server, host="127.0.0.1"):
    return uvloop.run(with_streams(server, host))


def by_anyio(server, host="127.0.0.1"):
    async def main():
        options = {"ssl_context": context_for(server), "tls_standard_compatible": False}
        async with await anyio.connect_tcp(host, server.port, **options) as stream:
            await stream.send(REQUEST.format(host, server.port).encode())
            return body_of(b"".join([piece async for piece in stream]))

    return anyio.run(main)


VISIBLE_CLIENTS = [by_socket, by_wrapping_first, by_asyncio, by_anyio]
CLIENTS = [*VISIBLE_CLIENTS, by_uvloop]


@pytest.mark.parametrize("client", CLIENTS)
def test_http_is_recorded_and_replayed(round_trip, any_site, client):
    assert round_trip(lambda: client(any_site), any_site).output == "saw /hello"
    assert len(any_site.seen) == 1


@pytest.mark.parametrize("client", CLIENTS)
def test_replay_looks_up_no_name(run_once, tmp_path, monkeypatch, client):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    real, names = _socket.getaddrinfo, []

    def look_up(host, *rest):
        names.append(host)
        return real("127.0.0.1", *rest)

    monkeypatch.setattr(_socket, "getaddrinfo", look_up)
    with Server(lambda seen: f"saw {seen.path}", authority.issue_cert("shop.invalid")) as site:
        run_once(lambda: client(site, "shop.invalid"), record="all")
    names.clear()
    assert run_once(lambda: client(site, "shop.invalid")).output == "saw /hello"
    assert names == [] and "https://shop.invalid:" in (tmp_path / "c.jsonl").read_text()


def test_localhost_keeps_its_name(round_trip, site, tmp_path):
    round_trip(lambda: by_socket(site, "localhost"), site)
    assert "http://localhost:" in (tmp_path / "c.jsonl").read_text()


@pytest.mark.parametrize("client", VISIBLE_CLIENTS)
def test_http_to_a_live_host_is_journalled(run_once, any_site, client):
    for record in ("all", "none"):
        run = run_once(lambda: client(any_site), record=record, live=[f"127.0.0.1:{any_site.port}"])
        assert run.output == "saw /hello" and len(run.exchanges) == 1
    assert len(any_site.seen) == 2


def test_unreadable_traffic_to_a_live_host_makes_the_run_live(run_once, site, secure_site):
    def agent():
        return urlopen(site.url).read().decode(), by_uvloop(secure_site)

    run_once(agent, record="all", live=[f"127.0.0.1:{secure_site.port}"])
    assert run_once(agent, live=[f"127.0.0.1:{secure_site.port}"]).evidence == "live"


def test_http_on_a_connection_from_before_the_run_is_replayed(run_once, any_site):
    for record in ("all", "none"):
        sock = socket.create_connection(("127.0.0.1", any_site.port))
        if context := context_for(any_site):
            sock = context.wrap_socket(sock, server_hostname="127.0.0.1")
        assert run_once(lambda sock=sock: ask(sock, any_site), record=record).output == "saw /hello"
    assert len(any_site.seen) == 1


def test_connection_that_a_tool_shares_with_the_agent_is_journalled_for_each(round_trip, any_site):
    sockets = []

    def get(path):
        if not sockets:
            sock = socket.create_connection(("127.0.0.1", any_site.port))
            context = context_for(any_site)
            sockets.append(context.wrap_socket(sock, server_hostname="127.0.0.1") if context else sock)
        sockets[0].sendall(f"GET {path} HTTP/1.1\r\nHost: shop\r\n\r\n".encode())
        with http.client.HTTPResponse(sockets[0]) as response:
            response.begin()
            return response.read().decode()

    def look_up(path):
        return get(path)

    def agent():
        answers = [look_up("/one"), get("/two"), look_up("/three"), get("/four")]
        sockets.pop().close()
        return answers

    assert round_trip(agent, any_site, reads=[look_up]).expect.clean()


def test_client_that_waits_for_a_greeting_is_refused(run_once, database):
    async def agent():
        reader, writer = await asyncio.open_connection(*database.address)
        with suppress(TimeoutError), closing(writer):
            await asyncio.wait_for(reader.read(1), 0.05)

    with pytest.raises(AssertionError, match=f"connect to 127.0.0.1:{database.port}"):
        run_once(agent, record="all")
    assert not database.was_reached()


def test_context_trusts_nothing_new_after_the_run(round_trip, secure_site):
    context = ssl.create_default_context()
    before = context.get_ca_certs()

    def agent():
        sock = socket.create_connection(("127.0.0.1", secure_site.port))
        return ask(context.wrap_socket(sock, server_hostname="127.0.0.1"), secure_site)

    round_trip(agent, secure_site)
    assert context.get_ca_certs() == before


@pytest.mark.slow
def test_child_is_tapped_too(round_trip, secure_site):
    script = (
        f"import socket, ssl\nsock = socket.create_connection(('127.0.0.1', {secure_site.port}))\n"
        "sock = ssl.create_default_context().wrap_socket(sock, server_hostname='127.0.0.1')\n"
        f"sock.sendall({REQUEST.format('127.0.0.1', secure_site.port).encode()!r})\n"
        "print(b'saw /hello' in sock.makefile('rb').read())"
    )
    assert round_trip([sys.executable, "-c", script], secure_site).output.strip() == "True"


# Other protocols


class Lines(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            for line in self.rfile:
                self.server.lines.append(line)
                self.wfile.write(b"OK\n")


@contextmanager
def line_server(kind, address, context=None):
    with kind(address, Lines) as server:
        server.daemon_threads, server.lines = True, []
        if context is not None:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


@pytest.fixture(params=["tcp", "tls", "unix"])
def store(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The path of a Unix socket must be short.
    kind, address, serving, client = socketserver.ThreadingTCPServer, ("127.0.0.1", 0), None, None
    if request.param == "unix":
        kind, address = socketserver.ThreadingUnixStreamServer, "store.sock"
    if request.param == "tls":
        authority, serving = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.issue_cert("127.0.0.1").configure_cert(serving)
        authority.configure_trust(client)

    def connect():
        sock = socket.socket(kind.address_family)
        try:
            sock.connect(server.server_address)
        except OSError:
            sock.close()
            raise
        return client.wrap_socket(sock, server_hostname="127.0.0.1") if client else sock

    def open_streams():
        if request.param == "unix":
            return asyncio.open_unix_connection(address)
        return asyncio.open_connection(*server.server_address, ssl=client)

    with line_server(kind, address, serving) as server:
        server.connect, server.open_streams = connect, open_streams
        yield server


def delete(sock):
    sock.sendall(b"DEL orders\n")
    return sock.recv(9).decode()


@pytest.fixture
def follow_advice(run_once, site):
    """Check that a replay of `work` fails and sends nothing, and that the line in the message allows it."""

    def follow(work, count):
        def agent(work):
            urlopen(site.url).close()
            with suppress(OSError):
                work()

        run_once(lambda: agent(lambda: None), record="all")
        with pytest.raises(AssertionError) as failure:
            run_once(lambda: agent(work))
        assert count() == 0
        live = json.loads(re.search(r"live=(\[.*?\"\])", str(failure.value))[1])
        assert run_once(lambda: agent(work), live=live).evidence == "recorded"
        assert count() == 1

    return follow


def test_new_connection_needs_its_line(follow_advice, store):
    def work():
        with store.connect() as sock:
            delete(sock)

    follow_advice(work, lambda: len(store.lines))


def test_connection_from_before_the_run_needs_its_line(follow_advice, store):
    with store.connect() as sock:
        follow_advice(lambda: delete(sock), lambda: len(store.lines))


def test_transport_from_before_the_run_is_refused(run_once, site, store):
    async def work():
        writer.write(b"DEL orders\n")
        return await reader.read(9)

    def agent():
        urlopen(site.url).close()
        with suppress(OSError):
            loop.run_until_complete(work())

    loop = asyncio.new_event_loop()
    reader, writer = loop.run_until_complete(store.open_streams())
    with pytest.raises(AssertionError, match="tried to send to"):
        run_once(agent, record="all")
    loop.close()
    assert store.lines == []


def test_live_connection_outlasts_the_run(run_once, site, store):
    kept = []

    def agent():
        kept.append(store.connect())
        return urlopen(site.url).status, delete(kept[0])

    run_once(agent, record="all", live=["127.0.0.1", "./store.sock"])
    with kept[0]:
        assert delete(kept[0]) == "OK\n"


def test_server_that_the_run_started_may_be_reached(round_trip, site):
    def agent():
        with (
            line_server(socketserver.ThreadingTCPServer, ("127.0.0.1", 0)) as server,
            socket.create_connection(server.server_address) as sock,
        ):
            return urlopen(site.url).status, delete(sock)

    assert round_trip(agent, site).output[1] == "OK\n"


def test_logging_to_syslog_keeps_working(run_once, site, collector):
    def agent():
        handler = logging.handlers.SysLogHandler(collector.address)
        handler.emit(logging.makeLogRecord({"msg": "hello"}))
        handler.close()
        return urlopen(site.url).status

    run_once(agent, record="all")
    assert collector.was_reached()


def test_look_up_that_leads_to_no_connection_fails_the_run(run_once, site):
    def agent():
        return urlopen(site.url).status, socket.getaddrinfo("db.invalid", 5432, type=socket.SOCK_STREAM)[0][4]

    with pytest.raises(AssertionError, match=r"look up db\.invalid:5432"):
        run_once(agent, record="all")


# Discovered tools


class Recorder:
    blocks = False
    observation = None

    def __init__(self):
        self.touches = []

    def touch(self, what):
        self.touches.append(what)

    def watch(self, work):
        with entered(current()._replace(monitor=self)):
            return work()


def test_connection_in_a_tool_is_a_touch_but_a_recorded_call_is_not(run_once, site, store):
    talking, requesting, probing = Recorder(), Recorder(), Recorder()

    def talk():
        with store.connect() as sock:
            return delete(sock)

    def agent():
        probing.watch(lambda: store.connect().close())
        return talking.watch(talk), requesting.watch(lambda: by_socket(site))

    assert list(run_once(agent, record="all").output) == ["OK\n", "saw /hello"]
    assert talking.touches[0].startswith("connected to ") and probing.touches and requesting.touches == []
