"""Starts fork servers, and reuses each for as long as its children behave like new interpreters."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from multiprocessing.connection import Connection
from types import ModuleType

from harness.core.errors import UsageError
from harness.runner.crash import compat, fork_server, rpc
from harness.runner.crash.hash_seeds import seed_variables
from harness.runner.crash.protocol import ForkServerApi, ImportReport, ProcessState
from harness.runner.crash.user_modules import find_user_modules, locate_modules
from harness.taps.inside.scope import RunEnded

_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from harness.runner.crash.fork_server import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
_POOL_SIZE = 4

_lock = threading.Lock()
_pool: list["ForkServerHandle"] = []
"""The running servers, with the most recently borrowed one last."""


class Preload(IntEnum):
    """How much a fork server imports, from most to least. Each child imports the rest for itself."""

    AGENT = 0
    LIBRARIES = 1
    NOTHING = 2


class ForkServerHandle:
    """A fork server, as the test process sees it. Creating a handle starts the server."""

    def __init__(self, agent_modules: dict[str, ModuleType], preload: Preload, slot: int) -> None:
        self.agent_modules = agent_modules
        self.preload = preload
        self.slot = slot
        """The server's position among those of one run. Each slot of a run has a different server."""
        self.report = ImportReport(variables={}, is_tainted=False, libraries=[])
        self.libraries_to_preload: list[str] = []
        """The libraries that children have had to import for themselves."""
        self.borrowers = 0
        self._tried_modules: set[str] = set()
        self._owner_pid = os.getpid()
        self._seed = seed_variables(slot)
        self._fork_lock = threading.Lock()
        local_socket, remote_socket = socket.socketpair()
        self._descriptor_socket, remote_descriptor_socket = socket.socketpair()
        with remote_socket, remote_descriptor_socket:
            descriptors = remote_socket.fileno(), remote_descriptor_socket.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOTSTRAP, *map(str, descriptors), *map(str, sys.path)],
                env={**os.environ, **self._seed},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self._connection = Connection(local_socket.detach())
        self._client: rpc.Client[ForkServerApi] = rpc.Client(self._connection)

    def is_reusable_for(self, agent_modules: dict[str, ModuleType]) -> bool:
        """Return whether the server is alive and its imports would give the same result now."""
        return (
            self._owner_pid == os.getpid()
            and self._process.poll() is None
            and not self.report.is_tainted
            and self._seed == seed_variables(self.slot)
            and all(self.agent_modules.get(name) is module for name, module in agent_modules.items())
            and all(os.environ.get(name) == value for name, value in self.report.variables.items())
        )

    def load(self, state: ProcessState, libraries: Sequence[str]) -> None:
        """Have the server import whatever it should preload and has not tried yet."""
        optional = [
            name for name in (*libraries, *self.libraries_to_preload) if name not in self._tried_modules
        ]
        self.libraries_to_preload = []
        if self.preload is Preload.NOTHING or (self._tried_modules and not optional):
            return
        required = list(self.agent_modules) if self.preload is Preload.AGENT else []
        self.report = self._client.call(ForkServerApi.load, state, required, optional)
        self._tried_modules.update(optional, self.report.libraries)

    def fork(self, state: ProcessState, descriptors: Sequence[int]) -> int:
        """Start a child with the descriptors that `ForkServerApi.fork` lists, and return its process id."""
        with self._fork_lock:
            socket.send_fds(self._descriptor_socket, [b"."], descriptors)
            return self._client.call(ForkServerApi.fork, state)

    def reap(self, pid: int) -> int | None:
        """Wait for a child and return its exit code, or None if the server has gone."""
        with suppress(RunEnded, OSError):
            return self._client.call(ForkServerApi.reap, pid)
        return None

    def release(self) -> None:
        """Return the server to the pool, and close the unused servers for which the pool has no room."""
        with _lock:
            self.borrowers -= 1
            for server in _pool[:-_POOL_SIZE]:
                if not server.borrowers:
                    server.close()

    def close(self) -> None:
        """Shut the server down. It kills its children when it sees the connection close."""
        _pool.remove(self)
        self._connection.close()
        self._descriptor_socket.close()
        if self._owner_pid == os.getpid():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5 if self.borrowers else 0)
            self._process.kill()
            self._process.wait()


def borrow(
    modules: Sequence[str], previous: ForkServerHandle | None = None
) -> tuple[ForkServerHandle, ProcessState]:
    """Return a server that is ready for these modules, and the current state of this process.

    `previous` is the last server that the same run borrowed, and the result is always a different one. Return
    the server to the pool with its `release` method.
    """
    if fork_server.is_current_process:
        raise UsageError(
            "A module starts a crash scenario while it is being imported, and the scenario has to import "
            'that module again. Move the run into a test, or under `if __name__ == "__main__":`.'
        )
    compat.check_interpreter()
    user_modules = find_user_modules()
    state = ProcessState(
        dict(os.environ), os.getcwd(), list(sys.path), list(sys.argv), locate_modules(user_modules)
    )
    agent_modules = {name: user_modules[name] for name in modules if name in user_modules}
    libraries = [name for name in modules if name not in user_modules]
    if previous is not None:
        slot, preload = previous.slot + 1, previous.preload
    elif sys.platform == "linux":
        slot, preload = 0, Preload.AGENT
    else:  # On macOS, system libraries do not survive a fork once they have been used.
        slot, preload = 0, Preload.NOTHING
    with _lock:
        server = _take_reusable(agent_modules, slot)
        if server is None:
            server = ForkServerHandle(agent_modules, preload, slot)
            if previous is not None:
                libraries += previous.report.libraries
        while not _load_into_pool(server, state, libraries):
            # Try a server that imports less. One that imports nothing always succeeds.
            libraries = server.report.libraries
            server = ForkServerHandle(server.agent_modules, Preload(server.preload + 1), slot)
        server.borrowers += 1
    return server, state


@atexit.register
def close_all() -> None:
    """Shut down every fork server."""
    for server in list(_pool):
        server.close()


def _take_reusable(agent_modules: dict[str, ModuleType], slot: int) -> ForkServerHandle | None:
    for server in reversed(_pool):
        if server.slot == slot and server.is_reusable_for(agent_modules):
            _pool.remove(server)
            return server
    return None


def _load_into_pool(server: ForkServerHandle, state: ProcessState, libraries: Sequence[str]) -> bool:
    """Load a server and return whether it is usable. If not, close it unless another run is using it."""
    _pool.append(server)
    is_usable = False
    try:
        with suppress(RunEnded):  # An import has ended the server's process.
            server.load(state, libraries)
            is_usable = not server.report.is_tainted
    finally:
        if not is_usable and not server.borrowers:
            server.close()
    return is_usable
