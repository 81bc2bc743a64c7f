"""Finds out on which ports processes listen."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import psutil


def listening_ports(processes: "Sequence[psutil.Process]") -> set[int]:
    """Return the TCP ports on which these processes listen."""
    import psutil

    ports: set[int] = set()
    for process in processes:
        with suppress(psutil.Error):
            listeners = (sock for sock in process.net_connections("tcp") if sock.status == psutil.CONN_LISTEN)
            ports.update(sock.laddr.port for sock in listeners)
    return ports
