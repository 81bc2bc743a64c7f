"""Makes work that is handed to a shared thread belong to the code that handed it over.

A worker may be older than the run, or may have been started by an earlier run and still serve later tests.
So the scope travels with each piece of work: an item of a `queue.Queue`, a callback that is sent to an event
loop, or a task of a `multiprocessing` thread pool. Such a thread is not one of the run's jobs, but the run's
hooks stay until the work is done, so that a late call is still caught.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context, copy_context
from types import FrameType
from typing import Any

from .compat import cpython
from .patches import Patches
from .scope import Job, Owner, Scope, borrowed, current_job, disown, doing, inherited
from .touch_detection import origins
from .touch_detection.calls import HANDED_OVER
from .touch_detection.wrappers import POOL_METHODS

_DEEPEST_WORKER_LOOP = 2
"""A worker takes its items in its thread's main function, or in a function which that one calls."""
_PLUMBING = ("threading", __name__.rpartition(".")[0])

_local = threading.local()


def install(patches: Patches) -> None:
    """Follow work through queues, event loops and `multiprocessing.pool.ThreadPool`."""
    patches.when_imported("queue", functools.partial(_follow_queues, patches))
    patches.when_imported("asyncio.base_events", lambda module: _follow_loops(patches, module.BaseEventLoop))
    patches.when_imported("uvloop", lambda module: _follow_loops(patches, module.Loop))
    patches.when_imported("multiprocessing.pool", functools.partial(_follow_thread_pools, patches))


def is_anyio_worker(thread: threading.Thread) -> bool:
    """Return whether a thread is one of those on which AnyIO runs blocking functions."""
    return type(thread).__module__.startswith("anyio.")


def bound_to(scope: Scope | None, function: Callable[..., Any], *, once: bool) -> Callable[..., Any]:
    """Return a function that runs this one in a scope, and that keeps the run's hooks while it exists.

    With `once`, it lets them go as soon as it has run, since a traceback may keep it alive for ever.
    """

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            with borrowed(scope):
                return function(*args, **kwargs)
        finally:
            if once:
                release()

    task = functools.partial(run)  # The frames of `run` do not keep this alive.
    release = _hold_hooks(scope, task)
    return task


def _hold_hooks(scope: Scope | None, work: object) -> Callable[[], object]:
    """Keep a run's hooks until the returned function is called, or until `work` is garbage."""
    if scope is None or scope.owner is None:
        return lambda: None
    return _when_dropped(work, scope.owner.hold())


def _when_dropped(work: object, action: Callable[[], None]) -> Callable[[], object]:
    finalizer = weakref.finalize(work, action)
    finalizer.atexit = False
    return finalizer


def _is_working_for(owner: Owner | None) -> bool:
    job = current_job()
    return job is not None and job[0] is owner


# Queues


class _Item:
    """Who put one item in a queue."""

    def __init__(self, value: object, scope: Scope | None, *, holds_hooks: bool) -> None:
        self.value = value  # While this keeps it alive, no other object can have its id.
        self.scope = scope
        self.release = _hold_hooks(scope if holds_hooks else None, self)


class _QueueState:
    """What is known of one queue. It is used only while the queue's own lock is held."""

    def __init__(self) -> None:
        self.items: dict[int, deque[_Item]] = {}
        """By the id of the value, since a priority queue changes their order."""
        self.is_read = False
        """Whether any thread has been seen to ask for an item."""
        self.has_worker = False
        self.worker_scope: Scope | None = None


class _Assignment:
    """The item that a worker is handling. It ends when the worker says so, asks for another, or exits."""

    def __init__(self, queue: object, scope: Scope | None) -> None:
        self.queue = queue
        self.stack = ExitStack()
        self.stack.callback(_hold_hooks(scope, self))
        self.stack.enter_context(borrowed(scope))


class _Queues:
    """Follows the items of all queues, for as long as the hooks are installed."""

    def __init__(self) -> None:
        self._states: weakref.WeakKeyDictionary[Any, _QueueState] = weakref.WeakKeyDictionary()

    def before_put(self, queue: Any, value: Any) -> Any:
        """Note who puts this value, and return what to put instead."""
        scope = inherited()
        if scope is not None and scope.owner is None:
            return value
        if scope is not None and _is_anyio_job(value):
            return (value[0], _as_job(scope, value[1]), *value[2:])
        state = self._state_of(queue)
        if not state.is_read and cpython.waiters_of(queue.not_empty):
            state.has_worker = True  # It has been waiting since before the run.
        worker = state.worker_scope or Scope(None)
        monitor = origins.active_monitor()
        # The worker may not get to it before the recording ends, so what it then does cannot be relied on.
        is_foreign = monitor is not None and state.has_worker and worker.monitor is not monitor
        if is_foreign and origins.is_own_code(monitor.callers):
            origins.report(monitor, HANDED_OVER, "write")
        holds_hooks = state.has_worker and scope is not None and worker.owner is not scope.owner
        state.items.setdefault(id(value), deque()).append(_Item(value, scope, holds_hooks=holds_hooks))
        return value

    def before_get(self, queue: Any, caller: FrameType | None) -> None:
        """Note that this thread asks for an item, and so has finished with the last one."""
        _finish_item(queue)
        state = self._state_of(queue)
        state.is_read = True
        if _is_worker_loop(caller):
            state.has_worker, state.worker_scope = True, inherited()

    def after_get(self, queue: Any, value: Any, caller: FrameType | None) -> None:
        """Give a worker the scope of the item that it has taken."""
        items = self._state_of(queue).items
        if id(value) not in items:
            return
        item = items[id(value)].popleft()
        if not items[id(value)]:
            del items[id(value)]
        own = inherited()
        scope = _scope_for_item(own, item.scope)
        if scope is not own and getattr(_local, "assignment", None) is None and _is_worker_loop(caller):
            _local.assignment = _Assignment(queue, scope)
        item.release()

    def _state_of(self, queue: Any) -> _QueueState:
        try:
            return self._states.get(queue) or self._states.setdefault(queue, _QueueState())
        except TypeError:  # A subclass cannot be hashed, so its items are not followed.
            return _QueueState()


