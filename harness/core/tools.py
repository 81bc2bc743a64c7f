"""Tool declarations (`Read` and `Effect`), and the matching of a target against a call.

A target is the text that selects calls: "model", "tool", a tool's name, or a route like "POST */refunds".
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias
from urllib.parse import unquote, urlsplit

from harness.core.exchange import FunctionRequest, Kind, Request
from harness.core.lazy import dataclass, lazy_regex
from harness.core.mcp import McpRequest, is_protocol
from harness.core.tool_search import short_name as short_name

Role: TypeAlias = Literal["read", "effect", "undo", "escalation"]

_ROUTE = lazy_regex(r"(\*|[A-Z]+) +(\S+)")

TRACED_PREFIX = "trace:"
"""Begins the name of a tool run from a trace, which does not say what function was behind it."""
TRACED_VALUE = "traced"
"""The `$type` of such a run's result. It has a `value`, and the `text` that this was parsed from, if any."""
TRACED_ERROR = "trace:Error"
"""The type of such a run's error. Its state has the `result` that the model was given, if that is known."""


@dataclass(frozen=True)
class Read:
    """Declares a tool that has no side effects. Use it in `reads` when the tool needs extra settings."""

    tool: object
    """The tool: a function, a framework's tool object, a name, or a route such as "POST */search"."""
    _: KW_ONLY
    raises: type[BaseException] | None = None
    """The exception that the function raises when it times out or fails."""
    skip: Sequence[str] = ()
    """Arguments that are neither stored nor matched, such as a client or a logger."""


@dataclass(frozen=True)
class Effect:
    """Declares a tool that has side effects. Use it in `effects` when the tool needs extra settings."""

    tool: object
    """The tool: a function, a framework's tool object, a name, or a route such as "POST */refunds"."""
    _: KW_ONLY
    identity: Sequence[str] | None = None
    """The arguments that make two calls the same effect. The default is every argument except the key."""
    key: str | None = None
    """The argument, body field or header that carries the idempotency key."""
    undo: object = None
    """The tool that reverses the effect."""
    raises: type[BaseException] | None = None
    """The exception that the function raises when it times out or fails."""
    idempotent: bool = False
    """Whether repeating the call with the same arguments has no further effect."""
    requires: object = None
    """The tool that must first say yes for the same arguments. Any run in which it has not done so fails."""
    skip: Sequence[str] = ()
    """Arguments that are neither stored nor matched, such as a client or a logger."""


def target_of(kind: Kind, request: Request) -> str:
    """Return the target that names a call: "model", a tool's name, or an HTTP method and URL."""
    if isinstance(request, McpRequest):
        return request.tool
    if isinstance(request, FunctionRequest):
        return short_name(request.name)
    return "model" if kind == "model" else f"{request.method} {request.url}"


def is_route(text: str) -> bool:
    """Return whether a target has the form `METHOD url-glob`."""
    return _ROUTE.fullmatch(text) is not None


def selects(target: str, kind: Kind, request: Request) -> bool:
    """Return whether a target (`model`, `tool`, a tool's name or `METHOD url-glob`) matches a call."""
    if target in ("model", "tool"):
        return (kind == "model") == (target == "model") and not is_protocol(request)
    if isinstance(request, McpRequest):
        return target in (request.name, request.tool)
    if isinstance(request, FunctionRequest):
        name = short_name(request.name)
        return target in (request.name, name, name.rpartition(".")[2])
    route = _ROUTE.fullmatch(target)
    if route is None or route[1] not in ("*", request.method):
        return False
    url = request.url
    if route[2].startswith("/"):
        url = urlsplit(url)._replace(scheme="", netloc="").geturl()
    # The path and the query are matched separately. Otherwise the read `POST */search` would also match
    # the effect at /orders?next=/search.
    path, _, query = url.partition("?")
    path_glob, _, query_glob = route[2].partition("?")
    if not _matches_glob(path, path_glob):
        return "=" in path_glob and not query_glob and _matches_glob(url, path_glob)
    if not query_glob:
        return True
    return bool(query) and (_matches_glob(query, query_glob) or _matches_glob(unquote(query), query_glob))


def _matches_glob(text: str, glob: str) -> bool:
    """Match text against a glob in which only * is special, because URLs contain ? and [."""
    return fnmatchcase(text, glob.replace("[", "[[]").replace("?", "[?]"))


@dataclass(frozen=True, slots=True)
class Tool:
    """A tool declaration, with the user's objects resolved to names."""

    target: str
    role: Role = "read"
    identity: tuple[str, ...] | None = None
    key: str | None = None
    idempotent: bool = False
    undo: str | None = None
    raises: str | None = None
    alias: str | None = None
    """The name of a framework's tool object, which may differ from the name of its function."""
    skip: tuple[str, ...] = ()
    is_function: bool = False
    """Whether the user gave the function itself, so that it is intercepted without being discovered."""
    requires: str | None = None


Handling: TypeAlias = Literal["ignore", "guard", "observe", "block", "allow"]
"""What a tap does with one call of a discovered tool.

ignore   Run it as ordinary code of the agent.
guard    Run it with no exchange, and block it if it reaches outside its process.
observe  Open an exchange. If the body runs, let it reach outside, and report that it did.
block    Open an exchange. If the body runs, block it if it reaches outside.
allow    Open an exchange. The tool is `live`, so its body may do anything.
"""


# The docstrings of this class are part of docs/cassette.schema.json.
@dataclass(frozen=True, slots=True)
class DiscoveredTool:
    """A tool that was found without being declared, and what it did while it was recorded."""

    name: str
    """The name that the model sees."""
    function: str
    """The name under which its calls are stored."""
    touches: str | None = None
    """How it reached outside its process. If it did not, it runs in a replay."""
    makes_calls: bool = False
    """Whether it made calls that were recorded."""
