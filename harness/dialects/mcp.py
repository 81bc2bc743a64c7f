"""MCP's messages to and from what is stored of them, which leaves out all that differs between runs."""

import re
from collections.abc import Sequence

from harness.core.exchange import FunctionReply, Json, WireRequest, header
from harness.core.limits import PastLimit
from harness.core.mcp import ANSWER, OPENINGS, PREFIX, TOOL_CALL, McpRequest, error_object
from harness.dialects import sse
from harness.dialects.jsonrpc import Message, decoded, is_message

SESSION = "mcp-session-id"
CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"

_RESERVED = "io.modelcontextprotocol/"
_VERSION = f"{_RESERVED}protocolVersion"
_SUBSCRIPTION = f"{_RESERVED}subscriptionId"
_TRACKING = ("progressToken", "traceparent", "tracestate", "baggage")
_METHOD = re.compile(r"initialize|ping|server/discover|(tools|resources|prompts|notifications)/.+")
_LAUNCHER = re.compile(
    r"(python|pypy)[\d.]*w?|py|node|npx|npm|pnpm|yarn|bunx?|deno|tsx|uvx?|pipx|poetry|docker|podman|java|go"
    r"|dotnet|ruby|env|cmd|/c|(ba|z)?sh|run|exec|dlx|tool|[A-Z_]+=.*"
)
_TAKES_A_VALUE = frozenset(
    {"-e", "--env", "--env-file", "-v", "--volume", "--mount", "--name", "--network", "-p", "-w", "-W", "-X"}
    | {"--with", "--from", "--directory", "--project", "--python", "--package", "--import", "--require"}
    | {"--index", "--index-url", "--extra-index-url", "--default-index", "--registry"}
)


def server_name(command: Sequence[str]) -> str:
    """The first word that is no launcher. The other words may hold secrets, and paths of this machine."""
    places = (re.sub(r"(?<=://)[^/]*@|\?.*", "", word).rstrip("/\\") for word in command)
    names = [re.split(r"[/\\]", place)[-1].removesuffix(".exe") for place in places]
    for before, word, name in zip(["", *command], command, names, strict=False):
        if before == "-c":
            break
        is_option = word.startswith("-") or before in _TAKES_A_VALUE
        if not (is_option or _LAUNCHER.fullmatch(name) or _LAUNCHER.fullmatch(word)):
            return word if word.startswith("@") else name
    return names[0]


def posted(wire: WireRequest) -> Message | None:
    """The message in a Streamable HTTP POST. Other protocols post JSON-RPC too."""
    if wire.method != "POST" or not _takes_events(wire) or b'"jsonrpc"' not in wire.content:
        return None
    try:
        message: Message = decoded(wire.content)
    except PastLimit:
        return None  # It is refused as any other request would be.
    if not is_message(message):
        return None
    return message if _has_headers(wire) or _METHOD.fullmatch(message.get("method", "")) else None


def is_listening(wire: WireRequest) -> bool:
    return wire.method == "GET" and _takes_events(wire) and _has_headers(wire)


def is_leaving(wire: WireRequest) -> bool:
    return wire.method == "DELETE" and header(wire.headers, SESSION) is not None


def request_of(server: str, message: Message) -> McpRequest:
    method, params = message["method"], params_of(message)
    if method in OPENINGS:
        # A new release of the client must not need a new recording.
        version = params.get("protocolVersion") or _meta(message).get(_VERSION)
        return McpRequest(PREFIX + method, {"protocolVersion": version}, server, method)
    # The state is sealed afresh by each server. What the client answered is matched.
    params = _without(_stable(params), "requestState")
    name, arguments = params.get("name"), params.get("arguments") or {}
    if method == TOOL_CALL and isinstance(name, str) and isinstance(arguments, dict):
        return McpRequest(PREFIX + name, arguments, server, method, _without(params, "name", "arguments"))
    return McpRequest(PREFIX + method, params, server, method)


def answer_of(server: str, asked: Message, response: Message) -> McpRequest:
    arguments = {**_without(response, "jsonrpc", "id"), "asked": _stable(params_of(asked))}
    return McpRequest(f"{PREFIX}answer to {asked['method']}", arguments, server, ANSWER)


def params_of(message: Message) -> dict[str, Json]:
    params: dict[str, Json] = message.get("params") or {}
    return params


def progress_token(request: Message) -> Json:
    return _meta(request).get("progressToken")


def subscription(notification: Message) -> Json:
    return _meta(notification).get(_SUBSCRIPTION)


def stored(message: Message) -> Message:
    """A notification or a request from the server, without what ties it to today's call."""
    params = _without(params_of(message), *["progressToken"] * (message["method"] == PROGRESS))
    return {**_without(message, "jsonrpc", "params"), **({"params": _stable(params)} if params else {})}


def told(item: Message, request: Message) -> Message | None:
    """A stored message, as part of the reply to `request`. None for progress that it did not ask for."""
    params = dict(params_of(item))
    if item["method"] == PROGRESS:
        params["progressToken"] = progress_token(request)
        if params["progressToken"] is None:
            return None
    if request.get("method") == "subscriptions/listen":
        params["_meta"] = {**_meta(item), _SUBSCRIPTION: request["id"]}
    return {"jsonrpc": "2.0", **item, **({"params": params} if params else {})}


def response(request: Message, reply: FunctionReply) -> Message:
    start = {"jsonrpc": "2.0", "id": request["id"]}
    if reply.error:
        return {**start, "error": error_object(reply.error)}
    result = reply.value
    if _VERSION in _meta(request) and isinstance(result, dict):
        result = {**result, "resultType": result.get("resultType", "complete")}
    return {**start, "result": result}


def _takes_events(wire: WireRequest) -> bool:
    return sse.CONTENT_TYPE in (header(wire.headers, "accept") or "")


def _has_headers(wire: WireRequest) -> bool:
    return any(name in (SESSION, "mcp-protocol-version") for name, _ in wire.headers)


def _meta(message: Message) -> dict[str, Json]:
    meta = params_of(message).get("_meta")
    return meta if isinstance(meta, dict) else {}


def _stable(params: dict[str, Json]) -> dict[str, Json]:
    meta = _without(_meta({"params": params}), *_TRACKING)
    own = {name: value for name, value in meta.items() if not name.startswith(_RESERVED)}
    return {**_without(params, "_meta"), **({"_meta": own} if own else {})}


def _without(fields: dict[str, Json], *names: str) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if name not in names}
