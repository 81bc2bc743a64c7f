"""Taps any client that speaks HTTP on a socket of its own, and guards every other use of a socket.

A connection's protocol is unknown until its client speaks, so there are two ways in:

- A peer that may not be reached never is. The socket becomes a tunnel to the run's proxy, which serves it if
  it carries HTTP and otherwise fails the run. A TLS client is made to trust the proxy for that connection.
- A peer that may be reached is really connected to, so that a database connection outlasts the run. If the
  first thing sent is an HTTP request, the connection is then swapped for a tunnel, and the request is
  journalled like any other. The same happens to a connection that is older than the run.

Every send is checked, since a connection may be older than the run or may have been opened by a tool.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from . import guard, native_sockets, raw_tunnels
from .compat import libraries
from .hosts import authority, canonical, is_loopback, socket_path
from .patches import Patches
from .scope import OUTSIDE, Owner, Scope, current, entered, inherited
from .touch_detection.origins import observation_of

_HEAD_SIZE = 8192
# Most processes never need these patterns, so `re` compiles them on first use.
_REQUEST_LINE = rb"[A-Z-]+ (\S+) HTTP/\d\.\d\r?\n"
_REQUEST_START = rb"[A-Z-]+ \S+ HTTP/\d\.\d\r?\n|[A-Z-]*( [ -~]*\r?)?\Z"
_NOT_FOR_THE_PROXY = rb"(?i)\A(PRI|CONNECT) |\nupgrade:"
_HOST_HEADER = rb"(?i)\nhost: *(\[[^\]]+\]|[^\s:]+)"
_MODEL_PATH = rb"(?i)completions|messages|responses|embed|generate|/chat|converse|invoke"
_TLS_HANDSHAKE = b"\x16\x03"
_HELLO_ID_SIZE = 43
"""A ClientHello's first bytes end with its random number, which tells it from any other."""
_NON_HTTP_LIBRARIES = ("asyncpg", "aiomysql", "asyncmy", "redis", "valkey", "pymongo", "aiokafka", "aiormq")


class _Connection:
    """What is known about one connection."""

    def __init__(self, sock: Any, host: str, port: int | None) -> None:
        self.descriptor: int = sock.fileno()
        self.local_address = sock.getsockname()
        """Tells this connection from a later one that has the same descriptor."""
        self.host = host
        self.port = port
        self.peer: int | str = port or host
        """The port or the path to which the descriptor really leads."""
        self.is_free = False
        """Whether it is the harness's own, or a client's connection to a server in this process."""
        self.tunnel_of: Owner | None = None
        """The run whose proxy it leads to."""
        self.refusal: str | None = None
        """For a tunnel, the failure if it turns out not to carry HTTP."""
        self.tunnel_name = ""
        self.parent: int | None = None
        """For a tunnel, the exchange under which the proxy journals its requests."""
        self.may_be_a_model = False
        """Whether it is real, and may carry model calls that the proxy cannot take."""
        self.reported_to: Owner | None = None
        self.opened_in: Scope | None = None
        """The scope that opened it, until its client first speaks."""
        self.has_spoken = False
        self.has_memory_tls = False
        """Whether an `SSLObject` encrypts it, in which case that object's hook sees the plain text."""

    def become_tunnel(self, owner: Owner, parent: int | None, host: str, scheme: str | None = None) -> None:
        """Make the connection's descriptor lead to a run's proxy."""
        assert self.port is not None
        refusal, name = guard.explain("connect to", host, self.port), f"{os.getpid()}-{next(_numbers)}"
        tunnel = raw_tunnels.connect(owner, parent, host, self.port, refusal, scheme, name)
        self.local_address, self.peer = tunnel.getsockname(), tunnel.getpeername()[1]
        raw_tunnels.redirect(self.descriptor, tunnel)
        self.tunnel_of, self.tunnel_name, self.refusal, self.parent = owner, name, refusal, parent
        self.opened_in = None


class _MemoryTls:
    """The buffers of an `ssl.SSLObject`, and the connection that they turn out to feed."""

    def __init__(self, incoming: Any, outgoing: Any) -> None:
        self.incoming = incoming
        self.outgoing = outgoing
        self.has_begun = False
        self.connection: _Connection | None = None


_numbers = itertools.count()
_connections: dict[int, _Connection] = {}
"""The latest connection of each descriptor. TLS gives a connection a new socket object."""
_sessions: WeakKeyDictionary[Any, _MemoryTls] = WeakKeyDictionary()
_sessions_by_hello: WeakValueDictionary[bytes, Any] = WeakValueDictionary()


