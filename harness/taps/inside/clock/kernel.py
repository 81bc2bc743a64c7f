"""Asks the kernel which of this process's threads are at rest.

A thread that has been woken is runnable from that instant, however long it has to wait for a core. The
one disguise is a thread that wants the GIL, which sleeps like an idle one. Two things unmask it:

- Each time that we let go of the GIL, as reading from /proc does, one of those who want it is woken. So if
  no thread at all is runnable or uses any CPU meanwhile, then nobody wants it.
- It wakes once in every switch interval to ask again. So one that uses no CPU for longer does not want it.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from . import real

_TASKS = "/proc/self/task"
AVAILABLE = sys.platform == "linux" and os.path.isdir(_TASKS)
_FUTEX = {"x86_64": b"202", "aarch64": b"98"}.get(os.uname().machine) if AVAILABLE else None


class _Record(NamedTuple):
    cpu: int
    since: float
    rested: bool
    """Whether it has been shown to be at rest since it last ran."""


_records: dict[int, _Record] = {}


def cpu_of(task: int | None) -> int | None:
    """The nanoseconds for which a thread has run, if that can be known."""
    if task is None or not AVAILABLE:
        return None
    try:
        # The id that `pthread_getcpuclockid` would give. That call can crash if the thread has just ended.
        return time.clock_gettime_ns((~task << 3) | 6)
    except OSError:
        return None


def still_for(task: int | None) -> float | None:
    """For how many real seconds, at least, a thread has not run."""
    record = None if task is None else _records.get(task)
    return None if record is None else real.monotonic() - record.since


def has_run(task: int | None) -> bool:
    """Whether a thread is known to have run since the last look."""
    record = None if task is None else _records.get(task)
    return record is not None and record.cpu != cpu_of(task)


def waits_for_a_lock(task: int | None) -> bool:
    """Whether a thread is blocked on a lock with no timeout."""
    call = _read(task, "syscall").split() if task is not None and _FUTEX else []
    return len(call) > 4 and call[0] == _FUTEX and call[4] == b"0x0"


def _read(task: int, name: str) -> bytes:
    try:
        fd = os.open(f"{_TASKS}/{task}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 256)
        finally:
            os.close(fd)
    except OSError:
        return b""


def _is_asleep(task: int) -> bool:
    return _read(task, "stat").rpartition(b") ")[2][:1] == b"S"


class Look:
    """One look at every thread but the caller's and the `ignored`. Ids are native ones."""

    def __init__(self, ignored: Collection[int | None]) -> None:
        tasks = self._tasks()
        self._cpu = {task: cpu_of(task) for task in tasks}
        self._watched = [task for task in tasks if task not in ignored]
        self.moving = self._find_moving()
        if self._tasks() - tasks:  # Started by a thread that has since come to rest.
            self.moving.add(0)

    def still_holds(self) -> bool:
        return all(cpu_of(task) == self._cpu[task] for task in self._watched)

    def _tasks(self) -> set[int]:
        return set(map(int, os.listdir(_TASKS))) - {threading.get_native_id()} if AVAILABLE else set()

    def _find_moving(self) -> set[int]:
        global _records
        now, earlier = real.monotonic(), _records
        records = {
            task: earlier[task] if task in earlier and earlier[task].cpu == cpu else _Record(cpu, now, False)
            for task, cpu in self._cpu.items()
            if cpu is not None
        }
        unproven = {task for task, record in records.items() if not record.rested}
        asked = unproven.union(self._watched) if unproven.intersection(self._watched) else set(self._watched)
        asleep = {task for task in asked if task in records and _is_asleep(task)}
        ran = {task for task, cpu in self._cpu.items() if cpu_of(task) != cpu}
        all_still = asleep == asked >= unproven and not ran
        for task in (asleep & unproven) - ran:
            if all_still or now - records[task].since > 1.5 * sys.getswitchinterval():
                records[task] = records[task]._replace(rested=True)
        _records = records
        resting = {task for task in asleep - ran if records[task].rested}
        return set(self._watched) - resting


def others_use_cpu(*, patient: bool) -> bool:
    """Where there is no /proc: whether other threads run when they are given the chance."""
    if patient:  # On a busy machine, one that has been woken may wait a while for a core.
        real.sleep(0.05)
    before = time.process_time() - time.thread_time()
    real.sleep(0.002)
    return time.process_time() - time.thread_time() - before > 0.0002
