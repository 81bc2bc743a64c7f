import _socket
import asyncio
import http.client
import multiprocessing.forkserver
import multiprocessing.pool
import multiprocessing.util
import os
import socket
import ssl
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from contextlib import closing

import pytest
import requests
import urllib3

from harness.taps.inside import patches, reroute
from tests.support.server import STALL, Answer, Server

pytestmark = pytest.mark.filterwarnings("error::urllib3.exceptions.InsecureRequestWarning")


def connection_to(server):
    if server.url.startswith("https"):
        return http.client.HTTPSConnection("127.0.0.1", server.port)
    return http.client.HTTPConnection("127.0.0.1", server.port)


def with_http_client(server):
    connection = connection_to(server)

    def get(path):
        connection.request("GET", path)
        return connection.getresponse().read().decode()

    return get, connection


def with_urllib(server):
    opener = urllib.request.build_opener()
    return lambda path: opener.open(server.url + path).read().decode(), opener


def with_urllib3(server):
    pool = urllib3.connection_from_url(server.url, retries=False)
    return lambda path: pool.request("GET", path).data.decode(), pool


def with_requests(server):
    session = requests.Session()
    verify = getattr(server, "ca_file", True)
    return lambda path: session.get(server.url + path, verify=verify).text, session


@pytest.fixture(params=[with_http_client, with_urllib, with_urllib3, with_requests])
def get(request, any_site):
    """Fetches a path with a client that is older than every run."""
    get, client = request.param(any_site)
    with closing(client):
        yield get


def test_one_client_before_during_and_after_runs(get, any_site, round_trip):
    assert get("/before") == "saw /before"
    run = round_trip(lambda: [get("/a"), get("/b")], any_site)
    assert run.output == ["saw /a", "saw /b"]
    assert len(run.exchanges) == 2
    assert get("/after") == "saw /after"
    assert [seen.path for seen in any_site.seen] == ["/before", "/a", "/b", "/after"]


def test_kept_connection_follows_the_declared_function(get, any_site, round_trip):
    def look_up():
        return get("/inside")

    run = round_trip(lambda: [get("/a"), look_up(), get("/b")], any_site, reads=[look_up])
    assert run.output == ["saw /a", "saw /inside", "saw /b"]
    assert [exchange.parent for exchange in run.exchanges] == [None, None, 1, None]


def test_tunnel_of_an_earlier_run_is_not_reused_while_the_patches_stay(get, any_site, round_trip):
    release = patches.acquire(reroute.install)  # As an overlapping run would.
    try:
        assert round_trip(lambda: get("/a"), any_site).output == "saw /a"
        assert get("/after") == "saw /after"
    finally:
        release()


def test_agent_sees_its_own_url(secure_site, round_trip):
    url = secure_site.url + "/a?b=1"
    run = round_trip(lambda: [requests.get(url).url, urllib.request.urlopen(url).url], secure_site)
    assert run.output == [url, url]
    assert secure_site.seen[0].headers["host"] == f"127.0.0.1:{secure_site.port}"


def test_body_arrives_whole(site, round_trip):
    round_trip(lambda: requests.post(site.url, data=iter([b"ab", bytes(range(256))])).text, site)
    assert site.seen[0].body == b"ab" + bytes(range(256))


@pytest.mark.parametrize("client", ["requests", "urllib"])
def test_client_with_the_users_own_proxy(any_site, round_trip, database, client):
    proxies = dict.fromkeys(["http", "https"], f"http://me:pw@127.0.0.1:{database.port}")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))

    def get(path):
        if client == "urllib":
            return opener.open(any_site.url + path, timeout=5).read().decode()
        return session.get(any_site.url + path, proxies=proxies, timeout=5).text

    with requests.Session() as session:
        assert round_trip(lambda: [get("/a"), get("/b")], any_site).output == ["saw /a", "saw /b"]
    assert not database.was_reached()
    assert "proxy-authorization" not in any_site.seen[0].headers


def test_one_connection_to_a_forwarding_proxy_serves_two_hosts(site, round_trip, database):
    with Server(lambda seen: "other") as other, requests.Session() as session:
        proxies = {"http": f"http://127.0.0.1:{database.port}"}

        def agent():
            return [session.get(url, proxies=proxies, timeout=5).text for url in (site.url, other.url)]

        assert round_trip(agent, site, other).output == ["saw /", "other"]


def test_clients_raise_their_own_exceptions(run_once):
    def agent():
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(server.url + "/missing")
        with pytest.raises(requests.ReadTimeout):
            requests.get(server.url, timeout=0.1)
        with pytest.raises(TimeoutError):
            urllib.request.urlopen(server.url, timeout=0.1)
        return "all three"

    with Server(lambda seen: Answer(status=404) if seen.path == "/missing" else STALL) as server:
        assert run_once(agent, record="all").output == "all three"


def test_connection_over_a_unix_socket_is_left_alone(site, run_once):
    def agent():
        urllib.request.urlopen(site.url).close()
        ours, theirs = socket.socketpair()
        with theirs, closing(http.client.HTTPConnection("docker")) as connection:
            connection.sock = ours
            connection.request("GET", "/version")
            return theirs.recv(12).decode()

    assert run_once(agent, record="all").output == "GET /version"


def test_connection_that_makes_its_own_socket_is_tapped_there(site, round_trip):
    class Pinned(urllib3.connection.HTTPConnection):
        def _new_conn(self):
            return socket.create_connection(("127.0.0.1", site.port))

    with urllib3.HTTPConnectionPool("label", retries=False) as pool:
        pool.ConnectionCls = Pinned
        pool.request("GET", "/before")
        round_trip(lambda: pool.request("GET", "/during").data, site)
    assert [seen.path for seen in site.seen] == ["/before", "/during"]


def test_thread_left_over_from_a_run_never_connects(get, any_site, run_once):
    run_is_over, errors = threading.Event(), []

    def late():
        run_is_over.wait(20)
        try:
            get("/late")
        except (OSError, urllib3.exceptions.HTTPError) as error:
            errors.append(error)

    thread = threading.Thread(target=late)

    def agent():
        thread.start()
        return get("/a")

    try:
        run_once(agent, record="all")
    finally:
        run_is_over.set()
        thread.join()
    assert "after its run had ended" in str(errors[0])
    assert [seen.path for seen in any_site.seen] == ["/a"]


def test_every_patch_is_gone_after_the_run(site, run_once):
    targets = [
        *(os, socket, _socket, socket.socket, ssl.SSLSocket, asyncio.BaseEventLoop, subprocess.Popen),
        *(multiprocessing.util, multiprocessing.forkserver, multiprocessing.pool.Pool, threading.Thread),
        multiprocessing.context.ForkServerProcess,
        *(http.client.HTTPConnection, http.client.HTTPSConnection),
        *(urllib3.connection.HTTPConnection, urllib3.connection.HTTPSConnection),
    ]

    def snapshot():
        functions = [{k: v for k, v in vars(target).items() if callable(v)} for target in targets]
        return functions, list(sys.meta_path), dict(os.environ)

    before, during = snapshot(), []
    run_once(lambda: during.append(snapshot()) or requests.get(site.url).text, record="all")
    assert during != [before]
    assert snapshot() == before