def install(patches: Patches) -> None:
    """Patch sockets, TLS and uvloop, each as soon as it has been imported."""
    patches.when_imported("socket", lambda module: _patch_sockets(patches, module))
    patches.when_imported("ssl", lambda module: _patch_tls(patches, module))
    patches.when_imported("uvloop", lambda module: _patch_uvloop(patches, module.Loop))


def _known(sock: Any) -> _Connection | None:
    connection = _connections.get(sock.fileno())
    with suppress(OSError):
        if connection is not None and connection.local_address == sock.getsockname():
            return connection
    return None


def _track(sock: Any, host: str, port: int | None) -> _Connection:
    connection = _connections[sock.fileno()] = _Connection(sock, host, port)
    return connection


def _connection_of(sock: Any) -> _Connection | None:
    """Return a socket's connection, or None if it has no named peer, as one of a socket pair has not."""
    connection = _known(sock)
    if connection is not None:
        return connection
    try:
        peer = guard.peer_of(sock, sock.getpeername())
    except OSError:
        return None
    if peer is None:
        return None
    if peer[1] is None or not _is_stream(sock):
        # These can change their peer and keep their own address, so they are never remembered.
        return _Connection(sock, *peer)
    connection = _track(sock, *peer)
    connection.is_free = connection.local_address[1] in native_sockets.listening_ports()
    return connection


def _is_stream(sock: Any) -> bool:
    import socket

    return bool(sock.type == socket.SOCK_STREAM)


# Connecting


def _connect(real: Callable[[Any, Any], Any], sock: Any, address: Any) -> Any:
    """Connect a socket, really or to the proxy. Return what `real` did, or None for the proxy."""
    scope = current()
    peer = guard.peer_of(sock, address)
    if peer is None:
        return real(sock, address)
    host, port = peer
    owner = scope.owner
    if port is None or not _is_stream(sock) or (owner is not None and not _may_be_tapped(owner, host, port)):
        guard.check_name(host, port)
        native_sockets.explain(port or host)
        return real(sock, address)  # The audit hook checks it.
    if owner is None or guard.is_permitted(scope, host, port) or guard.is_exempt_caller():
        return _connect_really(real, sock, (host, *address[1:]), scope)
    guard.drop_if_ignored(owner, host, port)
    _track(sock, host, port).become_tunnel(owner, scope.parent, host)
    return None


def _may_be_tapped(owner: Owner, host: str, port: int) -> bool:
    return raw_tunnels.CAN_REDIRECT and not owner.closed and not guard.is_internal(owner, host, port)


def _connect_really(real: Callable[[Any, Any], Any], sock: Any, address: Any, scope: Scope) -> Any:
    host, port = address[:2]
    is_own = inherited() is OUTSIDE
    native_sockets.explain(port)
    if (observation := observation_of(scope)) is not None:
        observation.on_peer(host, port)
    try:
        with entered(OUTSIDE):
            return real(sock, address)
    except BlockingIOError:
        raise
    except OSError:
        guard.admit(scope, "connect to", host, port)  # A tool's result now depends on the outside.
        raise
    finally:
        with suppress(OSError):
            connection = _track(sock, host, port)
            connection.is_free, connection.opened_in = is_own, scope


# Sending and receiving


def _before_send(sock: Any, data: Any, *, encrypts: bool = False) -> None:
    """Check a send. If it begins an HTTP request on a real connection, swap that for a tunnel first."""
    scope = current()
    connection = _connection_of(sock)
    if connection is None:
        return
    native_sockets.explain(connection.peer)
    if scope.owner is None or connection.is_free:
        return
    if not _is_stream(sock):
        guard.admit(scope, "send a datagram to", connection.host, connection.port)
        return
    try:
        head = bytes(memoryview(data).cast("B")[:_HEAD_SIZE])
    except TypeError:
        head = b"\0"  # It is a file, or the send is about to fail.
    if not encrypts and _is_tls_overhead(connection, head):
        return
    if connection.tunnel_of is not None:
        _check_tunnel(scope, connection, head)
    elif _check_real(scope, connection, head, "https" if encrypts else "http") and encrypts:
        libraries.drop_tls(sock)


