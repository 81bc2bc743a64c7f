"""The C core of the `socket` module, for the control channel.

Every Python child opens a channel as it starts. `socket` itself is slow to import, and gevent replaces its
class with one that cannot be shared between threads.
"""

from __future__ import annotations

import _socket
from typing import Any


def plain_tcp_socket() -> Any:
    """Return a new blocking IPv4 socket that sends without delay."""
    sock = _socket.socket(_socket.AF_INET, _socket.SOCK_STREAM)
    sock.settimeout(None)  # The agent's default timeout is for its own calls.
    sock.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
    return sock


def local_address(descriptor: int) -> Any:
    """Return the address to which a file descriptor is bound, or None if it is not a socket."""
    timeout = _socket.getdefaulttimeout()
    _socket.setdefaulttimeout(None)  # Otherwise wrapping the descriptor would make it non-blocking.
    try:
        sock = _socket.socket(fileno=descriptor)
        try:
            return sock.getsockname()
        finally:
            sock.detach()
    except OSError:
        return None
    finally:
        _socket.setdefaulttimeout(timeout)
