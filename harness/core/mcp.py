"""The request and reply types for MCP (Model Context Protocol), and helpers that inspect them.

An MCP exchange is stored as a call by name, like a function call, without its transport or JSON-RPC ids.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field, replace

from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json, Raised
from harness.core.lazy import dataclass, lazy_regex

PREFIX = "mcp:"
"""The prefix that distinguishes an MCP tool from a Python function of the same name that wraps it."""
TOOL_CALL = "tools/call"
ANSWER = "answer"
"""The pseudo-method for the client's response to a request from the server."""
UNPROMPTED = "unprompted"
"""The pseudo-method for everything that a server sends on one connection while no call is open."""
TASK = "task"
"""The parameter that asks for a call to be run as a task, and the key of the item that holds that task."""
DIED = "the server died"

HANDSHAKE_METHODS = frozenset({"initialize", "server/discover"})
LONG_LIVED_METHODS = frozenset({UNPROMPTED, "subscriptions/listen"})
_LIST_METHODS = frozenset({"tools/list", "prompts/list", "resources/list", "resources/templates/list"})
_POLL_METHODS = frozenset({"tasks/get", "tasks/list"})
_HOUSEKEEPING_METHODS = (
    HANDSHAKE_METHODS | LONG_LIVED_METHODS | _LIST_METHODS | _POLL_METHODS | {"logging/setLevel"}
)
_INTERNAL_ERROR = -32603  # The JSON-RPC error code.
_PORT_AND_QUERY = lazy_regex(r":\d+(?=/|$)|\?.*")


@dataclass(frozen=True, slots=True)
class McpRequest(FunctionRequest):
    """A request to an MCP server.

    For a tool call, `name` is the prefix and the tool's name. For any other method, `name` holds the method
    and `arguments` holds its params.
    """

    server: str
    """The server's URL, or the word of its command line that distinguishes it from other servers."""
    method: str
    params: dict[str, Json] = field(default_factory=dict)
    """The params of a tool call other than its name and its arguments."""
    hints: Mapping[str, Json] = field(default_factory=dict, compare=False)
    """The tool's annotations. They come from the server's tool list, so they are not stored again here."""
    must_arrive: bool = field(default=False, compare=False)
    """Whether the real server must receive this request, because another live call depends on it."""

    @property
    def tool(self) -> str:
        """The name without its prefix."""
        return self.name.removeprefix(PREFIX)


@dataclass(frozen=True, slots=True)
class McpReply(FunctionReply):
    """A reply from an MCP server. `value` is the result, and `items` are the messages sent before it."""


def failure(error: Mapping[str, Json]) -> Raised:
    """Convert a JSON-RPC error object to a `Raised`."""
    rest = {name: value for name, value in error.items() if name != "message"}
    return Raised(f"{PREFIX}error", str(error.get("message", "")), {"code": _INTERNAL_ERROR, **rest})


def error_object(error: Raised) -> dict[str, Json]:
    """Convert a `Raised` to a JSON-RPC error object."""
    return {
        "code": _INTERNAL_ERROR,
        **(error.state if isinstance(error.state, dict) else {}),
        "message": error.message,
    }


def tool_result(text: str, **more: Json) -> McpReply:
    """Build a tool result that holds this text and any extra fields."""
    return McpReply({"content": [{"type": "text", "text": text}], **more})


def refusal(request: McpRequest, message: str) -> McpReply:
    """Build a failed reply: an `isError` result for a tool call, and a JSON-RPC error for other methods."""
    if request.method == TOOL_CALL:
        return _in_requested_form(request, tool_result(message, isError=True))
    return McpReply(error=failure({"message": message}))


def reply_from_value(request: McpRequest, value: Json) -> McpReply:
    """Build a reply from a value that the user gave.

    The value of a tool call is wrapped as a server would wrap it, unless it is already a complete result.
    """
    if isinstance(value, BaseException):
        return refusal(request, str(value))
    text = value if isinstance(value, str) else json.dumps(value)
    if request.method != TOOL_CALL or (isinstance(value, dict) and isinstance(value.get("content"), list)):
        return _in_requested_form(request, McpReply(value))
    structured = value if isinstance(value, dict) else {"result": value}
    return _in_requested_form(request, tool_result(text, structuredContent=structured))


