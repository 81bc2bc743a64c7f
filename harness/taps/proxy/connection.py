"""Serves one connection to the proxy: checks its token, opens tunnels, and answers or refuses requests."""

import asyncio
import ssl
import traceback
from contextlib import suppress
from dataclasses import field, replace
from pathlib import Path
from urllib.parse import unquote
from weakref import WeakValueDictionary

import h11

from harness.core.errors import HarnessError
from harness.core.exchange import Headers, WireRequest, decode_headers, header
from harness.core.lazy import dataclass
from harness.core.limits import SEND_LESS, PastLimit
from harness.taps.call import Call
from harness.taps.inside import mcp_pipes
from harness.taps.inside.control import CONTROL_TARGET
from harness.taps.inside.hosts import canonical
from harness.taps.inside.raw_tunnels import AUTHORITY_TARGET, ID_HEADER, REFUSAL_HEADER, REPARENT_TARGET
from harness.taps.inside.scope import RunEnded
from harness.taps.port import Port
from harness.taps.proxy.certificates import authority_certificate, server_context_for
from harness.taps.proxy.client import Client, ClientDisconnected, RawHeaders
from harness.taps.proxy.control import ControlServer
from harness.taps.proxy.delivery import DeliverySender
from harness.taps.proxy.link import Link, TlsSession
from harness.taps.proxy.mcp_stdio import Bridges
from harness.taps.proxy.relay import Outgoing, Relay, without_redundant_length
from harness.taps.proxy.routes import Origin, Router, Target, parse_parent
from harness.taps.proxy.upstream import Dialer, describe_error
from harness.taps.proxy.workers import Workers

TLS_HANDSHAKE = b"\x16"
SILENCE_LIMIT = 5.0
"""Seconds that a raw socket may stay silent. Its client is then taken to be waiting for a greeting."""
NEEDS_TOKEN = "this proxy needs its run's token. Use the whole proxy URL, with its user name and password."
USE_HTTP = "Only HTTP/1.1 can be recorded: have the client use it, or declare the calling function as a tool."


@dataclass(frozen=True, slots=True)
class Services:
    """The objects that all the connections of one proxy share."""

    port: Port
    router: Router
    dialer: Dialer
    workers: Workers
    control: ControlServer
    bridges: Bridges
    raw_tunnels: "WeakValueDictionary[str, Connection]" = field(default_factory=WeakValueDictionary)
    """The connections that replace those of raw sockets, by the names that their clients gave them."""


class Unsupported(Exception):
    """The traffic cannot be recorded. The message completes the sentence "The agent ..."."""


