"""Connects to the real server, either directly or through the proxy that the user has configured."""

import asyncio
import base64
import ipaddress
import os
import socket
import ssl
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import h11

from harness.core import limits
from harness.core.lazy import dataclass
from harness.taps.inside.clock.real import monotonic
from harness.taps.proxy.certificates import TrustStore
from harness.taps.proxy.client import RawHeaders
from harness.taps.proxy.link import Link, TlsSession
from harness.taps.proxy.routes import Origin
from harness.taps.proxy.workers import Workers

REUSE_WITHIN = 1.5
"""Seconds for which an idle connection may be reused.

Servers close idle connections after as little as 2 seconds, and a request sent just then is lost.
"""
NEXT_ADDRESS_AFTER = 3.0
"""Seconds to wait for one of a host's addresses before trying the next."""


class Unreachable(Exception):
    """The request cannot be sent."""


class Misconfigured(Unreachable):
    """The request cannot be sent because of a setting that the user must fix. This fails the run."""


@dataclass(frozen=True, slots=True)
class UserProxy:
    """The user's own proxy, and the environment variable that names it."""

    variable: str
    origin: Origin
    credentials: RawHeaders

    def credentials_error(self) -> Misconfigured:
        """Return the error to raise when this proxy answers with status 407."""
        return Misconfigured(
            f"Your proxy {self.origin.address} asks for credentials, or refuses those that it was given. "
            f"Put the right ones in {self.variable}, as in http://USER:PASSWORD@{self.origin.address}."
        )


@dataclass(frozen=True, slots=True)
class Upstream:
    """An open connection that leads to a real server."""

    origin: Origin
    link: Link
    forwarder: UserProxy | None
    """The user's proxy, if requests are addressed to it and not sent through a tunnel."""

    def is_reusable_for(self, origin: Origin) -> bool:
        """Return whether the connection can safely carry another request to `origin`."""
        link = self.link
        link.receive_pending()
        is_clean = not (link.ended or link.has_unread or link.has_unsent)
        return origin == self.origin and is_clean and monotonic() - link.last_received_at < REUSE_WITHIN


class Dialer:
    """Opens upstream connections, following the user's proxy and certificate settings."""

    def __init__(self, environment: Mapping[str, str], trust: TrustStore, workers: Workers) -> None:
        self._environment = environment
        self._trust = trust
        self._workers = workers

    async def dial(self, origin: Origin) -> Upstream:
        """Connect to a server, with TLS if it needs it. Raises `Unreachable` if that fails."""
        proxy = user_proxy(self._environment, origin)
        first_hop = proxy.origin if proxy else origin
        try:
            link = Link(await self._connect(first_hop))
        except (OSError, UnicodeError) as error:
            peer = f"your proxy {first_hop.address}" if proxy else first_hop.address
            raise Unreachable(f"cannot connect to {peer}: {describe_error(error)}") from error
        try:
            if first_hop.scheme == "https":
                await self._start_tls(link, first_hop)
            if proxy is None or origin.scheme == "http":
                return Upstream(origin, link, proxy)
            await _open_tunnel(link, proxy, origin)
            await self._start_tls(link, origin)
            return Upstream(origin, link, None)
        except BaseException:
            link.close()
            raise

    async def _connect(self, origin: Origin) -> socket.socket:
        def look_up(flags: int = 0) -> list[Any]:
            return socket.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM, flags=flags)

        try:
            *others, last = look_up(socket.AI_NUMERICHOST)
        except socket.gaierror:
            *others, last = await self._workers.run("look-up", look_up)
        for family, *_, address in others:
            with suppress(OSError):
                async with asyncio.timeout(NEXT_ADDRESS_AFTER):
                    return await _open_socket(family, address)
        return await _open_socket(last[0], last[-1])  # The last address gets no timeout but the agent's own.

    async def _start_tls(self, link: Link, origin: Origin) -> None:
        tls = TlsSession(self._trust.context, origin.host)
        data = b""
        try:
            while not tls.handshake(data):
                link.write(tls.output())
                if not (data := await link.read()):
                    raise Unreachable(f"{origin.address} hung up during the TLS handshake")
        except ssl.SSLCertVerificationError as error:
            unreadable = "".join(f" {path} could not be loaded." for path in self._trust.unreadable)
            raise Misconfigured(
                f"The certificate of {origin.address} failed verification ({error.verify_message}), so "
                f"nothing was sent to it.{unreadable} If a private CA signed it, set SSL_CERT_FILE to a "
                "file that holds that CA's certificate, and record again."
            ) from error
        except ssl.SSLError as error:
            raise Unreachable(f"TLS with {origin.address} failed: {describe_error(error)}") from error
        link.write(tls.output())
        link.add_layer(tls)


