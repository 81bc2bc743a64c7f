"""Starts the observer's process, and talks to it."""

import json
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from harness.taps.inside.control import read_line
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.kernel import seccomp

# The packages are made by hand, since their `__init__` files import far more than the observer needs. The
# fork detaches it, so that it is nobody's leaked child.
_START = """
import os, sys, types
if os.fork():
    os._exit(0)
for name in ("harness", "harness.taps", "harness.taps.inside", "harness.taps.kernel"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [os.path.join(sys.argv[1], *name.split(".")[1:])]
sys.prefix = sys.argv[2]
from harness.taps.kernel.observer.server import serve
serve(*map(int, sys.argv[3:6]), sys.argv[6:])
"""
_TIMEOUT = 60.0
"""The most real seconds to wait for an answer."""


class Observer:
    """The observer of one run. Its process ends once this is closed and no observed process is left."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unread = bytearray()
        self._questions, questions = socket.socketpair()
        self._listeners, listeners = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.network_calls, network_calls = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        """Where the paused network calls of guarded processes arrive."""
        self._questions.settimeout(_TIMEOUT)
        self._listeners.settimeout(None)
        with questions, listeners, network_calls:
            descriptors = [questions.fileno(), listeners.fileno(), network_calls.fileno()]
            package = str(Path(__file__).parents[3])
            search_path = [os.path.realpath(entry) for entry in sys.path]
            arguments = [package, sys.prefix, *map(str, descriptors), *search_path]
            subprocess.run(
                [sys.executable, "-I", "-S", "-c", _START, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={name: value for name, value in os.environ.items() if name != RUN_VARIABLE},
                pass_fds=descriptors,
                start_new_session=True,
                check=False,
            )
        read_line(self._questions, self._unread)  # It is ready.

    def add_listener(self, listener: int, *, is_guarded: bool) -> None:
        """Have the calls of a listener observed. If it `is_guarded`, the supervisor judges its network."""
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, listener.to_bytes(4, sys.byteorder))
        self._listeners.sendmsg([bytes([is_guarded])], [rights], seccomp.HANDOVER_FLAGS)

    def report(self, step: int) -> dict[str, Any]:
        """Return what the processes of a step have reached so far. Raises `OSError` if it has died."""
        with self._lock:
            self._questions.sendall(b"%d\n" % step)
            report: dict[str, Any] = json.loads(read_line(self._questions, self._unread))
        return report

    def close(self) -> None:
        """Stop observing. The calls of processes that are still running go on."""
        self._listeners.shutdown(socket.SHUT_WR)
        self._listeners.close()
        self._questions.close()
        self.network_calls.close()
