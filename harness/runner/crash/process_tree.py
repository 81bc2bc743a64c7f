"""Freezes and kills a process together with its descendants, so that none of them runs any clean-up code."""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from harness.taps.inside.clock import real

_EXIT_TIMEOUT = 2.0


def freeze(pid: int, find_orphans: Callable[[], Iterable[psutil.Process]] = list) -> list[psutil.Process]:
    """Suspend a process and its descendants, parents first, and return them.

    `find_orphans` returns the descendants that are no longer in the tree because their parent has exited.
    """
    frozen: list[psutil.Process] = []
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        pending = [root]
        while pending:
            send_signal(pending, signal.SIGSTOP)
            frozen += pending
            descendants = {*root.children(recursive=True), *find_orphans()}
            pending = [process for process in descendants if process not in frozen]
    return frozen


def kill(pid: int, find_orphans: Callable[[], Iterable[psutil.Process]] = list) -> list[psutil.Process]:
    """Kill a process and its descendants, and return them.

    All of them are frozen first. Otherwise one could see another die, and clean up.
    """
    frozen = freeze(pid, find_orphans)
    send_signal(frozen, signal.SIGKILL)
    return frozen


def kill_group(pid: int) -> None:
    """Kill the process group that this process leads, if it still exists."""
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def send_signal(processes: Iterable[psutil.Process], signal_number: int) -> None:
    """Send a signal to each of the processes that still exists."""
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signal_number)


def wait_until_dead(processes: Iterable[psutil.Process]) -> None:
    """Wait briefly for killed processes to exit, because they hold their locks and ports until then."""
    deadline = real.monotonic() + _EXIT_TIMEOUT
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if real.monotonic() > deadline:
                    return
                real.sleep(0.001)


def cpu_time_if_idle(pid: int) -> float | None:
    """Return the CPU time that a process and its descendants have used, or None if any of them is busy."""
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        tree = [root, *root.children(recursive=True)]
        if not any(process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for process in tree):
            return sum(sum(process.cpu_times()[:2]) for process in tree)  # User and system time.
    return None
