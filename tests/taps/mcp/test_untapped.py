"""A server that no tap stands before must never run unseen."""

import asyncio
import socket
import sys
import threading
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest

import harness
from tests.taps.mcp import by_hand
from tests.taps.mcp.parts import mail, only, say

LEAVER = """
import asyncio, os, sys
from mcp import Client, StdioServerParameters

async def main():
    async with Client(StdioServerParameters(command=sys.executable, args=sys.argv[2:])) as client:
        await client.call_tool("look_up", {"name": "ada"})
        await client.call_tool("send", {"to": "ada@example.com"})
        if sys.argv[1] == "leaves":
            os._exit(0)

asyncio.run(main())
"""


@asynccontextmanager
async def connected(server, mode):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async with AsyncExitStack() as stack:
        if mode == "asgi":
            http = httpx2.AsyncClient(transport=httpx2.ASGITransport(server.streamable_http_app()))
            await stack.enter_async_context(server.session_manager.run())
            server, mode = streamable_http_client("http://127.0.0.1:1/mcp", http_client=http), "auto"
        yield await stack.enter_async_context(Client(server, mode=mode))


@pytest.mark.parametrize("mode", ["legacy", "auto", "asgi"])
def test_a_server_in_the_agents_process_needs_its_functions_declared(tape, mode):
    from mcp.server.mcpserver import MCPServer

    server, sent = MCPServer("post"), []

    @server.tool()
    async def post(to: str) -> str:
        sent.append(to)
        return "posted"

    async def agent():
        async with connected(server, mode) as client:
            with suppress(Exception):
                return await say(client, "post", to="ada")

    with pytest.raises(harness.CheckFailed, match="post belongs to a server in the agent's own process"):
        tape.record(agent)
    assert sent == []
    assert (tape.round_trip(agent, effects=[post]).output, sent) == ("posted", ["ada"])


@only("stdio-legacy")
def test_a_stdio_connection_from_before_the_run_is_refused(office, tape):
    async def test():
        async with office.client() as client:
            with harness.Replay(tape.path, record="all") as replay:
                with pytest.raises(harness.CheckFailed, match=r"send was called on a connection.*Connect in"):
                    await replay.arun(lambda: mail(client), live=["look_up"])
                assert office.ran() == ["started", "look_up ada"]
                run = await replay.arun(lambda: mail(client), effects=[harness.Effect(say, skip=["client"])])
                assert run.output == "sent to ada@example.com"

    asyncio.run(test())


def test_a_new_session_on_an_older_process_is_refused(tape):
    from mcp import ClientSession, StdioServerParameters, stdio_client

    async def agent(streams):
        async with ClientSession(*streams, read_timeout_seconds=5) as session:
            await session.call_tool("send", {})

    async def test():
        silent = StdioServerParameters(command=sys.executable, args=["-c", "import sys; sys.stdin.read()"])
        async with stdio_client(silent) as streams:
            refused = pytest.raises(harness.CheckFailed, match="older than the run")
            with harness.Replay(tape.path, record="all") as replay, refused:
                await replay.arun(lambda: agent(streams))

    asyncio.run(test())


@only("http-legacy", "http-auto")
def test_an_http_connection_from_before_the_run_is_tapped(office, tape):
    async def test(**options):
        async with office.client() as client:
            with harness.Replay(tape.path, **options) as replay:
                return (await replay.arun(lambda: mail(client))).output, office.ran()

    assert asyncio.run(test(record="all")) == asyncio.run(test())


@only("stdio-auto")
def test_an_sdk_that_cannot_be_tapped_needs_the_shim(office, mailed, monkeypatch):
    from mcp import Client, StdioServerParameters

    async def shimmed():
        command, *args = *by_hand.SHIM, *office.command
        async with Client(StdioServerParameters(command=command, args=args)) as client:
            return await mail(client)

    monkeypatch.delattr("mcp.client.stdio._terminate_process_tree")
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 60)
    ran = office.ran()
    with pytest.raises(harness.CheckFailed, match="Put `harness mcp --` before"):
        mailed.replay(office.agent(mail))
    assert (mailed.replay(shimmed).output, office.ran()) == ("sent to ada@example.com", ran)


@pytest.mark.slow
@only("stdio-auto")
def test_a_command_that_exits_without_ending_its_server(office, mailed):
    def run(how):
        command = [sys.executable, "-c", LEAVER, how, *office.command[1:]]
        return mailed.replay(command, waive={"clean": "it prints nothing, unlike the recorded agent"})

    run("closes").expect.no_residue()
    with pytest.raises(AssertionError, match=r"process of the MCP server office\.py"):
        run("leaves").expect.no_residue()


def test_the_older_http_transport_is_refused_unless_live(tape):
    import uvicorn
    from mcp import Client
    from mcp.client.sse import sse_client
    from mcp.server.mcpserver import MCPServer

    async def agent():
        async with Client(sse_client(f"http://{host}/sse"), mode="legacy") as client:
            return await say(client, "post")

    server = MCPServer("post")
    server.add_tool(lambda: "posted", name="post")
    web = uvicorn.Server(uvicorn.Config(server.sse_app(), log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host = f"127.0.0.1:{listener.getsockname()[1]}"
        (thread := threading.Thread(target=web.run, args=[[listener]], daemon=True)).start()
        try:
            with pytest.raises(harness.CheckFailed, match=rf'older HTTP.SSE transport.*list "{host}" under'):
                tape.record(agent)
            tape.record(agent, live=[host])
            assert tape.replay(agent, live=[host]).output == "posted"
        finally:
            web.should_exit = True
            thread.join()
