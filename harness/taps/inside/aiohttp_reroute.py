"""Sends aiohttp, and so async litellm and google-genai, to the run's proxy. Only the socket changes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .control import open_tunnel
from .patches import Patches

_ROUTE = "harness-route"


def patch(patches: Patches, route_to: Callable[[str, str, int], Any], module: Any) -> None:
    real_connect, real_create = module.TCPConnector.connect, module.TCPConnector._create_connection

    def route_of(request: Any) -> Any:
        return route_to("https" if request.is_ssl() else "http", request.url.raw_host or "", request.url.port)

    @functools.wraps(real_connect)
    async def connect(connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            route = route_of(request)
        except OSError as error:
            raise module.ClientConnectorError(request.connection_key, error) from error
        if route is not None:
            # Without a proxy its headers are never sent, but the pool still tells connections apart by them.
            mark = f"{route.owner.proxy_address()[1]} {route.parent} {route.process}"
            request.proxy = request.proxy_auth = None
            request.proxy_headers = {_ROUTE: mark}
        return await real_connect(connector, request, *args, **kwargs)

    @functools.wraps(real_create)
    async def create_connection(connector: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        if _ROUTE not in (request.proxy_headers or ()):
            return await real_create(connector, request, *args, **kwargs)
        try:
            route = route_of(request)
            # It blocks only for a word with the proxy, which has a thread of its own.
            port, token = route.owner.proxy_address()
            tunnel = open_tunnel(port, token, route.target, route.headers)
        except OSError as error:
            raise module.ClientConnectorError(request.connection_key, error) from error
        try:
            return (await connector._loop.create_connection(connector._factory, sock=tunnel))[1]
        except BaseException:
            tunnel.close()
            raise

    patches.set(module.TCPConnector, "connect", connect)
    patches.set(module.TCPConnector, "_create_connection", create_connection)
