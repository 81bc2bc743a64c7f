"""What the operating system may be doing for the agent: running its children, or counting to its alarm."""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
from typing import Any

from ..scope import Owner
from . import real
from .stacks import is_test_tool


class Children:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._older = _multiprocessing_children()

    def any_running(self) -> bool:
        started = [child._popen for child in _multiprocessing_children() - self._older]
        return any(child is not None and _is_running(child) for child in [*self._owner.children, *started])


def _multiprocessing_children() -> set[Any]:
    return set(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))


def _is_running(child: Any) -> bool:
    if getattr(child, "returncode", None) is not None:
        return False
    if not hasattr(os, "waitid") or getattr(child, "pid", None) is None:
        return True
    try:
        # Not `poll()`: it would take the exit status from under asyncio's watcher.
        return os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return getattr(child, "method", None) == "forkserver"


class Alarm:
    """An agent whose time limit is `signal.alarm` does not wait for ever, so that is a deadline too."""

    def __init__(self) -> None:
        self._usable = hasattr(signal, "getitimer") and threading.current_thread() is threading.main_thread()
        left = signal.getitimer(signal.ITIMER_REAL)[0] if self._usable else 0
        self._older = (signal.getsignal(signal.SIGALRM), real.monotonic() + left) if left else (None, 0.0)

    def left(self) -> float:
        left = signal.getitimer(signal.ITIMER_REAL)[0] if self._usable else 0
        if not left:
            return math.inf
        handler = signal.getsignal(signal.SIGALRM)
        if not callable(handler) or is_test_tool(getattr(handler, "__module__", None) or ""):
            return math.inf
        is_older = handler is self._older[0] and abs(real.monotonic() + left - self._older[1]) < 1
        return math.inf if is_older else left

    def skip(self, seconds: float) -> None:
        if self.left() < math.inf:
            left, interval = signal.getitimer(signal.ITIMER_REAL)
            if left:
                signal.setitimer(signal.ITIMER_REAL, max(left - seconds, 1e-6), interval)
