"""`harness mcp`: takes the place of a stdio MCP server in a client's configuration."""

import json
import os
import socket
import sys
from contextlib import suppress

import click

from harness.core.errors import UsageError
from harness.core.text import clip
from harness.taps.inside import mcp_pipes
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.inside.scope import OUTSIDE, entered, start_own_thread


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("server", nargs=-1, required=True)
def mcp(server: tuple[str, ...]) -> None:
    """Stand in for a stdio MCP server: harness mcp -- SERVER...

    In a run its messages are recorded or replayed. Outside one it only passes them on.
    """
    with entered(OUTSIDE):
        if settings := _run_settings():
            _connect_to_run(json.loads(settings), server)
        else:
            _exec_server(server)


def _run_settings() -> str | None:
    """Find the run's settings. Most clients pass few variables to a server, so ancestors are searched too."""
    if RUN_VARIABLE in os.environ:
        return os.environ[RUN_VARIABLE]
    import psutil

    for ancestor in psutil.Process().parents():
        with suppress(psutil.Error):
            if settings := ancestor.environ().get(RUN_VARIABLE):
                return str(settings)
    return None


def _exec_server(server: tuple[str, ...]) -> None:
    try:
        if os.name == "nt":  # On Windows, exec returns to the client at once.
            import subprocess

            sys.exit(subprocess.call(server))
        os.execvp(server[0], server)
    except OSError as error:
        raise UsageError(f"Cannot start {clip(server[0])}: {error.strerror}. Check the command.") from None


def _connect_to_run(settings: dict[str, object], server: tuple[str, ...]) -> None:
    address, parent = (int(str(settings["port"])), str(settings["token"])), settings.get("parent")
    try:
        tunnel = mcp_pipes.connect(address, server, os.environ)
        tunnel.sendall(mcp_pipes.parent_line(parent if isinstance(parent, int) else None))
    except OSError:
        raise UsageError(
            f"The run that started this process has ended, so {clip(server[0])} is not started. "
            f"If there is no run, unset {RUN_VARIABLE}."
        ) from None

    def pass_input() -> None:
        mcp_pipes.copy(lambda: os.read(0, mcp_pipes.CHUNK_SIZE), tunnel.sendall)
        with suppress(OSError):
            tunnel.shutdown(socket.SHUT_WR)

    def pass_output(data: bytes) -> None:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    start_own_thread("mcp-input", pass_input)
    with tunnel:
        mcp_pipes.copy(lambda: tunnel.recv(mcp_pipes.CHUNK_SIZE), pass_output)
