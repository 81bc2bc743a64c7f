"""Estimates how long a run has waited for a processor, so that a busy machine does not make it look slow."""

import os
from typing import NamedTuple

_TICKS = 0.02
"""How far `os.times` may be off, since it counts user and system time in hundredths of a second."""


class CpuTimes(NamedTuple):
    """The processor times so far, in seconds. The first two are 0 where the kernel does not report them."""

    running: float
    """How long the main thread has run."""
    queued: float
    """How long it has been ready to run, while other work had the processors."""
    total: float
    """How long all the threads of this process, and its finished children, have run."""


def cpu_times() -> CpuTimes:
    """Return the times of this process."""
    try:
        with open("/proc/self/schedstat", "rb", buffering=0) as file:
            running, queued = (int(field) / 1e9 for field in file.read().split()[:2])
    except (OSError, ValueError):
        running = queued = 0.0
    return CpuTimes(running, queued, sum(os.times()[:4]))


def cpu_wait_since(start: CpuTimes, real_seconds: float) -> float:
    """Return the wait since `start`, taking all the work to be held up as much as the main thread's."""
    running, queued, total = (now - before for now, before in zip(cpu_times(), start, strict=True))
    if running <= 0:
        return 0.0
    return max(min(queued * max((total - _TICKS) / running, 1), real_seconds - total), 0.0)