def _is_tls_overhead(connection: _Connection, head: bytes) -> bool:
    """Return whether bytes only begin or end a TLS session. Link a new session to its connection."""
    if head.startswith(_TLS_HANDSHAKE):
        session = _sessions_by_hello.pop(head[:_HELLO_ID_SIZE], None)
        if session is not None:
            _sessions[session].connection, connection.has_memory_tls = connection, True
            if connection.tunnel_of is not None:
                session.context = raw_tunnels.trusting_context(connection.tunnel_of)
    if connection.has_memory_tls:
        return True
    # This is an alert, such as the one that closes a session. TLS 1.3 disguises it as two bytes of data.
    return head.startswith(b"\x15\x03") or (len(head) == 24 and head.startswith(b"\x17\x03\x03\x00\x13"))


def _check_tunnel(scope: Scope, connection: _Connection, head: bytes | None) -> None:
    """Refuse a tunnel at once if it plainly carries no HTTP. `head` is None if its client listens first."""
    if scope.owner is None or connection.tunnel_of is not scope.owner:
        return
    if scope.parent != connection.parent and re.match(_REQUEST_LINE, head or b""):
        # A client's pool hands the same connection to the agent and to its tools.
        raw_tunnels.reparent(scope.owner, connection.tunnel_name, scope.parent)
        connection.parent = scope.parent
    if connection.has_spoken:
        return
    if head is None or not (re.match(_REQUEST_START, head) or head.startswith(_TLS_HANDSHAKE)):
        guard.admit(scope, "connect to", connection.host, connection.port, connection.refusal)
    connection.has_spoken = True


def _check_real(scope: Scope, connection: _Connection, head: bytes, scheme: str) -> bool:
    """Check a send on a real connection. Return whether the connection has been swapped for a tunnel."""
    owner, host, port = scope.owner, connection.host, connection.port
    if owner is None or guard.is_internal(owner, host, port):
        return False
    request = None if connection.has_spoken else re.match(_REQUEST_LINE, head)
    is_recordable = request is not None and not re.search(_NOT_FOR_THE_PROXY, head.partition(b"\r\n\r\n")[0])
    if (
        is_recordable
        and port is not None
        and _may_be_tapped(owner, host, port)
        and not guard.is_exempt_caller()
    ):
        connection.become_tunnel(owner, scope.parent, _requested_host(connection, head), scheme)
        connection.has_spoken = True
        return True
    guard.admit(scope, "send to", host, port)
    if not connection.has_spoken:
        connection.may_be_a_model = _may_be_a_model(port, head) and not guard.is_exempt_caller()
    connection.opened_in, connection.has_spoken = None, True
    if connection.may_be_a_model and connection.reported_to is not owner:
        connection.reported_to = owner
        owner.note_unread_traffic(authority(host, port))
    return False


def _may_be_a_model(port: int | None, head: bytes) -> bool:
    """Judge a connection by the first bytes that it is seen to send."""
    request = re.match(_REQUEST_LINE, head)
    if port is None:  # Most HTTP on a Unix socket is for a daemon such as Docker's.
        return request is not None and re.search(_MODEL_PATH, request[1]) is not None
    return port == 443 or request is not None or head.startswith((b"POST", _TLS_HANDSHAKE, b"\x17\x03"))


def _requested_host(connection: _Connection, head: bytes) -> str:
    """Return the name by which the client knows its peer. The socket was given only an address."""
    match = re.search(_HOST_HEADER, head)
    if match is None:
        return connection.host
    name = match[1].decode("latin-1").strip("[]")
    was_not_seen = connection.opened_in is None and not is_loopback(connection.host)
    return name if was_not_seen or canonical(name) in guard.names_of(connection.host) else connection.host


def _before_receive(sock: Any) -> None:
    """Settle a connection whose client waits for the server to speak first, which no HTTP client does."""
    connection = _connections.get(sock.fileno())
    if connection is None or connection.has_spoken or connection.is_free or connection.has_memory_tls:
        return
    if sock.gettimeout() == 0 or _known(sock) is None:
        return
    if connection.tunnel_of is not None:
        _check_tunnel(current(), connection, None)
    else:
        _settle_unused(connection)


def _before_close(sock: Any) -> None:
    connection = _connections.get(sock.fileno())
    if connection is not None and connection.opened_in is not None and _known(sock) is not None:
        _settle_unused(connection)


def _settle_unused(connection: _Connection) -> None:
    """Tell a tool's monitor about a real connection that carried no request, such as a port probe's."""
    scope, connection.opened_in = connection.opened_in, None
    if scope is not None and scope.owner is not None and not scope.owner.closed:
        guard.admit(scope, "connect to", connection.host, connection.port)


