"""A matcher over a few exchanges, with no run around it."""

from dataclasses import replace
from datetime import UTC, datetime

from harness.core.cassette import Cassette, Header
from harness.core.exchange import Chunk, Exchange, FunctionReply, FunctionRequest, HttpReply, HttpRequest
from harness.core.mcp import McpRequest
from harness.core.tools import Tool
from harness.engine.matching.keys import KeyBuilder
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.matching.volatile import Rules
from harness.engine.tool_registry import ToolRegistry

RECORDED_AT = 1_750_000_000
U1, U2, U3, U4, U5 = (f"{digit * 8}-aaaa-4aaa-8aaa-{digit * 12}" for digit in "abcde")
TOOLS = (Tool("shop:look"), Tool("shop:pay", "effect", key="key"), Tool("shop:unpay", "undo"))


def post(body=None, url="https://shop.example/a", form="json", **headers):
    return HttpRequest("POST", url, tuple(headers.items()), form, body)


def chat(*messages, **body):
    return post({"messages": list(messages), **body}, "https://model.example/v1/chat/completions")


def call(name, **arguments):
    return FunctionRequest(name if ":" in name else f"shop:{name}", arguments)


def mcp(name, method="tools/call", server="office", **params):
    return McpRequest(f"mcp:{name}", {}, server, method, params)


def kind_of(request):
    if isinstance(request, FunctionRequest):
        return "mcp" if isinstance(request, McpRequest) else "function"
    return "model" if "model" in request.url else "http"


def text_reply(text, *headers, status=200):
    return HttpReply(status, headers, (Chunk(0, text.encode()),))


def answered(request, reply="ok", **more):
    if isinstance(reply, str | int):
        reply = FunctionReply(reply) if isinstance(request, FunctionRequest) else text_reply(reply)
    return Exchange(0, kind_of(request), request, reply, **more)


class Bench:
    def __init__(self, *recorded, volatile=(), live=(), filtered=False):
        """Each item of `recorded` is an exchange, or only its request."""
        given = (call if isinstance(call, Exchange) else answered(call) for call in recorded)
        self.trunk = tuple(replace(exchange, index=index) for index, exchange in enumerate(given))
        rules, self.tool_registry = Rules(volatile, filtered=filtered), ToolRegistry(TOOLS, live)
        self.key_builder = KeyBuilder(rules, self.tool_registry)
        header = Header(datetime.fromtimestamp(RECORDED_AT, UTC), "0", "task")
        self.matcher = Matcher(Cassette(header, self.trunk), rules, self.tool_registry, self.key_builder)

    def sent(self, request, at=0):
        return SentRequest(kind_of(request), request, self.key_builder.key(kind_of(request), request), at)

    def take(self, request, at=0, **options):
        """The index of the exchange that is served, or None."""
        exchange = self.matcher.take(self.sent(request, at), **options)
        return exchange and exchange.index

    def again(self, request, allowed=lambda _: True):
        exchange = self.matcher.take_again(self.sent(request), allowed)
        return exchange and exchange.index
