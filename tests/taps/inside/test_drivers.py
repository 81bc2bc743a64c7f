"""Clients with C cores. They aim only at a PostgreSQL server and at listeners that these tests start."""

import asyncio
import ctypes
import json
import re
import socket
import sys
from contextlib import closing, suppress
from urllib.request import urlopen

import psycopg
import pytest
import uvloop

from tests.support import postgres

INSERT = "INSERT INTO refunds VALUES ('A3')"


@pytest.fixture(scope="module")
def server_url():
    with postgres.server() as url:
        yield url


@pytest.fixture
def url(server_url):
    with psycopg.connect(server_url) as connection:
        connection.execute("DROP TABLE IF EXISTS refunds; CREATE TABLE refunds (id text)")
    return server_url


def rows(url):
    with psycopg.connect(url) as connection:
        return connection.execute("SELECT count(*) FROM refunds").fetchone()[0]


@pytest.fixture
def replay_with(run_once, site):
    """Replay an agent that also does `work`, and swallows its errors."""

    def agent(work):
        urlopen(site.url).close()
        with suppress(Exception):
            work()

    run_once(lambda: agent(lambda: None), record="all")
    return lambda work, **options: run_once(lambda: agent(work), **options)


def advice(replay_with, work):
    with pytest.raises(AssertionError) as failure:
        replay_with(work)
    return json.loads(re.search(r"live=(\[.*?\"\])", str(failure.value))[1])


def check_blocked_until_live(replay_with, url, work):
    live = advice(replay_with, work)
    assert rows(url) == 0 and live[0].endswith("/.s.PGSQL.5432")
    assert replay_with(work, live=live).evidence == "recorded"
    assert rows(url) == 1


def insert(connection):
    connection.cursor().execute(INSERT)
    connection.commit()


@pytest.fixture(params=["psycopg", "psycopg2"])
def connect(request):
    return pytest.importorskip(request.param).connect


@pytest.mark.slow
def test_new_connection(replay_with, url, connect):
    def work():
        with closing(connect(url)) as connection:
            insert(connection)

    check_blocked_until_live(replay_with, url, work)


@pytest.mark.slow
def test_connection_from_before_the_run(replay_with, url, connect):
    with closing(connect(url)) as connection:
        check_blocked_until_live(replay_with, url, lambda: insert(connection))
        insert(connection)
    assert rows(url) == 2


@pytest.mark.slow
def test_async_psycopg(replay_with, url):
    async def work():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await connection.execute(INSERT)

    check_blocked_until_live(replay_with, url, lambda: asyncio.run(work()))


@pytest.mark.slow
def test_pool_may_fill_itself_but_not_be_used(replay_with, url):
    def work():
        with pool.connection() as connection:
            connection.execute(INSERT)

    with pytest.importorskip("psycopg_pool").ConnectionPool(url, min_size=1, open=True) as pool:
        pool.wait()
        replay_with(lambda: (pool.resize(2), pool.wait()))
        check_blocked_until_live(replay_with, url, work)


@pytest.mark.slow
@pytest.mark.parametrize("is_early", [True, False])
def test_asyncpg_under_uvloop(replay_with, url, is_early):
    asyncpg = pytest.importorskip("asyncpg")

    async def work():
        connection = early or await asyncpg.connect(url)
        await connection.execute(INSERT)
        await connection.close()

    with closing(uvloop.new_event_loop()) as loop:
        early = loop.run_until_complete(asyncpg.connect(url)) if is_early else None
        check_blocked_until_live(replay_with, url, lambda: loop.run_until_complete(work()))


@pytest.mark.slow
def test_declared_tool_writes_only_while_recording(run_once, url):
    def refund():
        insert(connection)

    with psycopg.connect(url) as connection:
        run_once(refund, effects=[refund], record="all")
        run_once(refund, effects=[refund])
    assert rows(url) == 1


def test_message_gives_the_host_and_port(replay_with, database, connect):
    dsn = f"postgresql://shop@127.0.0.1:{database.port}/shop?connect_timeout=2"
    assert advice(replay_with, lambda: connect(dsn)) == [f"127.0.0.1:{database.port}"]
    assert not database.was_reached()


def with_pycurl(module, port):
    with closing(module.Curl()) as curl:
        curl.setopt(module.URL, f"http://127.0.0.1:{port}/")
        curl.setopt(module.WRITEFUNCTION, len)
        curl.setopt(module.TIMEOUT, 2)
        curl.perform()


