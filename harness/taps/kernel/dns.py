"""Reads a child's name look-ups, and works out which addresses belong to the `live` hosts.

The kernel sees only addresses, while `live` lists names. So the harness resolves those names too.
"""

import functools
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from harness.taps.inside.hosts import canonical, is_address, is_loopback, is_path

PORT = 53

_HEADER_SIZE = 12
_TYPE_A = 1
_ANSWERED, _NO_SUCH_NAME = 0x8580, 0x8583
_LOOK_UPS_PER_MISS = 3
"""A name server may give a different part of a host's addresses each time."""


class Query(NamedTuple):
    """A DNS request."""

    name: str
    packet: bytes
    """Its header and its question."""

    def names(self) -> list[str]:
        """Return the names that the program may have asked for, of which the last is the likeliest.

        A resolver also tries each name with the system's search domains after it.
        """
        shorter = {self.name.removesuffix(f".{domain}") for domain in _resolver_settings("search", "domain")}
        return sorted({self.name, *shorter}, key=len, reverse=True)

    def is_about_this_machine(self) -> bool:
        """Return whether it asks for this machine's address, as many servers do when they start."""
        own_name = canonical(socket.gethostname())
        return any(name in (own_name, "localhost") or name.endswith(".localhost") for name in self.names())

    def is_reverse(self) -> bool:
        """Return whether it asks for the name of an address."""
        return self.name.endswith((".in-addr.arpa", ".ip6.arpa"))

    def local_reply(self) -> bytes:
        """Return a reply that gives 127.0.0.1 for this machine, and knows no other name."""
        flags, answers = _NO_SUCH_NAME, []
        if self.is_about_this_machine():
            flags = _ANSWERED
            if int.from_bytes(self.packet[-4:-2], "big") == _TYPE_A:
                record = struct.pack("!HHHIH", 0xC000 | _HEADER_SIZE, _TYPE_A, 1, 0, 4)
                answers.append(record + socket.inet_aton("127.0.0.1"))
        header = self.packet[:2] + struct.pack("!5H", flags, 1, len(answers), 0, 0)
        return b"".join([header, self.packet[_HEADER_SIZE:], *answers])


def parse_query(packet: bytes) -> Query | None:
    """Return the request in a datagram, or None if it is not a DNS request."""
    if len(packet) <= _HEADER_SIZE or packet[2] & 0xF8 or packet[4:8] != b"\0\1\0\0":
        return None
    labels, position = [], _HEADER_SIZE
    while position < len(packet) and (size := packet[position]):
        labels.append(packet[position + 1 : position + 1 + size].decode("ascii", "replace"))
        position += 1 + size
    end = position + 5
    if end > len(packet):
        return None
    return Query(".".join(labels).lower(), packet[:end])


def is_name_server(host: str) -> bool:
    """Return whether the system sends its look-ups to this address."""
    return canonical(host) in map(canonical, _resolver_settings("nameserver") or ["127.0.0.1"])


class LiveNames:
    """The host names under `live`, and the addresses that they have had."""

    def __init__(self, patterns: Sequence[str]) -> None:
        hosts = {canonical(pattern.strip().partition(":")[0]) for pattern in patterns if not is_path(pattern)}
        names = {host for host in hosts if host and not (is_address(host) or is_loopback(host))}
        self.need_look_ups = bool(names)
        """Whether a child has to use DNS to reach a `live` host."""
        self._addresses: dict[str, set[str]] = {name: set() for name in names if not name.startswith("*.")}

    def add(self, name: str) -> None:
        """Note a `live` name that a child has looked up. That is how the names behind a "*" become known."""
        self._addresses.setdefault(name, set())

    def name_of(self, address: str, is_wanted: Callable[[str], bool]) -> str | None:
        """Return a wanted name that has this address. If none is known to, they are resolved again."""
        address = canonical(address)
        wanted = {name: addresses for name, addresses in self._addresses.items() if is_wanted(name)}
        for name, addresses in wanted.items():
            if address in addresses:
                return name
        for name, addresses in wanted.items():
            with suppress(OSError, UnicodeError):
                for _ in range(_LOOK_UPS_PER_MISS):
                    found = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)
                    addresses.update(canonical(str(entry[4][0])) for entry in found)
                    if address in addresses:
                        return name
        return None


@functools.cache
def _resolver_settings(*keywords: str) -> list[str]:
    values: list[str] = []
    with suppress(OSError):
        for line in Path("/etc/resolv.conf").read_text("latin-1").lower().splitlines():
            keyword, *words = line.split() or [""]
            if keyword in keywords:
                values += [word.rstrip(".") for word in words]
    return values
