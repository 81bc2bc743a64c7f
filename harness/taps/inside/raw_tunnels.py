"""Turns a raw socket's connection into a tunnel to the run's proxy, with or without TLS.

The client keeps its socket object and its descriptor. Only what the descriptor leads to changes.
"""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from .compat import cpython
from .control import open_tunnel
from .hosts import authority
from .scope import OUTSIDE, Owner, entered

AUTHORITY_TARGET = "harness.authority:0"
"""A tunnel to this name answers any byte with the certificate of the proxy's CA."""
REFUSAL_HEADER = "harness-refusal"
"""Holds the failure that the proxy reports if the tunnel never carries an HTTP request."""
REPARENT_TARGET = "harness.reparent:0"
"""A tunnel to this name gives the tunnel that `ID_HEADER` names a new parent exchange."""
ID_HEADER = "harness-tunnel"

CAN_REDIRECT = os.name == "posix"
"""Whether a socket's descriptor can be made to lead elsewhere."""

_contexts: WeakKeyDictionary[Owner, Any] = WeakKeyDictionary()


def connect(
    owner: Owner,
    parent: int | None,
    host: str,
    port: int,
    refusal: str,
    scheme: str | None = None,
    name: str = "",
) -> Any:
    """Return a socket that is a tunnel to a host.

    With a `scheme`, it carries plain HTTP for that scheme. `name` identifies it to `reparent`.
    """
    from urllib.parse import quote

    headers = {REFUSAL_HEADER: quote(refusal, errors="replace"), ID_HEADER: name}
    if scheme is not None:
        headers["harness-scheme"] = scheme
    if parent is not None:
        headers["harness-parent"] = str(parent)
    if not host.isascii():
        host = host.encode("idna").decode()
    return open_tunnel(*owner.proxy_address(), authority(host or "localhost", port), headers)


def reparent(owner: Owner, name: str, parent: int | None) -> None:
    """Tell the proxy which tool's call, if any, the next requests on a tunnel are made in."""
    headers = {ID_HEADER: name} if parent is None else {ID_HEADER: name, "harness-parent": str(parent)}
    open_tunnel(*owner.proxy_address(), REPARENT_TARGET, headers).close()


def redirect(descriptor: int, tunnel: Any) -> None:
    """Make a descriptor lead where `tunnel` does, and close `tunnel`."""
    # The kernel forgets that the event loop watches a descriptor when its connection is replaced.
    selector = cpython.selector_of(cpython.running_loop())
    key = None
    if selector is not None:
        with suppress(KeyError):
            key = selector.unregister(descriptor)
    with tunnel:
        os.set_blocking(tunnel.fileno(), os.get_blocking(descriptor))
        os.dup2(tunnel.fileno(), descriptor, inheritable=False)
    if key is not None:
        selector.register(key.fileobj, key.events, key.data)


def trusting_context(owner: Owner) -> Any:
    """Return a TLS context that trusts only the proxy's CA. The proxy verifies the real server."""
    import ssl

    if owner not in _contexts:
        with entered(OUTSIDE):
            with open_tunnel(*owner.proxy_address(), AUTHORITY_TARGET, {}) as tunnel:
                tunnel.sendall(b"\n")
                certificate = b"".join(iter(lambda: tunnel.recv(65536), b""))
            context = standard_context_class(ssl)(ssl.PROTOCOL_TLS_CLIENT)
            context.load_verify_locations(cadata=certificate.decode())
        _contexts[owner] = context
    return _contexts[owner]


def standard_context_class(ssl: Any) -> Any:
    """Return the real `ssl.SSLContext`, which truststore may have replaced with a subclass."""
    return next(cls for cls in ssl.SSLContext.__mro__ if cls.__module__ == "ssl")


class Plaintext:
    """Takes over an `ssl.SSLObject` whose connection has become a tunnel, and encrypts nothing."""

    def __init__(self, session: Any, incoming: Any, outgoing: Any) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._received = b""
        self._has_reply = False
        outgoing.read()  # Anything that is still there was meant for the real server.
        session.read, session.write = self.read, outgoing.write
        session.pending = lambda: len(self._received)
        session.unwrap = lambda: None

    def read(self, size: int = 1024, buffer: Any = None) -> Any:
        """Do what `SSLObject.read` does."""
        import ssl

        self._received += self._incoming.read()
        if not self._has_reply:
            # The client may still have held the real server's last TLS records, such as session tickets.
            start = self._received.find(b"HTTP/1.")
            self._has_reply = start >= 0
            self._received = self._received[max(start, 0) :]
        if not (self._has_reply and self._received):
            if self._incoming.eof:
                return b"" if buffer is None else 0
            raise ssl.SSLWantReadError(ssl.SSL_ERROR_WANT_READ, "The operation did not complete (read)")
        if buffer is not None:
            size = min(size, len(buffer)) if size > 0 else len(buffer)
        data, self._received = self._received[:size], self._received[size:]
        if buffer is None:
            return data
        buffer[: len(data)] = data
        return len(data)
