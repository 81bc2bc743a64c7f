"""Notices when a discovered tool reaches outside its process, and blocks that in a replay.

`touch_detection` finds the attempts, and a `Monitor` acts on those of one call. This module also keeps the
agent from writing files and starting processes while it may be running a tool that nothing intercepts.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import TYPE_CHECKING, Any

from . import audit, file_events, native_sockets
from .compat import cpython
from .guard import Refused, describe_caller
from .patches import Patches
from .scope import OUTSIDE, Owner, Scope, entered, inherited, scope_in
from .touch_detection import origins, profiling
from .touch_detection.events import STARTED_PROCESS, TRANSLATORS, Action

if TYPE_CHECKING:
    from .touch_detection.observation import Observation


def install(patches: Patches) -> None:
    """Install the hooks that report to `Scope.monitor`, and that guard `Owner.unresolved_request`."""
    audit.listen(TRANSLATORS, _on_audit_event)
    audit.listen(["socket.connect", "socket.sendto", "socket.sendmsg"], _on_socket_event)
    audit.listen(["import", "sqlite3.connect/handle"], _on_library_io)
    audit.listen(["pdb.Pdb", "builtins.breakpoint"], _on_debugger)
    patches.when_imported("asyncio.events", functools.partial(_follow_callbacks, patches))


def before_process(scope: Scope) -> None:
    """Report that code in this scope is about to start a process. Raises if it must not."""
    _judge(scope, STARTED_PROCESS)


class Monitor:
    """Watches one call of a tool. The body runs inside `with monitor:`, once for each step of a generator.

    The block enters `Scope(owner, parent, monitor=self)`, which the body's threads, pool tasks and asyncio
    tasks inherit. With `blocks`, an attempt to reach outside fails the run and raises `guard.Refused`.
    Otherwise it is allowed, and `on_touch` is called with the first one. An `observation` is told of them
    all. An `unguarded` tool's connections are not even checked.
    """

    def __init__(
        self,
        owner: Owner,
        parent: int | None,
        tool: str,
        *,
        blocks: bool,
        on_touch: Callable[[str], None] | None = None,
        on_clock_or_random: Callable[[], None] | None = None,
        observation: Observation | None = None,
        unguarded: bool = False,
    ) -> None:
        self.observation = observation
        self.owner = owner
        self.blocks = blocks
        self.has_touched = False
        self.wants_clock_or_random = not blocks and on_clock_or_random is not None
        self.callers: frozenset[FrameType] = frozenset()
        """The frames that were on the stack when the body began."""
        self._tool = tool
        self._is_unguarded = unguarded
        self._on_touch = on_touch
        self._on_clock_or_random = on_clock_or_random
        self._entered = entered(Scope(owner, parent, unguarded, self))
        self._profiler: profiling.ThreadProfiler

    @property
    def needs_profiling(self) -> bool:
        """Whether a first touch may still have to be noticed or blocked."""
        return self.blocks or not (self._is_unguarded or self.has_touched)

    def touch(self, what: str, detail: str | None = None) -> None:
        """Report an attempt to reach outside, such as "wrote a file". Raises if this monitor blocks.

        `detail`, such as the file's path, appears in the failure message but is not stored.
        """
        if message := self._note(what, detail, "That was blocked."):
            raise Refused(message)

    def touch_was_made(self, what: str) -> None:
        """Report a touch that was seen too late to prevent. If this monitor blocks, the run fails."""
        self._note(what, None, "That could not be blocked, so it has really happened.")

    def on_native_calls(self, calls: Sequence[Any] | None = None) -> None:
        """Report these calls of C libraries, or else those of their own threads, if the tool is observed."""
        if self.observation is not None and self.observation.on_native_calls(calls):
            self.touch_was_made("reached outside from a C library")

    def use_clock_or_random(self) -> None:
        """Report that the tool's own code has read the clock or a random number."""
        self.wants_clock_or_random = False
        if self._on_clock_or_random is not None:
            with entered(OUTSIDE):
                self._on_clock_or_random()

    @contextmanager
    def watching_thread(self) -> Iterator[None]:
        """Watch a thread other than the caller's while it works for the tool."""
        with self.observation.working_thread() if self.observation else nullcontext():
            profiler = profiling.start(self)
            try:
                yield
            finally:
                if profiler is profiling.current_profiler():
                    profiler.settle(self)
                profiling.stop(profiler, self)

    def __enter__(self) -> None:
        if (outer := profiling.current_profiler()) is not None:
            outer.settle(origins.active_monitor())
        self.callers = frozenset(_stack(sys._getframe().f_back))
        self._profiler = profiling.start(self)
        self._entered.__enter__()

    def __exit__(self, *_: object) -> None:
        try:
            if self._profiler is profiling.current_profiler():
                self._profiler.settle(self)
        finally:
            self.callers = frozenset()
            profiling.stop(self._profiler, self)
            # The garbage collector closes a forgotten coroutine in another context, with no scope to leave.
            with suppress(ValueError):
                self._entered.__exit__()
        if not self.blocks:
            self.on_native_calls()
            for peer in native_sockets.claim_for_tool(self.owner):
                if self.observation is not None:
                    self.observation.on_native_peer(peer)
                self.touch_was_made(f"connected to {peer}")

    def _note(self, what: str, detail: str | None, outcome: str) -> str | None:
        """Pass a touch on. If this monitor blocks, fail the run and return the message."""
        is_first, self.has_touched = not self.has_touched, True
        with entered(OUTSIDE):
            if not self.blocks:
                if is_first and self._on_touch is not None:
                    self._on_touch(what)
                if is_first and (profiler := profiling.current_profiler()) is not None:
                    profiler.adjust()
                return None
            action = f"{what} ({detail})" if detail else what
            message = (
                f"The tool {self._tool} reached outside its process in a replay: it {action}. {outcome} "
                "The tool runs in replays because the cassette does not show it doing so. Record again, or "
                f"declare its function in `effects`, as in effects=[{self._tool.rpartition(':')[2]}]."
            )
            if is_first:
                self.owner.refuse(message)
        return message


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    scope = inherited()
    if scope is None or scope.owner is None:
        return
    action = TRANSLATORS[event](*arguments)
    if event in ("open", "sqlite3.connect") and (profiler := profiling.current_profiler()) is not None:
        profiler.settle(origins.active_monitor())
        if action is not None:  # If it is not exempt, the tool has touched anyway.
            profiler.is_reading_exempt_file = True
    if action is None:
        return
    if (observation := origins.observation_of(scope)) is not None:
        observation.on_action(event, arguments, action, scope.monitor.callers)
    _judge(scope, action)


