"""Starts templates, and keeps each for as long as a fork of it is as good as a new interpreter."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from types import ModuleType

from harness.core.errors import UsageError
from harness.runner.crashes import template
from harness.runner.crashes.line import Line
from harness.runner.crashes.modules import places, users_modules
from harness.runner.crashes.template import Loaded, Surroundings
from harness.taps.inside.scope import RunEnded

_BOOT = (
    "import sys; sys.path[:] = sys.argv[3:]; from harness.runner.crashes.template import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]))"
)
_MOST_KEPT = 4
_AGENT, _LIBRARIES, _NOTHING = range(3)
"""How much a template imports. Each fork imports the rest, so with nothing it is a new interpreter."""

_lock = threading.Lock()
_kept: list["Template"] = []


class Template:
    def __init__(self, roots: dict[str, ModuleType], depth: int, turn: int) -> None:
        self.roots = roots
        self.turn = turn
        self.depth = depth
        self.loaded = Loaded({}, False, [])
        self.wanted: list[str] = []
        """The libraries that forks have had to import for themselves."""
        self.users = 0
        self._tried: set[str] = set()
        self._made_in = os.getpid()
        self._forking = threading.Lock()
        ours, theirs = socket.socketpair()
        self._descriptors, receiving = socket.socketpair()
        with theirs, receiving:
            passed = theirs.fileno(), receiving.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *map(str, passed), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
            )
        self._connection = Connection(ours.detach())
        self._line = Line(self._connection)

    def suits(self, roots: dict[str, ModuleType]) -> bool:
        return (
            self._made_in == os.getpid()
            and self._process.poll() is None
            and not self.loaded.is_unfit
            and all(self.roots.get(name) is module for name, module in roots.items())
            and all(os.environ.get(name) == value for name, value in self.loaded.variables.items())
        )

    def load(self, surroundings: Surroundings, libraries: Sequence[str]) -> None:
        wanted, self.wanted = [name for name in (*libraries, *self.wanted) if name not in self._tried], []
        if self.depth != _NOTHING and (wanted or not self._tried):
            self.loaded = self._line.ask("load", surroundings, [*self.roots] * (self.depth == _AGENT), wanted)
            self._tried.update(wanted, self.loaded.libraries)

    def fork(self, surroundings: Surroundings, descriptors: Sequence[int]) -> int:
        with self._forking:
            socket.send_fds(self._descriptors, [b"."], descriptors)
            pid: int = self._line.ask("fork", surroundings)
        return pid

    def reap(self, pid: int) -> int | None:
        with suppress(RunEnded, OSError):
            code: int = self._line.ask("reap", pid)
            return code
        return None

    def release(self) -> None:
        with _lock:
            self.users -= 1
            for old in [one for one in _kept[:-_MOST_KEPT] if not one.users]:
                old.close()

    def close(self) -> None:
        """It kills its forks once its line has closed."""
        _kept.remove(self)
        self._connection.close()
        self._descriptors.close()
        if self._made_in == os.getpid():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5 if self.users else 0)
            self._process.kill()
            self._process.wait()


def borrow(modules: Sequence[str], beside: Template | None = None) -> tuple[Template, Surroundings]:
    """A template that is ready for these modules, other than `beside`. Give it back with `release`."""
    if template.is_here:
        raise UsageError(
            "A module starts a run with a crash while it is being imported, and a crash imports it again. "
            'Move the run into a test, or under `if __name__ == "__main__":`.'
        )
    users = users_modules()
    here = Surroundings(dict(os.environ), os.getcwd(), list(sys.path), list(sys.argv), places(users))
    roots = {name: users[name] for name in modules if name in users}
    libraries = [name for name in modules if name not in users]
    # On macOS, system libraries do not survive a fork once they have been used.
    turn, depth = (
        (beside.turn + 1, beside.depth) if beside else (0, _AGENT if sys.platform == "linux" else _NOTHING)
    )
    with _lock:
        found = next((one for one in reversed(_kept) if one.turn == turn and one.suits(roots)), None)
        if found is not None:
            _kept.remove(found)
        elif beside is not None:
            libraries += beside.loaded.libraries
        found = found or Template(roots, depth, turn)
        while not _is_fit(found, here, libraries):
            libraries = found.loaded.libraries
            found = Template(found.roots, found.depth + 1, turn)
        found.users += 1
    return found, here


def _is_fit(one: Template, here: Surroundings, libraries: Sequence[str]) -> bool:
    _kept.append(one)
    is_fit = False
    try:
        with suppress(RunEnded):  # An import has ended its process.
            one.load(here, libraries)
            is_fit = not one.loaded.is_unfit
    finally:
        if not is_fit and not one.users:
            one.close()
    return is_fit


@atexit.register
def close_all() -> None:
    for one in list(_kept):
        one.close()
