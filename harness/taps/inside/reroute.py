"""Sends http.client and urllib3, and so urllib, requests and botocore, to the run's proxy.

Only the socket changes: it becomes a tunnel that carries plain HTTP whatever the scheme. The client
still builds its own requests, keeps its own time limits and raises its own exceptions.
"""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from . import aiohttp_reroute, native_clients
from .control import open_tunnel
from .guard import culprit, refuse
from .hosts import authority, canonical
from .patches import Patches
from .scope import Owner, Scope, current

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Route(NamedTuple):
    """What a tunnel is for. A request may reuse a tunnel only if all of this is the same."""

    owner: Owner
    parent: int | None
    process: int
    scheme: str
    target: str

    @property
    def headers(self) -> dict[str, str]:
        parent = {} if self.parent is None else {"harness-parent": str(self.parent)}
        return {"harness-scheme": self.scheme, **parent}


class _Tunnel(NamedTuple):
    sock: Any
    route: Route


_tunnels: WeakKeyDictionary[Any, _Tunnel] = WeakKeyDictionary()
_urls: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""Each connection's latest request target: one meant for a forwarding proxy names the real host."""


def install(patches: Patches) -> None:
    patches.on_undo(_drop_tunnels)
    patches.when_imported("http.client", lambda module: _patch_http_client(patches, module))
    patches.when_imported("urllib3.connection", lambda module: _patch_urllib3(patches, module))
    patches.when_imported("aiohttp.connector", lambda module: _patch_aiohttp(patches, module))
    native_clients.install(patches)


def route_to(scope: Scope, scheme: str, host: str, port: int) -> Route | None:
    """The tunnel that a request needs, or None if it is to go as the client would send it."""
    owner = scope.owner
    if owner is None:
        return None
    if not host.isascii():
        host = host.encode("idna").decode()
    target = authority(host, port)
    if owner.closed:
        refuse(
            owner,
            f"{culprit()} tried to call {scheme}://{target} after its run had ended. "
            "Make the agent wait for its threads and tasks, or stop them, before it returns.",
        )
    if canonical(host) == "localhost" and owner.is_proxy(port):
        return None
    return Route(owner, scope.parent, os.getpid(), scheme, target)


def _route(connection: Any) -> Route | None:
    scope = current()
    if scope.owner is None or _makes_its_own_socket(connection):
        return None
    scheme = "https" if connection.default_port == _DEFAULT_PORTS["https"] else "http"
    if connection._tunnel_host:
        return route_to(
            scope, scheme, connection._tunnel_host, connection._tunnel_port or connection.default_port
        )
    url = _urls.get(connection, "")
    if url.lower().startswith(("http://", "https://")):
        from urllib.parse import urlsplit

        parts = urlsplit(url)
        return route_to(scope, parts.scheme, parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme])
    return route_to(scope, scheme, connection.host, connection.port or connection.default_port)


def _makes_its_own_socket(connection: Any) -> bool:
    """Then its host may be a mere label for a Unix socket, so it is left to the guard."""
    make_socket = getattr(type(connection), "_new_conn", None)
    return make_socket is not None and "urllib3" not in str(make_socket.__module__)


def _must_reconnect(connection: Any) -> bool:
    import socket

    if connection.sock is None:
        return False
    if getattr(connection.sock, "family", socket.AF_INET) not in (socket.AF_INET, socket.AF_INET6):
        return False
    if current().owner is not None and _makes_its_own_socket(connection):
        return True  # The guard judges a connection only as it is made.
    return _route_in_use(connection) != _route(connection)


def _open(connection: Any, route: Route) -> None:
    import socket

    sock = open_tunnel(*route.owner.proxy_address(), route.target, route.headers)
    timeout = connection.timeout
    # Anything but a number or None is the library's marker for "not given".
    sock.settimeout(timeout if isinstance(timeout, (int, float, type(None))) else socket.getdefaulttimeout())
    connection.sock = sock
    _tunnels[connection] = _Tunnel(sock, route)


def _route_in_use(connection: Any) -> Route | None:
    tunnel = _tunnels.get(connection)
    return tunnel.route if tunnel is not None and tunnel.sock is connection.sock else None


def _drop_socket(connection: Any) -> None:
    """Not `close()`, which would also forget the request under way and the user's proxy."""
    sock, connection.sock = connection.sock, None
    with suppress(OSError):
        sock.close()


def _drop_tunnels() -> None:
    """Once the patches have gone, nothing else would keep a client from reusing one."""
    for reference in _tunnels.keyrefs():
        connection = reference()
        if connection is not None and _route_in_use(connection) is not None:
            _drop_socket(connection)
    _tunnels.clear()
    _urls.clear()


def _patch_aiohttp(patches: Patches, module: Any) -> None:
    aiohttp_reroute.patch(patches, lambda *address: route_to(current(), *address), module)


def _patch_http_client(patches: Patches, module: Any) -> None:
    real_putrequest = module.HTTPConnection.putrequest

    @functools.wraps(real_putrequest)
    def putrequest(connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
        _urls[connection] = str(url)
        if _must_reconnect(connection):
            _drop_socket(connection)
            connection.connect()
        return real_putrequest(connection, method, url, *args, **kwargs)

    def patch_connect(connection_class: Any) -> None:
        real_connect = connection_class.connect

        @functools.wraps(real_connect)
        def connect(connection: Any) -> None:
            route = _route(connection)
            if route is None:
                real_connect(connection)
            else:
                _open(connection, route)

        patches.set(connection_class, "connect", connect)

    patches.set(module.HTTPConnection, "putrequest", putrequest)
    patch_connect(module.HTTPConnection)
    if hasattr(module, "HTTPSConnection"):  # Python can be built without ssl.
        patch_connect(module.HTTPSConnection)


def _patch_urllib3(patches: Patches, module: Any) -> None:
    def patch_connect(connection_class: Any) -> None:
        real_connect = connection_class.connect

        @functools.wraps(real_connect)
        def connect(connection: Any) -> None:
            try:
                route = _route(connection)
                if route is not None:
                    _open(connection, route)
            except OSError as error:
                message = f"Failed to establish a new connection: {error}"
                raise module.NewConnectionError(connection, message) from error
            if route is None:
                real_connect(connection)
                return
            # The proxy verifies the real server's certificate, so there is nothing to warn about.
            connection.is_verified = connection.proxy_is_verified = True

        patches.set(connection_class, "connect", connect)

    real_flag = vars(module.HTTPConnection).get("has_connected_to_proxy")
    if real_flag is not None:
        # Closing clears the real one, and a dropped call would then be blamed on a proxy, as a ProxyError.
        flag = property(lambda connection: connection in _tunnels or real_flag.fget(connection))
        patches.set(module.HTTPConnection, "has_connected_to_proxy", flag)
    patch_connect(module.HTTPConnection)
    if issubclass(module.HTTPSConnection, module.HTTPConnection):  # Without ssl it is a placeholder.
        patch_connect(module.HTTPSConnection)
