"""Connects a stdio MCP client to the run's proxy, and starts the real server if the proxy asks for it.

Each server gets two tunnels. The client uses one in place of the server's pipes. The other waits on a thread
until the proxy needs the real server, and then relays that server's input and output.
"""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .control import open_tunnel
from .processes import BOOT, PASS_ON_VARIABLE, RUN_VARIABLE, UNGUARDED_VARIABLE
from .scope import start_own_thread

if TYPE_CHECKING:
    import socket
    import subprocess

TARGET = "harness.mcp:0"
PARENT = "harness-parent"
"""The key of a line that names the declared function from which the next requests come."""
HOLDS = "harness-holds"
"""The key of a line that says whether the client still has its server open."""
VARIABLES = "harness-variables"
"""The key of a line with the server's environment, whose secrets may come back in a result."""
FAILED = "harness-failed"
"""The key of a line that says why the server could not start."""
CHUNK_SIZE = 1 << 16

_EXIT_TIMEOUT = 2.0
"""The seconds that a server gets to exit before each signal, as in the protocol's own clients."""

# The command is sent in a header, so it is truncated.
_MAX_ARGUMENTS = 40
_MAX_ARGUMENT_LENGTH = 300


def connect(
    address: tuple[int, str], command: Sequence[str], environment: Mapping[str, str], **popen_options: Any
) -> socket.socket:
    """Return a socket that acts as the stdin and stdout of the server that `command` starts."""
    pair_id = {"Harness-Mcp": os.urandom(8).hex()}
    short_command = json.dumps([arg[-_MAX_ARGUMENT_LENGTH:] for arg in command[:_MAX_ARGUMENTS]])
    server = open_tunnel(*address, TARGET, {**pair_id, "Harness-Command": short_command})
    start_own_thread(
        "mcp-server", lambda: _start_server_on_request(server, command, environment, popen_options)
    )
    client = open_tunnel(*address, TARGET, pair_id)
    client.sendall(json.dumps({VARIABLES: dict(environment)}).encode() + b"\n")
    return client


def parent_line(parent: int | None) -> bytes:
    """Return the line that names the declared function from which the next requests come."""
    return json.dumps({PARENT: parent}).encode() + b"\n"


def holding_line(holds: bool) -> bytes:
    """Return the line that says whether the client still has its server open."""
    return json.dumps({HOLDS: holds}).encode() + b"\n"


def without_shim(command: Sequence[str]) -> Sequence[str]:
    """Strip `harness mcp --` from a command, since a client that is already tapped does not need it."""
    names = [os.path.splitext(os.path.basename(arg))[0] for arg in command]
    for index in range(len(command) - 2):
        if (names[index], command[index + 1]) == ("harness", "mcp"):
            server = command[index + 2 :]
            if server[0] == "--":
                server = server[1:]
            return server or command
    return command


def copy(read: Callable[[], bytes], write: Callable[[bytes], object]) -> None:
    """Copy bytes from `read` to `write` until either side is closed."""
    with suppress(OSError, ValueError):
        while data := read():
            write(data)


def _start_server_on_request(
    tunnel: socket.socket,
    command: Sequence[str],
    environment: Mapping[str, str],
    popen_options: dict[str, Any],
) -> None:
    import subprocess

    with suppress(OSError), tunnel, tunnel.makefile("rb") as incoming:
        start_request = incoming.readline()
        if not start_request:
            return
        try:
            process = subprocess.Popen(
                command,
                env=_without_hooks(environment, json.loads(start_request)["environment"]),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
                **popen_options,
            )
        except (OSError, ValueError) as error:
            tunnel.sendall(json.dumps({FAILED: f"{error}. Check its command."}).encode() + b"\n")
            return
        _relay(process, tunnel, incoming)


def _relay(process: subprocess.Popen[bytes], tunnel: socket.socket, incoming: Any) -> None:
    import socket

    stdin, stdout = process.stdin, process.stdout
    assert stdin is not None and stdout is not None

    def pass_output() -> None:
        with stdout:
            copy(lambda: os.read(stdout.fileno(), CHUNK_SIZE), tunnel.sendall)
        with suppress(OSError):
            tunnel.shutdown(socket.SHUT_WR)

    def pass_input(data: bytes) -> None:
        stdin.write(data)
        stdin.flush()

    output = start_own_thread("mcp-output", pass_output)
    with suppress(OSError), stdin:
        copy(lambda: incoming.read1(CHUNK_SIZE), pass_input)
    _stop_server(process)
    output.join(_EXIT_TIMEOUT)


def _stop_server(process: subprocess.Popen[bytes]) -> None:
    import subprocess

    kill = getattr(os, "killpg", os.kill)
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
        try:
            process.wait(_EXIT_TIMEOUT)
            return
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                kill(process.pid, signal_number)
    process.wait()


def _without_hooks(environment: Mapping[str, str], originals: Mapping[str, str]) -> dict[str, str]:
    """Return the environment that the server would have had without a run. Its calls are not the agent's."""
    hooked = {*environment.get(PASS_ON_VARIABLE, "").split(","), PASS_ON_VARIABLE, RUN_VARIABLE}
    result = {name: value for name, value in environment.items() if name not in hooked}
    result.update((name, originals[name]) for name in hooked & environment.keys() & originals.keys())
    if RUN_VARIABLE in environment:
        entries = [
            entry for entry in result.pop("PYTHONPATH", "").split(os.pathsep) if entry not in ("", BOOT)
        ]
        if entries:
            result["PYTHONPATH"] = os.pathsep.join(entries)
        result.pop("NODE_OPTIONS", None)
        if "NODE_OPTIONS" in originals:
            result["NODE_OPTIONS"] = originals["NODE_OPTIONS"]
    result[UNGUARDED_VARIABLE] = "1"
    return result
