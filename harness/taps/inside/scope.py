"""Tracks which run the executing code belongs to.

An `Owner` is a run as the hooks see it, a `Job` is one thread or pool task of its agent, and a `Scope` ties
the executing code to an owner. Every hook starts by asking for the `current` or `inherited` scope.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import Context, ContextVar
from typing import Any, NamedTuple
from weakref import WeakSet

from .hosts import is_loopback
from .patches import PatchError, Patches, acquire


class RunEnded(BaseException):
    """Unwinds an agent whose run is over. It is not an `Exception`, so no retry loop swallows it."""


class Job:
    """A piece of the agent's work: the run's own thread, a thread that it started, or a pool's task."""

    def __init__(self, name: str, thread: threading.Thread | None = None, pool: Any = None) -> None:
        self.name = name
        self.thread = thread
        """The thread that does the job. It is None while a pool's task is still queued."""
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
        self.clock: Any = None
        self.kernel_guard: Any = None
        """The `KernelGuard` that starts the run's child processes. A child inherits it, and so has none."""
        self.watch: Any = None
        """The settings for `write_hooks`, if the run watches any state."""
        self.app_port: int | None = None
        """The port of the app that a conversation has started."""
        self._releases: list[Callable[[], None]] = []
        self._holds: set[object] = set()
        self._lock = threading.RLock()
        self.pid = os.getpid()
        """The process in which this object was made."""
        _owners.add(self)

    def is_live(self, host: str, port: int | None) -> bool:
        """Return whether the user lets any protocol reach this host. A name look-up has no port."""
        raise NotImplementedError

    def is_app(self, host: str, port: int | None) -> bool:
        """Return whether this is the app under test. Requests to it are the test's input, and not tapped."""
        return port is not None and port == self.app_port and (is_loopback(host) or host == "0.0.0.0")

    def is_ignored(self, host: str, port: int | None) -> bool:
        """Return whether traffic to this host is to be dropped without failing the run."""
        return False

    def refuse(self, message: str) -> None:
        """Fail the run because the agent tried to do something that no tap would see."""
        raise NotImplementedError

    def note_unread_traffic(self, target: str) -> None:
        """Make the run's cost unknown: "host:port" gets traffic that no tap reads, and may be a model."""

    def proxy_address(self) -> tuple[int, str]:
        """Return the port (on 127.0.0.1) and the token of the run's proxy, starting it if necessary."""
        raise NotImplementedError

    def is_proxy(self, port: int) -> bool:
        """Return whether this port on 127.0.0.1 is the run's proxy. This never starts the proxy."""
        raise NotImplementedError

    def child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        """Return `base` plus the variables that send a child process's traffic to the run."""
        raise NotImplementedError

    def intend(self, message: dict[str, Any]) -> dict[str, Any]:
        """Report a `harness.intent` to the run, and wait until it has read the watched state."""
        raise NotImplementedError

    def unresolved_request(self) -> str | None:
        """Return a tool that the model has just asked for in a replay, and that nothing intercepts."""
        return None

    def install(self, installer: Callable[[Patches], None], key: Hashable = None) -> None:
        """Keep an installer's patches in place for this run. Fail the run if they cannot be applied."""
        try:
            self._releases.append(acquire(installer, key))
        except PatchError as error:
            self.refuse(str(error))  # The exception alone could be mistaken for one of the agent's.
            raise

    def open(self) -> None:
        """Make this the run that owns code with no inherited scope."""
        _open_owners.append(self)

    def close(self) -> None:
        """End the run. Its hooks are removed when its last job has ended."""
        if self in _open_owners:
            _open_owners.remove(self)
        self.closed = True
        self.end(None)

    def begin(self, job: Job) -> None:
        """Register a job that is about to start."""
        with self._lock:
            self.jobs.add(job)

    def end(self, job: Job | None) -> None:
        """Unregister a job, and remove the hooks if the run is closed and no job is left."""
        with self._lock:
            if job is not None:
                self.jobs.discard(job)
            if not self.closed or self.jobs or self._holds:
                return
            releases, self._releases = self._releases, []
        for release in reversed(releases):
            release()

    def hold(self) -> Callable[[], None]:
        """Keep the hooks for work on a thread that is not the run's. Return a function that lets them go."""
        token = object()
        with self._lock:
            self._holds.add(token)

        def release() -> None:
            self._holds.discard(token)
            self.end(None)

        return release

    def working(self) -> list[Job]:
        """Return the jobs that have begun and not ended."""
        with self._lock:
            return list(self.jobs)

    def renew_lock(self) -> None:
        """Replace the lock after a fork, since the thread that held it does not exist in the child."""
        self._lock = threading.RLock()


