"""An MCP exchange: a call by name, like a function's, with no trace of the transport or its ids."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json, Raised

PREFIX = "mcp:"
"""Keeps a tool's name apart from that of a Python function which wraps it."""
TOOL_CALL = "tools/call"
ANSWER = "answer"
"""Stands as the method of the client's response to a request from the server."""
UNPROMPTED = "unprompted"
"""Stands as the method of all that a server says on one connection while no call is open."""
DIED = "the server died"

OPENINGS = frozenset({"initialize", "server/discover"})
STANDING = frozenset({UNPROMPTED, "subscriptions/listen"})
_LISTS = frozenset({"tools/list", "prompts/list", "resources/list", "resources/templates/list"})
_UPKEEP = OPENINGS | STANDING | _LISTS | {"logging/setLevel"}
_PORT_AND_QUERY = re.compile(r":\d+(?=/|$)|\?.*")


@dataclass(frozen=True, slots=True)
class McpRequest(FunctionRequest):
    """`name` is the prefix and the tool. For another method it holds that, and `arguments` its params."""

    server: str
    """A URL, or the word of a command that tells the server from others."""
    method: str
    params: dict[str, Json] = field(default_factory=dict)
    """What a tool call carries beside its name and its arguments."""
    hints: Mapping[str, Json] = field(default_factory=dict, compare=False)
    """The tool's annotations. They are derived from the server's list, and not stored twice."""
    must_arrive: bool = field(default=False, compare=False)
    """Whether the real server needs it, for the sake of another call that really runs."""

    @property
    def tool(self) -> str:
        return self.name.removeprefix(PREFIX)


@dataclass(frozen=True, slots=True)
class McpReply(FunctionReply):
    """`value` is the result, and `items` are what the server said before it."""


def failure(error: Mapping[str, Json]) -> Raised:
    """A JSON-RPC error."""
    rest = {name: value for name, value in error.items() if name != "message"}
    return Raised(f"{PREFIX}error", str(error.get("message", "")), {"code": -32603, **rest})


def error_object(error: Raised) -> dict[str, Json]:
    return {
        "code": -32603,
        **(error.state if isinstance(error.state, dict) else {}),
        "message": error.message,
    }


def tool_result(text: str, **more: Json) -> McpReply:
    return McpReply({"content": [{"type": "text", "text": text}], **more})


def refusal(request: McpRequest, message: str) -> McpReply:
    """A tool's failure is a result. Only the other methods fail with a JSON-RPC error."""
    if request.method == TOOL_CALL:
        return tool_result(message, isError=True)
    return McpReply(error=failure({"message": message}))


def made_up(request: McpRequest, value: Json) -> McpReply:
    """A user's value as the reply. A tool's is wrapped as a server would, unless it is a whole result."""
    if isinstance(value, BaseException):
        return refusal(request, str(value))
    text = value if isinstance(value, str) else json.dumps(value)
    if request.method != TOOL_CALL or (isinstance(value, dict) and isinstance(value.get("content"), list)):
        return McpReply(value)
    return tool_result(text, structuredContent=value if isinstance(value, dict) else {"result": value})


def is_upkeep(request: object) -> bool:
    """Whether a client makes this call when it sees fit, so that its number and its place mean nothing."""
    return isinstance(request, McpRequest) and request.method in _UPKEEP


def is_protocol(request: object) -> bool:
    """Whether it is no call of the agent's own: upkeep, or an answer to the server."""
    return is_upkeep(request) or (isinstance(request, McpRequest) and request.method == ANSWER)


def is_error(reply: object) -> bool:
    return _result(reply).get("isError") is True


def asks_for_input(reply: object) -> bool:
    """Then nothing has been done yet, and the client goes on by repeating the call."""
    return _result(reply).get("resultType") == "input_required"


def summary(reply: McpReply) -> str:
    """How the call went, and the text of its result."""
    if reply.error:
        return f"error: {reply.error.message}"
    content = _result(reply).get("content")
    parts = [one.get("text") for one in content if isinstance(one, dict)] if isinstance(content, list) else []
    text = " ".join(part for part in parts if isinstance(part, str))
    if asks_for_input(reply):
        return "asks for input"
    return f"isError: {text}" if is_error(reply) else text or "answered"


def _result(reply: object) -> dict[str, Json]:
    return reply.value if isinstance(reply, McpReply) and isinstance(reply.value, dict) else {}


class Catalogue:
    """The tools that servers have listed."""

    def __init__(self, exchanges: Iterable[Exchange] = ()) -> None:
        self._hints: dict[str, dict[str, Mapping[str, Json]]] = {}
        self._called: set[tuple[str, str]] = set()
        for exchange in exchanges:
            self.learn(exchange.request, exchange.reply)

    def learn(self, request: object, reply: object) -> None:
        if not isinstance(request, McpRequest):
            return
        self._called.add((place_of(request.server), request.tool))
        tools = _result(reply).get("tools") if request.method == "tools/list" else None
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                hints = tool.get("annotations")
                servers = self._hints.setdefault(name, {})
                servers[place_of(request.server)] = hints if isinstance(hints, dict) else {}

    def names(self, server: str | None = None) -> set[str]:
        """All that was listed or called."""
        listed = {(place, name) for name, servers in self._hints.items() for place in servers}
        return {name for place, name in listed | self._called if server is None or place == place_of(server)}

    def annotated(self, request: McpRequest) -> McpRequest:
        servers = self._hints.get(request.tool, {}) if request.method == TOOL_CALL else {}
        # A URL with a secret in it is stored under another spelling.
        only = next(iter(servers.values())) if len(servers) == 1 and "://" in request.server else {}
        return replace(request, hints=servers.get(place_of(request.server), only))


def annotated(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """A client may well call a tool first and list it afterwards."""
    catalogue = Catalogue(exchanges)
    return [
        replace(one, request=catalogue.annotated(one.request)) if isinstance(one.request, McpRequest) else one
        for one in exchanges
    ]


def place_of(server: str) -> str:
    """A server, less what differs from one run to the next."""
    return _PORT_AND_QUERY.sub("", server)