def _scope_for_item(own: Scope | None, given: Scope | None) -> Scope | None:
    """Return the scope in which a worker with the scope `own` handles an item from the scope `given`."""
    if own is None:
        return given
    if own.owner is None:
        return own
    if given is None:
        return None if own.owner.closed else own
    if given.owner is not own.owner:
        return given
    if given.monitor is not None and own.monitor is None and not own.unguarded:
        return own._replace(monitor=given.monitor)
    return own


def _finish_item(queue: object) -> None:
    assignment = getattr(_local, "assignment", None)
    if assignment is not None and assignment.queue is queue:
        _local.assignment = None
        assignment.stack.close()


def _is_worker_loop(frame: FrameType | None) -> bool:
    """Tell a worker from code that takes a result, or a pooled connection, in the course of other work."""
    if threading.current_thread() is threading.main_thread():
        return False
    depth = 0
    while frame is not None and depth <= _DEEPEST_WORKER_LOOP:
        module = str(frame.f_globals.get("__name__"))
        if module != "queue" and not module.startswith(_PLUMBING):
            depth += 1
        frame = frame.f_back
    return depth <= _DEEPEST_WORKER_LOOP


def _is_anyio_job(value: Any) -> bool:
    return type(value) is tuple and len(value) > 3 and type(value[0]) is Context and callable(value[1])


def _as_job(scope: Scope, function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that runs this one as a job of the run, as a task of a thread pool does."""
    assert scope.owner is not None
    job = Job(getattr(function, "__qualname__", "a pool task"))

    def task(*args: Any, **kwargs: Any) -> Any:
        with doing(scope, job):
            return function(*args, **kwargs)

    scope.owner.begin(job)
    _when_dropped(task, functools.partial(scope.owner.end, job))  # A cancelled task never runs.
    return task


def _follow_queues(patches: Patches, module: Any) -> None:
    queues = _Queues()
    # A `LifoQueue` is left out, since it is nearly always a pool of connections.
    for queue_class in (module.Queue, module.PriorityQueue):
        cpython.wrap_queue(patches, queue_class, queues.before_put, queues.before_get, queues.after_get)
    real_task_done = module.Queue.task_done

    @functools.wraps(real_task_done)
    def task_done(queue: Any) -> None:
        _finish_item(queue)
        real_task_done(queue)

    patches.set(module.Queue, "task_done", task_done)


# Event loops. A callback takes its sender's context with it, and so its scope, if the sender has one.


def _follow_loops(patches: Patches, loop_class: Any) -> None:
    real_call, real_create_task = loop_class.call_soon_threadsafe, loop_class.create_task

    @functools.wraps(real_call)
    def call_soon_threadsafe(loop: Any, callback: Any, *args: Any, context: Any = None) -> Any:
        scope = inherited()
        if scope is None:
            if context is None:
                context = copy_context()
                disown(context)
            if type(inner := getattr(callback, "__self__", None)) is Context:
                disown(inner)
        elif scope.owner is not None and loop.is_running() and not _runs_on_job(loop, scope.owner):

            def call(*args: Any) -> None:
                _offer_clock(scope, loop)
                try:
                    callback(*args)
                finally:
                    release()

            release = _hold_hooks(scope, call)
            return real_call(loop, call, *args, context=context)
        return real_call(loop, callback, *args, context=context)

    @functools.wraps(real_create_task)
    def create_task(loop: Any, *args: Any, **kwargs: Any) -> Any:
        task = real_create_task(loop, *args, **kwargs)
        scope = inherited()
        if scope is not None and scope.owner is not None and not _is_working_for(scope.owner):
            release = _hold_hooks(scope, task)
            task.add_done_callback(lambda _: release())
        return task

    patches.set(loop_class, "call_soon_threadsafe", call_soon_threadsafe)
    patches.set(loop_class, "create_task", create_task)


def _offer_clock(scope: Scope, loop: Any) -> None:
    """Put a loop that gets a run's work on that run's clock, unless its sockets would prevent all skips."""
    clock, selector = scope.owner.clock if scope.owner else None, cpython.selector_of(loop)
    # Every loop has one descriptor of its own, on which other threads wake it.
    if clock is not None and selector is not None and len(cpython.registered_descriptors(selector)) == 1:
        clock.adopt_loop(loop)


def _runs_on_job(loop: Any, owner: Owner) -> bool:
    ident = cpython.loop_thread_ident(loop)
    return any(job.thread is not None and job.thread.ident == ident for job in owner.working())


# multiprocessing.pool.ThreadPool


def _follow_thread_pools(patches: Patches, module: Any) -> None:
    def follow(name: str) -> None:
        def submit(pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
            task = bound_to(inherited(), func, once=name == "apply_async")
            # The inherited method is looked up each time, since other hooks patch and restore it.
            return getattr(super(module.ThreadPool, pool), name)(task, *args, **kwargs)

        patches.set(module.ThreadPool, name, submit)

    for name in POOL_METHODS:
        follow(name)
