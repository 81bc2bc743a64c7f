"""The conformance suite's agent for MCP, as a callable or as `python mcp_agent.py CLIENT ADDRESS JOB`.

Each prompt is a call of the tool `relay`, and a stream is its progress. `agent.py` says what a job is.
"""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.conformance import agent
from tests.taps.mcp import by_hand


@asynccontextmanager
async def sdk(server, remote):
    from mcp import Client, StdioServerParameters

    async def ask(text, stream):
        async def on_progress(done, total, piece):
            pieces.put_nowait(piece)

        async def call():
            result = await client.call_tool(
                "relay", {"url": remote, "text": text}, progress_callback=on_progress
            )
            if result.is_error:
                raise RuntimeError(result.content[0].text)
            return result.content[0].text

        pieces = asyncio.Queue()
        whole = asyncio.create_task(call())
        first = await pieces.get() if stream else ""
        yield first
        yield (await whole).removeprefix(first)

    if not isinstance(server, str):
        server = StdioServerParameters(command=server[0], args=server[1:])
    async with Client(server, read_timeout_seconds=agent.PATIENCE) as client:
        yield ask, None


def work(driver, address, job):
    server, remote = address
    if driver != "mcp_shim":
        return asyncio.run(agent.work_async(sdk(server, remote), job))

    def ask(text, stream):
        on_progress = (lambda piece: Path(job["signal"]).touch()) if stream else None
        yield office.call("relay", {"url": remote, "text": text}, on_progress)

    with by_hand.connected(server) as office:
        return [agent.perform(step, ask, None, job) for step in job["steps"]]


if __name__ == "__main__":
    print(json.dumps(work(sys.argv[1], *map(json.loads, sys.argv[2:]))))