def _in_requested_form(request: McpRequest, result: McpReply) -> McpReply:
    """Make an invented result that of a task, if the call asked for one. `mcp_tasks` describes the form."""
    return replace(result, items=({TASK: {}},)) if request.params.get(TASK) is not None else result


def is_housekeeping(request: object) -> bool:
    """Return whether clients send this request whenever they like, so its count and order do not matter."""
    return isinstance(request, McpRequest) and request.method in _HOUSEKEEPING_METHODS


def is_protocol(request: object) -> bool:
    """Return whether this only serves the protocol or another call, and is no call of the agent's own."""
    is_follow_up = isinstance(request, McpRequest) and request.method in (ANSWER, "tasks/result")
    return is_follow_up or is_housekeeping(request)


def is_about_task(request: object) -> bool:
    """Return whether this request polls, fetches or cancels a task that an earlier call started."""
    return isinstance(request, McpRequest) and request.method.startswith("tasks/")


def is_error(reply: object) -> bool:
    """Return whether this is an MCP tool result that reports a failure."""
    return _result(reply).get("isError") is True


def asks_for_input(reply: object) -> bool:
    """Return whether the server needs more input. It has then done nothing, and the client calls again."""
    return _result(reply).get("resultType") == "input_required"


def summary(reply: McpReply) -> str:
    """Describe a reply briefly: whether it failed, and the text of its result."""
    if reply.error:
        return f"error: {reply.error.message}"
    if asks_for_input(reply):
        return "asks for input"
    if TASK in _result(reply):
        return "started a task"
    content = _result(reply).get("content")
    blocks = content if isinstance(content, list) else []
    texts = [block.get("text") for block in blocks if isinstance(block, dict)]
    text = " ".join(text for text in texts if isinstance(text, str))
    if is_error(reply):
        return f"isError: {text}"
    return text or "answered"


def _result(reply: object) -> dict[str, Json]:
    return reply.value if isinstance(reply, McpReply) and isinstance(reply.value, dict) else {}


class Catalogue:
    """The tools that MCP servers have listed or that the agent has called, with their annotations."""

    def __init__(self, exchanges: Iterable[Exchange] = ()) -> None:
        self._hints: dict[str, dict[str, Mapping[str, Json]]] = {}
        self._called: set[tuple[str, str]] = set()
        for exchange in exchanges:
            self.learn(exchange.request, exchange.reply)

    def learn(self, request: object, reply: object) -> None:
        """Add the tools that one exchange calls or lists. Exchanges that are not MCP are ignored."""
        if not isinstance(request, McpRequest):
            return
        self._called.add((server_key(request.server), request.tool))
        tools = _result(reply).get("tools") if request.method == "tools/list" else None
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and isinstance(name := tool.get("name"), str):
                hints = tool.get("annotations")
                servers = self._hints.setdefault(name, {})
                servers[server_key(request.server)] = hints if isinstance(hints, dict) else {}

    def names(self, server: str | None = None) -> set[str]:
        """Return every name that was listed or called, on one server or on all of them."""
        listed = {(key, name) for name, servers in self._hints.items() for key in servers}
        return {name for key, name in listed | self._called if server is None or key == server_key(server)}

    def annotated(self, request: McpRequest) -> McpRequest:
        """Return the request with its tool's annotations filled in."""
        servers = self._hints.get(request.tool, {}) if request.method == TOOL_CALL else {}
        # A URL that holds a secret is stored redacted, so fall back on the only server with this tool.
        fallback = next(iter(servers.values())) if len(servers) == 1 and "://" in request.server else {}
        return replace(request, hints=servers.get(server_key(request.server), fallback))


def annotated(exchanges: Sequence[Exchange]) -> list[Exchange]:
    """Fill in the annotations of every MCP request, even if a tool is listed only after it is called."""
    catalogue = Catalogue(exchanges)
    result = []
    for exchange in exchanges:
        if isinstance(exchange.request, McpRequest):
            exchange = replace(exchange, request=catalogue.annotated(exchange.request))
        result.append(exchange)
    return result


def server_key(server: str) -> str:
    """Return a server's address without the port and the query, which differ from run to run."""
    return _PORT_AND_QUERY.sub("", server)
