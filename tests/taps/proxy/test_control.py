"""Delays, stops and the control channel, behind a scripted run whose clock moves only when it is skipped."""

import base64
import json
import queue
import select
import socket
import ssl
import threading
import time
from contextlib import ExitStack

import psutil
import pytest

from harness.core.errors import UsageError
from harness.core.exchange import Chunk, Delivery, HttpReply
from harness.taps.inside.scope import RunEnded
from harness.taps.proxy import Proxy
from tests.support.server import STALL, Answer, Server
from tests.taps.proxy.parts import PATIENCE, read_head

REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
PLAIN = HttpReply(200, chunks=(Chunk(0, b"hello"),))
STREAM = HttpReply(200, chunks=(Chunk(0, b"one"), Chunk(0, b"two")), streamed=True)


class Script:
    """The port, and each of its calls. What the proxy tells it goes into `events`."""

    def __init__(self):
        self.delivery, self.buffered, self.replacement = Delivery(PLAIN), False, None
        self.index, self.outgoing = 0, None
        self.events, self.parents = queue.SimpleQueue(), []
        self.may_stop = threading.Event()
        self.time, self.held = 0.0, False

    def next(self):
        return self.events.get(timeout=PATIENCE)

    def open(self, request, parent=None):
        self.parents.append(parent)
        if isinstance(self.delivery, BaseException):
            raise self.delivery
        return self

    def now(self):
        return self.time

    def skip(self, seconds):
        self.time += seconds

    def turn(self, step, point):
        return None

    def next_turn(self):
        return None

    def is_holding(self):
        return self.held

    def holding(self):
        self.held = True

    def hang(self):
        self.events.put("hang")

    def report(self, kind, message):
        self.events.put((kind, message))

    def stop(self):
        self.events.put("stop")
        self.may_stop.wait(PATIENCE)

    def is_queued(self, *, can_wait=True):
        return False

    def head(self, status, headers):
        self.events.put(status)

    def data(self, chunk):
        pass

    def finish(self, ending, detail=None):
        self.events.put(("finish", ending))
        return self.replacement

    def delivered(self, ending):
        self.events.put(("delivered", ending))


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def proxy(script):
    with Proxy(script, {}) as proxy:
        yield proxy
        script.may_stop.set()


@pytest.fixture
def server():
    with Server(lambda seen: STALL if seen.path == "/stall" else Answer(stream=[b"real"])) as server:
        yield server


@pytest.fixture
def tunnel(proxy, server):
    def open_(address=f"127.0.0.1:{server.port}", user="harness", extra=""):
        sock = stack.enter_context(socket.create_connection(("127.0.0.1", proxy.port), PATIENCE))
        credentials = base64.b64encode(f"{user}:{proxy.token}".encode()).decode()
        head = f"CONNECT {address} HTTP/1.1\r\nHost: x\r\nProxy-Authorization: Basic {credentials}\r\n"
        sock.sendall(f"{head}{extra}\r\n".encode())
        assert b" 200 " in read_head(sock)
        return sock

    with ExitStack() as stack:
        yield open_


@pytest.fixture
def ask(tunnel):
    with tunnel("harness.control:0").makefile("rw") as channel:

        def ask(**message):
            print(json.dumps(message), file=channel, flush=True)
            return json.loads(channel.readline())

        yield ask


def settled(proxy):
    deadline = time.monotonic() + PATIENCE
    while not (state := proxy.poll())[0]:
        assert time.monotonic() < deadline
        time.sleep(0.002)
    return state[1]


def is_silent(sock):
    return not select.select([sock], [], [], 0)[0]


def read_until(sock, end):
    data = b""
    while not data.endswith(end):
        data += (byte := sock.recv(1))
        assert byte
    return data


def test_a_delay_runs_on_the_runs_clock(script, proxy, tunnel, ask):
    script.delivery = Delivery(PLAIN, delay=600)
    (sock := tunnel()).sendall(REQUEST)
    assert settled(proxy) == 600
    assert ask(op="skip", seconds=599) == {}
    assert settled(proxy) == 1
    assert is_silent(sock)
    proxy.skip(1)
    read_until(sock, b"hello")
    assert script.events.get_nowait() == ("delivered", "complete")
    assert settled(proxy) is None


def test_a_delivery_that_is_due_is_not_quiet(script, proxy, tunnel):
    script.delivery = Delivery(PLAIN, delay=600)
    (sock := tunnel()).sendall(REQUEST)
    settled(proxy)
    script.time = 600
    assert not proxy.poll()[0] or not is_silent(sock)


def test_a_client_that_gives_up_is_accounted_for_before_it_is_quiet(script, proxy, tunnel):
    script.delivery = Delivery(PLAIN, delay=600)
    (sock := tunnel()).sendall(REQUEST)
    settled(proxy)
    sock.close()
    assert settled(proxy) is None
    assert script.events.get_nowait() == ("delivered", "stalled")


@pytest.mark.parametrize("way", ["thread", "channel"])
def test_quiet_means_that_every_request_so_far_is_answered(proxy, tunnel, ask, way):
    sock = tunnel()
    for _ in range(300):
        sock.sendall(REQUEST)
        while not (proxy.poll()[0] if way == "thread" else ask(op="poll")["quiet"]):
            pass
        assert not is_silent(sock)
        read_until(sock, b"hello")


def test_a_new_connection_or_half_a_request_is_not_quiet(proxy, tunnel, monkeypatch):
    monkeypatch.setattr("harness.taps.proxy.client.FIRST_REQUEST_WAIT", 60)
    with socket.create_connection(("127.0.0.1", proxy.port)):
        assert not proxy.poll()[0]
    (sock := tunnel()).sendall(REQUEST)
    settled(proxy)
    for byte in b"PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\na":
        sock.sendall(bytes([byte]))
        assert not proxy.poll()[0]


