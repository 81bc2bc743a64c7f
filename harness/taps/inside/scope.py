"""Which run the code that is executing belongs to."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

from .patches import Patches, acquire


class RunEnded(BaseException):
    """Unwinds an agent whose run is over. Not an Exception, so that no retry loop swallows it."""


class Job:
    """A piece of the agent's work: the run's own thread, a thread that it started, or a pool's task."""

    def __init__(self, name: str, thread: threading.Thread | None = None, pool: Any = None) -> None:
        self.name = name
        self.thread = thread
        """None while a pool's task is still queued."""
        self.pool = pool


class Owner:
    """A run, as the hooks see it. Its hooks stay until it is closed and its last job has ended."""

    def __init__(self) -> None:
        self.closed = False
        self.jobs: set[Job] = set()
        self.children: list[Any] = []
        """The `subprocess.Popen` objects that the agent made."""
        self.functions: set[str] = set()
        """The bare names of the declared functions."""
        self.replayed: set[str] = set()
        """Those that are not `live`, as `module:qualified.name`."""
        self.clock: Any = None
        self.watch: Any = None
        """What `witness` needs to know, if the run watches any state."""
        self._releases: list[Callable[[], None]] = []
        self._lock = threading.RLock()
        self.made_in = os.getpid()
        _owners.add(self)

    def is_live(self, host: str, port: int | None) -> bool:
        """Whether the user lets any protocol reach this host. A name look-up has no port."""
        raise NotImplementedError

    def is_ignored(self, host: str, port: int | None) -> bool:
        """Whether traffic to this host is to be dropped without failing the run."""
        return False

    def refuse(self, message: str) -> None:
        """Fail the run for traffic that tried to get round the taps."""
        raise NotImplementedError

    def proxy_address(self) -> tuple[int, str]:
        """The port on 127.0.0.1 of the run's proxy, and its token. This starts it if need be."""
        raise NotImplementedError

    def is_proxy(self, port: int) -> bool:
        """Whether this port on 127.0.0.1 is the run's proxy. This never starts it."""
        raise NotImplementedError

    def child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        """`base`, with what sends a child process's traffic to the run."""
        raise NotImplementedError

    def intend(self, message: dict[str, Any]) -> dict[str, Any]:
        """Tell the run of an intent, and wait until it has looked at the watched state."""
        raise NotImplementedError

    def install(self, installer: Callable[[Patches], None], key: Hashable = None) -> None:
        self._releases.append(acquire(installer, key))

    def open(self) -> None:
        _open.append(self)

    def close(self) -> None:
        if self in _open:
            _open.remove(self)
        self.closed = True
        self.end(None)

    def begin(self, job: Job) -> None:
        with self._lock:
            self.jobs.add(job)

    def end(self, job: Job | None) -> None:
        with self._lock:
            if job is not None:
                self.jobs.discard(job)
            if not self.closed or self.jobs:
                return
            releases, self._releases = self._releases, []
        for release in reversed(releases):
            release()

    def working(self) -> list[Job]:
        with self._lock:
            return list(self.jobs)


class Scope(NamedTuple):
    owner: Owner | None
    parent: int | None = None
    """The declared function's exchange inside which this code runs."""
    unguarded: bool = False
    """Whether connections that no tap sees are allowed: inside a tool that really runs, they are."""


OUTSIDE = Scope(None, unguarded=True)
"""The harness's own work, which no hook touches."""

_open: list[Owner] = []
_owners: WeakSet[Owner] = WeakSet()
_INSTALLED_NAME = "harness.taps.inside.scope"
_context: ContextVar[Scope | None] = ContextVar("harness_scope", default=None)
_thread = threading.local()


def inherited() -> Scope | None:
    """The scope that this task or thread was given by the code that started it."""
    if __name__ != _INSTALLED_NAME and _inner_harness_is_at_work():
        return OUTSIDE
    return _context.get() or getattr(_thread, "scope", None)


def _inner_harness_is_at_work() -> bool:
    """A child that starts runs of its own holds a second copy of this package, and that one wins."""
    inner_current = getattr(sys.modules.get(_INSTALLED_NAME), "current", None)
    if inner_current is None:
        return False
    return inner_current().owner is not None or sys.modules[_INSTALLED_NAME].inherited() is not None


def current() -> Scope:
    """The inherited scope, else the newest open run: the agent's worker may be older than its run."""
    scope = inherited()
    if scope is not None:
        return scope
    newest = _open[-1:]
    return Scope(newest[0]) if newest else OUTSIDE


def current_job() -> tuple[Owner, Job] | None:
    """The job that this thread is doing, if it is one of a run's own."""
    return getattr(_thread, "job", None)


class entered:
    """A class, since every call passes through one and a generator costs three times as much."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = _context.set(self._scope)

    def __exit__(self, *_: object) -> None:
        _context.reset(self._token)


@contextmanager
def doing(scope: Scope, job: Job) -> Iterator[None]:
    """Make this thread do a job that `begin` has announced, and end the job afterwards."""
    before = getattr(_thread, "scope", None), current_job()
    job.thread = threading.current_thread()
    _thread.scope, _thread.job = scope, (scope.owner, job) if scope.owner else None
    try:
        with entered(scope):
            yield
    finally:
        _thread.scope, _thread.job = before
        if scope.owner is not None:
            scope.owner.end(job)


def settle(scope: Scope, job: Job) -> None:
    """Make this thread do a job for the rest of its life."""
    job.thread = threading.current_thread()
    _thread.scope, _thread.job = scope, (scope.owner, job) if scope.owner else None
    if scope.owner is not None:
        scope.owner.begin(job)


def start_own_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    """Start a thread of the harness's own, which belongs to no run."""

    def run() -> None:
        with doing(OUTSIDE, Job(name)):
            work()

    thread = threading.Thread(target=run, name=f"harness-{name}", daemon=True)
    with entered(OUTSIDE):
        thread.start()
    return thread


def _renew_locks() -> None:
    """A thread that held a lock at the moment of a fork is not there to release it in the copy."""
    for owner in _owners:
        owner._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
