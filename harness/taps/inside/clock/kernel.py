"""Asks the Linux kernel which of this process's threads are idle.

A thread that has been woken is runnable from that instant, however long it has to wait for a core. The one
exception is a thread that is waiting for the GIL, which sleeps like an idle thread. Two tests rule that out:

- Whenever we release the GIL, as reading from /proc does, one of the threads that want it is woken. So if no
  thread at all is runnable or uses any CPU meanwhile, then no thread wants it.
- A thread that wants the GIL wakes once in every switch interval to ask again. So a thread that uses no CPU
  for longer than that does not want it.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Collection
from typing import NamedTuple

from . import real

_THREADS_FOLDER = "/proc/self/task"
AVAILABLE = sys.platform == "linux" and os.path.isdir(_THREADS_FOLDER)
_FUTEX_SYSCALL = {"x86_64": b"202", "aarch64": b"98"}.get(os.uname().machine) if AVAILABLE else None


class _Record(NamedTuple):
    """What the latest sample found out about one thread."""

    cpu: int
    since: float
    """The real time at which its CPU time was first seen to have this value."""
    proven_idle: bool
    """Whether the thread has been shown to be idle since it last ran."""


_records: dict[int, _Record] = {}


def cpu_time(native_id: int | None) -> int | None:
    """Return the nanoseconds for which a thread has run, or None if that is unknown."""
    if native_id is None or not AVAILABLE:
        return None
    try:
        # Compute the clock id as `pthread_getcpuclockid` would, since that can crash if the thread has ended.
        return time.clock_gettime_ns((~native_id << 3) | 6)
    except OSError:
        return None


def seconds_idle(native_id: int | None) -> float | None:
    """Return a lower bound on the real seconds since a thread last ran, or None if it was never sampled."""
    record = None if native_id is None else _records.get(native_id)
    return None if record is None else real.monotonic() - record.since


def has_run(native_id: int | None) -> bool:
    """Return whether a thread is known to have run since the last sample."""
    record = None if native_id is None else _records.get(native_id)
    return record is not None and record.cpu != cpu_time(native_id)


def waits_for_a_lock(native_id: int | None) -> bool:
    """Return whether a thread is blocked on a lock with no timeout."""
    if native_id is None or _FUTEX_SYSCALL is None:
        return False
    # The file holds the system call's number and then its arguments, of which the fourth is the timeout.
    call = _read(native_id, "syscall").split()
    return len(call) > 4 and call[0] == _FUTEX_SYSCALL and call[4] == b"0x0"


def waits_for_input(native_id: int | None) -> bool:
    """Return whether a thread is blocked in a system call, and not on a lock such as the GIL."""
    if native_id is None or _FUTEX_SYSCALL is None:
        return False
    number = _read(native_id, "syscall").partition(b" ")[0]
    return number.isdigit() and number != _FUTEX_SYSCALL


def stays_asleep(native_id: int | None) -> bool:
    """Return whether a thread sleeps for longer than one that wants the GIL would. This takes a moment."""
    used = cpu_time(native_id)
    if native_id is None or used is None or not _is_asleep(native_id):
        return False
    real.sleep(3 * sys.getswitchinterval())
    return _is_asleep(native_id) and cpu_time(native_id) == used


def _read(native_id: int, name: str) -> bytes:
    try:
        fd = os.open(f"{_THREADS_FOLDER}/{native_id}/{name}", os.O_RDONLY)
        try:
            return os.read(fd, 256)
        finally:
            os.close(fd)
    except OSError:
        return b""


def _is_asleep(native_id: int) -> bool:
    return _read(native_id, "stat").rpartition(b") ")[2][:1] == b"S"


class Sample:
    """One observation of every thread except the caller and the `ignored`. All ids are native ids."""

    def __init__(self, ignored: Collection[int | None]) -> None:
        threads = self._other_threads()
        self._cpu = {native_id: cpu_time(native_id) for native_id in threads}
        self._watched = [native_id for native_id in threads if native_id not in ignored]
        self.active = self._find_active()
        """The threads that are not known to be idle."""
        if self._other_threads() - threads:  # A thread has started another one and then gone to sleep.
            self.active.add(0)

    def still_holds(self) -> bool:
        """Return whether none of the observed threads has run since the sample was taken."""
        return all(cpu_time(native_id) == self._cpu[native_id] for native_id in self._watched)

    def _other_threads(self) -> set[int]:
        if not AVAILABLE:
            return set()
        return set(map(int, os.listdir(_THREADS_FOLDER))) - {threading.get_native_id()}

    def _find_active(self) -> set[int]:
        global _records
        now, earlier = real.monotonic(), _records
        records: dict[int, _Record] = {}
        for native_id, cpu in self._cpu.items():
            if native_id in earlier and earlier[native_id].cpu == cpu:
                records[native_id] = earlier[native_id]
            elif cpu is not None:
                records[native_id] = _Record(cpu, now, proven_idle=False)
        unproven = {native_id for native_id, record in records.items() if not record.proven_idle}
        asked = set(self._watched)
        if unproven & asked:  # The first test in the module's docstring needs the ignored threads too.
            asked |= unproven
        asleep = {native_id for native_id in asked if native_id in records and _is_asleep(native_id)}
        ran = {native_id for native_id, cpu in self._cpu.items() if cpu_time(native_id) != cpu}
        all_idle = asleep == asked >= unproven and not ran
        for native_id in (asleep & unproven) - ran:
            if all_idle or now - records[native_id].since > 1.5 * sys.getswitchinterval():
                records[native_id] = records[native_id]._replace(proven_idle=True)
        _records = records
        idle = {native_id for native_id in asleep - ran if records[native_id].proven_idle}
        return set(self._watched) - idle


def others_use_cpu(*, wait_longer: bool) -> bool:
    """Return whether other threads run when given the chance. This is the fallback without /proc."""
    if wait_longer:  # On a busy machine, a thread that has been woken may wait a while for a core.
        real.sleep(0.05)
    before = time.process_time() - time.thread_time()
    real.sleep(0.002)
    return time.process_time() - time.thread_time() - before > 0.0002
