"""Refuses the MCP SDK's calls to servers that are not tapped, since they would really run in a replay."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from .compat import libraries
from .compat.libraries import MCP_MEMORY, MCP_SSE, MCP_STDIO
from .guard import refuse
from .hosts import authority
from .mcp_pipes import without_shim
from .patches import Patches
from .scope import Owner, current

_TOOL_CALL = "tools/call"
_GUARDED_METHODS = (_TOOL_CALL, "resources/read", "prompts/get", "completion/complete")

_transports: WeakKeyDictionary[Any, tuple[str | None, str]] = WeakKeyDictionary()
"""The module and the URL of each session's transport."""


def install(patches: Patches) -> None:
    """Guard the MCP SDK's client sessions and its stdio client."""
    patches.when_imported("mcp.client.session", lambda module: _guard_calls(patches, module.ClientSession))
    patches.when_imported(MCP_STDIO, lambda module: _guard_server_starts(patches, module))


def mark_owner(connection: Any, owner: Owner | None) -> Any:
    """Mark a session or a server's process with the run in which it was opened, and return it."""
    connection.harness_owner = owner
    return connection


def _owner_of(connection: Any) -> Owner | None:
    return getattr(connection, "harness_owner", None)


def _guard_server_starts(patches: Patches, stdio: Any) -> None:
    """Refuse to start a real server. The stdio client only tries to if its version cannot be tapped."""
    anyio = sys.modules["anyio"]
    real_open = anyio.open_process

    @functools.wraps(real_open)
    async def open_process(command: Any, *args: Any, **kwargs: Any) -> Any:
        scope = current()
        if scope.owner is not None and not scope.unguarded and _is_called_from(MCP_STDIO):
            argv = [os.fsdecode(arg) for arg in command]
            if without_shim(argv) == argv:
                message = (
                    "The harness cannot tap the stdio client of this version of the MCP SDK, so the server "
                    "would really run. Put `harness mcp --` before the server's command."
                )
                refuse(scope.owner, f"{message} {libraries.explain_untapped_mcp_stdio(stdio)}")
        process = await real_open(command, *args, **kwargs)
        return mark_owner(process, scope.owner) if _is_called_from(MCP_STDIO) else process

    patches.set(anyio, "open_process", open_process)


def _is_called_from(module: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") != module:
        frame = frame.f_back
    return frame is not None


def _guard_calls(patches: Patches, session_class: Any) -> None:
    real_init, real_send = session_class.__init__, session_class.send_request

    @functools.wraps(real_init)
    def init(session: Any, *args: Any, **kwargs: Any) -> None:
        real_init(session, *args, **kwargs)
        mark_owner(session, current().owner)

    @functools.wraps(real_send)
    async def send_request(session: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        scope, message = current(), getattr(request, "root", request)
        method = getattr(message, "method", None)
        if scope.owner is not None and not scope.unguarded and method in _GUARDED_METHODS:
            tool = str(message.params.name) if method == _TOOL_CALL else None
            _check_request(scope.owner, session, tool)
        return await real_send(session, request, *args, **kwargs)

    patches.set(session_class, "__init__", init)
    patches.set(session_class, "send_request", send_request)


def _check_request(owner: Owner, session: Any, tool: str | None) -> None:
    """Refuse a request that no tap would see. `tool` is None unless the request calls a tool."""
    transport, url = _transport_of(session)
    if transport == MCP_SSE:
        _check_sse(owner, url)
    if tool is not None and owner.is_live(tool, None):  # A bare name under `live` may be a host or a tool.
        return
    live_advice = f'If it is harmless, let it run: live=["{tool}"].'
    if transport == MCP_MEMORY and tool is not None and tool not in owner.functions:
        refuse(
            owner,
            f"The MCP tool {tool} belongs to a server in the agent's own process, so it would really run in "
            "a replay. Pass its function, not its name, in `reads` or `effects`, or reach the server over "
            f"stdio or HTTP. {live_advice}",
        )
    if transport in (MCP_STDIO, None) and _owner_of(session) is not owner:
        problem = (
            "was called on a connection that is older than the run, so it would really run in a replay. "
            "Connect inside the agent that `run` is given, or declare the function that makes the call in "
            "`reads` or `effects`."
        )
        if tool is None:
            refuse(owner, f"An MCP server {problem}")
        refuse(owner, f"The MCP tool {tool} {problem} {live_advice}")


def _transport_of(session: Any) -> tuple[str | None, str]:
    if session not in _transports:
        transport = libraries.mcp_transport(session)
        if transport.process is not None:  # The server's process may be older than the session.
            mark_owner(session, _owner_of(transport.process))
        _transports[session] = transport.module, transport.url
    return _transports[session]


def _check_sse(owner: Owner, url: str) -> None:
    """Refuse HTTP+SSE. Its responses all come on one GET, which a replay would send before the requests."""
    from urllib.parse import urlsplit

    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    if not owner.is_live(host, port):
        where = authority(host, port)
        refuse(
            owner,
            f"The MCP server at {where} is reached over the older HTTP+SSE transport, which cannot be "
            f'replayed. Use Streamable HTTP, list "{where}" under `live`, or declare the function that '
            "connects and calls in `reads` or `effects`.",
        )