def user_proxy(environment: Mapping[str, str], origin: Origin) -> UserProxy | None:
    """Return the proxy that the user's environment selects for this origin, or None."""
    if _is_exempt(origin, _setting(environment, "no_proxy")[1]):
        return None
    variable, url = _setting(environment, "https_proxy" if origin.scheme == "https" else "http_proxy")
    if not url:
        variable, url = _setting(environment, "all_proxy")
    if not url:
        return None
    advice = f"Set it to an http:// proxy, or add {origin.host} to NO_PROXY."
    if url.lower().startswith("socks"):
        raise Misconfigured(f"{variable} names a SOCKS proxy, which the harness cannot use. {advice}")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        address = Origin.parse(parts.scheme, parts.netloc)
    except ValueError:
        # The reason is left out, since it may quote a piece of the password.
        raise Misconfigured(f"{variable} is not the URL of an HTTP proxy. {advice}") from None
    if parts.username is None:
        return UserProxy(variable, address, [])
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
    return UserProxy(variable, address, [(b"Proxy-Authorization", b"Basic " + base64.b64encode(pair))])


def describe_error(error: Exception) -> str:
    """Return the system's description of an error, without the addresses and line numbers Python adds."""
    if isinstance(error, ssl.SSLError):
        return (error.reason or "TLS error").replace("_", " ").lower()
    if isinstance(error, OSError) and error.errno:
        return str(error.strerror) if isinstance(error, socket.gaierror) else os.strerror(error.errno)
    return str(error)


def _setting(environment: Mapping[str, str], name: str) -> tuple[str, str]:
    """Return the name and value of a proxy variable, preferring the lower-case name."""
    variable = name if name in environment else name.upper()
    return variable, environment.get(variable, "").strip()


def _is_exempt(origin: Origin, no_proxy: str) -> bool:
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.lstrip("*.")
        if entry == "*" or any(
            f".{candidate}".endswith(f".{name}") for candidate in (origin.host, origin.address)
        ):
            return True
        with suppress(ValueError):
            if ipaddress.ip_address(origin.host) in ipaddress.ip_network(entry.strip("[]"), strict=False):
                return True
    return False


async def _open_socket(family: int, address: Any) -> socket.socket:
    sock = socket.socket(family, socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        await asyncio.get_running_loop().sock_connect(sock, address)
    except BaseException:
        sock.close()
        raise
    return sock


async def _open_tunnel(link: Link, proxy: UserProxy, origin: Origin) -> None:
    http = h11.Connection(h11.CLIENT, max_incomplete_event_size=limits.HEAD)
    headers = [(b"Host", origin.address.encode()), *proxy.credentials]
    link.write(http.send(h11.Request(method="CONNECT", target=origin.address, headers=headers)))
    http.send(h11.EndOfMessage())
    failure = f"your proxy {proxy.origin.address} did not open a tunnel to {origin.address}"
    try:
        while not isinstance(event := http.next_event(), h11.Response):
            if event is h11.NEED_DATA:
                http.receive_data(await link.read())
    except h11.RemoteProtocolError as error:
        raise Unreachable(f"{failure}: it gave no HTTP reply") from error
    if event.status_code == 407:
        raise proxy.credentials_error()
    if event.status_code >= 300:
        raise Unreachable(f"{failure}: status {event.status_code}")
    link.put_back(http.trailing_data[0])