def test_half_a_tls_record_is_not_quiet(proxy, tunnel):
    context = ssl.create_default_context(cafile=proxy.variables(False)["SSL_CERT_FILE"])
    with context.wrap_socket(tunnel(), server_hostname="127.0.0.1") as sock:
        sock.sendall(REQUEST)
        read_until(sock, b"hello")
        settled(proxy)
        socket.socket.send(sock, b"\x17\x03\x03\x00\x40half")
        assert not any(proxy.poll()[0] for _ in range(20))


def test_an_unflushed_reply_is_not_quiet(script, proxy, tunnel):
    script.delivery = Delivery(HttpReply(200, chunks=(Chunk(0, bytes(32 << 20)),)))
    (sock := tunnel()).sendall(REQUEST)
    read_head(sock)
    assert not proxy.poll()[0]
    sock.close()
    assert script.next() == ("delivered", "abandoned")


def test_a_real_call_is_not_quiet_and_closing_ends_it_as_stalled(script, proxy, tunnel, server):
    script.delivery = None
    tunnel().sendall(b"GET /stall HTTP/1.1\r\nHost: x\r\n\r\n")
    while not server.seen:
        assert not proxy.poll()[0]
    assert not proxy.poll()[0]
    proxy.close()
    assert script.events.get_nowait() == ("finish", "stalled")


def test_a_held_call_is_quiet_until_the_proxy_closes(script, proxy, tunnel, ask):
    script.delivery = Delivery(PLAIN, "stalled")
    (sock := tunnel()).sendall(REQUEST)
    assert b"content-length: 6" in read_until(sock, b"hello")
    settled(proxy)
    assert ask(op="poll") == {"quiet": True, "next": None, "holding": True}
    proxy.close()
    assert script.events.get_nowait() == ("delivered", "stalled")


@pytest.mark.parametrize(
    ("reply", "stop_at", "before", "after"),
    [
        (STREAM, 0, b"", b"two\r\n0\r\n\r\n"),
        (STREAM, 1, b"one\r\n", b"two\r\n0\r\n\r\n"),
        (STREAM, 9, b"two\r\n", b"0\r\n\r\n"),
        (PLAIN, 1, b"hell", b"o"),
    ],
)
def test_a_call_is_held_until_the_stop_is_delivered(script, proxy, tunnel, reply, stop_at, before, after):
    script.delivery = Delivery(reply, stop_at=stop_at)
    (sock := tunnel()).sendall(REQUEST)
    assert script.next() == "stop"
    read_until(sock, before)
    assert not proxy.poll()[0]
    assert is_silent(sock)
    script.may_stop.set()
    read_until(sock, after)
    assert script.events.get_nowait() == ("delivered", "complete")


def test_an_agent_that_obeys_a_stop_has_abandoned_the_reply(script, tunnel):
    script.delivery = Delivery(STREAM, stop_at=1)
    (sock := tunnel()).sendall(REQUEST)
    assert script.next() == "stop"
    sock.close()
    script.may_stop.set()
    assert script.next() == ("delivered", "abandoned")


def test_a_buffered_reply_is_replaced_by_what_finish_returns(script, tunnel):
    script.delivery, script.buffered, script.replacement = None, True, Delivery(PLAIN)
    (sock := tunnel()).sendall(REQUEST)
    assert b"real" not in read_until(sock, b"hello")
    assert [script.next() for _ in range(3)] == [200, ("finish", "complete"), ("delivered", "complete")]


def test_the_other_ops(script, ask):
    assert ask(op="hang") == ask(op="refuse", message="went round") == {}
    assert [script.next(), script.next()] == ["hang", ("bypass", "went round")]
    for message in [{}, {"op": "other"}, {"op": "skip", "seconds": -1}, {"op": "skip", "seconds": "1"}]:
        assert "error" in ask(**message)


def test_a_parent_comes_by_header_or_by_user_name(script, proxy, tunnel):
    assert proxy.variables(False, parent=7)["https_proxy"] == proxy.url.replace("harness:", "harness-7:")
    for sock in [tunnel(), tunnel(user="harness-7"), tunnel(user="harness-7", extra="harness-parent: 0\r\n")]:
        sock.sendall(REQUEST)
        read_until(sock, b"hello")
    assert script.parents == [None, 7, 0]


@pytest.mark.parametrize("error", [RunEnded(), KeyError("surprise")])
def test_an_exception_resets_the_connection_and_only_an_unexpected_one_is_reported(script, tunnel, error):
    script.delivery = error
    (sock := tunnel()).sendall(REQUEST)
    with pytest.raises(ConnectionResetError):
        sock.recv(1)
    if isinstance(error, KeyError):
        assert "KeyError: 'surprise'" in script.events.get_nowait()[1]
    assert script.events.empty()


def test_bad_usage_is_explained(script, proxy):
    with pytest.raises(UsageError, match=f"cannot listen on 127.0.0.1:{proxy.port}"):
        Proxy(script, {}, proxy.port)
    with pytest.raises(UsageError, match="not a full URL"):
        proxy.base_url("api.test/v1")
    assert proxy.base_url("https://api.test:443/v1").endswith(
        f":{proxy.port}/{proxy.token}/https/api.test/v1"
    )


def test_closing_leaves_nothing_behind(script, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    proxy = Proxy(script, {})
    proxy.variables(True)
    with socket.create_connection(("127.0.0.1", proxy.port)):
        proxy.close()
        proxy.close()
    assert proxy.poll() == (False, None)
    assert set(threading.enumerate()) <= threads
    assert psutil.Process().num_fds() <= descriptors
    assert list(tmp_path.iterdir()) == []
