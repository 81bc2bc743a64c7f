"""The run as a Python child sees it. boot/sitecustomize.py starts this before the child's own code."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

from . import guard, mcp_sdk, processes, reroute, threads
from .control import PROXY_HOST, Control, check_tunnel_reply, tunnel_request
from .hosts import host_matches
from .patches import Patches
from .processes import PASS_ON_VARIABLE, RUN_VARIABLE, hooked_environment
from .scope import Job, Owner, Scope, current, settle

_REAL_BACKENDS = ("SyncBackend", "AutoBackend", "AnyIOBackend", "TrioBackend")


class ChildOwner(Owner):
    """Stands for a run that lives in another process. It stays open until this one exits."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        super().__init__()
        self.settings: dict[str, Any] = json.loads(environment[RUN_VARIABLE])
        self.control = Control(*self.proxy_address())
        # Copied now, because the agent may change its environment.
        names = environment.get(PASS_ON_VARIABLE, "").split(",")
        self._proxy_variables = {name: environment[name] for name in names if name in environment}
        self._own_variables = {name: environment[name] for name in environment if name.startswith("HARNESS_")}

    def is_live(self, host: str, port: int | None) -> bool:
        return any(host_matches(pattern, host, port) for pattern in self.settings.get("live", ()))

    def is_ignored(self, host: str, port: int | None) -> bool:
        return any(host_matches(pattern, host, port) for pattern in self.settings.get("ignore", ()))

    def refuse(self, message: str) -> None:
        try:
            self.control.ask({"op": "refuse", "message": message})
        except OSError:
            print(f"harness: this process has outlived its run. {message}", file=sys.stderr)

    def intend(self, message: dict[str, Any]) -> dict[str, Any]:
        return self.control.ask(message)

    def proxy_address(self) -> tuple[int, str]:
        return self.settings["port"], self.settings["token"]

    def is_proxy(self, port: int) -> bool:
        return port == self.proxy_address()[0]

    def child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        if RUN_VARIABLE in base and self.settings["token"] not in base[RUN_VARIABLE]:
            return dict(base)  # This process has started a run of its own, and the inner run wins.
        # Only the first process can tell that it is hung: a parent may have a time limit on its child.
        settings = {**self.settings, "parent": scope.parent, "unguarded": scope.unguarded, "may_hang": False}
        return hooked_environment({**self._own_variables, **base}, self._proxy_variables, settings)


def start() -> ChildOwner:
    """Join the run that the environment names, for the rest of this process's life."""
    import atexit

    owner = ChildOwner(os.environ)
    atexit.register(owner.control.close)
    owner.open()
    for installer in (threads.install, guard.install, reroute.install, processes.install, _reroute_httpcore):
        owner.install(installer)
    owner.install(mcp_sdk.install)
    if owner.settings.get("replayed"):
        from . import function_guard

        owner.install(functools.partial(function_guard.install, owner, owner.settings["replayed"]))
    if owner.settings.get("watch"):
        from . import write_hooks

        owner.watch = owner.settings["watch"]
        owner.install(write_hooks.install)
    if owner.settings.get("clock"):
        from . import clock

        owner.install(clock.install)
        owner.clock = clock.Clock(owner, clock.RemoteOutside(owner.control.ask), owner.settings["may_hang"])
    settle(
        Scope(owner, owner.settings.get("parent"), owner.settings.get("unguarded", False)), Job("MainThread")
    )
    return owner


def _reroute_httpcore(patches: Patches) -> None:
    """Catch the httpx and httpx2 clients that ignore the proxy's variables."""
    for name in ("httpcore", "httpcore2"):
        patches.when_imported(name, functools.partial(_patch_httpcore, patches))


def _httpcore_route(connection: Any, request: Any) -> reroute.Route | None:
    """None leaves the connection to the guard: it is not HTTP/1.1 straight to a host."""
    if (
        connection._uds is not None
        or not connection._http1
        or not request.url.target.startswith(b"/")  # The request is for a proxy.
        or type(connection._network_backend).__name__ not in _REAL_BACKENDS
    ):
        return None
    origin = request.url.origin
    scheme = "https" if origin.scheme in (b"https", b"wss") else "http"
    return reroute.route_to(current(), scheme, origin.host.decode(), origin.port)


def _patch_httpcore(patches: Patches, module: Any) -> None:
    real_connect, real_aconnect = module.HTTPConnection._connect, module.AsyncHTTPConnection._connect

    def check(reply: bytes, route: reroute.Route) -> None:
        try:
            check_tunnel_reply(reply, route.target)
        except OSError as error:
            raise module.ConnectError(str(error)) from error

    @functools.wraps(real_connect)
    def connect(connection: Any, request: Any) -> Any:
        route = _httpcore_route(connection, request)
        if route is None:
            return real_connect(connection, request)
        port, token = route.owner.proxy_address()
        stream, reply = connection._network_backend.connect_tcp(PROXY_HOST, port), b""
        try:
            stream.write(tunnel_request(token, route.target, route.headers))
            while b"\r\n\r\n" not in reply and (piece := stream.read(4096)):
                reply += piece
            check(reply, route)
        except BaseException:
            stream.close()
            raise
        return stream

    @functools.wraps(real_aconnect)
    async def aconnect(connection: Any, request: Any) -> Any:
        route = _httpcore_route(connection, request)
        if route is None:
            return await real_aconnect(connection, request)
        port, token = route.owner.proxy_address()
        stream, reply = await connection._network_backend.connect_tcp(PROXY_HOST, port), b""
        try:
            await stream.write(tunnel_request(token, route.target, route.headers))
            while b"\r\n\r\n" not in reply and (piece := await stream.read(4096)):
                reply += piece
            check(reply, route)
        except BaseException:
            await stream.aclose()
            raise
        return stream

    patches.set(module.HTTPConnection, "_connect", connect)
    patches.set(module.AsyncHTTPConnection, "_connect", aconnect)
