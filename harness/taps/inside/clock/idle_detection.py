"""Decides whether a run is idle, meaning that none of its work can continue until time passes.

There are two steps. `IdleDetector.snapshot` is cheap, and uses what the hooks have registered.
`IdleDetector.confirm` then reads stacks and asks the kernel about the threads that the hooks cannot see.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from ..compat import cpython
from ..scope import Job, Owner
from . import kernel
from .foreign_threads import ForeignThreads, ProposedSkip, find_undisturbed, states_of_all_but
from .stacks import is_clock_frame, is_in, is_test_tool, locals_of, module_of, stack_from, top_frames
from .waits import Wait

clock_threads: dict[int, int] = {}
"""The native id of each clock's own thread, by its ident."""
_detectors: weakref.WeakValueDictionary[int, IdleDetector] = weakref.WeakValueDictionary()


class Snapshot(NamedTuple):
    """What a run's jobs were doing at a moment when all of them were waiting."""

    jobs: set[Job]
    waits: dict[int, Wait]
    unhooked: list[threading.Thread]
    """Threads in an untimed wait that no hook sees. Only the kernel knows when they are woken."""


class IdleDetector:
    """Checks whether one run is idle."""

    def __init__(self, owner: Owner, *, is_clean: bool) -> None:
        self.owner = owner
        self._older_children = cpython.multiprocessing_children()
        self._foreign_threads = ForeignThreads(owner, self._unrelated_threads(), is_clean=is_clean)
        _detectors[id(self)] = self

    def retire(self) -> None:
        """Stop counting this run's threads as its own, since those that remain may work for a later run."""
        _detectors.pop(id(self), None)

    def snapshot(self, waits: dict[int, Wait]) -> Snapshot | None:
        """Return a snapshot if every job is waiting and no child process is running, and None otherwise."""
        jobs = set(self.owner.working())
        started = [(job, job.thread) for job in jobs if job.thread is not None]
        unhooked = [thread for _, thread in started if thread.ident not in waits]
        if not all(self.is_blocked(thread) for thread in unhooked):
            return None
        # A queued task is about to start, unless all of its pool's workers are busy.
        busy = Counter(id(job.pool) for job, _ in started)
        queued = jobs.difference(job for job, _ in started)
        if any(job.pool is None or busy[id(job.pool)] < cpython.pool_size(job.pool) for job in queued):
            return None
        if self._has_running_child() or any(wait.must_run or wait.is_woken() for wait in waits.values()):
            return None
        return Snapshot(jobs, waits, unhooked)

    def is_blocked(self, thread: threading.Thread) -> bool:
        """Return whether a job's thread is in an untimed wait that no hook sees."""
        top = top_frames().get(thread.ident or 0)
        if top is None:
            return False
        if is_in(top, *cpython.INTERPRETER_SHUTDOWN):
            others = (job.thread for job in self.owner.working())
            return any(other is not None and other is not thread and not other.daemon for other in others)
        if any(is_in(frame, *cpython.POOL_SUPERVISOR) for frame in stack_from(top)):
            return kernel.waits_for_input(thread.native_id)
        # If another run is open, the lock's holder may be sleeping on that run's clock.
        return not self._other_runs() and _is_blocked_on_lock(top, thread.native_id)

    def confirm(self, snapshot: Snapshot, skip: ProposedSkip) -> bool:
        """Return whether the threads that the hooks cannot see are idle too, and the snapshot still holds."""
        main = threading.main_thread()
        waiting = {wait.thread for wait in snapshot.waits.values()}
        unrelated = self._unrelated_threads()
        if any(wait.joined() in unrelated for wait in snapshot.waits.values()):
            return False
        known = {thread.ident for thread in [*waiting, *unrelated, *snapshot.unhooked]}
        known.update(clock_threads.copy())
        undisturbed = find_undisturbed(known)
        if self._foreign_threads.any_working(undisturbed, skip):
            return False

        # The kernel is always asked about the main thread, which a signal can wake at any time. If a job is
        # blocked on a lock, it is asked about the other threads too, since any of them may hold the lock.
        exempt = waiting - {main}
        if not snapshot.unhooked:
            exempt.update(unrelated)
            exempt.update(
                thread for ident, thread in cpython.threads_by_ident().items() if ident in undisturbed
            )
        sample = kernel.Sample({*(thread.native_id for thread in exempt), *clock_threads.copy().values()})
        if sample.active or (main in waiting and not _is_inside_wait(top_frames().get(main.ident or 0))):
            return False

        sleeping = states_of_all_but(known.union(undisturbed))
        if sleeping and not kernel.AVAILABLE:
            if kernel.others_use_cpu(wait_longer=skip.gives_up):
                return False
            sleeping = states_of_all_but(known.union(undisturbed))  # A thread may be in a new wait by now.
        if self._foreign_threads.any_working(sleeping, skip):
            return False
        return self.snapshot(snapshot.waits) == snapshot and sample.still_holds()

    def _has_running_child(self) -> bool:
        workers = map(cpython.popen_of, cpython.multiprocessing_children() - self._older_children)
        return any(child is not None and _is_running(child) for child in [*self.owner.children, *workers])

    def _other_runs(self) -> list[Owner]:
        # `valuerefs` returns a copy, which matters because other threads change the dictionary.
        detectors = (reference() for reference in _detectors.valuerefs())
        return [other.owner for other in detectors if other and other is not self and not other.owner.closed]

    def _unrelated_threads(self) -> set[threading.Thread]:
        """Return the harness's own threads and those of other runs."""
        threads = {
            job.thread for run in self._other_runs() for job in run.working() if job.thread is not None
        }
        threads.update(
            thread for thread in cpython.threads_by_ident().values() if thread.name.startswith("harness-")
        )
        return threads.difference(job.thread for job in self.owner.working())


