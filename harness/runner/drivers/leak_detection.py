"""Finds the tasks, threads and processes that an agent leaves running after it has returned."""

import os
import sys
import sysconfig
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from harness.runner.drivers.base_session import BaseSession
from harness.taps.inside.clock import real
from harness.taps.inside.compat import thread_target
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.inside.scope import OUTSIDE, Job, entered

if TYPE_CHECKING:
    import asyncio

    import psutil

    from harness.taps.inside.clock import Clock

# These are seconds on the run's clock.
_LONGEST_TASK_WAIT = 300.0
_THREAD_CLEANUP_TIME = 1.0

# These are real seconds.
_TASK_TIMEOUT = 0.5
_THREAD_TIMEOUT = 2.0
_THREAD_TIMEOUT_AFTER_MISS = 0.5
_PROCESS_TIMEOUT = 0.5

_LEAKED_THREAD = "the working thread {}"
_LEAKED_PROCESS = "the process `{}`"
POOL_PACKAGES = ("multiprocessing.", "loky.")


async def wait_for_tasks(session: BaseSession, tasks: "Collection[asyncio.Task[Any]]") -> None:
    """Let the agent's leftover tasks keep running, as they would in a server whose loop outlives each job."""
    import asyncio

    pending = set(tasks)
    timeout = 0.05
    deadline = real.monotonic() + _TASK_TIMEOUT
    while pending and timeout < _LONGEST_TASK_WAIT:
        if real.monotonic() >= deadline or session.over.is_set():
            return
        _, pending = await asyncio.wait(pending, timeout=timeout)
        timeout *= 2


def background_jobs(session: BaseSession) -> list[Job]:
    """Return the threads and pool tasks that the agent has started and that are still working."""
    return [job for job in session.owner.working() if job is not session.job and not _is_library_daemon(job)]


def check_threads(session: BaseSession) -> None:
    """Record the leaked threads of a run whose calls may be held, or end those that a miss has left behind.

    The threads keep running first, so that a late effect shows up in the journal. A thread that only needs
    a moment to clean up is not a leak.
    """
    clock, returned_at = session.owner.clock, session.owner.returned_at
    if clock is not None and clock.is_clean:
        if session.has_missed:
            _end_threads(session, clock)
        return
    jobs = {*session.jobs_at_return, *background_jobs(session)}
    if not jobs or clock is None or returned_at is None:
        return
    if background_jobs(session):
        clock.settle(_THREAD_TIMEOUT)
    deadline = session.end_of_calls_in_flight(returned_at) + _THREAD_CLEANUP_TIME
    ended_at = session.owner.ended_at

    def is_leaked(job: Job) -> bool:
        if job in ended_at:
            return ended_at[job] > deadline
        return not clock.is_parked(job)

    leaked = [job for job in jobs if is_leaked(job)]
    for name in sorted(job.name for job in leaked):
        session.note_left(_LEAKED_THREAD, name)
    if any(job not in ended_at for job in leaked):
        clock.end()  # Otherwise a sweep would pile up threads, and the interpreter might never exit.


def _end_threads(session: BaseSession, clock: "Clock") -> None:
    """Let the threads that are backing off reach their next call, which ends them, and then end the rest."""

    def must_end() -> bool:
        # A daemon thread or an idle worker may be a module's, which later tests need.
        jobs = (job for job in background_jobs(session) if not clock.is_parked(job))
        return any(job.pool is not None or (job.thread and not job.thread.daemon) for job in jobs)

    if must_end():
        clock.settle(_THREAD_TIMEOUT_AFTER_MISS)
    if must_end():
        clock.end()


def check_threads_after_close(session: BaseSession) -> None:
    """Record the leaked threads of a run that is not a scenario. Call this once its owner is closed."""
    if session.is_scenario:
        return
    from harness.taps.inside.clock.stacks import is_in, top_frames

    for job in background_jobs(session):
        if job.thread is not None:
            with entered(OUTSIDE):
                job.thread.join(0.02)
        frame = top_frames().get(job.thread.ident or 0) if job.thread else None
        is_idle = frame is not None and frame.f_back is not None and is_in(frame.f_back, "queue", "get")
        if job in session.owner.working() and not is_idle:
            session.note_left(_LEAKED_THREAD, job.name)


