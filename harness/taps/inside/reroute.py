"""Sends HTTP clients to the run's proxy.

This covers http.client and urllib3 (and so urllib, requests and botocore), aiohttp (and so async litellm
and google-genai), and httpcore in a child process. `raw_sockets` covers every other client.

Only the socket changes: it becomes a tunnel that carries plain HTTP whatever the scheme. The client still
builds its own requests, keeps its own timeouts and raises its own exceptions.
"""

from __future__ import annotations

import functools
import os
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from . import model_caches, native_clients, raw_sockets
from .compat import cpython, libraries
from .control import PROXY_HOST, check_tunnel_reply, open_tunnel, tunnel_request
from .guard import describe_caller, refuse
from .hosts import authority, canonical
from .patches import Patches
from .scope import Owner, Scope, current

_DEFAULT_PORTS = {"http": 80, "https": 443}
_AIOHTTP_ROUTE_HEADER = "harness-route"


class Route(NamedTuple):
    """What a tunnel is for. A request may reuse a tunnel only if its route is the same."""

    owner: Owner
    parent: int | None
    process: int
    scheme: str
    target: str

    @property
    def headers(self) -> dict[str, str]:
        """The headers that describe this route to the proxy."""
        headers = {"harness-scheme": self.scheme}
        if self.parent is not None:
            headers["harness-parent"] = str(self.parent)
        return headers


class _Tunnel(NamedTuple):
    sock: Any
    route: Route


_tunnels: WeakKeyDictionary[Any, _Tunnel] = WeakKeyDictionary()
_urls: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
"""Each connection's latest request target. If it is meant for a forwarding proxy, it names the real host."""


def install(patches: Patches) -> None:
    """Reroute http.client, urllib3, aiohttp and raw sockets, and guard the other clients."""
    patches.on_undo(_drop_tunnels)
    patches.when_imported("http.client", lambda module: _patch_http_client(patches, module))
    patches.when_imported("urllib3.connection", lambda module: _patch_urllib3(patches, module))
    patches.when_imported("aiohttp.connector", lambda module: _patch_aiohttp(patches, module))
    raw_sockets.install(patches)
    native_clients.install(patches)
    model_caches.install(patches)


def install_for_httpcore(patches: Patches) -> None:
    """Reroute the httpx and httpx2 clients that ignore the proxy variables. Only a child needs this."""
    for library in ("httpcore", "httpcore2"):
        patches.when_imported(library, functools.partial(_patch_httpcore, patches, library))


def route_to(scope: Scope, scheme: str, host: str, port: int) -> Route | None:
    """Return the route for a request, or None if the client should send it unchanged."""
    owner = scope.owner
    if owner is None:
        return None
    if not host.isascii():
        host = host.encode("idna").decode()
    target = authority(host, port)
    if owner.closed:
        refuse(
            owner,
            f"{describe_caller()} tried to call {scheme}://{target} after its run had ended. "
            "Make the agent wait for its threads and tasks, or stop them, before it returns.",
        )
    if owner.is_app(host, port) or (canonical(host) == "localhost" and owner.is_proxy(port)):
        return None
    return Route(owner, scope.parent, os.getpid(), scheme, target)


# http.client and urllib3


def _route(connection: Any) -> Route | None:
    scope = current()
    # If a connection makes its own socket, its host may only be a label for a Unix socket.
    if scope.owner is None or libraries.makes_its_own_socket(connection):
        return None
    scheme = "https" if connection.default_port == _DEFAULT_PORTS["https"] else "http"
    tunnel_host, tunnel_port = cpython.tunnel_destination(connection)
    if tunnel_host:
        return route_to(scope, scheme, tunnel_host, tunnel_port or connection.default_port)
    url = _urls.get(connection, "")
    if url.lower().startswith(("http://", "https://")):
        from urllib.parse import urlsplit

        parts = urlsplit(url)
        return route_to(scope, parts.scheme, parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme])
    return route_to(scope, scheme, connection.host, connection.port or connection.default_port)


def _must_reconnect(connection: Any) -> bool:
    import socket

    if connection.sock is None:
        return False
    if getattr(connection.sock, "family", socket.AF_INET) not in (socket.AF_INET, socket.AF_INET6):
        return False
    if current().owner is not None and libraries.makes_its_own_socket(connection):
        return True  # The guard checks a connection only when it is opened.
    return _route_in_use(connection) != _route(connection)


def _connect_through_tunnel(connection: Any, route: Route) -> None:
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
    """Close only the socket. `close()` would also forget the current request and the user's proxy."""
    sock, connection.sock = connection.sock, None
    with suppress(OSError):
        sock.close()


def _drop_tunnels() -> None:
    """Close all tunnels. Once the patches are removed, nothing else stops a client from reusing one."""
    for reference in _tunnels.keyrefs():
        connection = reference()
        if connection is not None and _route_in_use(connection) is not None:
            _drop_socket(connection)
    _tunnels.clear()
    _urls.clear()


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
                _connect_through_tunnel(connection, route)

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
                    _connect_through_tunnel(connection, route)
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
        # Closing a connection clears the real flag, and a dropped call would then raise ProxyError.
        flag = property(lambda connection: connection in _tunnels or real_flag.fget(connection))
        patches.set(module.HTTPConnection, "has_connected_to_proxy", flag)
    patch_connect(module.HTTPConnection)
    if issubclass(module.HTTPSConnection, module.HTTPConnection):  # Without ssl it is a placeholder.
        patch_connect(module.HTTPSConnection)


