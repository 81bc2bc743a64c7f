"""Finds the test's own threads and processes from before a run, whose work the agent may be waiting for.

They keep real time, so a skip would bring the agent's timeout forward and leave their work behind.
"""

import os
import threading
from collections.abc import Collection
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import TYPE_CHECKING

from harness.runner.drivers.leak_detection import POOL_PACKAGES, is_running
from harness.taps.inside.clock.stacks import is_test_tool, module_of, stack_from, top_frames
from harness.taps.inside.clock.thread_state import state_of
from harness.taps.inside.compat import cpython
from harness.taps.inside.user_imports import is_users_file
from harness.taps.owner import LocalOwner

if TYPE_CHECKING:
    import psutil


class OlderWork(IntEnum):
    """How likely it is that something from before the run will produce a result."""

    NONE = 0
    POSSIBLE = 1
    """It may go on for ever, as a thread in a `while` loop or a process that waits for input does."""
    UNDER_WAY = 2
    """It is computing or sleeping, and shows no sign of going on for ever."""


def find_older_work(owner: LocalOwner) -> OlderWork:
    """Return the strongest sign of work among the threads and processes that the run did not start."""
    jobs = {job.thread for job in owner.working()}
    threads = [thread for thread in threading.enumerate() if thread not in jobs]
    signs = [*map(_work_of_thread, threads), *map(_work_of_processes, _older_process_trees(owner))]
    return max(signs, default=OlderWork.NONE)


def _work_of_thread(thread: threading.Thread) -> OlderWork:
    if thread is threading.main_thread() or thread.name.startswith("harness-"):
        return OlderWork.NONE
    if isinstance(thread, threading.Timer):
        module = getattr(thread.function, "__module__", None) or ""
        return OlderWork.NONE if is_test_tool(module) or thread.finished.is_set() else OlderWork.POSSIBLE
    top = top_frames().get(thread.ident or 0)
    if top is None or state_of(top).needs_waking:
        return OlderWork.NONE
    frames = [
        frame
        for frame in stack_from(top)
        if module_of(frame) != "threading" and not is_test_tool(module_of(frame))
    ]
    if not frames or not is_users_file(frames[0].f_code.co_filename):
        return OlderWork.NONE  # A library's thread is a server, an exporter or the like.
    if any(cpython.is_in_while_loop(frame.f_code, frame.f_lineno) for frame in frames):
        return OlderWork.POSSIBLE
    return OlderWork.UNDER_WAY


def _older_process_trees(owner: LocalOwner) -> "list[list[psutil.Process]]":
    """Return each child of this process that predates the run, together with its descendants."""
    if not _may_have_children():
        return []
    import psutil

    trees = []
    for child in psutil.Process().children():
        # `older_processes` is empty until the run starts its first process.
        if not owner.older_processes or child.pid in owner.older_processes:
            with suppress(psutil.Error):
                trees.append([child, *child.children(recursive=True)])
    return trees


def _may_have_children() -> bool:
    """Answer without psutil, which is slow to import. No exit status is collected."""
    try:
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _work_of_processes(tree: "Collection[psutil.Process]") -> OlderWork:
    import psutil

    work = OlderWork.NONE
    for process in filter(is_running, tree):
        with suppress(psutil.Error):
            method = "net_connections" if psutil.version_info >= (6,) else "connections"
            is_server = any(link.status == psutil.CONN_LISTEN for link in getattr(process, method)("tcp"))
            if is_server or any(package in " ".join(process.cmdline()) for package in POOL_PACKAGES):
                return OlderWork.NONE
            is_busy = process.status() != psutil.STATUS_SLEEPING or _is_in_timed_sleep(process.pid)
            work = max(work, OlderWork.UNDER_WAY if is_busy else OlderWork.POSSIBLE)
    return work


def _is_in_timed_sleep(pid: int) -> bool:
    with suppress(OSError):
        return "nanosleep" in Path(f"/proc/{pid}/wchan").read_text()
    return False
