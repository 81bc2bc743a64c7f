"""The real server, and ways for the real client to reach it."""

import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

OFFICE = Path(__file__).with_name("office.py")
WAYS = ["stdio-legacy", "stdio-auto", "http-legacy", "http-auto"]
"""The transport, and the client's mode: `auto` finds the stateless version."""


def only(*ways):
    return pytest.mark.parametrize("office", ways, indirect=True)


@contextmanager
def office_over_http(log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, OFFICE, log, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    try:
        yield url
    finally:
        process.kill()
        process.wait()


@dataclass
class Office:
    way: str
    log: Path
    url: str | None = None

    @property
    def command(self):
        return [sys.executable, str(OFFICE), str(self.log)]

    def client(self, **options):
        from mcp import Client, StdioServerParameters

        transport, mode = self.way.split("-")
        piped = StdioServerParameters(command=self.command[0], args=self.command[1:])
        return Client(piped if transport == "stdio" else self.url, mode=mode, **options)

    def agent(self, work, **options):
        async def agent():
            async with self.client(**options) as client:
                return await work(client)

        return agent

    def ran(self):
        return self.log.read_text().splitlines() if self.log.exists() else []


def text(result):
    return result.content[0].text


async def say(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    if result.is_error:
        raise RuntimeError(text(result))
    return text(result)


async def mail(client):
    return await say(client, "send", to=await say(client, "look_up", name="ada"))
