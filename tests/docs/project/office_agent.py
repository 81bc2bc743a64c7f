"""The MCP client that the examples speak of."""

import os
import sys


async def mail_ada():
    from mcp import Client, StdioServerParameters

    server = StdioServerParameters(command=sys.executable, args=[os.environ["OFFICE"], "office.log"])
    async with Client(server) as client:
        result = await client.call_tool("send", {"to": "ada@example.com"})
    if result.is_error:
        raise RuntimeError(result.content[0].text)
    return result.content[0].text
