"""A small agent and its scripted servers. The files that its runs write are the seeds of the file targets."""

import dataclasses
import datetime
import enum
from collections import defaultdict, deque, namedtuple
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from uuid import UUID

import httpx

from tests.support.inspected import inspected
from tests.support.provider import say
from tests.support.server import Answer, Server

Point = namedtuple("Point", "x y")
Colour = enum.Flag("Colour", "RED BLUE")


@dataclasses.dataclass
class Order:
    id: str
    lines: list


VALUES = (
    Order("A3", [Point(1, 2.5), Colour.RED | Colour.BLUE]),
    {1: b"\xff", "set": {1, 2}, (2, 3): deque([range(3)], 4), "counts": defaultdict(int, a=1)},
    [Decimal("12.50"), Fraction(1, 3), UUID(int=7), Path("a/b"), 1j, float("inf"), 1 << 5000],
    [datetime.datetime(2026, 1, 2, tzinfo=datetime.UTC), datetime.timedelta(1, 30)],
    ExceptionGroup("both", [KeyError("A3"), OSError(2, "No such file", "a.txt")]),
    httpx.Response(404, json={"a": 1}, request=httpx.Request("GET", "http://127.0.0.1/")),
)


def look_up(order_id):
    if order_id != "A3":
        raise KeyError(order_id)
    return VALUES[0]


def refund(order):
    Path("shop/ledger.txt").write_text(repr(order), encoding="utf-8")
    yield from ("begun", "done")


def _respond(seen):
    if seen.path == "/events":
        return Answer(stream=[Path("events").read_bytes()])
    if seen.path == "/mcp":
        return {"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "Ada"}]}}
    return b"\xff\x00" if seen.method == "GET" else say(seen, "Looking.", [("look_up", {"order_id": "A3"})])


class Sandbox:
    """A project with an agent and a server. Create it with an empty folder as the working directory."""

    def __init__(self):
        Path("pyproject.toml").write_bytes(b"")
        Path("shop").mkdir(exist_ok=True)
        self._server = Server(_respond)
        self._client = httpx.Client(base_url=self._server.url, timeout=1, verify=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._client.close()
        self._server.close()

    def agent(self):
        """Make one call of each kind: plain and streamed model calls, MCP, HTTP and functions."""
        messages = [{"role": "user", "content": "Refund the damaged order. " * 10}]
        for path, stream in (
            ("/v1/chat/completions", False),
            ("/v1/chat/completions", True),
            ("/v1/messages", False),
        ):
            self._client.post(path, json={"model": "gpt-4o", "messages": messages, "stream": stream})
            messages.append({"role": "user", "content": "Go on."})
        call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "who", "arguments": {}}}
        self._client.post("/mcp", json=call, headers={"accept": "application/json, text/event-stream"})
        self._client.get("/logo")
        self._client.post("/v1/chat/completions", json={"model": "m", "messages": messages})
        with suppress(KeyError):
            look_up("B1")
        return {"steps": list(refund(look_up("A3")))}

    def mcp_agent(self):
        """Make MCP calls to a server that answers each of them with the contents of the file `events`."""
        for method in ("initialize", "tools/list", "tools/call"):
            params = {"name": "who", "arguments": {}, "_meta": {"progressToken": 1}}
            call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
            with suppress(httpx.TransportError):
                self._client.post(
                    "/events", json=call, headers={"accept": "application/json, text/event-stream"}
                )

    def run(self, cassette, agent=None, **options):
        with inspected(cassette, reads=[look_up], effects=[refund], deadline=0.5, **options) as replay:
            return replay.run(agent or self.agent)

    @cached_property
    def cassette(self):
        """The path of a recording of `agent`. First use also writes two journals and a snapshot."""
        path = Path("seed.jsonl").resolve()
        Path("shop/ledger.txt").unlink(missing_ok=True)
        self.run(path, record="all", watch=["shop"])
        self.run(path, faults=["lost_reply@refund"])
        return path
