"""Connects code inside the agent to the run's proxy, through tunnels and a control channel."""

from __future__ import annotations

import binascii
import json
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .compat.sockets import plain_tcp_socket
from .scope import OUTSIDE, entered

if TYPE_CHECKING:
    import socket

PROXY_HOST = "127.0.0.1"
CONTROL_TARGET = "harness.control:0"


def open_tunnel(port: int, token: str, target: str, headers: Mapping[str, str]) -> socket.socket:
    """Return a blocking socket on which the proxy has accepted `CONNECT target`, or raise `OSError`."""
    import socket

    with entered(OUTSIDE):
        tunnel = socket.socket(socket.AF_INET, socket.SOCK_STREAM)
        tunnel.settimeout(None)  # The agent's default timeout is for its own calls.
        tunnel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        _start_tunnel(tunnel, port, tunnel_request(token, target, headers), target)
    return tunnel


def tunnel_request(token: str, target: str, headers: Mapping[str, str]) -> bytes:
    """Return the CONNECT request that asks the proxy for a tunnel to `target`."""
    credentials = binascii.b2a_base64(f"harness:{token}".encode(), newline=False).decode()
    fields = {"Host": target, "Proxy-Authorization": f"Basic {credentials}", **headers}
    lines = [f"CONNECT {target} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def check_tunnel_reply(reply: bytes, target: str) -> None:
    """Raise `ConnectionRefusedError` unless the proxy's reply accepts the tunnel."""
    status = reply.split(b"\r\n", 1)[0].decode("latin-1")
    if status.split()[1:2] != ["200"]:
        raise ConnectionRefusedError(
            f"The harness's proxy refused a tunnel to {target} ({status}). "
            "If this process has outlived its run, end it before the agent returns."
        )


def read_line(channel: socket.socket, unread: bytearray) -> bytearray:
    """Return the next line of a channel. `unread` holds what has arrived beyond it."""
    searched = 0
    while (end := unread.find(b"\n", searched)) < 0:
        searched = len(unread)
        unread += _receive(channel)
    line = unread[:end]
    del unread[: end + 1]
    return line


def _start_tunnel(tunnel: socket.socket, port: int, request: bytes, target: str) -> None:
    try:
        tunnel.connect((PROXY_HOST, port))
        tunnel.sendall(request)
        reply = b""
        while b"\r\n\r\n" not in reply:  # The proxy sends no more until it is asked.
            reply += _receive(tunnel)
        check_tunnel_reply(reply, target)
    except BaseException:
        tunnel.close()
        raise


def _receive(source: socket.socket) -> bytes:
    chunk = source.recv(65536)
    if not chunk:
        raise ConnectionResetError(
            "The harness's proxy closed the connection. "
            "If this process has outlived its run, end it before the agent returns."
        )
    return chunk


class Control:
    """A child's control channel to its run. Each request and each answer is one line of JSON."""

    def __init__(self, port: int, token: str) -> None:
        self._port = port
        self._token = token
        self._idle: dict[int, list[socket.socket]] = {}
        """Unused channels by process id, so that a forked child never uses its parent's."""

    def open_channel(self) -> socket.socket:
        """Return a new channel, which the caller must close."""
        with entered(OUTSIDE):
            channel: socket.socket = plain_tcp_socket()
            _start_tunnel(
                channel, self._port, tunnel_request(self._token, CONTROL_TARGET, {}), CONTROL_TARGET
            )
        return channel

    def ask(self, message: dict[str, Any]) -> dict[str, Any]:
        """Send a message and return the answer. Raise `OSError` if the run has ended."""
        # Each request has a channel to itself and takes no lock, so it cannot be blocked by a slow answer
        # to another request, by a request from a signal handler, or by a fork.
        idle = self._idle.setdefault(os.getpid(), [])
        with entered(OUTSIDE):
            try:
                channel = idle.pop()
            except IndexError:
                channel = self.open_channel()
            try:
                channel.sendall(json.dumps(message).encode() + b"\n")
                answer: dict[str, Any] = json.loads(read_line(channel, bytearray()))
            except BaseException:
                channel.close()  # A late answer would be mistaken for the answer to the next request.
                raise
        idle.append(channel)
        return answer

    def unresolved_request(self) -> str | None:
        """Return a tool that the model has just asked for in a replay, and that nothing intercepts."""
        try:
            return self.ask({"op": "unresolved"}).get("tool")
        except OSError:
            return None  # The run has ended.

    def close(self) -> None:
        """Close the channels that are not in use. A later request opens a new one."""
        channels, self._idle = self._idle, {}
        for idle in channels.values():
            for channel in idle:
                channel.close()
