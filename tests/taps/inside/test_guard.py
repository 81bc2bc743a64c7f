"""Connections aim at loopback only, and look-ups are bare audit events, so nothing can leave the machine."""

import _socket
import asyncio
import ftplib
import socket
import sys
import threading
from contextlib import suppress
from urllib.request import urlopen

import pytest


@pytest.fixture
def attempt(run_once, site):
    """Run an agent that does `work` and one tapped call, since a run with no traffic never passes."""

    def run(work, **options):
        def agent():
            urlopen(site.url).close()
            return work()

        return run_once(agent, **{"record": "all", **options})

    return run


def swallowed(work, *args):
    def run():
        with suppress(OSError):
            work(*args)

    return run


def connect(address):
    socket.create_connection(address).close()


def connect_ex(address):
    with socket.socket() as sock:
        sock.connect_ex(address)


def connect_in_c(address):
    sock = _socket.socket()
    try:
        sock.connect(address)
    finally:
        sock.close()


def connect_async(address):
    async def main():
        _, writer = await asyncio.open_connection(*address)
        writer.close()

    asyncio.run(main())


def connect_in_a_thread(address):
    thread = threading.Thread(target=swallowed(connect, address))
    thread.start()
    thread.join()


CONNECTIONS = [connect, connect_ex, connect_in_c, connect_async, connect_in_a_thread]


@pytest.mark.parametrize("how", CONNECTIONS)
def test_swallowed_connection_fails_the_run(attempt, database, how):
    with pytest.raises(AssertionError, match=f"connect to 127.0.0.1:{database.port}"):
        attempt(swallowed(how, database.address))
    assert not database.was_reached()


@pytest.mark.parametrize("how", CONNECTIONS)
def test_live_host_is_reached(attempt, database, how):
    attempt(lambda: how(database.address), live=[f"localhost:{database.port}"])
    assert database.was_reached()


def test_live_covers_only_its_own_port(attempt, database):
    with pytest.raises(AssertionError, match=str(database.port)):
        attempt(swallowed(connect, database.address), live=[f"127.0.0.1:{database.port - 1}"])
    assert not database.was_reached()


def test_replay_is_guarded_too(attempt, database):
    attempt(lambda: None)
    with pytest.raises(AssertionError, match=str(database.port)):
        attempt(swallowed(connect, database.address), record="none")
    assert not database.was_reached()


def test_message_names_the_library_the_line_and_the_remedies(attempt, database):
    with pytest.raises(AssertionError) as failure:
        attempt(swallowed(lambda: ftplib.FTP(timeout=1).connect(*database.address)))
    for part in ("ftplib (called from ", "test_guard.py:", "`live`", "`reads` or `effects`"):
        assert part in str(failure.value)
    assert f'live=["127.0.0.1:{database.port}"]' in str(failure.value)


def test_declared_function_may_connect_while_it_really_runs(attempt, database):
    def query():
        connect(database.address)
        return "3 rows"

    assert attempt(query, reads=[query]).output == "3 rows"
    assert database.was_reached()
    assert attempt(query, reads=[query], record="none").output == "3 rows"
    assert not database.was_reached()


def test_nothing_is_refused_after_the_run(attempt, database):
    attempt(lambda: None)
    connect(database.address)
    assert database.was_reached()


DATAGRAMS = {
    "sendto": lambda sock, address: sock.sendto(b"x", address),
    "sendmsg": lambda sock, address: sock.sendmsg([b"x"], [], 0, address),
    "connected send": lambda sock, address: (sock.connect(address), sock.send(b"x")),
    "connected sendall": lambda sock, address: (sock.connect(address), sock.sendall(b"x")),
    "connected sendmsg": lambda sock, address: (sock.connect(address), sock.sendmsg((b"x", b"y"))),
}


@pytest.mark.parametrize("send", DATAGRAMS.values(), ids=DATAGRAMS)
def test_datagram_needs_a_live_host(attempt, collector, send):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        with pytest.raises(AssertionError, match=f"datagram to 127.0.0.1:{collector.port}"):
            attempt(swallowed(send, sock, collector.address))
        assert not collector.was_reached()
        attempt(swallowed(send, sock, collector.address), live=[f"127.0.0.1:{collector.port}"])
        assert collector.was_reached()


def test_agent_may_learn_its_own_address(attempt, collector):
    def own_address():
        with socket.socket(type=socket.SOCK_DGRAM) as sock:
            sock.connect(collector.address)
            return sock.getsockname()[0]

    assert attempt(own_address).output == "127.0.0.1"
    assert not collector.was_reached()


def test_local_sockets_are_fine(attempt, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The path of a Unix socket must be short.

    def work():
        with socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX) as server:
            server.bind("socket")
            server.listen()
            with socket.socket(socket.AF_UNIX) as client:
                client.connect("socket")
        left, right = socket.socketpair()
        with left, right:
            left.sendall(b"hello")
            return right.recv(5).decode()

    assert attempt(work).output == "hello"


@pytest.mark.parametrize(
    "event",
    [
        ("socket.getaddrinfo", "db.invalid", 5432, 0, 0, 0),
        ("socket.getaddrinfo", b"db.invalid", None, 0, 0, 0),
        ("socket.gethostbyname", "db.invalid"),
        ("socket.gethostbyaddr", "192.0.2.1"),
        ("socket.getnameinfo", ("192.0.2.1", 80)),
    ],
)
def test_look_up_needs_a_live_host(attempt, event):
    with pytest.raises(AssertionError, match=r"look up (db\.invalid|192\.0\.2\.1)"):
        attempt(swallowed(sys.audit, *event))
    attempt(lambda: sys.audit(*event), live=["db.invalid:5432", "192.0.2.1"])


@pytest.mark.parametrize("host", [None, "", "localhost", "192.0.2.1", "::1"])
def test_look_up_that_stays_on_the_machine_is_fine(attempt, host):
    assert attempt(lambda: sys.audit("socket.getaddrinfo", host, 80, 0, 0, 0)).status == "completed"


def test_name_given_straight_to_connect_is_refused_before_its_look_up(attempt, monkeypatch):
    reached = []
    monkeypatch.setattr(socket.socket, "connect_ex", lambda sock, address: reached.append(address))
    with pytest.raises(AssertionError, match=r"connect to db\.invalid:5432"):
        attempt(swallowed(connect_ex, ("db.invalid", 5432)))
    assert reached == []


def test_addresses_of_a_live_name_count_as_that_name(attempt, database, monkeypatch):
    real = _socket.getaddrinfo
    monkeypatch.setattr(_socket, "getaddrinfo", lambda host, *rest: real("127.0.0.1", *rest))
    attempt(lambda: connect(("orders.invalid", database.port)), live=[f"orders.invalid:{database.port}"])
    assert database.was_reached()
