"""The main program of a fork server.

A fork server has a single thread. It imports the agent's modules but never runs the agent, and it forks a
child for each attempt. That is much faster than starting a new interpreter each time.
"""

import importlib
import os
import platform
import socket
import sys
import traceback
from collections.abc import Container
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

from harness.runner.crash import child, pickling, process_tree, rpc
from harness.runner.crash.import_monitor import ImportMonitor
from harness.runner.crash.protocol import ForkServerApi, ImportReport, ProcessState
from harness.runner.crash.user_modules import LocationFinder, is_library, module_file
from harness.taps.inside import clock
from harness.taps.inside.clock import references
from harness.taps.inside.patches import acquire

is_current_process = False
"""Whether this process is a fork server or one of its children."""


def main(connection_fd: int, descriptor_socket_fd: int) -> NoReturn:
    """Serve the test process until it closes the connection or dies. Then kill any remaining children."""
    global is_current_process
    is_current_process = True
    connection = Connection(connection_fd)
    for descriptor in (connection_fd, descriptor_socket_fd):
        os.set_inheritable(descriptor, False)
    server = ForkServer(connection, socket.socket(fileno=descriptor_socket_fd))
    try:
        rpc.serve(connection, ForkServerApi, server)
    finally:
        for pid in list(server.children):
            with suppress(OSError):
                process_tree.kill(pid)
                server.reap(pid)
        os._exit(0)


class ForkServer(ForkServerApi):
    """Answers the requests of the test process. File descriptors arrive on a separate socket."""

    def __init__(self, connection: Connection, descriptor_socket: socket.socket) -> None:
        self.children: set[int] = set()
        self._connection = connection
        self._descriptor_socket = descriptor_socket
        self._monitor = ImportMonitor()
        self._finder = LocationFinder()
        self._preloaded: set[str] = set()
        sys.meta_path.insert(0, self._finder)

    def load(self, state: ProcessState, required: list[str], optional: list[str]) -> ImportReport:
        self._apply_state(state)
        try:
            self._monitor.import_modules(required, optional)
        except BaseException:
            self._monitor.is_tainted = True  # A child will repeat the import, and report the error.
        _warm_up()
        pickling.index_new_functions()
        self._preloaded = set(sys.modules)
        return ImportReport(self._monitor.variables, self._monitor.is_tainted, _imported_libraries())

    def fork(self, state: ProcessState) -> int:
        _, descriptors, _, _ = socket.recv_fds(self._descriptor_socket, 1, 4)
        pid = os.fork()
        if pid == 0:
            self._run_child(state, descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        self.children.add(pid)
        return pid

    def reap(self, pid: int) -> int:
        self.children.remove(pid)
        _, status = os.waitpid(pid, 0)
        return os.waitstatus_to_exitcode(status)

    def _run_child(self, state: ProcessState, descriptors: list[int]) -> NoReturn:
        try:
            parent_api_fd, child_api_fd, stdout_fd, stderr_fd = descriptors
            self._connection.close()
            self._descriptor_socket.close()
            os.setpgid(0, 0)
            for descriptor, standard_fd in ((stdout_fd, 1), (stderr_fd, 2)):
                os.dup2(descriptor, standard_fd)
                os.close(descriptor)
            self._apply_state(state)
            child.main(parent_api_fd, child_api_fd, lambda: _imported_libraries(exclude=self._preloaded))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _apply_state(self, state: ProcessState) -> None:
        current = dict(os.environ)
        for name in current.keys() - state.environment.keys():
            del os.environ[name]
        os.environ.update(state.environment.items() - current.items())
        os.chdir(state.cwd)
        sys.path[:] = state.sys_path
        sys.argv[:] = state.argv
        self._finder.locations = state.module_locations
        importlib.invalidate_caches()


def _warm_up() -> None:
    """Do once the work that every child would repeat with the same result."""
    platform.platform()  # SDKs call this, and the first call starts a process.
    uninstall_clock = acquire(clock.install)
    uninstall_clock()
    references.module_sites()


def _imported_libraries(exclude: Container[str] = ()) -> list[str]:
    files = (
        (name, module_file(module)) for name, module in sys.modules.copy().items() if name not in exclude
    )
    return [name for name, file in files if file and is_library(file) and "__main__" not in name]
