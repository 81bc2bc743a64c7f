"""Traffic that is not the agent's work, and traffic that goes round the taps."""

import socket
import sys
from contextlib import suppress

import pytest

from harness import CheckFailed
from tests.engine.agents import both_ways, by_httpx, chat, parrot


def by_socket(server):
    """Speaks another protocol than HTTP, so nothing can record it."""
    with suppress(OSError), socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(b"PING\r\n\r\n")
        return sock.recv(100).decode()


@pytest.mark.parametrize("record", ["all", "none"])
def test_bypass_by_a_client_that_ignores_the_proxy_is_refused_and_fails_the_run(tape, serve, record):
    model, site = serve(parrot), serve(lambda seen: "ok")
    tape.record(lambda: chat(model, "Hi"))
    before = tape.path.read_bytes()
    with pytest.raises(CheckFailed, match=f"connect to 127.0.0.1:{site.port}"):
        tape.replay(lambda: [chat(model, "Hi"), by_socket(site)], record=record)
    assert site.seen == [] and tape.path.read_bytes() == before


def test_bypass_that_the_guard_is_told_to_allow_is_still_no_traffic(tape, serve):
    site = serve(lambda seen: "ok")
    with pytest.raises(CheckFailed, match="No traffic"):
        tape.record(lambda: by_socket(site), live=[f"localhost:{site.port}"])
    assert not tape.path.exists()


@both_ways
def test_incidental_tokenizer_download_is_named_with_its_remedy(tape, serve, send):
    model, store = serve(parrot), serve(lambda seen: "tokens")

    def agent(cold):
        if cold:
            send(f"{store.url}/encodings/o200k_base.tiktoken")
        return chat(model, "Hi", send)

    tape.record(lambda: agent(cold=False))
    message = tape.miss(lambda: agent(cold=True))
    assert all(part in message for part in ("o200k_base.tiktoken", "cold cache", "TIKTOKEN_CACHE_DIR"))
    assert store.seen == []
    run = tape.replay(lambda: agent(cold=True), live=[f"127.0.0.1:{store.port}"])
    assert (run.output, len(store.seen), len(model.seen)) == ("You said: Hi", 1, 1)


def test_incidental_download_that_was_recorded_is_named_when_the_cache_is_warm(tape, serve):
    model, store = serve(parrot), serve(lambda seen: "tokens")
    tape.record(lambda: [by_httpx(f"{store.url}/tokenizer.json"), chat(model, "Hi")])
    assert "cold cache, list its host under `live`" in tape.miss(lambda: chat(model, "Hi"))
    tape.replay(lambda: [b"tokens", chat(model, "Hi")], live=[f"127.0.0.1:{store.port}"]).expect.completed()


@both_ways
def test_incidental_telemetry_on_an_ignore_host_is_not_sent_stored_or_failed(tape, serve, send):
    model, collector = serve(parrot), serve(lambda seen: "heard")

    def agent():
        return chat(model, "Hi", send), send(f"{collector.url}/v1/traces", {"span": "hush-hush"})

    run = tape.round_trip(agent, ignore=[f"127.0.0.1:{collector.port}"])
    assert collector.seen == [] and len(run.exchanges) == 1
    assert "hush-hush" not in tape.path.read_text() + run.journal_path.read_text()


def test_incidental_traffic_that_is_not_http_is_dropped_for_an_ignore_host(tape, serve):
    model, collector = serve(parrot), serve(lambda seen: "heard")

    def agent():
        return chat(model, "Hi"), by_socket(collector)

    run = tape.round_trip(agent, ignore=[f"localhost:{collector.port}"])
    assert run.output == ("You said: Hi", None) and collector.seen == []
    with pytest.raises(CheckFailed, match="`ignore`, if it is telemetry"):
        tape.replay(agent, ignore=[f"localhost:{model.port}0"])


def test_incidental_datagrams_of_a_child_are_dropped_for_an_ignore_host(tape, serve):
    site = serve(lambda seen: "ok")
    with socket.socket(type=socket.SOCK_DGRAM) as collector:
        collector.bind(("127.0.0.1", 0))
        collector.setblocking(False)
        address = collector.getsockname()
        script = (
            f"import socket, urllib.request\nurllib.request.urlopen('{site.url}')\n"
            f"try: socket.socket(type=socket.SOCK_DGRAM).sendto(b'calls:1|c', {address})\n"
            "except OSError as error: print(error)"
        )
        run = tape.record([sys.executable, "-c", script], ignore=[f"localhost:{address[1]}"])
        assert "listed under `ignore`" in run.output
        with pytest.raises(BlockingIOError):
            collector.recv(100)
