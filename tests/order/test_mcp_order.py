"""Overlapping calls to a stdio MCP server keep their order too."""

import asyncio
import sys

import pytest
from mcp import ClientSession, StdioServerParameters, stdio_client

SERVER = """
import json, sys, threading, time

def answer(request):
    if request["method"] == "initialize":
        version = request["params"]["protocolVersion"]
        info = {"name": "pages", "version": "1"}
        result = {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": info}
    elif request["method"] == "tools/list":
        result = {"tools": [{"name": "page", "inputSchema": {"type": "object"}}]}
    else:
        time.sleep(seconds := request["params"]["arguments"]["seconds"])
        result = {"content": [{"type": "text", "text": str(seconds)}]}
    sys.stdout.write(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}) + "\\n")
    sys.stdout.flush()

for request in map(json.loads, sys.stdin):
    if "id" in request:
        threading.Thread(target=answer, args=[request]).start()
"""


@pytest.mark.slow
def test_stdio_calls_finish_in_their_recorded_order(tape, tmp_path):
    (script := tmp_path / "pages.py").write_text(SERVER)

    async def agent():
        server = StdioServerParameters(command=sys.executable, args=[str(script)])
        async with stdio_client(server) as streams, ClientSession(*streams) as session:
            await session.initialize()
            await session.list_tools()
            tasks = [asyncio.create_task(session.call_tool("page", {"seconds": n})) for n in (0.6, 0.2, 0.4)]
            return [(await task).content[0].text for task in asyncio.as_completed(tasks)]

    assert tape.round_trip(agent).output == ["0.2", "0.4", "0.6"]
