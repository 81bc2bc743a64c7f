"""Tells the sockets of a run's own processes, which may talk to each other, from everyone else's."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from harness.taps.inside.hosts import is_loopback
from harness.taps.kernel.caller import Caller, Peer, ip_text

_ANY_ADDRESS = ("0.0.0.0", "::")
_LISTENING = "0A"


class OwnServers:
    """The sockets that the run's processes have been seen to use."""

    def __init__(self, in_this_process: set[int | str]) -> None:
        """`in_this_process` is kept up to date with the ports and paths that the agent listens on here."""
        self._in_this_process = in_this_process
        self._inodes: set[int] = set()
        self._paths: dict[int, str] = {}
        """The absolute path of each Unix socket. The kernel lists only the path as it was given."""
        self._addresses: set[int | str] = set()
        """The ports and paths that have been the run's own at any time."""

    def add(self, inode: int, address: Peer | None = None) -> None:
        """Note a socket of the run, and the address that it is about to be bound to."""
        self._inodes.add(inode)
        if address is not None:
            self._addresses.add(address.port or address.host)
            if not address.is_ip:
                self._paths[inode] = address.host

    def has_had(self, peer: Peer) -> bool:
        """Return whether one of the run's processes has bound this local address, earlier or later."""
        return (peer.port or peer.host) in self._addresses or self._is_in_this_process(peer)

    def owner_of(self, peer: Peer, caller: Caller) -> Literal["run", "other", "nobody"]:
        """Return who would receive what the caller sends to this peer."""
        if peer.family == socket.AF_UNIX:
            inodes = set(self._unix_listeners(peer, caller))
        elif peer.is_ip and _is_this_machine(peer.host):
            inodes = set(_ip_listeners(peer, caller))
        else:
            return "other"
        if not inodes:
            return "nobody"
        if not (inodes <= self._inodes or self._is_in_this_process(peer)):
            return "other"
        self._addresses.add(peer.port or peer.host)
        return "run"

    def _is_in_this_process(self, peer: Peer) -> bool:
        if peer.is_ip:
            return peer.port in self._in_this_process
        paths = [name for name in list(self._in_this_process) if isinstance(name, str)]
        return peer.host in paths or peer.host in map(os.path.realpath, paths)

    def _unix_listeners(self, peer: Peer, caller: Caller) -> Iterator[int]:
        for line in os.fsdecode(Path(caller.folder, "net", "unix").read_bytes()).split("\n")[1:]:
            fields = line.split(None, 7)
            if len(fields) < 8 or not fields[6].isdigit():
                continue
            _, _, _, flags, kind, _, inode, path = fields
            # An accepted connection is listed under its server's path too.
            if not int(flags, 16) and int(kind, 16) != socket.SOCK_DGRAM:
                continue
            if path.startswith("@"):
                path = path.rstrip("@")
            if self._paths.get(int(inode), "") == peer.host or path == peer.host:
                yield int(inode)


def _ip_listeners(peer: Peer, caller: Caller) -> Iterator[int]:
    protocol = caller.protocol().removesuffix("v6").lower()
    if protocol not in ("tcp", "udp"):
        return
    for table in (protocol, f"{protocol}6"):
        with suppress(FileNotFoundError), open(f"{caller.folder}/net/{table}") as rows:
            next(rows)
            for row in rows:
                _, local, _, state, _, _, _, _, _, inode, *_ = row.split()
                if protocol == "tcp" and state != _LISTENING:
                    break  # Listeners come first, and the kernel is slow to list the rest.
                address, _, port = local.partition(":")
                if int(port, 16) == peer.port and _accepts(_table_address(address), peer.host):
                    yield int(inode)


def _table_address(digits: str) -> str:
    """The kernel prints an address as 32-bit words in the machine's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return ip_text(struct.pack(f"={len(words)}I", *words))


def _accepts(bound: str, host: str) -> bool:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return bound in (host, "::") or (bound == "0.0.0.0" and ":" not in host)


def _is_this_machine(host: str) -> bool:
    if is_loopback(host) or host in _ANY_ADDRESS:
        return True
    import psutil

    addresses = (address for interface in psutil.net_if_addrs().values() for address in interface)
    return any(address.address.partition("%")[0] == host for address in addresses)
