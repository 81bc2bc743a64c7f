"""Refuses work for `multiprocessing` workers that do not belong to the run.

A worker that was started before the run has no hooks, and one from an earlier run reports to that run. Either
could run a tool or call a model unseen.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from .compat import cpython
from .guard import describe_caller, guard_calls, refuse
from .patches import Patches
from .scope import Owner, current, inherited
from .touch_detection.wrappers import POOL_METHODS

_ADVICE = "or declare the function that uses it in `reads` or `effects`."

_made_by: WeakKeyDictionary[Owner, WeakSet[Any]] = WeakKeyDictionary()
"""The processes and the queues that each run has made."""


def install(patches: Patches) -> None:
    """Note which run starts each worker, and check the workers of every pool or queue that is given work."""
    for name, patch in (
        ("multiprocessing.process", _follow_processes),
        ("multiprocessing.pool", _guard_pools),
        ("multiprocessing.queues", _guard_queues),
        ("concurrent.futures.process", _guard_executors),
        ("loky.process_executor", _guard_executors),
        ("joblib.externals.loky.process_executor", _guard_executors),
    ):
        patches.when_imported(name, functools.partial(patch, patches))


def _note_creator(patches: Patches, cls: Any, method: str) -> None:
    real = getattr(cls, method)

    @functools.wraps(real)
    def noted(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (owner := current().owner) is not None:
            _made_by.setdefault(owner, WeakSet()).add(instance)
        return real(instance, *args, **kwargs)

    patches.set(cls, method, noted)


def _any_from_outside(owner: Owner, made: Iterable[Any]) -> bool:
    """Return whether any of these processes or queues was made outside the run."""
    own = _made_by.get(owner, ())
    return any(item not in own for item in made)


def _follow_processes(patches: Patches, module: Any) -> None:
    _note_creator(patches, module.BaseProcess, "start")


def _guard_executors(patches: Patches, module: Any) -> None:
    def check(owner: Owner, args: tuple[Any, ...], _: object) -> None:
        _check_workers(owner, cpython.executor_workers(args[0]))

    guard_calls(patches, module.ProcessPoolExecutor, "submit", check)


def _guard_pools(patches: Patches, module: Any) -> None:
    def check(owner: Owner, args: tuple[Any, ...], _: object) -> None:
        if not isinstance(args[0], module.ThreadPool):
            _check_workers(owner, cpython.pool_workers(args[0]))

    for method in POOL_METHODS:
        guard_calls(patches, module.Pool, method, check)


def _check_workers(owner: Owner, workers: Iterable[Any]) -> None:
    if _any_from_outside(owner, workers):
        refuse(
            owner,
            f"{describe_caller()} tried to use a process pool whose workers were started before the run, so "
            f"the harness could not see what they do. Create the pool inside the agent, {_ADVICE}",
        )


def _guard_queues(patches: Patches, module: Any) -> None:
    def check(owner: Owner, args: tuple[Any, ...], _: object) -> None:
        # An older pool's own threads use its queues too, and a forked copy has no workers but its own.
        if inherited() is None or owner.pid != os.getpid() or not _any_from_outside(owner, args[:1]):
            return
        if _any_from_outside(owner, sys.modules["multiprocessing.process"].active_children()):
            refuse(
                owner,
                f"{describe_caller()} tried to use a `multiprocessing` queue from before the run. A process "
                "from before the run may be reading it, and the harness could not see what that does. Create "
                f"the queue and its workers inside the agent, {_ADVICE}",
            )

    for queue_class in (module.Queue, module.SimpleQueue):
        _note_creator(patches, queue_class, "__init__")
    for queue_class in (module.Queue, module.JoinableQueue, module.SimpleQueue):
        guard_calls(patches, queue_class, "put", check)
