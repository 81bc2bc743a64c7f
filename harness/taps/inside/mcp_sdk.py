"""Gives the MCP SDK's stdio client a stand-in for its server's process.

The stand-in is a socket to the run's proxy, which the run's clock can see through, as it cannot a pipe.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import mcp_guard
from .mcp_pipes import PIECE, connect, holding_line, parent_line, without_shim
from .patches import Patches
from .scope import current

if TYPE_CHECKING:
    import socket

_POLL = 0.01
_MOST_CALLERS = 1000
_callers: dict[str, int] = {}
"""The declared function that made each request. The task that writes it to the pipe does not know."""


def install(patches: Patches) -> None:
    patches.when_imported("mcp.client.stdio", lambda module: _patch(patches, module))
    mcp_guard.install(patches)


def _patch(patches: Patches, module: Any) -> None:
    real_create = getattr(module, "_create_platform_compatible_process", None)
    real_terminate = getattr(module, "_terminate_process_tree", None)
    if real_create is None or real_terminate is None or not hasattr(module, "SessionMessage"):
        return  # The guard refuses to start its servers.

    @functools.wraps(real_create)
    async def create(command: str, args: Any, env: Any = None, errlog: Any = None, cwd: Any = None) -> Any:
        owner = current().owner
        if owner is None:
            return await real_create(command, args, env, errlog, cwd)
        words = without_shim([os.fspath(word) for word in (command, *args)])
        environment = dict(os.environ if env is None else env)
        tunnel = connect(owner.proxy_address(), words, environment, cwd=cwd, stderr=_file(errlog))
        return mcp_guard.claimed(_Process(tunnel), owner)

    @functools.wraps(real_terminate)
    async def terminate(process: Any, *args: Any, **kwargs: Any) -> None:
        # A real server behind a stand-in gets its signals from the thread that started it.
        if not isinstance(process, _Process):
            await real_terminate(process, *args, **kwargs)

    patches.set(module, "_create_platform_compatible_process", create)
    patches.set(module, "_terminate_process_tree", terminate)
    _note_callers(patches, module.SessionMessage)


def _file(errlog: Any) -> Any:
    """The SDK's default is the stderr of the moment of its import, which a test may have closed since."""
    with suppress(AttributeError, OSError, ValueError):
        return errlog if isinstance(errlog, int) else errlog.fileno()
    return None


def _note_callers(patches: Patches, envelope: Any) -> None:
    real_init = envelope.__init__

    @functools.wraps(real_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        real_init(self, *args, **kwargs)
        message = getattr(self.message, "root", self.message)
        if hasattr(message, "method") and hasattr(message, "id"):
            key, parent = _key(message.id, message.method, message.params), current().parent
            _callers.pop(key, None)
            if parent is not None:
                _callers[key] = parent
            if len(_callers) > _MOST_CALLERS:  # Those that went over HTTP are never asked for.
                _callers.pop(next(iter(_callers)), None)

    patches.set(envelope, "__init__", init)


def _key(id_: Any, method: Any, params: Any) -> str:
    return repr((id_, method, params.get("name") if isinstance(params, dict) else None))


def _caller(data: bytes) -> int | None:
    with suppress(ValueError, AttributeError):
        message = json.loads(data) if _callers else {}
        return _callers.pop(_key(message.get("id"), message.get("method"), message.get("params")), None)
    return None


class _Process:
    """As much of anyio's `Process` as the SDK uses."""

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
        while self.returncode is None:  # The output is the reading task's alone.
            await sys.modules["anyio"].sleep(_POLL)
        return 0

    async def __aenter__(self) -> _Process:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stdout.aclose()


class _Input:
    def __init__(self, tunnel: socket.socket) -> None:
        self._tunnel = tunnel

    async def send(self, data: bytes) -> None:
        anyio = sys.modules["anyio"]
        await anyio.lowlevel.checkpoint()
        unsent = memoryview(parent_line(_caller(data)) + data)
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
    def __init__(self, tunnel: socket.socket) -> None:
        self._tunnel = tunnel

    def has_ended(self) -> bool:
        try:
            return not self._tunnel.recv(1, sys.modules["socket"].MSG_PEEK)
        except OSError as error:
            return not isinstance(error, BlockingIOError)

    async def receive(self, max_bytes: int = PIECE) -> bytes:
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
