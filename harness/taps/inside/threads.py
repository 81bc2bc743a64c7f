"""Carries a run's scope into the threads and pool tasks that its agent starts."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import handovers
from .compat import cpython
from .patches import Patches
from .scope import Job, RunEnded, doing, entered, inherited

_THREADS_INHERIT_CONTEXT = bool(getattr(sys.flags, "thread_inherit_context", False))
"""From Python 3.14 on, a new thread can start with a copy of its starter's context variables."""


def install(patches: Patches) -> None:
    """Make each thread and pool task that the agent starts a job of its run."""
    cpython.probe_threads()
    _follow_threads(patches)
    handovers.install(patches)
    patches.when_imported("concurrent.futures.thread", lambda module: _follow_pools(patches, module))


def _follow_threads(patches: Patches) -> None:
    real_start = threading.Thread.start

    @functools.wraps(real_start)
    def start(thread: threading.Thread) -> None:
        scope = inherited()
        if scope is None or thread.ident is not None:
            return real_start(thread)
        # A pool's worker outlives the run that happened to start it, so its tasks are followed instead.
        if scope.owner is None or cpython.is_pool_worker(thread) or handovers.is_anyio_worker(thread):
            return _start_unfollowed(real_start, thread)
        job = Job(thread.name, thread)
        real_run = thread.run

        def run() -> None:
            vars(thread).pop("run", None)
            with doing(scope, job), suppress(RunEnded):
                real_run()

        vars(thread)["run"] = run
        scope.owner.begin(job)
        try:
            real_start(thread)
        except RuntimeError:
            scope.owner.end(job)
            raise

    patches.set(threading.Thread, "start", start)


def _start_unfollowed(start: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
    """Start a thread that must not keep its starter's scope."""
    if not _THREADS_INHERIT_CONTEXT:
        return start(thread)
    with entered(None):
        start(thread)


def _follow_pools(patches: Patches, module: Any) -> None:
    cpython.probe_thread_pools(module)
    real_submit = module.ThreadPoolExecutor.submit

    @functools.wraps(real_submit)
    def submit(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = inherited()
        # A wrapped task could not be sent to a subinterpreter. `processes` guards those pools.
        if scope is None or cpython.is_interpreter_pool(pool):
            return real_submit(pool, function, *args, **kwargs)
        owner = scope.owner
        job = Job(getattr(function, "__qualname__", "a pool task"), pool=pool)

        def task() -> Any:
            with doing(scope, job):
                return function(*args, **kwargs)

        if owner is None:
            return real_submit(pool, task)
        owner.begin(job)
        try:
            future = real_submit(pool, task)
        except BaseException:
            owner.end(job)
            raise
        future.add_done_callback(lambda _: owner.end(job))  # A cancelled task never runs.
        return future

    def follow_missed(pool: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        """Follow a task that came through a reference to `submit` which was taken before the run."""
        scope = inherited()
        is_followed = getattr(function, "__module__", None) == __name__
        if scope is None or is_followed or cpython.is_interpreter_pool(pool):
            return function
        return handovers.bound_to(scope, function, once=True)

    patches.set(module.ThreadPoolExecutor, "submit", submit)
    cpython.wrap_pool_tasks(patches, module, follow_missed)
