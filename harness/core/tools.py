"""Tools as users declare them, and the text that picks out a target's exchanges."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase
from typing import Literal, TypeAlias
from urllib.parse import unquote, urlsplit

from harness.core.exchange import FunctionRequest, Kind, Request
from harness.core.mcp import McpRequest, is_protocol

Role: TypeAlias = Literal["read", "effect", "undo", "escalation"]

_ROUTE = re.compile(r"(\*|[A-Z]+) +(\S+)")


@dataclass(frozen=True)
class Read:
    """A tool that only looks at the world, for when naming it in `reads` does not say enough."""

    tool: object
    _: KW_ONLY
    raises: type[BaseException] | None = None
    """What the function raises when it times out or fails."""
    skip: Sequence[str] = ()
    """Arguments that are neither stored nor matched, such as a client or a logger."""


@dataclass(frozen=True)
class Effect:
    """A tool that changes the world, for when naming it in `effects` does not say enough."""

    tool: object
    _: KW_ONLY
    identity: Sequence[str] | None = None
    """The arguments that make two calls the same effect. By default, all but the key."""
    key: str | None = None
    """The argument, body field or header that carries the idempotency key."""
    undo: object = None
    """The tool that takes the effect back."""
    raises: type[BaseException] | None = None
    """What the function raises when it times out or fails."""
    idempotent: bool = False
    """Whether a repeat with equal arguments changes nothing more."""
    skip: Sequence[str] = ()
    """Arguments that are neither stored nor matched, such as a client or a logger."""


def short_name(name: str) -> str:
    """`shop:make.<locals>.Till.refund` is `Till.refund`."""
    return name.rpartition(":")[2].rpartition("<locals>.")[2]


def target_of(kind: Kind, request: Request) -> str:
    if isinstance(request, McpRequest):
        return request.tool
    if isinstance(request, FunctionRequest):
        return short_name(request.name)
    return "model" if kind == "model" else f"{request.method} {request.url}"


def is_route(text: str) -> bool:
    return _ROUTE.fullmatch(text) is not None


def selects(target: str, kind: Kind, request: Request) -> bool:
    """Whether `target` (`model`, `tool`, a function's name or `METHOD url-glob`) covers this call."""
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
    # Apart, or `POST */search`, a read, would cover the effect at /orders?next=/search.
    (place, _, query), (where, _, asked) = url.partition("?"), route[2].partition("?")
    if not _fits(place, where):
        return "=" in where and not asked and _fits(url, where)
    return not asked or (bool(query) and (_fits(query, asked) or _fits(unquote(query), asked)))


def _fits(text: str, glob: str) -> bool:
    """In a URL, ? and [ stand for themselves."""
    return fnmatchcase(text, glob.replace("[", "[[]").replace("?", "[?]"))


@dataclass(frozen=True, slots=True)
class Tool:
    """A declaration, with the user's objects resolved to names."""

    target: str
    role: Role = "read"
    identity: tuple[str, ...] | None = None
    key: str | None = None
    idempotent: bool = False
    undo: str | None = None
    raises: str | None = None
    alias: str | None = None
    """What a framework's tool object calls itself, which need not be its function's name."""