# aiohttp


def _patch_aiohttp(patches: Patches, module: Any) -> None:
    real_connect = module.TCPConnector.connect

    def route_of(request: Any) -> Any:
        scheme = "https" if request.is_ssl() else "http"
        return route_to(current(), scheme, request.url.raw_host or "", request.url.port)

    @functools.wraps(real_connect)
    async def connect(connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            route = route_of(request)
        except OSError as error:
            raise module.ClientConnectorError(request.connection_key, error) from error
        if route is not None:
            libraries.probe_aiohttp_connector(connector)
            # With no proxy, the proxy headers are never sent, but they still key the connection pool.
            pool_key = f"{route.owner.proxy_address()[1]} {route.parent} {route.process}"
            request.proxy = request.proxy_auth = None
            request.proxy_headers = {_AIOHTTP_ROUTE_HEADER: pool_key}
        return await real_connect(connector, request, *args, **kwargs)

    def wrap_create(real_create: Any) -> Any:
        @functools.wraps(real_create)
        async def create_connection(connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
            if _AIOHTTP_ROUTE_HEADER not in (request.proxy_headers or ()):
                return await real_create(connector, request, *args, **kwargs)
            try:
                route = route_of(request)
                # This blocks the loop, but only for one exchange with the proxy, which has its own thread.
                port, token = route.owner.proxy_address()
                tunnel = open_tunnel(port, token, route.target, route.headers)
            except OSError as error:
                raise module.ClientConnectorError(request.connection_key, error) from error
            try:
                return await libraries.aiohttp_protocol_on(connector, tunnel)
            except BaseException:
                tunnel.close()
                raise

        return create_connection

    patches.set(module.TCPConnector, "connect", connect)
    libraries.wrap_aiohttp_connection_factory(patches, module, wrap_create)


# httpcore


def _httpcore_route(library: str, connection: Any, request: Any) -> Route | None:
    """Return None, which leaves the connection to the guard, unless it is HTTP/1.1 straight to a host."""
    scope = current()
    is_for_a_proxy = not request.url.target.startswith(b"/")
    if scope.owner is None or is_for_a_proxy or not libraries.is_http1_over_tcp(library, connection):
        return None
    origin = request.url.origin
    scheme = "https" if origin.scheme in (b"https", b"wss") else "http"
    return route_to(scope, scheme, origin.host.decode(), origin.port)


def _patch_httpcore(patches: Patches, library: str, module: Any) -> None:
    def check_reply(reply: bytes, route: Route) -> None:
        try:
            check_tunnel_reply(reply, route.target)
        except OSError as error:
            raise module.ConnectError(str(error)) from error

    def wrap_sync(real_connect: Any) -> Any:
        @functools.wraps(real_connect)
        def connect(connection: Any, request: Any) -> Any:
            route = _httpcore_route(library, connection, request)
            if route is None:
                return real_connect(connection, request)
            port, token = route.owner.proxy_address()
            stream = libraries.httpcore_backend(library, connection).connect_tcp(PROXY_HOST, port)
            try:
                stream.write(tunnel_request(token, route.target, route.headers))
                reply = b""
                while b"\r\n\r\n" not in reply and (chunk := stream.read(4096)):
                    reply += chunk
                check_reply(reply, route)
            except BaseException:
                stream.close()
                raise
            return stream

        return connect

    def wrap_async(real_connect: Any) -> Any:
        @functools.wraps(real_connect)
        async def connect(connection: Any, request: Any) -> Any:
            route = _httpcore_route(library, connection, request)
            if route is None:
                return await real_connect(connection, request)
            port, token = route.owner.proxy_address()
            stream = await libraries.httpcore_backend(library, connection).connect_tcp(PROXY_HOST, port)
            try:
                await stream.write(tunnel_request(token, route.target, route.headers))
                reply = b""
                while b"\r\n\r\n" not in reply and (chunk := await stream.read(4096)):
                    reply += chunk
                check_reply(reply, route)
            except BaseException:
                await stream.aclose()
                raise
            return stream

        return connect

    if not libraries.wrap_httpcore_connect(patches, module.HTTPConnection, wrap_sync):
        _refuse_httpcore_requests(patches, library, module.HTTPConnection, "handle_request")
    if not libraries.wrap_httpcore_connect(patches, module.AsyncHTTPConnection, wrap_async):
        _refuse_httpcore_requests(patches, library, module.AsyncHTTPConnection, "handle_async_request")


def _refuse_httpcore_requests(patches: Patches, library: str, connection_class: Any, method: str) -> None:
    """Refuse the requests that need a tunnel. Those that use the proxy variables still work."""
    real_handle = getattr(connection_class, method)

    @functools.wraps(real_handle)
    def handle(connection: Any, request: Any) -> Any:
        if _httpcore_route(library, connection, request) is not None:
            libraries.fail_httpcore_connect(library, connection)
        return real_handle(connection, request)

    patches.set(connection_class, method, handle)