def _on_socket_event(_event: str, arguments: tuple[Any, ...]) -> None:
    scope = inherited()
    if scope is not None and (observation := origins.observation_of(scope)) is not None:
        observation.on_socket(*arguments)


def _on_library_io(event: str, _arguments: object) -> None:
    """Keep the I/O of an import, and SQLite's first read of a file, apart from that of other C code."""
    if (profiler := profiling.current_profiler()) is None:
        return
    if event == "import":
        profiler.settle(origins.active_monitor())
    else:
        profiler.counters.take()


def _on_debugger(_event: str, _arguments: object) -> None:
    if (profiler := profiling.current_profiler()) is not None:
        profiler.counters.close()  # What the debugger prints would look like the tool's own output.


def _judge(scope: Scope, action: Action) -> None:
    monitor = scope.monitor
    if monitor is not None:
        if monitor.blocks or not monitor.has_touched:
            origins.report(monitor, action.what, action.access, action.paths[0][0] if action.paths else None)
    elif scope.owner is not None and not scope.unguarded and action.access != "read":
        _guard_unresolved_request(scope.owner, action)


def _guard_unresolved_request(owner: Owner, action: Action) -> None:
    """Refuse an action that may be the agent's own code running a tool that nothing intercepts."""
    if owner.closed or origins.is_exempt_caller(action.access):
        return
    with entered(OUTSIDE):
        tool = owner.unresolved_request()
        if tool is None:
            return
        paths = [path for path in action.paths if not _is_harmless(owner, action, *path)]
        if action.paths and not paths:
            return
        detail = f" ({origins.path_text(paths[0][0]) or 'by its descriptor'})" if paths else ""
        message = (
            f"The model asked for the tool {tool}, which nothing intercepts, and then the agent "
            f"{action.what}{detail}. That may be the tool really running, so it was blocked. "
            f"{describe_caller()} did it. Put that code in a function with the tool's name, or pass its "
            "function in `effects`, and record again. If it is harmless, use the run's scratch folder, or "
            f'list the tool under `live`: live=["{tool}"].'
        )
        owner.refuse(message)
    raise Refused(message)


def _is_harmless(owner: Owner, action: Action, path: Any, dir_fd: int | None) -> bool:
    """Return whether a write changes nothing, or changes only the scratch folder or watched state."""
    if origins.is_exempt_path(path, action.access):
        return True
    try:
        path = file_events.resolved(path, dir_fd, follow=action.what == "wrote a file")
    except (OSError, TypeError, ValueError):
        return False
    if action.what == "created a folder" and os.path.isdir(path):
        return True
    scratch = os.environ.get("HARNESS_SCRATCH")
    allowed = [os.path.realpath(scratch)] if scratch else []
    if owner.watch:
        allowed += [*owner.watch["folders"], *owner.watch["databases"]]
    return any((path + os.sep).startswith(place.rstrip(os.sep) + os.sep) for place in allowed)


def _follow_callbacks(patches: Patches, events: Any) -> None:
    """Watch each step of a tool's tasks, which may run on another thread or after the tool has returned."""

    def monitor_of(handle: Any) -> Any:
        scope = scope_in(cpython.context_of(handle))
        return scope.monitor if scope is not None else None

    def run(real_run: Callable[[Any], None], handle: Any) -> None:
        monitor = monitor_of(handle)
        started = profiling.start(monitor) if monitor is not None else None
        try:
            real_run(handle)
        finally:
            # Other tasks share the thread's counters, so each step is accounted for separately.
            if (profiler := profiling.current_profiler()) is not None:
                profiler.settle(monitor_of(handle))
            if started is not None:
                profiling.stop(started, monitor)

    cpython.wrap_callbacks(patches, events, run)
