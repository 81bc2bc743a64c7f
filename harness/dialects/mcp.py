"""Converts MCP messages to and from their stored form, which omits everything that differs between runs."""

import re
from collections.abc import Sequence

from harness.core.exchange import FunctionReply, Json, WireRequest, header
from harness.core.lazy import lazy_regex
from harness.core.limits import PastLimit
from harness.core.mcp import ANSWER, HANDSHAKE_METHODS, PREFIX, TOOL_CALL, McpRequest, error_object
from harness.dialects import sse
from harness.dialects.jsonrpc import Message, decoded, is_message
from harness.dialects.values import without

SESSION = "mcp-session-id"
CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"

_RESERVED = "io.modelcontextprotocol/"
_VERSION = f"{_RESERVED}protocolVersion"
_SUBSCRIPTION = f"{_RESERVED}subscriptionId"
_TRACKING = ("progressToken", "traceparent", "tracestate", "baggage")
_METHOD = lazy_regex(r"initialize|ping|server/discover|(tools|resources|prompts|notifications)/.+")
_LAUNCHER = lazy_regex(
    r"(python|pypy)[\d.]*w?|py|node|npx|npm|pnpm|yarn|bunx?|deno|tsx|uvx?|pipx|poetry|docker|podman|java|go"
    r"|dotnet|ruby|env|cmd|/c|(ba|z)?sh|run|exec|dlx|tool|[A-Z_]+=.*"
)
_TAKES_A_VALUE = frozenset(
    {"-e", "--env", "--env-file", "-v", "--volume", "--mount", "--name", "--network", "-p", "-w", "-W", "-X"}
    | {"--with", "--from", "--directory", "--project", "--python", "--package", "--import", "--require"}
    | {"--index", "--index-url", "--extra-index-url", "--default-index", "--registry"}
)


def server_name(command: Sequence[str]) -> str:
    """Return a name for a stdio server: the first word of its command that is not a launcher or an option.

    The other words are left out, because they may contain secrets and local paths.
    """
    paths = (re.sub(r"(?<=://)[^/]*@|\?.*", "", word).rstrip("/\\") for word in command)
    names = [re.split(r"[/\\]", place)[-1].removesuffix(".exe") for place in paths]
    for previous, word, name in zip(["", *command], command, names, strict=False):
        if previous == "-c":
            break
        is_option = word.startswith("-") or previous in _TAKES_A_VALUE
        if not (is_option or _LAUNCHER.fullmatch(name) or _LAUNCHER.fullmatch(word)):
            return word if word.startswith("@") else name
    return names[0]


def posted(wire: WireRequest) -> Message | None:
    """Return the MCP message in a Streamable HTTP POST, or None. Other protocols post JSON-RPC too."""
    if wire.method != "POST" or not _accepts_events(wire) or b'"jsonrpc"' not in wire.content:
        return None
    try:
        message: Message = decoded(wire.content)
    except PastLimit:
        return None  # The caller then refuses it as an ordinary HTTP request.
    if not is_message(message):
        return None
    return message if _has_mcp_headers(wire) or _METHOD.fullmatch(message.get("method", "")) else None


def is_stream_request(wire: WireRequest) -> bool:
    """Return whether this is the GET with which a client listens for messages from the server."""
    return wire.method == "GET" and _accepts_events(wire) and _has_mcp_headers(wire)


def is_session_close(wire: WireRequest) -> bool:
    """Return whether this is the DELETE with which a client ends its session."""
    return wire.method == "DELETE" and header(wire.headers, SESSION) is not None


def to_request(server: str, message: Message) -> McpRequest:
    """Return the stored form of a client's request."""
    method, params = message["method"], get_params(message)
    if method in HANDSHAKE_METHODS:
        # Keep only the protocol version, so that upgrading the client does not need a new recording.
        version = params.get("protocolVersion") or _meta(message).get(_VERSION)
        return McpRequest(PREFIX + method, {"protocolVersion": version}, server, method)
    # `requestState` is opaque and differs on every run. The client's answers are still matched.
    params = without(_without_volatile_meta(params), "requestState")
    name, arguments = params.get("name"), params.get("arguments") or {}
    if method == TOOL_CALL and isinstance(name, str) and isinstance(arguments, dict):
        return McpRequest(PREFIX + name, arguments, server, method, without(params, "name", "arguments"))
    return McpRequest(PREFIX + method, params, server, method)


def to_answer(server: str, server_request: Message, response: Message) -> McpRequest:
    """Return the stored form of a client's response to a request from the server."""
    arguments = {
        **without(response, "jsonrpc", "id"),
        "asked": _without_volatile_meta(get_params(server_request)),
    }
    return McpRequest(f"{PREFIX}answer to {server_request['method']}", arguments, server, ANSWER)


def get_params(message: Message) -> dict[str, Json]:
    """Return a message's parameters, or an empty dict."""
    params: dict[str, Json] = message.get("params") or {}
    return params


def progress_token(request: Message) -> Json:
    """Return the token with which a request asks for progress notifications, or None."""
    return _meta(request).get("progressToken")


def subscription(notification: Message) -> Json:
    """Return the id of the subscription that a notification belongs to, or None."""
    return _meta(notification).get(_SUBSCRIPTION)


def to_stored(message: Message) -> Message:
    """Return the stored form of a server's notification or request, without what ties it to this run."""
    params = get_params(message)
    if message["method"] == PROGRESS:
        params = without(params, "progressToken")
    stored = without(message, "jsonrpc", "params")
    if params:
        stored["params"] = _without_volatile_meta(params)
    return stored


def from_stored(item: Message, request: Message) -> Message | None:
    """Rebuild a stored message as part of the reply to `request`.

    Return None for a progress notification if the request did not ask for progress.
    """
    params = dict(get_params(item))
    if item["method"] == PROGRESS:
        params["progressToken"] = progress_token(request)
        if params["progressToken"] is None:
            return None
    if request.get("method") == "subscriptions/listen":
        params["_meta"] = {**_meta(item), _SUBSCRIPTION: request["id"]}
    message = {"jsonrpc": "2.0", **item}
    if params:
        message["params"] = params
    return message


def response(request: Message, reply: FunctionReply) -> Message:
    """Return the JSON-RPC response that carries `reply` to `request`."""
    envelope = {"jsonrpc": "2.0", "id": request["id"]}
    if reply.error:
        return {**envelope, "error": error_object(reply.error)}
    result = reply.value
    if _VERSION in _meta(request) and isinstance(result, dict):
        result = {**result, "resultType": result.get("resultType", "complete")}
    return {**envelope, "result": result}


def _accepts_events(wire: WireRequest) -> bool:
    return sse.CONTENT_TYPE in (header(wire.headers, "accept") or "")


def _has_mcp_headers(wire: WireRequest) -> bool:
    return any(name in (SESSION, "mcp-protocol-version") for name, _ in wire.headers)


def _meta(message: Message) -> dict[str, Json]:
    meta = get_params(message).get("_meta")
    return meta if isinstance(meta, dict) else {}


def _without_volatile_meta(params: dict[str, Json]) -> dict[str, Json]:
    meta = without(_meta({"params": params}), *_TRACKING)
    custom = {name: value for name, value in meta.items() if not name.startswith(_RESERVED)}
    stable = without(params, "_meta")
    if custom:
        stable["_meta"] = custom
    return stable
