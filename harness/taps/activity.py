"""Observes whether an agent is still at work and, if it is not, what could make it go on."""

import math
import os
import threading
import time
from collections.abc import Collection, Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from harness.taps.inside.clock import kernel, real
from harness.taps.inside.clock.event_loops import timers_of
from harness.taps.inside.clock.idle_detection import clock_threads
from harness.taps.inside.clock.stacks import (
    is_clock_frame,
    is_in,
    locals_of,
    module_of,
    stack_from,
    top_frames,
)
from harness.taps.inside.clock.thread_state import state_of
from harness.taps.inside.compat import cpython
from harness.taps.owner import LocalOwner

_PROXY_TURNS = 3
"""How many turns of its event loop the proxy needs to pass a reply on, or to answer a request."""
_LISTS_CHILDREN = kernel.AVAILABLE and os.path.exists(f"/proc/self/task/{os.getpid()}/children")

PROXY = "proxy"
"""The key under which `Activity.at_work` lists the proxy."""


class WakeSources(NamedTuple):
    """What could make an idle agent go on, other than a reply that is waiting for its turn."""

    timer: float
    """The seconds of its shortest timer. That is 0 if the length is unknown, and infinite if it has none."""
    is_partly_unseen: bool
    """Whether it also waits for something that cannot be seen from here, as another process does."""


class Activity:
    """Observes one run's agent. The threads named `observer_name` observe agents, and work for none."""

    def __init__(self, owner: LocalOwner, observer_name: str) -> None:
        self.threads: set[int] = set()
        """The idents of the threads that have made ordered calls. Not all of them are the run's jobs."""
        self._owner = owner
        self._observer_name = observer_name

    def at_work(self, *, has_real_calls: bool) -> dict[Hashable, float]:
        """Return the threads and processes that are not known to be idle, each with its CPU seconds.

        A process passes work to a thread only through the proxy, so it is observed before and after that.
        """
        pids = self._processes()
        before = _observe(pids)
        busy: dict[Hashable, float] = {}
        if self._runs_here():
            busy |= self._threads_at_work()
        elif not self._proxy_becomes_idle() and not has_real_calls:
            busy[PROXY] = 0
        for pid, (is_asleep, cpu) in _observe(pids).items():
            if not is_asleep or before.get(pid) != (True, cpu):
                busy["process", pid] = cpu
        return busy

    def are_polling(self, workers: Iterable[Hashable]) -> bool:
        """Return whether these workers are all threads that the run does not use, and are back asleep."""
        jobs = {job.thread for job in self._owner.working()}
        others = {
            ("thread", thread.native_id): thread
            for thread in threading.enumerate()
            if thread not in jobs
            and thread.ident not in self.threads
            and not thread.name.startswith("harness-")
        }
        return all(
            worker in others and kernel.waits_for_input(others[worker].native_id) for worker in workers
        )

    def wake_sources(self) -> WakeSources:
        """Return what could wake the agent. Call this once it is idle."""
        owner = self._owner
        delivery = owner.poll_proxy()[1]
        timers: list[float | None] = [math.inf if delivery is None else delivery]
        if not self._runs_here() or any(child.returncode is None for child in list(owner.children)):
            timers.append(None)
        frames = top_frames()
        jobs = {job.thread.ident or 0 for job in owner.working() if job.thread is not None}
        for ident in (jobs | self.threads.copy()) & frames.keys():
            left = owner.clock.seconds_left(ident) if owner.clock is not None else None
            timers += _timers_of_thread(frames[ident]) if left is None else [left]
        return WakeSources(min(timer for timer in timers if timer is not None), None in timers)

    def _runs_here(self) -> bool:
        return bool(self._owner.jobs)

    def _proxy_becomes_idle(self) -> bool:
        for _ in range(_PROXY_TURNS - 1):
            self._owner.poll_proxy()  # Each poll makes its event loop take a turn.
        return self._owner.poll_proxy()[0]

    def _threads_at_work(self) -> dict[Hashable, float]:
        if not kernel.AVAILABLE:
            return {"threads": time.process_time()} if kernel.others_use_cpu(wait_longer=False) else {}
        observers = [
            thread.native_id for thread in threading.enumerate() if thread.name == self._observer_name
        ]
        sample = kernel.Sample({*observers, *clock_threads.copy().values()})
        return {("thread", native_id): (kernel.cpu_time(native_id) or 0) / 1e9 for native_id in sample.active}

    def _processes(self) -> list[int]:
        owner = self._owner
        if self._runs_here():
            return list(_descendants(os.getpid())) if owner.token else []
        commands = [child.pid for child in owner.children if child.returncode is None]
        roots = owner.attempt_pids.union(commands)
        return [pid for root in roots for pid in (root, *_descendants(root))]


def _timers_of_thread(top: FrameType) -> list[float | None]:
    """Return the seconds of a sleeping thread's timers, with None for a wait that is not understood."""
    state = state_of(top)
    if state.loop is not None:
        timers: list[float | None] = [timer.when() - state.loop.time() for timer in timers_of(state.loop)]
        # Every loop has one descriptor of its own, on which other threads wake it.
        has_sockets = len(cpython.registered_descriptors(cpython.selector_of(state.loop))) > 1
        return [*timers, None] if has_sockets else timers
    frame = next((frame for frame in stack_from(top) if not is_clock_frame(frame)), top)
    if is_in(frame, *cpython.CONDITION_OR_EVENT_WAIT):
        timeout = locals_of(frame).get(cpython.WAIT_TIMEOUT_VARIABLE)
        return [] if timeout is None else [timeout]
    if state.sleep_seconds is not None or state.may_be_sleeping:
        return [state.sleep_seconds or 0]
    # In a replay, a socket nearly always leads to the proxy.
    return [] if state.needs_waking or module_of(frame) in ("socket", "ssl") else [None]


def _descendants(pid: int) -> Iterator[int]:
    if not _LISTS_CHILDREN:
        import psutil

        with suppress(psutil.Error):
            yield from (child.pid for child in psutil.Process(pid).children(recursive=True))
        return
    for children in _read_for_each_thread(pid, "children"):
        for child in map(int, children.split()):
            yield child
            yield from _descendants(child)


def _observe(pids: Collection[int]) -> dict[int, tuple[bool, float]]:
    """Return whether all the threads of each living process are asleep, and its CPU seconds."""
    states = {}
    if pids and not kernel.AVAILABLE:
        import psutil

        real.sleep(0.005)  # A process's status is less exact here, so give it time to use the CPU.
        for pid in pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                states[pid] = process.status() != psutil.STATUS_RUNNING, sum(process.cpu_times()[:2])
        return states
    for pid in pids:
        letters = [stat.rpartition(b") ")[2][:1] for stat in _read_for_each_thread(pid, "stat")]
        # A thread whose system call the kernel guard is checking looks asleep.
        is_asleep = {b"R", b"D"}.isdisjoint(letters) and not any(
            b"seccomp" in place for place in _read_for_each_thread(pid, "wchan")
        )
        with suppress(OSError):
            states[pid] = is_asleep, time.clock_gettime((~pid << 3) | 2)  # As `clock_getcpuclockid` gives.
    return states


def _read_for_each_thread(pid: int, name: str) -> Iterator[bytes]:
    with suppress(OSError):  # The process has ended.
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                yield Path(f"/proc/{pid}/task/{thread}/{name}").read_bytes()
