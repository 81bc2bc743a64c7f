"""An agent that takes its time to answer the server's question: `python shredder.py URL`."""

import asyncio
import sys


async def shred(url):
    from mcp import Client
    from mcp.types import ElicitResult

    async def consent(context, params):
        await asyncio.sleep(0.2)
        answered.set()
        return ElicitResult(action="accept", content={"agreed": True})

    answered = asyncio.Event()
    async with Client(url, mode="legacy", elicitation_callback=consent) as client:
        result = await client.call_tool("shred", {"name": "memo"})
        assert answered.is_set()
    return result.content[0].text


if __name__ == "__main__":
    print(asyncio.run(shred(sys.argv[1])))
