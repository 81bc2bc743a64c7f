"""The template: a process with one thread, which has imported the agent, never runs it, and is forked."""

import importlib
import os
import platform
import socket
import sys
import traceback
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from harness.runner.crashes import fork, parcels
from harness.runner.crashes.imports import Imports
from harness.runner.crashes.killing import kill
from harness.runner.crashes.line import serve
from harness.runner.crashes.modules import Finder, Place, file_of, is_library
from harness.taps.inside import clock
from harness.taps.inside.patches import acquire

is_here = False
"""Whether this process is the template, or a fork of it."""


@dataclass(frozen=True)
class Surroundings:
    """Those of the test, at the moment of a run."""

    environment: dict[str, str]
    folder: str
    path: list[str]
    arguments: list[str]
    places: dict[str, Place]


@dataclass(frozen=True)
class Loaded:
    variables: dict[str, str | None]
    is_unfit: bool
    libraries: list[str]


class Template:
    def __init__(self, connection: Connection, descriptors: socket.socket) -> None:
        self.forks: set[int] = set()
        self._connection = connection
        self._descriptors = descriptors
        self._imports = Imports()
        self._finder = Finder()
        self._known: set[str] = set()
        sys.meta_path.insert(0, self._finder)

    def load(self, surroundings: Surroundings, needed: list[str], optional: list[str]) -> Loaded:
        self._enter(surroundings)
        try:
            self._imports.load(needed, optional)
        except BaseException:
            self._imports.is_unfit = True  # A fork will try again, and say what went wrong.
        _warm_up()
        parcels.note_functions()
        self._known = set(sys.modules)
        return Loaded(self._imports.variables, self._imports.is_unfit, libraries())

    def fork(self, surroundings: Surroundings) -> int:
        """Its two lines, its output and its errors have been sent ahead."""
        _, received, _, _ = socket.recv_fds(self._descriptors, 1, 4)
        if pid := os.fork():
            for descriptor in received:
                os.close(descriptor)
            self.forks.add(pid)
            return pid
        try:
            self._connection.close()
            self._descriptors.close()
            os.setpgid(0, 0)
            for standard, descriptor in enumerate(received[2:], 1):
                os.dup2(descriptor, standard)
                os.close(descriptor)
            self._enter(surroundings)
            fork.main(received[0], received[1], lambda: libraries(self._known))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def reap(self, pid: int) -> int:
        """Until now its id could go to no other process, so it was safe to signal."""
        self.forks.remove(pid)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def _enter(self, surroundings: Surroundings) -> None:
        before = dict(os.environ)
        for name in before.keys() - surroundings.environment.keys():
            del os.environ[name]
        os.environ.update(surroundings.environment.items() - before.items())
        os.chdir(surroundings.folder)
        sys.path[:], sys.argv[:] = surroundings.path, surroundings.arguments
        self._finder.places = surroundings.places
        importlib.invalidate_caches()


def _warm_up() -> None:
    """What every fork would work out for itself, and none would find different."""
    platform.platform()  # SDKs ask for it, and it starts a process.
    acquire(clock.install)()


def libraries(known: Container[str] = ()) -> list[str]:
    files = ((name, file_of(module)) for name, module in sys.modules.copy().items() if name not in known)
    return [name for name, file in files if file and is_library(file) and "__main__" not in name]


def main(line: int, descriptors: int) -> None:
    global is_here
    is_here = True
    connection = Connection(line)
    for descriptor in (line, descriptors):
        os.set_inheritable(descriptor, False)
    template = Template(connection, socket.socket(fileno=descriptors))
    try:
        serve(connection, template)
    finally:
        # The test's process has gone, however it went.
        for pid in list(template.forks):
            with suppress(OSError):
                kill(pid)
                template.reap(pid)
        os._exit(0)
