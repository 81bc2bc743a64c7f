"""The real client against what the SDK's own server does not do by default."""

import asyncio
import gzip
import json
from contextlib import suppress

import pytest

from tests.support.server import STALL, Answer
from tests.taps.mcp.parts import Office, say

EVENTS = {"content-type": "text/event-stream"}
SESSION = {"mcp-session-id": "a1b2c3d4"}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-03-26",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "old", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "send", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "sent"}]},
}


def old_server(quirk):
    """It knows only the handshake, and keeps every GET open for good."""
    unsent = []

    def respond(seen):
        if quirk == "redirects" and seen.path == "/mcp":
            return Answer(status=307, headers={"location": "/mcp/"})
        if seen.method != "POST":
            rest = [unsent.pop()] if "last-event-id" in seen.headers else []
            return (
                Answer(stream=[b": open\n\n", *rest, STALL], headers=EVENTS) if seen.method == "GET" else b""
            )
        message = seen.json
        if "id" not in message:
            return Answer(status=202)
        start = {"jsonrpc": "2.0", "id": message["id"]}
        if message["method"] not in RESULTS:
            return Answer({**start, "error": {"code": -32600, "message": "No session"}}, status=400)
        body = json.dumps({**start, "result": RESULTS[message["method"]]}).encode()
        if quirk == "compresses":
            headers = {**EVENTS, **SESSION, "content-encoding": "gzip"}
            packed = gzip.compress(b"data: %s\n\n" % body)
            return Answer(stream=[packed[:20], packed[20:]], headers=headers)
        if quirk == "resumes" and message["method"] == "tools/call":
            unsent.append(b"id: 2\ndata: %s\n\n" % body)
            return Answer(stream=[b"id: 1\nretry: 1\ndata:\n\n"], headers=EVENTS)
        session = {} if quirk == "has no sessions" else SESSION
        return Answer(body, headers={"content-type": "application/json", **session})

    return respond


@pytest.mark.parametrize("quirk", ["redirects", "compresses", "resumes", "has no sessions"])
def test_an_older_server_replays(quirk, serve, tape):
    server = serve(old_server(quirk))
    agent = Office("http-auto", None, f"{server.url}/mcp").agent(lambda client: say(client, "send"))
    assert tape.record(agent).output == "sent"
    server.close()
    run = tape.replay(agent)
    run.expect.output_equals("sent").called("send", times=1)
    assert sum(effect.applied for effect in run.effects) == 1
    assert SESSION["mcp-session-id"] not in tape.path.read_text()


@pytest.mark.parametrize("headers", [SESSION, {}], ids=["in a session", "plain"])
def test_a_get_that_never_ends_beside_one_call(headers, serve, tape):
    import httpx

    server = serve(old_server(None))
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "send"}}

    async def agent():
        async def listen():
            async with http.stream("GET", server.url) as stream:
                is_open.set()
                await stream.aread()

        is_open = asyncio.Event()
        async with httpx.AsyncClient(
            headers={"accept": "application/json, text/event-stream", **headers}
        ) as http:
            listening = asyncio.create_task(listen())
            await is_open.wait()
            reply = await http.post(server.url, json=call)
            assert not listening.done()
            listening.cancel()
            with suppress(asyncio.CancelledError):
                await listening
        return reply.json()["result"]

    assert tape.round_trip(agent).output == RESULTS["tools/call"]
    assert len(server.seen) == 2