class Scope(NamedTuple):
    """The run that some code belongs to, and what that code may do."""

    owner: Owner | None
    parent: int | None = None
    """The exchange of the declared function that this code is running in, if any."""
    unguarded: bool = False
    """Whether untapped connections are allowed, as they are inside a tool that really runs."""
    monitor: Any = None
    """The `touches.Monitor` of the discovered tool that this code is running in, if any."""


OUTSIDE = Scope(None, unguarded=True)
"""The scope of the harness's own work, which no hook touches."""

_NO_RUN = Scope(None)
"""Marks the context of work that came from code with no scope. See `disown`."""

_open_owners: list[Owner] = []
_owners: WeakSet[Owner] = WeakSet()
_INSTALLED_NAME = "harness.taps.inside.scope"
_context: ContextVar[Scope | None] = ContextVar("harness_scope", default=None)
_local = threading.local()


def inherited() -> Scope | None:
    """Return the scope that this task or thread was given by the code that started it."""
    if __name__ != _INSTALLED_NAME and _inner_harness_is_active():
        return OUTSIDE
    scope = _context.get()
    if scope is not None and scope is not _NO_RUN:
        return scope
    own: Scope | None = getattr(_local, "scope", None)
    if scope is _NO_RUN and own is not None and own.owner is not None and own.owner.closed:
        return None
    return own


def disown(context: Context) -> None:
    """Mark work as coming from outside any run, so that it is not a late call of its thread's run."""
    if context.get(_context) is None:
        with suppress(RuntimeError):  # The context is in use.
            context.run(_context.set, _NO_RUN)


def scope_in(context: Context) -> Scope | None:
    """Return the scope that a task's context carries."""
    return context.get(_context)


def _inner_harness_is_active() -> bool:
    """A child that starts runs of its own has a second copy of this package, which takes precedence."""
    inner_current = getattr(sys.modules.get(_INSTALLED_NAME), "current", None)
    if inner_current is None:
        return False
    return inner_current().owner is not None or sys.modules[_INSTALLED_NAME].inherited() is not None


def current() -> Scope:
    """Return the inherited scope, or else the newest open run's, since a thread may predate its run."""
    scope = inherited()
    if scope is not None:
        return scope
    newest = _open_owners[-1:]  # A slice cannot fail if another thread closes the run meanwhile.
    return Scope(newest[0]) if newest else OUTSIDE


def current_job() -> tuple[Owner, Job] | None:
    """Return the run and the job that this thread is working on, if there is one."""
    return getattr(_local, "job", None)


def borrower() -> Owner | None:
    """Return the run for which this thread is working, even if it is a shared worker and not a job."""
    scope: Scope | None = getattr(_local, "scope", None)
    return scope.owner if scope else None


class entered:
    """Sets the scope for a `with` block.

    This is a class because every call passes through it, and a generator costs three times as much.
    """

    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        self._token = _context.set(self._scope)

    def __exit__(self, *_: object) -> None:
        _context.reset(self._token)


@contextmanager
def doing(scope: Scope, job: Job) -> Iterator[None]:
    """Assign this thread to a job that was registered with `begin`, and end the job afterwards."""
    before = getattr(_local, "scope", None), current_job()
    _assign_thread(scope, job)
    try:
        with entered(scope), _watched(scope):
            yield
    finally:
        _local.scope, _local.job = before
        if scope.owner is not None:
            scope.owner.end(job)


@contextmanager
def borrowed(scope: Scope | None) -> Iterator[None]:
    """Lend this thread to a scope, or to none, whichever run started it. It does not become a job."""
    before = getattr(_local, "scope", None), current_job()
    ident = threading.get_ident()
    _local.scope = scope
    if scope is None or before[1] is None or before[1][0] is not scope.owner:
        _local.job = None
    context_before = _context.get()
    _context.set(scope)
    try:
        with _watched(scope):
            yield
    finally:
        if threading.get_ident() == ident:  # If the thread exits in the block, another may finalize it.
            _context.set(context_before)
            _local.scope, _local.job = before


def _watched(scope: Scope | None) -> AbstractContextManager[None]:
    if scope is None or scope.monitor is None:
        return nullcontext()
    watching: AbstractContextManager[None] = scope.monitor.watching_thread()
    return watching


def adopt_job(scope: Scope, job: Job) -> None:
    """Assign this thread to a job for the rest of the thread's life."""
    _assign_thread(scope, job)
    if scope.owner is not None:
        scope.owner.begin(job)


def _assign_thread(scope: Scope, job: Job) -> None:
    job.thread = threading.current_thread()
    _local.scope = scope
    _local.job = (scope.owner, job) if scope.owner else None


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
    for owner in _owners:
        owner.renew_lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