class Connection:
    """One client's connection, with the upstream connection that its real calls use."""

    def __init__(self, link: Link, services: Services) -> None:
        self.client = Client(link)
        self.is_control = False
        """Whether this is a control channel, which never keeps the clock from skipping ahead."""
        self._services = services
        self._port = services.port
        self._relay = Relay(self.client, services.port, services.dialer)
        self._authorized = False
        self._tunnel: Origin | None = None
        self._parent: int | None = None
        self._is_raw = False
        """Whether the tunnel replaces a raw socket's connection, whose protocol was not known."""
        self._refusal: str | None = None
        """The failure to report if that connection ends without having carried an HTTP request."""

    def receive_pending(self) -> bool:
        """Read what has arrived from the client and the upstream. Return whether there was anything."""
        return self.client.link.receive_pending() | self._relay.receive_pending()

    def close(self, *, reset: bool = False) -> None:
        """Close both sides. With `reset`, the client gets a TCP reset."""
        self._relay.close()
        self.client.link.close(reset=reset)

    async def serve(self) -> None:
        """Serve requests until the connection ends. An unexpected error fails the run."""
        try:
            await self._serve_or_refuse()
        except ClientDisconnected:
            pass
        except RunEnded:
            self.close(reset=True)
        except Exception as error:
            report_failure(self._port, error)
            self.close(reset=True)
        except BaseException:
            self.close(reset=True)
            raise
        finally:
            if self._refusal is not None:
                self._port.report("bypass", self._refusal)

    async def _serve_or_refuse(self) -> None:
        try:
            while await self._serve_request():
                pass
            return await self.client.link.finish()
        except h11.RemoteProtocolError as error:
            # h11 goes on to quote the offending bytes, which may be another protocol's password.
            reason = str(error).partition(":")[0]
            where = f" to {self._tunnel.address}" if self._tunnel else ""
            status, action = error.error_status_hint, f"sent something{where} that is not HTTP ({reason})"
        except Unsupported as error:
            status, action = 400, str(error)
        message = f"The agent {action}. {USE_HTTP}"
        if self._refusal is not None:
            self._port.report("bypass", self._refusal)  # Before the client can see that it was refused.
        elif self._authorized:
            self._port.report("unsupported", message)
        await self.client.refuse(status, message)

    async def _serve_request(self) -> bool:
        """Serve one request, and return whether another may follow."""
        router = self._services.router
        self._authorized = self._tunnel is not None
        try:
            head = await self.client.read_head()
        except PastLimit as cause:
            await self._refuse_oversized_head(cause)
            return False
        text, headers = head.target.decode("ascii"), decode_headers(head.headers)
        user = router.user(header(headers, "proxy-authorization"))
        self._authorized = self._authorized or user is not None or router.has_route(text)
        if not self._authorized:
            await self.client.refuse(407, NEEDS_TOKEN)
            return False
        parent = parse_parent(user, header(headers, "harness-parent"))
        if parent is None:
            parent = self._parent
        if head.method == b"CONNECT":
            if text == mcp_pipes.TARGET:
                self.client.open_tunnel()
                await self._services.bridges.serve(self.client, dict(headers))
                return False
            name = header(headers, ID_HEADER) or ""
            if text == REPARENT_TARGET:
                self._services.raw_tunnels.get(name, self)._parent = parent
                self.client.open_tunnel()
                return False
            self._parent = parent
            if refusal := header(headers, REFUSAL_HEADER):
                self._is_raw, self._refusal = True, unquote(refusal)
                self._services.raw_tunnels[name] = self
            return await self._open_tunnel(text, header(headers, "harness-scheme"))
        if head.http_version >= b"2":
            raise Unsupported(f"spoke HTTP/2 or gRPC to {self._tunnel.address if self._tunnel else text}")
        self._refusal = None
        try:
            target = router.target(text, self._origin_for(headers))
        except ValueError as error:
            raise Unsupported(f"asked for an address that cannot be used: {error}") from error
        _check_protocol(headers, target)
        try:
            body, trailers = await self.client.read_body()
        except PastLimit as cause:
            message = f"A request to {target.origin.authority} was not sent: {cause}. {SEND_LESS}"
            self._port.report("unsupported", message)
            await self.client.refuse(413, message)
            return False
        request = Outgoing(
            head.method.decode("ascii"), target, _upstream_headers(head, target), body, trailers
        )
        wire = WireRequest(request.method, target.url, decode_headers(request.headers), body)
        await self._answer(await self._services.control.open(wire, parent), request, wire)
        return self.client.next_request()

    def _origin_for(self, headers: Headers) -> Origin | None:
        """Return the tunnel's origin. A raw socket knows only an address, so use the request's name."""
        if self._tunnel is None or not self._is_raw:
            return self._tunnel
        with suppress(ValueError):
            named = Origin.parse(self._tunnel.scheme, header(headers, "host") or "")
            if canonical(named.host) == canonical(self._tunnel.host):
                return replace(self._tunnel, host=named.host)
        return self._tunnel

    async def _refuse_oversized_head(self, cause: PastLimit) -> None:
        where = f" to {self._tunnel.authority}" if self._tunnel else ""
        message = f"A request{where} was not sent: {cause}. {SEND_LESS}"
        if self._authorized or await self._scan_for_token():
            self._port.report("unsupported", message)
        await self.client.refuse(431, message)

    async def _scan_for_token(self) -> bool:
        """Return whether an oversized head holds the run's token.

        Only a client with the token may fail the run, and the token may come after the header that is too
        long.
        """
        router = self._services.router
        async for line in self.client.scan_oversized_head():
            name, _, rest = line.partition(":")
            if name.lower() == "proxy-authorization" and router.user(rest.strip()) is not None:
                return True
            if router.has_route(line.partition(" ")[2]):
                return True
        return False

    async def _answer(self, call: Call, request: Outgoing, wire: WireRequest) -> None:
        """Make the real call, send the delivery, or do both for a buffered call."""
        delivery = call.delivery
        try:
            if delivery is None:
                delivery = await self._relay.perform(call, request, wire)
            if delivery is not None:
                await DeliverySender(
                    self.client, self._port, self._services.workers, call, delivery
                ).perform()
        except ClientDisconnected:
            raise
        except (Exception, RunEnded):
            with suppress(Exception):  # The first failure is the one to report.
                if delivery is not None or call.finish("dropped", "the proxy failed") is not None:
                    call.delivered("dropped")
            raise

    async def _open_tunnel(self, address: str, scheme: str | None) -> bool:
        """Handle a CONNECT request, and return whether HTTP requests may follow inside the tunnel."""
        client = self.client
        if address == CONTROL_TARGET:
            self.is_control = True
            client.open_tunnel()
            await self._services.control.serve(client.link)
            return False
        if address == AUTHORITY_TARGET:
            client.open_tunnel()
            await client.peek()  # The client asks once it has read the reply to CONNECT.
            client.link.write(authority_certificate())
            return False
        try:
            self._tunnel = Origin.parse(scheme or "http", address)
        except ValueError as error:
            raise Unsupported(f"asked for a tunnel that cannot be opened: {error}") from error
        client.open_tunnel()
        if scheme is None and (await self._first_bytes()).startswith(TLS_HANDSHAKE):
            self._tunnel = replace(self._tunnel, scheme="https")
            await self._accept_tls(self._tunnel)
            if self._is_raw:
                await self._first_bytes()
        return True

    async def _first_bytes(self) -> bytes:
        """Wait for the client to speak. On a raw socket it may itself be waiting for the server to."""
        try:
            async with asyncio.timeout(SILENCE_LIMIT if self._is_raw else None):
                return await self.client.peek()
        except TimeoutError:
            raise Unsupported("sent nothing") from None

    async def _accept_tls(self, origin: Origin) -> None:
        """Complete the client's TLS handshake, presenting a certificate for the host that it asked for."""
        link = self.client.link
        try:
            tls = TlsSession(server_context_for(origin.host))
        except ValueError as error:
            raise Unsupported(f"asked for {origin.host}, which no certificate can name: {error}") from error
        certificate_sent = False
        try:
            while not tls.handshake(data := await link.read()):
                if not data:
                    # Node and asyncio reject a certificate by closing with no TLS alert. A client that
                    # leaves without having read the certificate resets the connection instead.
                    if certificate_sent and link.failure is None:
                        self._report_rejected_certificate(
                            origin, "the client closed the connection on receiving it"
                        )
                    raise ClientDisconnected
                output = tls.output()
                certificate_sent = certificate_sent or (bool(output) and not self.client.has_disconnected)
                link.write(output)
        except ssl.SSLError as error:
            link.write(tls.output())
            if not certificate_sent:
                raise Unsupported(
                    f"could not start TLS to {origin.address} ({describe_error(error)})"
                ) from error
            self._report_rejected_certificate(origin, describe_error(error))
            raise ClientDisconnected from error
        link.write(tls.output())
        link.add_layer(tls)
        if tls.protocol == "h2":
            raise Unsupported(f"insisted on HTTP/2 or gRPC with {origin.address}")

    def _report_rejected_certificate(self, origin: Origin, reason: str) -> None:
        self._port.report(
            "bypass",
            f"A client rejected the harness's certificate for {origin.authority} ({reason}), so its call "
            "could not be recorded or replayed. Have it trust the file that SSL_CERT_FILE names during the "
            "run, in place of a CA list of its own, or declare the calling function as a tool.",
        )


