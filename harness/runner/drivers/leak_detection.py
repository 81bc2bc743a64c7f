"""Watches what goes on after the agent has returned: its tasks, threads and processes."""

import os
import sys
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from harness.runner.driving.stage import Stage
from harness.taps.inside.clock import real
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.inside.scope import OUTSIDE, Job, entered

if TYPE_CHECKING:
    import asyncio

    import psutil

_TASKS_RUN_ON = 300.0
"""Seconds on the run's clock. The other limits are in real time."""
_TASK_PATIENCE, _THREAD_PATIENCE, _PROCESS_PATIENCE = 0.5, 2.0, 0.5
_TIME_TO_WIND_UP = 1.0
_THREAD = "the working thread {}"
_POOL_WORKERS = ("multiprocessing", "loky")


async def let_tasks_run_on(stage: Stage, tasks: "Collection[asyncio.Task[Any]]") -> None:
    """As they would in a server, whose loop outlives each piece of work."""
    import asyncio

    step, until, left = 0.05, real.monotonic() + _TASK_PATIENCE, set(tasks)
    while left and step < _TASKS_RUN_ON and real.monotonic() < until and not stage.over.is_set():
        _, left = await asyncio.wait(left, timeout=step)
        step *= 2


def working_threads(stage: Stage) -> list[Job]:
    return [job for job in stage.owner.working() if job is not stage.job and not _is_a_librarys(job)]


def watch_threads(stage: Stage) -> None:
    """Let them go on, so that a late effect shows. Those that do more than wind up are left behind."""
    clock, returned = stage.owner.clock, stage.owner.returned_at
    jobs = {*stage.left_running, *working_threads(stage)}
    if not jobs or clock is None or returned is None:
        return
    if working_threads(stage):
        clock.settle(_THREAD_PATIENCE)
    with stage.pipeline.lock:
        in_flight = [one.ended or 0 for one in stage.journal.entries if one.started <= returned]
    limit = max([returned, *in_flight]) + _TIME_TO_WIND_UP
    ended_at = stage.owner.ended_at
    left = [job for job in jobs if (ended_at[job] > limit if job in ended_at else not clock.is_parked(job))]
    for name in sorted(job.name for job in left):
        stage.note_left(_THREAD, name)
    if any(job not in ended_at for job in left):
        clock.end()  # Or a sweep would pile them up, and the interpreter might never exit.


def note_threads(stage: Stage) -> None:
    """For a run without a clock, once it is closed."""
    if stage.is_scenario:
        return
    from harness.taps.inside.clock.stacks import is_in, tops

    for job in working_threads(stage):
        if job.thread is not None:
            with entered(OUTSIDE):
                job.thread.join(0.02)
        top = tops().get(job.thread.ident or 0) if job.thread else None
        is_idle = top is not None and top.f_back is not None and is_in(top.f_back, "queue", "get")
        if job in stage.owner.working() and not is_idle:
            stage.note_left(_THREAD, job.name)


def watch_processes(stage: Stage) -> None:
    """A scenario ends those that it finds, since a sweep would leave hundreds."""
    if stage.owner.token is None or not stage.owner.children:
        return
    with entered(OUTSIDE):
        left = [one for one in processes_of(stage) if not _is_idle_worker(one)]
        until = real.monotonic() + _PROCESS_PATIENCE
        while (left := list(filter(_is_running, left))) and real.monotonic() < until and not stage.cut_short:
            real.sleep(0.01)
        for process in left:
            if stage.result is not None:
                stage.note_left("the process `{}`", _command_of(process))
            if stage.is_scenario:
                _kill(process)


def processes_of(stage: Stage) -> "list[psutil.Process]":
    """Every process that the run has started has its token in its environment, whoever its parent is now."""
    import psutil

    token, found = stage.owner.token or "", []
    for pid in set(psutil.pids()) - stage.owner.older_processes - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if token and token in process.environ().get(RUN_VARIABLE, ""):
                found.append(process)
    # But a child may have dropped it, as `env -i` does, and macOS hides that of the system's own programs.
    for child in list(stage.owner.children):
        with suppress(psutil.Error):
            if child.returncode is None and (process := psutil.Process(child.pid)).ppid() == os.getpid():
                found += [process, *process.children(recursive=True)]
    return list(dict.fromkeys(found))


def _is_running(process: "psutil.Process") -> bool:
    import psutil

    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _command_of(process: "psutil.Process") -> str:
    import psutil

    with suppress(psutil.Error):
        return " ".join(word if " " in word else os.path.basename(word) for word in process.cmdline())
    return "?"


def _is_idle_worker(process: "psutil.Process") -> bool:
    import psutil

    with suppress(psutil.Error):
        is_worker = any(f"{name}." in word for word in process.cmdline() for name in _POOL_WORKERS)
        return is_worker and process.ppid() == os.getpid() and process.status() != psutil.STATUS_RUNNING
    return False


def _kill(process: "psutil.Process") -> None:
    import psutil

    with suppress(psutil.Error):
        process.kill()


def _is_a_librarys(job: Job) -> bool:
    """A library's own daemon, such as an exporter or a progress bar's monitor, is not the agent's work."""
    thread = job.thread
    if thread is None or job.pool is not None or not thread.daemon:
        return False
    source = getattr(thread, "_target", None) or type(thread)
    path = getattr(sys.modules.get(getattr(source, "__module__", None) or ""), "__file__", None) or ""
    return path.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
