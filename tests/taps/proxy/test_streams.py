import threading

import pytest

from tests.support.server import RESET, STALL, Answer, Server
from tests.taps.proxy.parts import (
    PATIENCE,
    RawServer,
    both,
    curl,
    endings,
    python,
    read_head,
    record,
    replay,
    tolerant,
)

STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
ONE_LINE = "print(urllib.request.urlopen(sys.argv[1]).readline().decode())"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_stream_is_passed_on_as_it_arrives(cassette, certificate, scheme):
    acknowledged = threading.Semaphore(0)

    def pieces():
        for piece in (b"one\n", b"two\n"):
            yield piece if acknowledged.acquire(timeout=PATIENCE) else RESET

    def respond(seen):
        if seen.path == "/stream":
            return Answer(stream=pieces())
        acknowledged.release()
        return "noted"

    agent = """
        stream = urllib.request.urlopen(sys.argv[1] + "/stream")
        for _ in range(2):
            urllib.request.urlopen(sys.argv[1] + "/got-it").read()
            print(stream.readline().decode())
        stream.read()
    """
    server = Server(respond, certificate if scheme == "https" else None)
    run = both(cassette, server, python(agent, server.url))
    assert run.output.split() == ["one", "two"]
    assert [chunk.data for chunk in run.exchanges[0].reply.chunks] == [b"one\n", b"two\n"]


def test_a_stream_that_never_ends_beside_an_ordinary_call(cassette):
    server = Server(lambda seen: Answer(stream=[b": open\n\n", STALL]) if seen.path == "/events" else "hello")
    agent = """
        events = urllib.request.urlopen(sys.argv[1] + "/events")
        events.readline()
        print(urllib.request.urlopen(sys.argv[1] + "/call").read().decode())
    """
    run = both(cassette, server, python(agent, server.url))
    assert run.output.strip() == "hello"
    assert run.exchanges[0].ending in ("abandoned", "stalled")


def test_a_client_that_hangs_up_at_done_has_had_a_complete_reply(cassette):
    frame = b'data: {"choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": "stop"}]}\n\n'
    server = Server(lambda _: Answer(stream=[frame, b"data: [DONE]\n\n", STALL]))
    agent = """
        body = b'{"model": "scripted", "stream": true, "messages": [{"role": "user", "content": "hi"}]}'
        request = urllib.request.Request(sys.argv[1], body, {"content-type": "application/json"})
        print(next(line for line in urllib.request.urlopen(request) if b"[DONE]" in line))
    """
    assert endings(both(cassette, server, python(agent, f"{server.url}/v1/chat/completions"))) == ["complete"]


def test_a_client_that_leaves_half_way_abandons_the_stream(cassette):
    server = Server(lambda _: Answer(stream=[b"data: more\n\n", 0.01] * 2000))
    assert endings(both(cassette, server, python(ONE_LINE, server.url))) == ["abandoned"]


@pytest.mark.slow
@pytest.mark.parametrize("answer", [STALL, Answer(stream=[b"one\n", STALL])], ids=["head", "body"])
def test_a_server_that_stalls_for_good_is_stored_as_stalled(cassette, answer):
    server = Server(lambda _: answer)
    run = both(cassette, server, tolerant(curl("--max-time", 1.5, server.url)))
    assert "exit 28" in run.output
    assert endings(run) == ["stalled"]


def test_a_hang_up_reaches_a_silent_server_at_once(cassette):
    noticed = threading.Event()

    def talk(sock):
        if b"/stream" in read_head(sock):
            sock.sendall(STREAM)
            sock.recv(1)
            noticed.set()
        else:
            sock.sendall(b"HTTP/1.0 200 OK\r\n\r\n%r" % noticed.wait(PATIENCE))

    agent = """
        urllib.request.urlopen(sys.argv[1] + "/stream").close()
        print(urllib.request.urlopen(sys.argv[1] + "/noticed").read().decode())
    """
    with RawServer(talk) as server:
        assert record(cassette, python(agent, server.url)).output.strip() == "True"


def test_a_request_arrives_even_if_its_client_leaves_at_once(cassette):
    arrived = threading.Event()
    agent = r"""
        connect().sendall(f"POST {sys.argv[1]} HTTP/1.1\r\nHost: x\r\n{auth}\r\n\r\n".encode())
    """
    with Server(lambda _: arrived.set() or STALL) as server:
        assert endings(record(cassette, python(agent, server.url))) == ["stalled"]
        assert arrived.wait(PATIENCE)


@pytest.mark.parametrize(
    ("sent", "options", "output"),
    [
        (b"", [], "exit 56"),
        (b"this is not HTTP\r\n\r\n", [], "exit 56"),
        (STREAM + b"4\r\nhalf\r\n", [], "half exit 18"),
        (STREAM + b"4\r\nhalf\r\nnonsense\r\n", [], "half exit 18"),
        (STREAM + b"4\r\nhalf\r\n", ["--http1.0"], "half exit 56"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 8\r\n\r\nhalf", [], "half exit 18"),
    ],
    ids=["no reply", "not HTTP", "stream", "bad chunk", "stream to HTTP/1.0", "body"],
)
def test_a_broken_reply_is_a_connection_error_in_both_modes(cassette, sent, options, output):
    server = RawServer(lambda sock: read_head(sock) and sock.sendall(sent))
    run = both(cassette, server, tolerant(curl(*options, server.url)))
    assert run.output.strip() == output
    assert endings(run) == ["dropped"]


def test_a_client_that_wants_more_than_was_recorded_fails_the_run(cassette, monkeypatch):
    monkeypatch.setattr("harness.taps.proxy.delivery.OVERRUN_AFTER", 0.2)
    with Server(lambda _: Answer(stream=[b"data: more\n\n", 0.01] * 2000)) as server:
        record(cassette, python(ONE_LINE, server.url))
    with pytest.raises(AssertionError, match="the agent read more of the reply"):
        replay(cassette, tolerant(python("urllib.request.urlopen(sys.argv[1]).read()", server.url)))
