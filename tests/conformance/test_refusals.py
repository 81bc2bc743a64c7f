"""What cannot be recorded fails the run, and never reaches the other side."""

import asyncio
import socket
import sys
from contextlib import suppress

import pytest

import harness
from tests.conformance.taps import node


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.setblocking(False)
        yield listening


def address(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


def refusal(tape, listener, agent):
    """The agents swallow their errors, so the failure is the harness's own."""
    with pytest.raises(harness.CheckFailed) as caught:
        tape.record(agent)
    with pytest.raises(BlockingIOError):
        listener.accept()
    assert address(listener) in str(caught.value) or "litellm" in str(caught.value)
    return str(caught.value)


def with_websockets(where):
    from websockets.sync.client import connect

    connect(f"ws://{where}/live", proxy=None)


async def with_aiohttp(where):
    import aiohttp

    async with aiohttp.ClientSession() as session:
        await session.ws_connect(f"wss://{where}/live")


def with_grpc(where):
    import grpc

    with grpc.insecure_channel(where) as channel:
        channel.unary_stream("/shop/Watch")(b"", timeout=5).result()


async def with_async_grpc(where):
    import grpc

    async with grpc.aio.insecure_channel(f"dns:///{where}") as channel:
        await channel.unary_unary("/shop/Get")(b"", timeout=5)


async def with_litellms_rust(where):
    import litellm

    await litellm.anthropic.messages.acreate(
        model="anthropic/claude-sonnet-4-5",
        messages=[{"role": "user", "content": "hello"}],
        max_tokens=5,
        api_base=f"http://{where}",
        api_key="dummy",
        timeout=5,
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (with_websockets, "WebSocket"),
        (with_aiohttp, "WebSocket"),
        (with_grpc, "gRPC"),
        (with_async_grpc, "gRPC"),
        (with_litellms_rust, "from Rust"),
    ],
)
def test_in_process(tape, listener, call, words):
    def agent():
        with suppress(Exception):
            if asyncio.iscoroutine(pending := call(address(listener))):
                asyncio.run(pending)

    assert words in refusal(tape, listener, agent)


def test_a_grpc_channel_that_is_older_than_the_run(tape, listener):
    import grpc

    with grpc.insecure_channel(address(listener)) as channel:
        call = channel.unary_unary("/shop/Get")
        assert "gRPC" in refusal(tape, listener, lambda: call(b"", timeout=5))


def test_grpc_reaches_a_live_host(tape, serve):
    from concurrent.futures import ThreadPoolExecutor
    from urllib.request import urlopen

    import grpc

    server, site = grpc.server(ThreadPoolExecutor(1)), serve(lambda seen: "page")
    shout = grpc.unary_unary_rpc_method_handler(lambda request, context: request.upper())
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop", {"Shout": shout})])
    where = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()

    def agent():
        with grpc.insecure_channel(where) as channel, urlopen(site.url) as page:
            return channel.unary_unary("/shop/Shout")(page.read(), timeout=30).decode()

    try:
        tape.record(agent, live=[where])
        run = tape.replay(agent, live=[where])
        assert (run.output, run.evidence, run.billed) == ("PAGE", "live", None)
    finally:
        server.stop(None).wait()


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("import websockets.sync.client as c; c.connect('ws://{}/')", "WebSocket"),
        ("import grpc; grpc.insecure_channel('{}').unary_unary('/a/B')(b'', timeout=5)", "gRPC"),
    ],
    ids=["websockets", "grpc"],
)
def test_in_a_python_child(tape, listener, code, words):
    script = f"try:\n    {code.format(address(listener))}\nexcept Exception:\n    pass"
    assert words in refusal(tape, listener, [sys.executable, "-c", script])


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("new WebSocket('wss://WHERE/')", "WebSocket"),
        ("http2.connect('https://WHERE').on('error', () => {})", "HTTP/2 or gRPC"),
        ("net.connect('WHERE'.split(':')[1], '127.0.0.1').on('error', () => {})", "not HTTP"),
    ],
    ids=["websocket", "http2", "tcp"],
)
def test_in_node(tape, listener, code, words):
    command = [node(), "--experimental-websocket", "-e", code.replace("WHERE", address(listener))]
    assert words in refusal(tape, listener, command)


@pytest.mark.parametrize("client", ["grpc", "node"])
def test_an_ignored_host_is_down_and_the_run_passes(tape, serve, listener, client):
    from urllib.request import urlopen

    site, where = serve(lambda seen: "page"), address(listener)

    def export():
        import grpc

        urlopen(site.url).close()
        with grpc.insecure_channel(where) as channel, pytest.raises(ConnectionRefusedError) as caught:
            channel.unary_unary("/traces/Export")(b"", timeout=5)
        return str(caught.value)

    script = (
        f"fetch('{site.url}').then((reply) => reply.text()).then(() => "
        f"net.connect({listener.getsockname()[1]}, '127.0.0.1').on('error', (e) => console.log(e.message)))"
    )
    run = tape.round_trip(export if client == "grpc" else [node(), "-e", script], ignore=[where])
    assert "listed under `ignore`" in run.output
    with pytest.raises(BlockingIOError):
        listener.accept()
