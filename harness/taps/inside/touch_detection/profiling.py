"""Sets a profile function on a thread for as long as a monitored tool is running there.

Coverage tools and debuggers use the trace function, which is separate. An earlier profile function keeps
getting its events, except that one written in C is paused.
"""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any

from ..compat import cpython
from ..patches import acquire
from . import calls, wrappers
from .io_counters import IoCounters
from .origins import active_monitor, is_exempt_caller

_SMALLEST_READ = 64
"""The C library reads a few bytes of /proc or /sys now and then, such as for the number of processors."""
_SMALLEST_OBSERVED_READ = 7
"""An observation leaves only the room that such a number takes, since a secret may be short too."""
_local = threading.local()


class ThreadProfiler:
    """Shows one thread's calls of C functions to `calls`, and accounts for the rest of its I/O."""

    def __init__(self) -> None:
        self.users = 0
        self.counters = IoCounters()
        self.is_reading_exempt_file = False
        """Whether an exempt file is open. Iterating over its lines is not a call that can be seen."""
        self.has_open_file = False
        """Whether the tool has opened a file object since it last closed one. That may be flushed unseen."""
        self._explained_depth = 0
        self._earlier: Any = sys.getprofile()
        self._release_wrappers = acquire(wrappers.install_while_monitoring)
        self._function = self._on_event_and_pass_on if callable(self._earlier) else self._on_event
        sys.setprofile(self._function)

    def stop(self) -> None:
        """Put the earlier profile function back."""
        if sys.getprofile() is self._function:
            sys.setprofile(self._earlier if callable(self._earlier) else None)
            if not callable(self._earlier) and hasattr(self._earlier, "enable"):
                self._earlier.enable()  # This is cProfile, before Python 3.12.
        self._release_wrappers()
        self.counters.close()

    def settle(self, monitor: Any) -> None:
        """Report to a monitor any I/O since the last call that no known function explains."""
        bytes_read, has_written = self.counters.take()
        is_idle = bytes_read < _SMALLEST_OBSERVED_READ and not has_written
        if monitor is None or is_idle or self._explained_depth or _is_debugging():
            return
        is_observed = monitor.observation is not None and not self.has_open_file
        if is_observed and not is_exempt_caller("write" if has_written else "read", monitor.callers):
            monitor.observation.on_unexplained_io(has_written=has_written)
        if has_written and monitor.blocks and _is_on_native_loop():
            return
        has_read = bytes_read >= _SMALLEST_READ and not (monitor.blocks or self.is_reading_exempt_file)
        if has_written and not is_exempt_caller("write", monitor.callers):
            monitor.touch_was_made("wrote a file from a C library")
        elif has_read and not is_exempt_caller("read", monitor.callers):
            monitor.touch_was_made("read a file from a C library")

    def _on_event_and_pass_on(self, frame: FrameType, event: str, function: Any) -> None:
        self._earlier(frame, event, function)
        self._on_event(frame, event, function)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" or event == "return" or getattr(function, "__name__", None) not in calls.NAMES:
            return
        try:
            self._on_known_name(frame, event, function)
        except BaseException:
            self._restart_after_error(frame)
            raise

    def _on_known_name(self, frame: FrameType, event: str, function: Any) -> None:
        holder = getattr(function, "__self__", None)
        key = calls.kind_of(holder), function.__name__
        if event == "c_call":
            monitor = active_monitor()
            if key in calls.EXPLAINED:
                self.settle(monitor)
            if monitor is not None and key in calls.JUDGES:
                calls.JUDGES[key](monitor, frame, holder)
            if key in calls.EXPLAINED:
                self._explained_depth += 1
        elif key in calls.EXPLAINED:
            self._explained_depth = max(self._explained_depth - 1, 0)
            self.counters.take()
            if key in (("_io", "close"), ("_io", "__exit__")):
                self.is_reading_exempt_file = self.has_open_file = False

    def _restart_after_error(self, frame: FrameType) -> None:
        """Python removes a profile function that raises, and the tool may catch the error and try again.

        The error's first trace event comes before any more of the tool's code, so it restores the function.
        """
        earlier_global, earlier_local = sys.gettrace(), frame.f_trace

        def restart(*_: object) -> None:
            sys.settrace(earlier_global)
            frame.f_trace = earlier_local
            sys.setprofile(self._function)

        frame.f_trace = restart
        sys.settrace(restart)


def current_profiler() -> ThreadProfiler | None:
    """Return this thread's profiler, if a monitored tool is running on it."""
    return getattr(_local, "profiler", None)


def start() -> ThreadProfiler:
    """Profile this thread until a matching `stop`. Tools that overlap on a thread share its profiler."""
    profiler = current_profiler()
    if profiler is None:
        profiler = _local.profiler = ThreadProfiler()
    profiler.users += 1
    return profiler


def stop(profiler: ThreadProfiler) -> None:
    """Undo one `start`."""
    profiler.users -= 1
    # The garbage collector may close a forgotten coroutine on another thread.
    if profiler.users == 0 and profiler is current_profiler():
        _local.profiler = None
        with suppress(OSError):
            profiler.stop()


def _is_on_native_loop() -> bool:
    """uvloop writes to every task's sockets from C, which must not fail a replay."""
    loop = cpython.running_loop()
    return loop is not None and not isinstance(loop, sys.modules["asyncio"].BaseEventLoop)


def _is_debugging() -> bool:
    """A debugger prints from inside the trace function, where no call can be seen."""
    tracer = sys.gettrace()
    return tracer is not None and not type(getattr(tracer, "__self__", tracer)).__module__.startswith(
        "coverage"
    )
