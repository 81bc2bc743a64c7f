import gzip
import hashlib
import threading

import brotli
import pytest
import zstandard

from tests.support.server import Answer, Server
from tests.taps.proxy.parts import PATIENCE, RawServer, both, curl, python, read_head, record, replay


def echo(seen):
    return Answer(seen.body, headers={"content-type": "application/octet-stream"})


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("br", brotli.compress), ("zstd", zstandard.compress)]
)
def test_an_encoded_reply_passes_untouched_and_replays_with_no_decoder(cassette, encoding, compress):
    packed = compress(b"readable words " * 20)
    agent = """
        reply = urllib.request.urlopen(urllib.request.Request(sys.argv[1], headers={"accept-encoding": "*"}))
        print(reply.headers["content-encoding"], reply.read().hex())
    """
    with Server(lambda _: Answer(packed, headers={"content-encoding": encoding})) as server:
        assert record(cassette, python(agent, server.url)).output.split() == [encoding, packed.hex()]
    assert "readable words readable words" in cassette.read_text()
    waive = {"clean": "the agent prints the bytes as they arrive"}
    assert replay(cassette, python(agent, server.url), waive=waive).output.split() == [
        "None",
        (b"readable words " * 20).hex(),
    ]


@pytest.mark.parametrize("times", [1, 20_000], ids=["256 bytes", "5 MB"])
def test_every_byte_value_goes_up_and_down(cassette, certificate, times):
    agent = """
        import hashlib
        body, headers = bytes(range(256)) * int(sys.argv[2]), {"content-type": "application/octet-stream"}
        reply = urllib.request.urlopen(urllib.request.Request(sys.argv[1], body, headers))
        print(hashlib.sha256(reply.read()).hexdigest())
    """
    server = Server(echo, certificate)
    run = both(cassette, server, python(agent, server.url, times))
    assert run.output.strip() == hashlib.sha256(bytes(range(256)) * times).hexdigest()


def test_replies_with_no_body_keep_the_connection_in_step(cassette):
    def respond(seen):
        return "hello" if seen.path == "/200" else Answer(status=int(seen.path[1:]))

    agent = """
        import http.client
        connection = http.client.HTTPConnection(proxy.hostname, proxy.port, timeout=20)
        ports = set()
        for method, path in [("HEAD", "/200"), ("GET", "/204"), ("GET", "/304"), ("GET", "/200")]:
            connection.request(method, sys.argv[1] + path, headers=dict([auth.split(": ")]))
            reply = connection.getresponse()
            print(reply.status, len(reply.read()), method == "HEAD" and reply.headers["content-length"])
            ports.add(connection.sock.getsockname())
        print(len(ports))
    """
    server = Server(respond)
    run = both(cassette, server, python(agent, server.url))
    assert run.output.splitlines() == ["200 0 5", "204 0 False", "304 0 False", "200 5 False", "1"]


def test_an_http_1_0_client_gets_a_stream_unchunked(cassette):
    server = Server(lambda _: Answer(stream=[b"one ", b"two"]))
    agent = r"""
        sock = connect()
        sock.sendall(f"GET {sys.argv[1]} HTTP/1.0\r\n{auth}\r\n\r\n".encode())
        head(sock)
        print(rest(sock))
    """
    assert both(cassette, server, python(agent, server.url)).output.strip() == "one two"
    assert server.seen[0].headers["host"] == f"127.0.0.1:{server.port}"


def test_a_chunked_upload_that_waits_for_100_continue(cassette):
    agent = r"""
        sock = tunnel(sys.argv[1])
        sock.sendall(b"PUT / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n"
                     b"Connection: close\r\n\r\n")
        print(head(sock).split()[1])
        for byte in b"4\r\none \r\n3\r\ntwo\r\n0\r\n\r\n":
            sock.sendall(bytes([byte]))
        head(sock)
        print(rest(sock))
    """
    server = Server(echo)
    run = both(cassette, server, python(agent, f"127.0.0.1:{server.port}"))
    assert run.output.splitlines() == ["100", "one two"]


def test_pipelined_requests_are_answered_in_order(cassette):
    agent = r"""
        import re
        sock = tunnel(sys.argv[1])
        sock.sendall(b"GET /a HTTP/1.1\r\nHost: x\r\n\r\n"
                     b"GET /b HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n")
        print(*re.findall("<(.*?)>", rest(sock)))
    """
    server = Server(lambda seen: f"<{seen.path}>")
    assert both(cassette, server, python(agent, f"127.0.0.1:{server.port}")).output.split() == ["/a", "/b"]


@pytest.mark.parametrize("size", [1, 7, 500])
def test_pipelined_bodies_stay_apart_however_they_arrive(cassette, size):
    agent = r"""
        import re
        sock, size = tunnel(sys.argv[1]), int(sys.argv[2])
        wire = (b"PUT /a HTTP/1.1\r\nHost: x\r\nContent-Length: 6\r\n\r\n1\r\n\r\n2"
                b"PUT /b HTTP/1.1\r\nHost: x\r\nContent-Length: 3\r\nConnection: close\r\n\r\n3 4")
        for at in range(0, len(wire), size):
            sock.sendall(wire[at : at + size])
        print(*re.findall("<(.*?)>", rest(sock)))
    """
    server = Server(lambda seen: f"<{seen.body.hex()}>")
    run = both(cassette, server, python(agent, f"127.0.0.1:{server.port}", size))
    assert list(map(bytes.fromhex, run.output.split())) == [b"1\r\n\r\n2", b"3 4"]


def test_headers_keep_their_spelling_order_and_size(cassette):
    heads = []

    def talk(sock):
        heads.append(read_head(sock).decode())
        sock.sendall(b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\nended by closing")

    server = RawServer(talk)
    headers = ["zZ-Last: 1", "X-Big: " + "word " * 16_000 + "end", "aA-first: 2", "zZ-Last: 3"]
    run = both(cassette, server, curl(*(part for line in headers for part in ("-H", line)), server.url))
    assert heads[0].splitlines()[-5:-1] == headers
    assert run.output.strip() == "ended by closing"
    assert run.exchanges[0].ending == "complete"


def test_an_error_reads_the_same_in_both_modes(cassette):
    def talk(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 404 NO SUCH THING\r\nContent-Length: 0\r\n\r\n")

    agent = """
        try:
            urllib.request.urlopen(sys.argv[1])
        except OSError as error:
            print(error)
    """
    server = RawServer(talk)
    assert "404" in both(cassette, server, python(agent, server.url)).output


@pytest.mark.slow
def test_200_connections_at_once_each_get_their_own_answer(cassette):
    everyone = threading.Barrier(200, timeout=PATIENCE)

    def respond(seen):
        everyone.wait()
        return seen.path

    agent = """
        from concurrent.futures import ThreadPoolExecutor
        opener = urllib.request.build_opener()
        def fetch(n):
            return opener.open(f"{sys.argv[1]}/{n}").read().decode()
        print(*ThreadPoolExecutor(200).map(fetch, range(200)))
    """
    server = Server(respond)
    run = both(cassette, server, python(agent, server.url))
    assert run.output.split() == [f"/{n}" for n in range(200)]
    assert len(run.exchanges) == 200
