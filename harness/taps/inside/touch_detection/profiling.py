"""Watches a thread's I/O for as long as a monitored tool is running there.

A profile function makes Python code several times slower, so it is set only while some tool on the thread
must be told from a pure function. Coverage tools and debuggers use the trace function, which is separate. An
earlier profile function keeps getting its events, except that one written in C is paused. Before Python
3.12, that includes cProfile.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from ..compat import cpython
from ..patches import acquire
from ..scope import OUTSIDE, entered, inherited
from . import calls, wrappers
from .events import READ_IN_C
from .io_counters import IoCounters
from .origins import active_monitor, is_exempt_caller, origin_of_action

WRAPPER_CODE: set[CodeType] = set()
"""The code of the wrappers in `builtin_calls`, which judge their calls themselves."""

_SMALLEST_READ = 64
"""The C library reads a few bytes of /proc or /sys now and then, such as for the number of processors."""
_SMALLEST_OBSERVED_READ = 7
"""An observation leaves only the room that such a number takes, since a secret may be short too."""
_local = threading.local()


class ThreadProfiler:
    """Shows one thread's calls of C functions to `calls`, and accounts for the rest of its I/O."""

    def __init__(self) -> None:
        self.monitors: list[Any] = []
        self.counters = IoCounters()
        self.is_reading_exempt_file = False
        """Whether an exempt file is open. Iterating over its lines is not a call that can be seen."""
        self.is_muted = False
        """Whether a wrapper is judging a call, so that the calls that it makes are not the tool's."""
        self.explained_depth = 0
        """How many calls are in progress whose I/O is not a C library's own."""
        self.collection: tuple[FrameType | None, Any] | None = None
        """During a garbage collection: the frame that it interrupted, and a reader of its C calls."""
        self._native_calls: Any = None
        self._stop_following: Callable[[], None] = lambda: None
        self._unclaimed = 0, False
        """The I/O that was found while the harness was working inside a tool."""
        self._profiled_depth = 0
        """How many of those the profile function has seen begin."""
        self._earlier: Any = None
        self._function: Any = None
        self._release_wrappers = acquire(wrappers.install_while_monitoring)
        self._release_builtins: Callable[[], None] | None = None

    def adjust(self) -> None:
        """Set or remove the profile function, and wrap the built-in functions, as the monitors now need."""
        observations = [monitor.observation for monitor in self.monitors if monitor.observation is not None]
        if observations and self._release_builtins is None:
            self._release_builtins = observations[0].hold_wrappers()
            self._native_calls, self._stop_following = observations[0].follow_thread()
            self.counters.take()
            self._unclaimed = 0, False
        is_needed = any(monitor.needs_profiling for monitor in self.monitors)
        if is_needed and self._function is None:
            self._earlier = sys.getprofile()
            self._function = self._on_event_and_pass_on if callable(self._earlier) else self._on_event
            sys.setprofile(self._function)
        elif not is_needed and self._function is not None:
            if sys.getprofile() is self._function:
                sys.setprofile(self._earlier if callable(self._earlier) else None)
                if not callable(self._earlier) and hasattr(self._earlier, "enable"):
                    self._earlier.enable()  # This is cProfile, before Python 3.12.
            self._function = None
            for _ in range(self._profiled_depth):  # The ends of these calls will not be seen.
                self.end_explained_call()
            self._profiled_depth = 0

    def stop(self) -> None:
        """Undo everything, once no monitor is left."""
        self.adjust()
        if self._release_builtins is not None:
            self._stop_following()
            with entered(OUTSIDE):
                self._release_builtins()
        self._release_wrappers()
        self.counters.close()

    def end_explained_call(self) -> bool:
        """Attribute the latest I/O to the call that has just ended. Return whether there was any."""
        self.explained_depth = max(self.explained_depth - 1, 0)
        return any(self.counters.take())

    def settle(self, monitor: Any) -> None:
        """Report to a monitor any I/O since the last call that no known function explains."""
        if self._native_calls is not None and self.collection is None:
            self._settle_native_calls(monitor)
        bytes_read, has_written = self.counters.take()
        if self.explained_depth:
            return
        total = self._unclaimed[0] + bytes_read, self._unclaimed[1] or has_written
        self._unclaimed = total if monitor is None and inherited() is OUTSIDE else (0, False)
        if monitor is None or (total[0] < _SMALLEST_OBSERVED_READ and not total[1]) or _is_debugging():
            return
        if monitor.observation is not None and origin_of_action(monitor.callers) != "import":
            is_output = monitor.observation.processes and _is_on_native_loop()  # uvloop reads that from C.
            if total[1] or not is_output:
                monitor.observation.on_unexplained_io(total[0], has_written=total[1])
        if has_written and monitor.blocks and _is_on_native_loop():
            return
        has_read = bytes_read >= _SMALLEST_READ and not (monitor.blocks or self.is_reading_exempt_file)
        if has_written and not is_exempt_caller("write", monitor.callers):
            monitor.touch_was_made("wrote a file from a C library")
        elif has_read and not is_exempt_caller("read", monitor.callers):
            monitor.touch_was_made(READ_IN_C)

    def _settle_native_calls(self, monitor: Any) -> None:
        if monitor is None and inherited() is OUTSIDE:
            return
        if native_calls := self._native_calls.of_this_thread():
            # Nothing shows where one of uvloop's tasks stops and the next goes on.
            for suspect in filter(None, [monitor, *(self.monitors if _is_on_native_loop() else ())]):
                suspect.on_native_calls(native_calls)

    def _on_event_and_pass_on(self, frame: FrameType, event: str, function: Any) -> None:
        self._earlier(frame, event, function)
        self._on_event(frame, event, function)

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "call" or event == "return" or getattr(function, "__name__", None) not in calls.NAMES:
            return
        if self.is_muted or frame.f_code in WRAPPER_CODE:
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
            if key in calls.EXPLAINED and self._function is not None:
                self.explained_depth += 1
                self._profiled_depth += 1
        elif key in calls.EXPLAINED:
            if self._profiled_depth:
                self._profiled_depth -= 1
                self.end_explained_call()
            else:
                self.counters.take()
            if key in (("_io", "close"), ("_io", "__exit__")):
                self.is_reading_exempt_file = False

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


def start(monitor: Any) -> ThreadProfiler:
    """Watch this thread until a matching `stop`. Tools that overlap on a thread share its profiler."""
    profiler = current_profiler()
    if profiler is None:
        profiler = _local.profiler = ThreadProfiler()
    profiler.monitors.append(monitor)
    try:
        profiler.adjust()
    except BaseException:
        stop(profiler, monitor)
        raise
    return profiler


def stop(profiler: ThreadProfiler, monitor: Any) -> None:
    """Undo one `start`."""
    profiler.monitors.remove(monitor)
    # The garbage collector may close a forgotten coroutine on another thread.
    if profiler is not current_profiler():
        return
    if profiler.monitors:
        profiler.adjust()
    else:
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