def report_failure(port: Port, error: BaseException) -> None:
    """Fail the run for an exception that the proxy did not expect."""
    if isinstance(error, HarnessError):
        message = str(error)
    else:
        frames = traceback.extract_tb(error.__traceback__)[-1:]
        place = "".join(f" at {Path(frame.filename).name}:{frame.lineno}" for frame in frames)
        message = (
            f"The proxy failed{place} with {type(error).__name__}: {error}. "
            "This is a bug in replay-harness; please report it."
        )
    port.report("unsupported", message)


def _check_protocol(headers: Headers, target: Target) -> None:
    """Raise `Unsupported` if a request is for a WebSocket, gRPC or another protocol than plain HTTP."""
    where = target.origin.authority
    upgrades = {token for name, value in headers if name == "upgrade" for token in _tokens(value)} - {"h2c"}
    if "websocket" in upgrades:
        raise Unsupported(f"opened a WebSocket to {where}")
    if upgrades:
        raise Unsupported(f"asked {where} to switch to {', '.join(sorted(upgrades))}")
    media_type = (header(headers, "content-type") or "").lower().partition(";")[0].partition("+")[0]
    if media_type.strip() == "application/grpc":
        raise Unsupported(f"spoke gRPC to {where}")


def _upstream_headers(head: h11.Request, target: Target) -> RawHeaders:
    """Return the headers that the agent would have sent with no proxy, without any offer of h2c."""
    host = target.origin.authority.encode()
    h2c = {"upgrade", "http2-settings"}
    kept = []
    for name, value in without_redundant_length(head.headers.raw_items()):
        key = name.decode("ascii").lower()
        if key.startswith(("proxy-", "harness-")) or key in h2c:
            continue
        if key == "connection" and h2c & set(options := _tokens(value.decode("latin-1"))):
            value = ", ".join(option for option in options if option not in h2c).encode("latin-1")
            if not value:
                continue
        kept.append((name, host if key == "host" and target.routed else value))
    if all(name.lower() != b"host" for name, _ in kept):
        kept.insert(0, (b"Host", host))
    return kept


def _tokens(value: str) -> list[str]:
    return value.lower().replace(",", " ").split()