def check_processes(session: BaseSession) -> None:
    """Record the run's leaked processes.

    Kill them after a miss, in a sweep, which would leave many, and if the harness has ended their command.
    """
    if session.owner.token is None or not session.owner.children:
        return
    with entered(OUTSIDE):
        candidates = [process for process in find_processes(session) if not _is_idle_pool_worker(process)]
        deadline = real.monotonic() + _PROCESS_TIMEOUT
        leaked = list(filter(is_running, candidates))
        while leaked and real.monotonic() < deadline and not session.cut_short:
            real.sleep(0.01)
            leaked = list(filter(is_running, leaked))
        has_ended_command = session.cut_short is not None and session.stopper.process is not None
        for process in leaked:
            if session.result is not None:
                session.note_left(_LEAKED_PROCESS, _command_line(process))
            if session.is_scenario or session.has_missed or has_ended_command:
                _kill(process)


def find_processes(session: BaseSession) -> "list[psutil.Process]":
    """Return every process that the run has started, including those whose parent has exited."""
    import psutil

    # A process of the run inherits the run's token in its environment.
    token = session.owner.token or ""
    found = []
    for pid in set(psutil.pids()) - session.owner.older_processes - {os.getpid()}:
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if token and token in process.environ().get(RUN_VARIABLE, ""):
                found.append(process)
    # A child may have dropped the token, as `env -i` does, and macOS hides the environment of its own
    # programs. So the known children count too.
    for child in list(session.owner.children):
        with suppress(psutil.Error):
            if child.returncode is None and (process := psutil.Process(child.pid)).ppid() == os.getpid():
                found += [process, *process.children(recursive=True)]
    return list(dict.fromkeys(found))


def parents_of_working_processes(session: BaseSession) -> dict[int, int]:
    """Return the parent's id for each running process of the run, apart from idle pool workers."""
    import psutil

    parents = {}
    for process in find_processes(session):
        with suppress(psutil.Error):
            if is_running(process) and not _is_idle_pool_worker(process):
                parents[process.pid] = process.ppid()
    return parents


def send_to_all(session: BaseSession, signal_number: int) -> None:
    """Send a signal to every process of the run."""
    import psutil

    for process in find_processes(session):
        with suppress(psutil.Error):
            process.send_signal(signal_number)


def is_running(process: "psutil.Process") -> bool:
    """Return whether a process has not exited."""
    import psutil

    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _command_line(process: "psutil.Process") -> str:
    import psutil

    with suppress(psutil.Error):
        return " ".join(word if " " in word else os.path.basename(word) for word in process.cmdline())
    return "?"


def _is_idle_pool_worker(process: "psutil.Process") -> bool:
    """Return whether this is a sleeping worker of one of this process's pools, which is not a leak."""
    import psutil

    with suppress(psutil.Error):
        command_line = " ".join(process.cmdline())
        if not any(package in command_line for package in POOL_PACKAGES):
            return False
        parent_pid = process.ppid()
        if parent_pid != os.getpid() and "multiprocessing.forkserver" in command_line:
            # With the "forkserver" start method, the default since Python 3.14, workers are grandchildren.
            parent = psutil.Process(parent_pid)
            if parent.cmdline() == process.cmdline():
                parent_pid = parent.ppid()
        return parent_pid == os.getpid() and process.status() != psutil.STATUS_RUNNING
    return False


def _kill(process: "psutil.Process") -> None:
    import psutil

    with suppress(psutil.Error):
        process.kill()


def _is_library_daemon(job: Job) -> bool:
    """Return whether this is a library's own daemon thread, such as an exporter or a progress monitor."""
    thread = job.thread
    if thread is None or job.pool is not None or not thread.daemon:
        return False
    source = thread_target(thread) or type(thread)
    module = sys.modules.get(getattr(source, "__module__", None) or "")
    path = getattr(module, "__file__", None) or ""
    return path.startswith((sysconfig.get_path("purelib"), sysconfig.get_path("platlib")))
