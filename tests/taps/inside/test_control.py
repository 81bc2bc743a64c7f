import base64
import json
import os
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.taps.inside.control import Control, open_tunnel


class Echo(socketserver.StreamRequestHandler):
    """Plays the proxy: answers each line with that line and the number of its connection."""

    def handle(self):
        head = list(iter(lambda: self.rfile.readline().decode().strip(), ""))
        self.server.heads.append(head)
        if "Proxy-Authorization: Basic " + base64.b64encode(b"harness:right").decode() not in head:
            self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            return
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        for line in self.rfile:
            message = json.loads(line)
            if message.get("op") == "hang up":
                return
            self.wfile.write(json.dumps({**message, "channel": self.client_address[1]}).encode() + b"\n")


@pytest.fixture
def proxy():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo, bind_and_activate=False) as server:
        server.heads, server.daemon_threads, server.request_queue_size = [], True, 64
        server.server_bind()
        server.server_activate()
        server.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def control(proxy):
    control = Control(proxy.port, "right")
    yield control
    control.close()


def test_tunnel_names_its_target_and_headers(proxy):
    open_tunnel(proxy.port, "right", "shop.test:443", {"harness-scheme": "https"}).close()
    assert proxy.heads[0][0] == "CONNECT shop.test:443 HTTP/1.1"
    assert "harness-scheme: https" in proxy.heads[0]


def test_refused_tunnel_says_so(proxy):
    with pytest.raises(ConnectionRefusedError, match=r"shop\.test:443.*407"):
        open_tunnel(proxy.port, "wrong", "shop.test:443", {})


def test_connects_lazily_and_keeps_the_channel(proxy, control):
    assert proxy.heads == []
    assert control.ask({})["channel"] == control.ask({})["channel"]


def test_each_thread_gets_its_own_answer(control):
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: control.ask({"n": n})["n"], range(200))) == list(range(200))


def test_recovers_from_a_closed_channel(control):
    with pytest.raises(ConnectionResetError, match="closed the connection"):
        control.ask({"op": "hang up"})
    assert control.ask({"n": 1})["n"] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_copy_opens_its_own_channel(control):
    channel = control.ask({})["channel"]
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(0 if control.ask({})["channel"] != channel else 1)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
    assert control.ask({})["channel"] == channel