# The patches


def _check_before(patches: Patches, cls: Any, method: str, check: Callable[..., None]) -> None:
    """Make a method call `check(self, *args)` first."""
    real = getattr(cls, method, None)
    if real is None:
        return

    @functools.wraps(real)
    def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
        check(self, *args)
        return real(self, *args, **kwargs)

    patches.set(cls, method, checked)


def _patch_sockets(patches: Patches, module: Any) -> None:
    cls = module.socket
    real_connect, real_connect_ex = cls.connect, cls.connect_ex
    real_bind, real_accept, real_sendmsg = cls.bind, cls.accept, getattr(cls, "sendmsg", None)

    @functools.wraps(real_connect)
    def connect(sock: Any, address: Any) -> None:
        _connect(real_connect, sock, address)

    @functools.wraps(real_connect_ex)
    def connect_ex(sock: Any, address: Any) -> int:
        return _connect(real_connect_ex, sock, address) or 0

    @functools.wraps(real_bind)
    def bind(sock: Any, address: Any) -> None:
        real_bind(sock, address)
        owner = current().owner
        if owner is not None and (bound := guard.peer_of(sock, sock.getsockname())) is not None:
            guard.state_of(owner).servers.add(bound[1] or bound[0])

    @functools.wraps(real_accept)
    def accept(listener: Any) -> Any:
        sock, address = real_accept(listener)
        if isinstance(address, tuple):
            _track(sock, address[0], address[1]).is_free = True
            native_sockets.explain(address[1])
        return sock, address

    def before_sendto(sock: Any, *args: Any) -> None:
        if len(args) > 1 and (peer := guard.peer_of(sock, args[-1])) is not None:
            guard.check_name(*peer)

    def sendmsg(sock: Any, buffers: Any, *args: Any) -> Any:
        buffers = list(buffers)
        if len(args) > 2 and args[2] is not None:
            before_sendto(sock, *args)
        else:
            _before_send(sock, b"".join(bytes(piece[:_HEAD_SIZE]) for piece in buffers[:8]))
        assert real_sendmsg is not None
        return real_sendmsg(sock, buffers, *args)

    for name, method in (
        ("connect", connect),
        ("connect_ex", connect_ex),
        ("bind", bind),
        ("accept", accept),
    ):
        patches.set(cls, name, method)
    if real_sendmsg is not None:
        patches.set(cls, "sendmsg", functools.wraps(real_sendmsg)(sendmsg))
    for name in ("send", "sendall", "sendfile"):
        _check_before(patches, cls, name, lambda sock, data=None, *_: _before_send(sock, data))
    for name in ("recv", "recv_into"):
        _check_before(patches, cls, name, lambda sock, *_: _before_receive(sock))
    _check_before(patches, cls, "sendto", before_sendto)
    _check_before(patches, cls, "close", _before_close)


def _patch_tls(patches: Patches, module: Any) -> None:
    def before_handshake(sock: Any, *_: Any) -> None:
        connection = _known(sock)
        if connection is not None and connection.tunnel_of is not None and not connection.tunnel_of.closed:
            sock.context = raw_tunnels.trusting_context(connection.tunnel_of)

    real_write = module.SSLSocket.write

    def before_send(sock: Any, data: Any = None, *_: Any) -> None:
        if libraries.has_tls(sock):
            _before_send(sock, data, encrypts=True)

    @functools.wraps(real_write)
    def write(sock: Any, data: Any) -> Any:
        before_send(sock, data)
        return sock.write(data) if "write" in vars(sock) else real_write(sock, data)

    _check_before(patches, module.SSLSocket, "do_handshake", before_handshake)
    _check_before(patches, module.SSLSocket, "send", before_send)
    _check_before(patches, module.SSLSocket, "read", lambda sock, *_: _before_receive(sock))
    patches.set(module.SSLSocket, "write", write)
    _patch_memory_tls(patches, module)


