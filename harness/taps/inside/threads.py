"""Carries a run's scope into the threads and pool tasks that its agent starts."""

from __future__ import annotations

import functools
import threading
from contextlib import suppress
from typing import Any

from .patches import Patches
from .scope import Job, RunEnded, doing, inherited


def install(patches: Patches) -> None:
    _follow_threads(patches)
    patches.when_imported("concurrent.futures.thread", lambda module: _follow_pools(patches, module))


def _follow_threads(patches: Patches) -> None:
    real_start = threading.Thread.start

    @functools.wraps(real_start)
    def start(thread: threading.Thread) -> None:
        scope = inherited()
        if scope is None or scope.owner is None or thread.ident is not None or _is_shared_worker(thread):
            return real_start(thread)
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


def _is_shared_worker(thread: threading.Thread) -> bool:
    """A pool's worker outlives the run that happened to start it, so its tasks are followed instead."""
    return getattr(getattr(thread, "_target", None), "__module__", None) == "concurrent.futures.thread"


def _follow_pools(patches: Patches, module: Any) -> None:
    real_submit = module.ThreadPoolExecutor.submit

    @functools.wraps(real_submit)
    def submit(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = inherited()
        if scope is None:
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

    patches.set(module.ThreadPoolExecutor, "submit", submit)
