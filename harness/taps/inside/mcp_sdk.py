"""Taps the MCP SDK's stdio client by giving it a stand-in for its server's process.

The stand-in is a socket to the run's proxy. The run's clock can recognise a wait on that socket, which it
could not do for a pipe.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import mcp_guard
from .compat import libraries
from .mcp_pipes import CHUNK_SIZE, connect, holding_line, parent_line, without_shim
from .patches import Patches
from .scope import current

if TYPE_CHECKING:
    import socket

_POLL_SECONDS = 0.01
_MAX_CALLERS = 1000
_callers: dict[str, int] = {}
"""The declared function that made each request. The SDK writes requests from another task."""


def install(patches: Patches) -> None:
    """Tap the SDK's stdio client, and guard its other transports."""
    patches.when_imported(libraries.MCP_STDIO, lambda module: _patch_stdio_client(patches, module))
    mcp_guard.install(patches)


def _patch_stdio_client(patches: Patches, module: Any) -> None:
    if libraries.can_tap_mcp_stdio(module):  # Otherwise `mcp_guard` refuses to start its servers.
        libraries.wrap_mcp_process_functions(patches, module, _wrap_create, _wrap_terminate)
        _record_callers(patches, module.SessionMessage)


def _wrap_create(real_create: Any) -> Any:
    @functools.wraps(real_create)
    async def create(command: str, args: Any, env: Any = None, errlog: Any = None, cwd: Any = None) -> Any:
        owner = current().owner
        if owner is None:
            return await real_create(command, args, env, errlog, cwd)
        argv = without_shim([os.fspath(arg) for arg in (command, *args)])
        environment = dict(os.environ if env is None else env)
        tunnel = connect(owner.proxy_address(), argv, environment, cwd=cwd, stderr=_descriptor_of(errlog))
        return mcp_guard.mark_owner(_Process(tunnel), owner)

    return create


def _wrap_terminate(real_terminate: Any) -> Any:
    @functools.wraps(real_terminate)
    async def terminate(process: Any, *args: Any, **kwargs: Any) -> None:
        # If a real server is behind the stand-in, the thread that started it also stops it.
        if not isinstance(process, _Process):
            await real_terminate(process, *args, **kwargs)

    return terminate


def _descriptor_of(errlog: Any) -> Any:
    """Return None for a closed file. The SDK defaults to the stderr at its import, which a test may close."""
    with suppress(AttributeError, OSError, ValueError):
        return errlog if isinstance(errlog, int) else errlog.fileno()
    return None


def _record_callers(patches: Patches, message_class: Any) -> None:
    real_init = message_class.__init__

    @functools.wraps(real_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        message = getattr(self.message, "root", self.message)
        if hasattr(message, "method") and hasattr(message, "id"):
            key, parent = _request_key(message.id, message.method, message.params), current().parent
            _callers.pop(key, None)
            if parent is not None:
                _callers[key] = parent
            if len(_callers) > _MAX_CALLERS:  # Requests sent over HTTP are never looked up.
                _callers.pop(next(iter(_callers)), None)

    patches.set(message_class, "__init__", init)


def _request_key(id_: Any, method: Any, params: Any) -> str:
    return repr((id_, method, params.get("name") if isinstance(params, dict) else None))


def _pop_caller(data: bytes) -> int | None:
    with suppress(ValueError, AttributeError):
        message = json.loads(data) if _callers else {}
        return _callers.pop(
            _request_key(message.get("id"), message.get("method"), message.get("params")), None
        )
    return None


class _Process:
    """Implements the parts of anyio's `Process` that the SDK uses."""

    pid = 0
    stderr = None

    def __init__(self, tunnel: socket.socket) -> None:
        tunnel.sendall(holding_line(True))
        tunnel.setblocking(False)
        self.stdin, self.stdout = _Input(tunnel), _Output(tunnel)

    @property
    def returncode(self) -> int | None:
        return 0 if self.stdout.has_ended() else None

    async def wait(self) -> int:
        while self.returncode is None:  # Poll, since only the reading task may wait on the socket.
            await sys.modules["anyio"].sleep(_POLL_SECONDS)
        return 0

    async def __aenter__(self) -> _Process:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stdout.aclose()


class _Input:
    """The stand-in's stdin."""

    def __init__(self, tunnel: socket.socket) -> None:
        self._tunnel = tunnel

    async def send(self, data: bytes) -> None:
        anyio = sys.modules["anyio"]
        await anyio.lowlevel.checkpoint()
        unsent = memoryview(parent_line(_pop_caller(data)) + data)
        while unsent:
            try:
                unsent = unsent[self._tunnel.send(unsent) :]
            except BlockingIOError:
                await anyio.wait_writable(self._tunnel)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    async def aclose(self) -> None:
        with suppress(OSError):
            self._tunnel.send(holding_line(False))
        with suppress(OSError):
            self._tunnel.shutdown(sys.modules["socket"].SHUT_WR)


class _Output:
    """The stand-in's stdout."""

    def __init__(self, tunnel: socket.socket) -> None:
        self._tunnel = tunnel

    def has_ended(self) -> bool:
        try:
            return not self._tunnel.recv(1, sys.modules["socket"].MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    async def receive(self, max_bytes: int = CHUNK_SIZE) -> bytes:
        anyio = sys.modules["anyio"]
        await anyio.lowlevel.checkpoint()
        while self._tunnel.fileno() >= 0:
            try:
                if data := self._tunnel.recv(max_bytes):
                    return data
            except BlockingIOError:
                await anyio.wait_readable(self._tunnel)
                continue
            except OSError:
                pass
            raise anyio.EndOfStream
        raise anyio.ClosedResourceError

    def __aiter__(self) -> _Output:
        return self

    async def __anext__(self) -> bytes:
        try:
            return await self.receive()
        except sys.modules["anyio"].EndOfStream:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        if self._tunnel.fileno() >= 0:
            with suppress(AttributeError):  # An older anyio has no way to wake a reader.
                sys.modules["anyio"].notify_closing(self._tunnel)
            self._tunnel.close()

    def __del__(self) -> None:
        self._tunnel.close()
