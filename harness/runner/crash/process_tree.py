"""Kills a process and all that it has started, so that none of them runs another instruction."""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

from harness.taps.inside.clock import real

_PATIENCE = 2.0


def freeze(pid: int, strays: Callable[[], Iterable[psutil.Process]] = list) -> list[psutil.Process]:
    """Parents first. `strays` finds those whose parent has gone."""
    frozen: list[psutil.Process] = []
    with suppress(psutil.Error):
        found = [root := psutil.Process(pid)]
        while found:
            send(found, signal.SIGSTOP)
            frozen += found
            found = [one for one in {*root.children(recursive=True), *strays()} if one not in frozen]
    return frozen


def kill(pid: int, strays: Callable[[], Iterable[psutil.Process]] = list) -> list[psutil.Process]:
    """They are frozen first, or else one could see another die and clean up."""
    frozen = freeze(pid, strays)
    send(frozen, signal.SIGKILL)
    return frozen


def send(processes: Iterable[psutil.Process], sign: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(sign)


def wait_until_dead(processes: Iterable[psutil.Process]) -> None:
    """Until then they hold their locks and their ports."""
    until = real.monotonic() + _PATIENCE
    for process in processes:
        with suppress(psutil.Error):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                if real.monotonic() > until:
                    return
                real.sleep(0.001)


def effort(pid: int) -> float | None:
    """The processor time of a process and its children. None while one of them is running."""
    with suppress(psutil.Error):
        family = [root := psutil.Process(pid), *root.children(recursive=True)]
        if not any(one.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) for one in family):
            return sum(sum(one.cpu_times()[:2]) for one in family)
    return None


def kill_group(pid: int) -> None:
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)
