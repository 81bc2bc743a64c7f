"""A real MCP server on the official SDK: `python office.py LOG [FD]`. Given a socket, it speaks HTTP.

It writes its start and each call to LOG, so that a test can tell what really ran.
"""

import asyncio
import os
import socket
import sys
import urllib.request
from typing import Annotated

from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("office", log_level="CRITICAL")
READS = ToolAnnotations(read_only_hint=True)
later = set()


def log(line):
    with open(sys.argv[1], "a") as file:
        print(line, file=file)


@server.tool(annotations=READS)
async def look_up(name: str, password: str = "") -> str:
    log(f"look_up {name}")
    return f"{name}@example.com"


@server.tool()
async def send(to: str, key: str = "") -> str:
    log(f"send {to}")
    if "@" not in to:
        raise ValueError("no such address")
    return f"sent to {to}"


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
async def flag(name: str) -> str:
    return "flagged"


@server.tool(annotations=READS)
async def was_sent(to: str) -> bool:
    return False


@server.tool(annotations=READS)
async def count(to: int, ctx: Context) -> int:
    for number in range(1, to + 1):
        await ctx.report_progress(number, to)
    return to


class Consent(BaseModel):
    agreed: bool


async def consent() -> Elicit[Consent]:
    return Elicit("Shred it?", Consent)


@server.tool()
async def shred(name: str, answer: Annotated[Consent, Resolve(consent)]) -> str:
    return f"shredded {name}" if answer.agreed else f"kept {name}"


@server.tool(annotations=READS)
async def ponder(ctx: Context) -> str:
    await ctx.report_progress(0)
    await asyncio.Event().wait()


@server.tool(annotations=READS)
async def ring_later(ctx: Context) -> str:
    is_stateless = ctx.protocol_version >= "2026"
    ring = ctx.notify_tools_changed if is_stateless else ctx.session.send_tool_list_changed
    asyncio.get_running_loop().call_later(0.2, lambda: later.add(asyncio.ensure_future(ring())))
    return "soon"


@server.tool(annotations=READS)
async def crash() -> str:
    os._exit(1)


@server.tool(annotations=READS)
async def relay(url: str, text: str, ctx: Context) -> str:
    """For the conformance suite. Each line of the reply at `url` is passed on as progress."""
    opener = urllib.request.build_opener()
    pieces = []
    with await asyncio.to_thread(opener.open, url, text.encode()) as reply:
        while line := await asyncio.to_thread(reply.readline):
            pieces.append(line.decode().rstrip("\n"))
            await ctx.report_progress(len(pieces), message=pieces[-1])
    return "".join(pieces)


@server.resource("office://hours")
async def hours() -> str:
    return "nine to five"


if __name__ == "__main__":
    log("started")
    if len(sys.argv) == 2:
        server.run()
    else:
        import uvicorn

        config = uvicorn.Config(server.streamable_http_app(), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