def _is_inside_wait(top: FrameType | None) -> bool:
    """Return False while a signal handler is running on top of the wait."""
    for frame in stack_from(top):
        if module_of(frame) not in ("threading", "selectors"):
            return is_clock_frame(frame)
    return False


def _is_running(child: Any) -> bool:
    if getattr(child, "returncode", None) is not None:
        return False
    if not hasattr(os, "waitid") or getattr(child, "pid", None) is None:
        return True
    try:
        # `poll()` would collect the exit status, which asyncio's child watcher needs.
        return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return cpython.is_from_fork_server(child)  # Such a worker is the fork server's child, not ours.


def _is_blocked_on_lock(frame: FrameType, native_id: int | None) -> bool:
    """Return whether a thread is waiting, with no timeout, on a lock or a `SimpleQueue`.

    The kernel shows that the thread is blocked, and the bytecode shows that the lock is Python's. Both are
    needed: to the kernel, an extension that waits for the network on its own thread looks the same.
    """
    if is_test_tool(module_of(frame)) or not kernel.waits_for_a_lock(native_id):
        return False
    if module_of(frame) == cpython.POOL_SUPERVISOR[0]:  # A thread pool's threads wait only for its queues.
        return True
    line = cpython.current_line(frame)
    if line.enters_with_block or "acquire" in line.names:
        return True
    return "get" in line.names and _gets_from_simple_queue(frame, line.names)


def _gets_from_simple_queue(frame: FrameType, names: tuple[str, ...]) -> bool:
    """Return whether the names before the last `get` are a variable or attribute that is a `SimpleQueue`."""
    last_get = len(names) - 1 - names[::-1].index("get")
    chain = names[:last_get]
    variables = {**frame.f_globals, **locals_of(frame)}
    for start in range(len(chain)):
        with suppress(KeyError, TypeError):
            value = variables[chain[start]]
            for name in chain[start + 1 :]:
                value = vars(value)[name]
            if cpython.is_simple_queue(value):
                return True
    return False
