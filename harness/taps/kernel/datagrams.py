"""Catches what a child sends on a connected UDP socket.

Connecting such a socket sends nothing, and programs do it just to learn their own address, so it must not
fail the run. But a plain `write` then sends a datagram, and the filter cannot pause every `write`. So the
child's socket is swapped for one that is connected to a sink, and only a datagram that arrives there counts.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from harness.taps.kernel import dns
from harness.taps.kernel.caller import Caller, Peer

_HOST = "127.0.0.1"


class Datagram(NamedTuple):
    """A datagram that a program believes it has sent to `peer`."""

    program: str
    peer: Peer
    query: dns.Query | None


class Sink:
    """A UDP socket that stands in for every peer which the run may not reach."""

    def __init__(self) -> None:
        self.socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.socket.setblocking(False)
        self._senders: dict[int, tuple[str, Peer]] = {}
        """The program and its intended peer, by the port of the socket that it was given."""

    def divert(self, caller: Caller, peer: Peer) -> None:
        """Replace the caller's socket with one that is connected to the sink."""
        if not self._senders and not self.socket.getsockname()[1]:
            self.socket.bind((_HOST, 0))
        family, host = socket.AF_INET, _HOST
        if caller.protocol().endswith("v6"):
            family, host = socket.AF_INET6, f"::ffff:{_HOST}"
        flags = caller.descriptor_flags()
        with socket.socket(family, socket.SOCK_DGRAM) as replacement:
            replacement.setblocking(not flags & os.O_NONBLOCK)
            replacement.connect((host, self.socket.getsockname()[1]))
            self._senders[replacement.getsockname()[1]] = caller.program(), peer
            caller.call.replace_descriptor(caller.descriptor, replacement.fileno(), flags & os.O_CLOEXEC)

    def drain(self) -> Iterator[Datagram]:
        """Yield the datagrams that have arrived. A name look-up is answered, so that it does not time out."""
        while self._senders:
            try:
                packet, sender = self.socket.recvfrom(512)
            except BlockingIOError:
                return
            if sender[1] not in self._senders:
                continue
            program, peer = self._senders[sender[1]]
            query = dns.parse_query(packet) if peer.port == dns.PORT else None
            yield Datagram(program, peer, query)
            if query is not None:
                with suppress(OSError):
                    self.socket.sendto(query.local_reply(), sender)
