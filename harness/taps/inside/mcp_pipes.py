"""The agent's end of a stdio MCP server: a socket in place of its pipes, and the real one on demand."""

from __future__ import annotations

import json
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from .control import open_tunnel
from .processes import BOOT, PASS_ON_VARIABLE, RUN_VARIABLE
from .scope import start_own_thread

if TYPE_CHECKING:
    import socket
    import subprocess

TARGET = "harness.mcp:0"
PARENT = "harness-parent"
"""The key of a line that names the declared function from which the next requests come."""
HOLDS = "harness-holds"
"""The key of a line that says whether the client has still to end its server."""
VARIABLES = "harness-variables"
"""The key of a line with the server's environment, whose secrets may come back in a result."""
FAILED = "harness-failed"
"""The key of a line that says why the server could not start."""
PIECE = 1 << 16

# What the protocol's own clients allow a server, before each signal.
_TIME_TO_EXIT = 2.0
_WORDS, _LETTERS = 40, 300


def connect(
    address: tuple[int, str], command: Sequence[str], environment: Mapping[str, str], **popen: Any
) -> socket.socket:
    """What is sent on it goes to the server, and what comes back is the server's output."""
    pair = {"Harness-Mcp": os.urandom(8).hex()}
    words = json.dumps([word[-_LETTERS:] for word in command[:_WORDS]])
    server = open_tunnel(*address, TARGET, {**pair, "Harness-Command": words})
    start_own_thread("mcp-server", lambda: _stand_by(server, command, environment, popen))
    client = open_tunnel(*address, TARGET, pair)
    client.sendall(json.dumps({VARIABLES: dict(environment)}).encode() + b"\n")
    return client


def parent_line(parent: int | None) -> bytes:
    return json.dumps({PARENT: parent}).encode() + b"\n"


def holding_line(holds: bool) -> bytes:
    return json.dumps({HOLDS: holds}).encode() + b"\n"


def without_shim(command: Sequence[str]) -> Sequence[str]:
    """`harness mcp -- SERVER` is SERVER, to a client that is tapped already."""
    names = [os.path.splitext(os.path.basename(word))[0] for word in command]
    for at in range(len(command) - 2):
        if (names[at], command[at + 1]) == ("harness", "mcp"):
            return command[at + 2 + (command[at + 2] == "--") :] or command
    return command


def copy(read: Callable[[], bytes], write: Callable[[bytes], object]) -> None:
    """Until either side ends."""
    with suppress(OSError, ValueError):
        while data := read():
            write(data)


def _stand_by(
    tunnel: socket.socket, command: Sequence[str], environment: Mapping[str, str], popen: dict[str, Any]
) -> None:
    import subprocess

    with suppress(OSError), tunnel, tunnel.makefile("rb") as orders:
        order = orders.readline()
        if not order:
            return
        try:
            process = subprocess.Popen(
                command,
                env=_unhooked(environment, json.loads(order)["environment"]),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
                **popen,
            )
        except (OSError, ValueError) as error:
            tunnel.sendall(json.dumps({FAILED: f"{error}. Check its command."}).encode() + b"\n")
            return
        _relay(process, tunnel, orders)


def _relay(process: subprocess.Popen[bytes], tunnel: socket.socket, orders: Any) -> None:
    import socket

    stdin, stdout = process.stdin, process.stdout
    assert stdin is not None and stdout is not None

    def pass_output() -> None:
        with stdout:
            copy(lambda: os.read(stdout.fileno(), PIECE), tunnel.sendall)
        with suppress(OSError):
            tunnel.shutdown(socket.SHUT_WR)

    def pass_input(data: bytes) -> None:
        stdin.write(data)
        stdin.flush()

    output = start_own_thread("mcp-output", pass_output)
    with suppress(OSError), stdin:
        copy(lambda: orders.read1(PIECE), pass_input)
    _end(process)
    output.join(_TIME_TO_EXIT)


def _end(process: subprocess.Popen[bytes]) -> None:
    import subprocess

    for sign in (signal.SIGTERM, getattr(signal, "SIGKILL", signal.SIGTERM)):
        try:
            process.wait(_TIME_TO_EXIT)
            return
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                (os.killpg if hasattr(os, "killpg") else os.kill)(process.pid, sign)
    process.wait()


def _unhooked(environment: Mapping[str, str], originals: Mapping[str, str]) -> dict[str, str]:
    """A server's own calls are not the agent's, so it gets the variables that it would have had."""
    hooked = {*environment.get(PASS_ON_VARIABLE, "").split(","), PASS_ON_VARIABLE, RUN_VARIABLE}
    result = {name: value for name, value in environment.items() if name not in hooked}
    result.update((name, originals[name]) for name in hooked & environment.keys() & originals.keys())
    if RUN_VARIABLE in environment:
        entries = [one for one in result.pop("PYTHONPATH", "").split(os.pathsep) if one not in ("", BOOT)]
        result.update({"PYTHONPATH": os.pathsep.join(entries)} if entries else {})
        result.pop("NODE_OPTIONS", None)
        result.update({name: originals[name] for name in ["NODE_OPTIONS"] if name in originals})
    return result
