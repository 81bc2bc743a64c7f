"""The backstop for native code that no hook knows: compares the process's sockets before and after.

It finds a connection that is new and still open, and on Linux an older TCP connection that has sent more
bytes. By then the traffic has gone out, so all that it can do is fail the run, or mark the tool that was
being recorded. It cannot see a connection that was opened and closed in between.
"""

from __future__ import annotations

import os
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from . import guard
from .compat import cpython
from .hosts import authority, canonical
from .patches import Patches
from .scope import OUTSIDE, Owner, entered

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_BYTES_SENT = struct.Struct("200xQ")
"""The field `tcpi_bytes_sent` of Linux's `tcp_info`. Keep-alive probes do not count towards it."""


class _Socket(NamedTuple):
    """A connection that this process has opened."""

    host: str
    port: int | None
    bytes_sent: int


_explained: set[int | str | None] = set()
"""The ports and paths of the peers whose traffic a hook has checked."""
_ANY_PEER = "*"
_seen: dict[Owner, dict[int, _Socket]] = {}
"""Each watched run's latest snapshot, by inode."""


def install(patches: Patches) -> None:
    """Forget the explained peers when the last run ends."""
    patches.on_undo(_explained.clear)


def explain(peer: int | str | None) -> None:
    """Note that a hook has checked the traffic to a port or a path, so that the backstop ignores it."""
    _explained.add(peer)


def explain_all() -> None:
    """Note that a library may reach peers that it does not name. No connection can then be blamed."""
    _explained.add(_ANY_PEER)


@contextmanager
def watching(owner: Owner) -> Iterator[None]:
    """Fail the run if the block leaves signs of traffic that nothing has checked."""
    _seen[owner] = _snapshot()
    try:
        yield
    finally:
        used = _used_since_last_snapshot(owner)
        del _seen[owner]
        for host, port in used:
            if guard.is_live(owner, host, port):
                owner.note_unread_traffic(authority(host, port))
            elif not owner.is_ignored(host, port):
                target = authority(host, port)
                owner.refuse(
                    f"Native code really reached {target} during the run, and the harness could not stop it. "
                    f"{guard.allow_advice(target)} Or declare the function that makes the call in `reads` or "
                    "`effects`."
                )
        for message in list(guard.state_of(owner).unused_look_ups.values()):
            owner.refuse(message)


def claim_for_tool(owner: Owner) -> list[str]:
    """Return the peers that native code has reached since the last snapshot, without failing the run.

    Call this when a tool has really run, since such traffic is then taken to be the tool's.
    """
    return [authority(*peer) for peer in _used_since_last_snapshot(owner)]


def listening_ports() -> set[int]:
    """Return the TCP ports on which this process listens."""
    return {sock.getsockname()[1] for _, sock in _sockets() if _is_listening(sock)}


def _used_since_last_snapshot(owner: Owner) -> list[tuple[str, int | None]]:
    latest = _seen.get(owner)
    if latest is None or _ANY_PEER in _explained:
        return []
    before, now = dict(latest), _snapshot()
    latest.update(now)
    peers = {
        (sock.host, sock.port)
        for inode, sock in now.items()
        if before.get(inode) != sock and (sock.port or sock.host) not in _explained
    }
    return [peer for peer in sorted(peers, key=str) if not guard.is_internal(owner, *peer)]


def _snapshot() -> dict[int, _Socket]:
    import socket

    listening, found = set(), []
    for inode, sock in _sockets():
        with suppress(OSError):
            if _is_listening(sock):
                listening.add(sock.getsockname()[1])
            elif sock.type == socket.SOCK_STREAM and (peer := _peer(sock)) is not None:
                own_port = None if peer[1] is None else sock.getsockname()[1]
                found.append((inode, own_port, _Socket(*peer, _bytes_sent(sock))))
    return {inode: sock for inode, own_port, sock in found if own_port not in listening}


def _peer(sock: Any) -> tuple[str, int | None] | None:
    peer = guard.peer_of(sock, sock.getpeername())
    if peer is not None and peer[0].startswith("::ffff:"):
        return canonical(peer[0]), peer[1]
    return peer


def _sockets() -> Iterator[tuple[int, Any]]:
    """Yield the inode of each of this process's sockets, and an object that is valid until the next."""
    try:
        with entered(OUTSIDE):
            descriptors = [int(name) for name in os.listdir(_DESCRIPTORS)]
    except OSError:
        return
    for descriptor in descriptors:
        with suppress(OSError):  # Another thread may close it at any time.
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                with _borrowed(descriptor) as sock:
                    yield status.st_ino or descriptor, sock


@contextmanager
def _borrowed(descriptor: int) -> Iterator[Any]:
    import socket

    blocking = os.get_blocking(descriptor)
    sock = cpython.raw_socket(fileno=descriptor)
    try:
        if socket.getdefaulttimeout() is not None:  # A new object then makes its descriptor non-blocking.
            os.set_blocking(descriptor, blocking)
        yield sock
    finally:
        sock.detach()


def _is_listening(sock: Any) -> bool:
    import socket

    try:
        is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
        return is_ip and bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:
        return False


def _bytes_sent(sock: Any) -> int:
    import socket

    if sys.platform != "linux" or sock.family == socket.AF_UNIX:
        return 0
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_SENT.size)
    return int(_BYTES_SENT.unpack(info)[0]) if len(info) == _BYTES_SENT.size else 0
