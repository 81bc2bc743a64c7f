"""Refuses the MCP SDK's calls to a server that no tap stands before, which would really run in a replay."""

from __future__ import annotations

import functools
import gc
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import AsyncGeneratorType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

from .guard import refuse
from .hosts import authority
from .mcp_pipes import without_shim
from .patches import Patches
from .scope import Owner, current

_STDIO, _MEMORY, _SSE = "mcp.client.stdio", "mcp.shared.memory", "mcp.client.sse"
_TRANSPORTS = (_STDIO, _MEMORY, _SSE, "mcp.client.streamable_http")
_CALL = "tools/call"
_WORK = (_CALL, "resources/read", "prompts/get", "completion/complete")

_transports: WeakKeyDictionary[Any, tuple[str, str]] = WeakKeyDictionary()
"""The SDK's module that carries each session's messages, if one does, and its URL."""


def install(patches: Patches) -> None:
    patches.when_imported("mcp.client.session", lambda module: _guard_calls(patches, module.ClientSession))
    patches.when_imported(_STDIO, lambda _: _guard_starts(patches, sys.modules["anyio"]))


def claimed(connection: Any, owner: Owner | None) -> Any:
    """Mark a session or a server's process with the run in which it began."""
    connection._harness_owner = owner
    return connection


def _guard_starts(patches: Patches, anyio: Any) -> None:
    """The stdio client gets this far only if its version has no place for the tap."""
    real_open = anyio.open_process

    @functools.wraps(real_open)
    async def open_process(command: Any, *args: Any, **kwargs: Any) -> Any:
        scope = current()
        if scope.owner is not None and not scope.unguarded and _is_called_from(_STDIO):
            words = [os.fsdecode(word) for word in command]
            if without_shim(words) == words:
                refuse(
                    scope.owner,
                    "The harness cannot tap the stdio client of this version of the MCP SDK, so the server "
                    "would really run. Put `harness mcp --` before the server's command.",
                )
        process = await real_open(command, *args, **kwargs)
        return claimed(process, scope.owner) if _is_called_from(_STDIO) else process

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
        claimed(session, current().owner)

    @functools.wraps(real_send)
    async def send_request(session: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        scope, message = current(), getattr(request, "root", request)
        if scope.owner is not None and not scope.unguarded and getattr(message, "method", None) in _WORK:
            _check(scope.owner, session, str(message.params.name) if message.method == _CALL else None)
        return await real_send(session, request, *args, **kwargs)

    patches.set(session_class, "__init__", init)
    patches.set(session_class, "send_request", send_request)


def _check(owner: Owner, session: Any, tool: str | None) -> None:
    if session not in _transports:
        _transports[session] = _transport_of(session)
    (transport, url), let_it = _transports[session], f'If it is harmless, let it run: live=["{tool}"].'
    if transport == _SSE:
        _check_sse(owner, url)
    if tool is not None and owner.is_live(tool, None):  # A bare name under `live` may be a host or a tool.
        return
    if transport == _MEMORY and tool is not None and tool not in owner.functions:
        refuse(
            owner,
            f"The MCP tool {tool} belongs to a server in the agent's own process, so it would really run in "
            "a replay. Pass its function, not its name, in `reads` or `effects`, or reach the server over "
            f"stdio or HTTP. {let_it}",
        )
    if transport in (_STDIO, "") and getattr(session, "_harness_owner", None) is not owner:
        what = "An MCP server was called" if tool is None else f"The MCP tool {tool} was called"
        refuse(
            owner,
            f"{what} on a connection that is older than the run, so it would really run in a replay. "
            "Connect inside the agent that `run` is given, or declare the function that makes the call in "
            f"`reads` or `effects`.{'' if tool is None else ' ' + let_it}",
        )


def _check_sse(owner: Owner, url: str) -> None:
    """Its answers come on one long GET, which a replay would send before the questions."""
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


def _transport_of(session: Any) -> tuple[str, str]:
    """A transport is a generator, suspended for as long as it is open, that holds the session's stream."""
    holder = getattr(session, "_dispatcher", session)
    if type(holder).__name__ == "DirectDispatcher":
        return _MEMORY, ""
    stream = getattr(holder, "_write_stream", None)
    for generator in _generators() if stream is not None else ():
        frame = generator.ag_frame if type(generator) is AsyncGeneratorType else None
        if frame and frame.f_globals.get("__name__") in _TRANSPORTS and _holds(frame.f_locals, stream):
            if "process" in frame.f_locals:  # It may be older than the session.
                claimed(session, getattr(frame.f_locals["process"], "_harness_owner", None))
            carrier = getattr(frame.f_locals.get("client"), "_transport", None)
            is_in_process = type(carrier).__name__.endswith("ASGITransport")
            return _MEMORY if is_in_process else frame.f_globals["__name__"], str(frame.f_locals.get("url"))
    return "", ""


def _holds(variables: Mapping[str, Any], stream: Any) -> bool:
    return any(value is stream for value in variables.values())


def _generators() -> Iterable[Any]:
    """asyncio's own loop keeps a list. Under any other, all objects have to be searched."""
    with suppress(KeyError, RuntimeError, AttributeError):
        return list(sys.modules["asyncio"].get_running_loop()._asyncgens)
    return gc.get_objects()
