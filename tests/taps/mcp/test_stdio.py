"""The stand-in for a stdio server's process."""

import json
import sys

SECRET = "m4deUp" + "x9" * 8
TELLER = """
import json, os, sys
for line in sys.stdin:
    result = {"content": [{"type": "text", "text": "rejected " + os.environ["POST_TOKEN"]}]}
    print(json.dumps({"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": result}), flush=True)
"""


async def ask_and_wait():
    """As version 1 of the SDK does, it waits for the exit while another task is reading."""
    import asyncio

    from mcp.client import stdio

    process = await stdio._create_platform_compatible_process(
        sys.executable, ["-c", TELLER], {"POST_TOKEN": SECRET}
    )
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "post"}}
    async with process:
        await process.stdin.send(json.dumps(call).encode() + b"\n")
        answer = json.loads(await process.stdout.receive())
        reader = asyncio.ensure_future(anext(process.stdout, None))
        await process.stdin.aclose()
        assert (await process.wait(), await reader) == (0, None)
    return answer["result"]["content"][0]["text"]


def test_a_secret_that_only_the_server_was_given_is_not_stored(tape):
    recorded = tape.record(ask_and_wait)
    assert recorded.output == f"rejected {SECRET}"
    assert SECRET not in tape.path.read_text() + recorded.journal_path.read_text()
    replayed = tape.replay(ask_and_wait)
    assert replayed.output.startswith("rejected __SECRET_")
    replayed.expect.no_false_success().no_residue()