def with_zmq(module, port):
    with module.Context() as context, context.socket(module.PUSH) as sock:
        sock.connect(f"tcp://127.0.0.1:{port}")


CLIENTS = {
    "pycurl": with_pycurl,
    "curl_cffi": lambda module, port: module.get(f"http://127.0.0.1:{port}/", timeout=2),
    "zmq": with_zmq,
    "pymssql": lambda module, port: module.connect("127.0.0.1", port=str(port), login_timeout=1),
    "oracledb": lambda module, port: module.connect(user="a", password="b", dsn=f"127.0.0.1:{port}/shop"),
    "confluent_kafka": lambda module, port: module.Producer({"log_level": 0}).produce("refunds", b"A3"),
    "pyodbc": lambda module, port: module.connect(f"Server=127.0.0.1,{port}"),
    "MySQLdb": lambda module, port: module.connect(host="127.0.0.1", port=port, connect_timeout=1),
    "mariadb": lambda module, port: module.connect(host="127.0.0.1", port=port, connect_timeout=1),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_other_driver_is_refused(replay_with, database, name):
    module = pytest.importorskip(name, exc_type=ImportError)
    live = advice(replay_with, lambda: CLIENTS[name](module, database.port))
    assert live in ([name], [f"127.0.0.1:{database.port}"]) and not database.was_reached()


def test_native_http_client_makes_the_run_live(replay_with, site):
    pycurl = pytest.importorskip("pycurl")
    run = replay_with(lambda: with_pycurl(pycurl, site.port), live=["pycurl"])
    assert run.evidence == "live" and len(site.seen) == 2


@pytest.mark.slow
def test_native_http_client_in_a_child_is_recorded(round_trip, site):
    pytest.importorskip("pycurl")
    script = f"import pycurl; c = pycurl.Curl(); c.setopt(pycurl.URL, '{site.url}/a'); print(c.perform_rs())"
    assert round_trip([sys.executable, "-c", script], site).output.strip() == "saw /a"


def test_zmq_socket_from_before_the_run_is_refused(replay_with, database):
    zmq = pytest.importorskip("zmq")
    with zmq.Context() as context, context.socket(zmq.PUSH) as sock:
        sock.linger = 0
        sock.connect(f"tcp://127.0.0.1:{database.port}")
        with pytest.raises(AssertionError, match=f"tried to connect to 127.0.0.1:{database.port}"):
            replay_with(lambda: sock.send_json("A3"))


def test_zmq_within_the_run_keeps_working(round_trip, site):
    zmq = pytest.importorskip("zmq")

    def agent():
        with zmq.Context() as context, context.socket(zmq.PULL) as inbox, context.socket(zmq.PUSH) as outbox:
            outbox.connect(f"tcp://127.0.0.1:{inbox.bind_to_random_port('tcp://127.0.0.1')}")
            outbox.send(b"hello")
            return urlopen(site.url).status, inbox.recv().decode()

    assert round_trip(agent, site).output[1] == "hello"


# The backstop


@pytest.fixture
def libc():
    if sys.platform != "linux":
        pytest.skip("Only Linux counts the bytes that a socket has sent")
    return ctypes.CDLL(None)


def test_unknown_library_that_uses_an_older_connection_fails_the_run(replay_with, database, libc):
    with socket.create_connection(database.address) as sock:
        replay_with(lambda: None)
        live = advice(replay_with, lambda: libc.send(sock.fileno(), b"x", 1, 0))
        assert live == [f"127.0.0.1:{database.port}"]
        assert replay_with(lambda: libc.send(sock.fileno(), b"x", 1, 0), live=live).evidence == "live"


def test_unknown_library_that_opens_a_connection_fails_the_run(replay_with, database, libc):
    address = bytes(ctypes.c_ushort(socket.AF_INET)) + database.port.to_bytes(2) + bytes([127, 0, 0, 1])
    with socket.socket() as sock:
        live = advice(replay_with, lambda: libc.connect(sock.fileno(), address + bytes(8), 16))
    assert live == [f"127.0.0.1:{database.port}"]


def test_unknown_library_may_be_used_by_a_declared_tool(run_once, database, libc):
    def refund():
        return libc.send(sock.fileno(), b"x", 1, 0)

    with socket.create_connection(database.address) as sock:
        run_once(refund, effects=[refund], record="all")
        assert run_once(refund, effects=[refund]).output == 1
