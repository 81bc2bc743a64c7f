"""Agents and remote sides for the proxy's tests."""

import contextlib
import select
import socket
import socketserver
import ssl
import sys
import textwrap
import threading
from urllib.parse import urlsplit

import harness

PATIENCE = 20
"""Only a failing test waits this long."""

PRELUDE = """
import base64, os, socket, ssl, sys, urllib.parse, urllib.request
proxy = urllib.parse.urlsplit(os.environ["https_proxy"])
auth = "Proxy-Authorization: Basic " + base64.b64encode(f"harness:{proxy.password}".encode()).decode()
def connect():
    return socket.create_connection((proxy.hostname, proxy.port), 20)
def head(sock):
    data = b""
    while not data.endswith(b"\\r\\n\\r\\n") and (byte := sock.recv(1)):
        data += byte
    return data.decode()
def tunnel(address, *headers):
    sock = connect()
    sock.sendall("\\r\\n".join([f"CONNECT {address} HTTP/1.1", "Host: x", auth, *headers, "", ""]).encode())
    assert " 200 " in head(sock)
    return sock
def rest(sock):
    return sock.makefile("rb").read().decode()
"""


def python(code, *arguments):
    """A child that knows the proxy only by its variables: -I keeps the harness's Python hooks out."""
    return [sys.executable, "-I", "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]


def curl(*arguments):
    return ["curl", "-sS", "--max-time", str(PATIENCE), *map(str, arguments)]


def tolerant(command):
    """Prints the command's exit code, and succeeds."""
    return ["sh", "-c", '"$@"; echo " exit $?"', "sh", *command]


def record(cassette, command):
    with harness.Replay(cassette, record="all") as replay:
        return replay.run(command)


def replay(cassette, command, **options):
    with harness.Replay(cassette, **options) as replay:
        return replay.run(command)


def both(cassette, server, command):
    """Record, then replay with the server gone. The agent must not be able to tell the difference."""
    with server:
        recorded = record(cassette, command)
    replayed = replay(cassette, command)
    assert replayed.output == recorded.output
    assert endings(replayed) == endings(recorded)
    return recorded


def endings(run):
    return sorted(exchange.ending for exchange in run.exchanges)


def read_head(sock):
    data = b""
    while not data.endswith(b"\r\n\r\n") and (byte := sock.recv(1)):
        data += byte
    return data


class RawServer(socketserver.ThreadingTCPServer):
    """Hands each connection's socket to `talk`."""

    daemon_threads = True

    def __init__(self, talk):
        super().__init__(("127.0.0.1", 0), lambda sock, *_: talk(sock))
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class UserProxy(RawServer):
    """The proxy that a user already has. It reaches only the given server, whatever name is asked for."""

    def __init__(self, server=None, certificate=None):
        self.heads = []
        self._server, self._certificate = server, certificate
        super().__init__(self._talk)

    def _talk(self, client):
        if self._certificate is not None:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._certificate.configure_cert(context)
            client = context.wrap_socket(client, server_side=True)
        with client:
            head = read_head(client)
            self.heads.append(head.decode())
            if self._server is None:
                return client.sendall(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")
            with socket.create_connection(("127.0.0.1", self._server.port)) as server:
                method, target, others = head.split(b" ", 2)
                if method == b"CONNECT":
                    client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                else:
                    server.sendall(b" ".join([method, urlsplit(target).path, others]))
                _splice(client, server)


def _splice(first, second):
    with contextlib.suppress(OSError):
        while ready := select.select([first, second], [], [], PATIENCE)[0]:
            for source in ready:
                if not (data := source.recv(1 << 16)):
                    return
                (second if source is first else first).sendall(data)