def _patch_memory_tls(patches: Patches, module: Any) -> None:
    """Follow the TLS of asyncio, anyio and trio, which encrypts into a buffer and never sees its socket."""
    context_class = raw_tunnels.standard_context_class(module)
    real_wrap = context_class.wrap_bio
    real_handshake, real_write = module.SSLObject.do_handshake, module.SSLObject.write

    @functools.wraps(real_wrap)
    def wrap_bio(context: Any, incoming: Any, outgoing: Any, *args: Any, **kwargs: Any) -> Any:
        session = real_wrap(context, incoming, outgoing, *args, **kwargs)
        if current().owner is not None and not session.server_side:
            _sessions[session] = _MemoryTls(incoming, outgoing)
        return session

    @functools.wraps(real_handshake)
    def do_handshake(session: Any) -> None:
        try:
            real_handshake(session)
        finally:
            tls = _sessions.get(session)
            if tls is not None and not tls.has_begun:
                tls.has_begun = True
                hello = tls.outgoing.read()
                tls.outgoing.write(hello)
                _sessions_by_hello[hello[:_HELLO_ID_SIZE]] = session

    @functools.wraps(real_write)
    def write(session: Any, data: Any) -> Any:
        tls = _sessions.get(session)
        if tls is not None and tls.connection is not None:
            connection, head = tls.connection, bytes(memoryview(data).cast("B")[:_HEAD_SIZE])
            if connection.tunnel_of is not None:
                _check_tunnel(current(), connection, head)
            elif _check_real(current(), connection, head, "https"):
                tls.connection, connection.has_memory_tls = None, False
                raw_tunnels.Plaintext(session, tls.incoming, tls.outgoing)
                return session.write(data)
        return real_write(session, data)

    patches.set(context_class, "wrap_bio", wrap_bio)
    patches.set(module.SSLObject, "do_handshake", do_handshake)
    patches.set(module.SSLObject, "write", write)


def _patch_uvloop(patches: Patches, loop_class: Any) -> None:
    """Handle uvloop's connections, which are made and used in C."""
    real_connect, real_datagrams = loop_class.create_connection, loop_class.create_datagram_endpoint
    real_unix = loop_class.create_unix_connection

    @functools.wraps(real_connect)
    async def create_connection(
        loop: Any, protocol_factory: Any, host: Any = None, port: Any = None, **kwargs: Any
    ) -> Any:
        scope = current()
        owner, connection = scope.owner, _known(kwargs["sock"]) if kwargs.get("sock") else None
        if owner is None:
            native_sockets.explain(guard.port_number(port))
        elif connection is not None and connection.tunnel_of is not None:
            if kwargs.get("ssl"):
                kwargs["ssl"] = raw_tunnels.trusting_context(connection.tunnel_of)
        elif connection is not None:
            _admit_unread(scope, owner, connection.host, connection.port)
        elif host is not None:
            host, number = guard.name_behind(host), guard.port_number(port)
            if _may_be_tapped(owner, host, number) and not guard.is_permitted(scope, host, number):
                guard.drop_if_ignored(owner, host, number)
                refusal = guard.explain("connect to", host, number)
                scheme = "https" if kwargs.get("ssl") else None
                tunnel = raw_tunnels.connect(owner, scope.parent, host, number, refusal, scheme)
                return await real_connect(loop, protocol_factory, sock=tunnel)
            _admit_unread(scope, owner, host, number)
        return await real_connect(loop, protocol_factory, host, port, **kwargs)

    @functools.wraps(real_unix)
    async def create_unix_connection(
        loop: Any, protocol_factory: Any, path: Any = None, **kwargs: Any
    ) -> Any:
        if path is not None:
            guard.admit(current(), "connect to", socket_path(os.fspath(path)), None)
            native_sockets.explain(socket_path(os.fspath(path)))
        return await real_unix(loop, protocol_factory, path, **kwargs)

    @functools.wraps(real_datagrams)
    async def create_datagram_endpoint(
        loop: Any, protocol_factory: Any, local_addr: Any = None, remote_addr: Any = None, **kwargs: Any
    ) -> Any:
        if isinstance(remote_addr, tuple):
            guard.admit(current(), "send a datagram to", str(remote_addr[0]), remote_addr[1])
        return await real_datagrams(loop, protocol_factory, local_addr, remote_addr, **kwargs)

    patches.set(loop_class, "create_connection", create_connection)
    patches.set(loop_class, "create_unix_connection", create_unix_connection)
    patches.set(loop_class, "create_datagram_endpoint", create_datagram_endpoint)


def _admit_unread(scope: Scope, owner: Owner, host: str, port: int | None) -> None:
    """Check a connection whose bytes no hook will see. It may carry model calls of unknown cost."""
    guard.admit(scope, "connect to", host, port)
    native_sockets.explain(port)
    if not (guard.is_internal(owner, host, port) or guard.describe_caller().startswith(_NON_HTTP_LIBRARIES)):
        owner.note_unread_traffic(authority(host, port))
