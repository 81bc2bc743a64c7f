"""Judges whether foreign threads are working for the agent.

A foreign thread is one that the run did not start, such as a module's background worker. If it is runnable,
it may always be working for the agent. If it is asleep, the evidence is its *baseline*: where it was waiting
when the run began, before the agent could have given it anything to do.

- A thread that is away from its baseline counts as working, for a limited time.
- A poller, which sleeps and checks for work in a loop, gets to check once before time is skipped.
- A thread that only another thread or a client can wake is not working.
- In a clean replay, no skip passes the end of the sleep of a thread that must end, such as a test's `Timer`.
"""

from __future__ import annotations

import select
import threading
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from ..compat import cpython
from ..scope import Owner, Scope
from . import kernel, real
from .event_loops import timers_of
from .stacks import is_test_tool, top_frames
from .thread_state import ThreadState, state_of
from .waits import any_readable

WORK_TIMEOUT = 5.0
"""Real seconds for which a thread away from its baseline counts as working, with no other evidence."""
SLOW_POLL_INTERVAL = 1.0
"""A thread that polls at least this often gets a turn before the agent times out, if no call is held."""
FAST_POLL_INTERVAL = 0.1
"""A thread that polls at least this often gets a turn before other skips too."""
POLL_BUDGET = 0.25
"""Once a poller's turns have taken this many seconds, it gets a turn only before a timeout or a hang."""

_NEW_THREAD_GRACE = 0.25
"""Real seconds that a new thread gets to reach its baseline."""
_NEW_THREAD_GRACE_IF_CLEAN = 0.005
"""Most clean replays skip nothing, so they must not wait long for a thread that is busy."""

_baselines: dict[int, frozenset[Hashable] | None] = {}
"""The baselines that the previous run found, for threads that are busy when the next run begins."""


class ProposedSkip(NamedTuple):
    """A skip that the clock will make if the run turns out to be idle."""

    target: float
    epoch: int
    """A counter that changes whenever the agent has run."""
    gives_up: bool
    """Whether the skip ends in a timeout or a hang, rather than at the end of a sleep."""
    holding: bool
    """Whether the run is holding a call that will never be answered."""


class _Turn(NamedTuple):
    """A poller's chance to wake up and check for work."""

    epoch: int
    progress: object
    """A value that changes when the poller has woken, or None if there is no such value."""
    deadline: float
    """The real time by which it will certainly have woken."""


class _History:
    """What has been seen of one foreign thread during this run."""

    def __init__(self, baseline: frozenset[Hashable] | None = None, *, is_worker: bool = False) -> None:
        self.baseline = baseline
        self.is_worker = is_worker
        self.away_since: dict[Hashable, float] = {}
        self.seconds_polled = 0.0
        self.turn: _Turn | None = None


def states_of_all_but(idents: Collection[int | None]) -> dict[int, ThreadState]:
    """Return the state of every thread except these, by ident."""
    return {ident: state_of(top) for ident, top in top_frames().items() if ident not in idents}


def find_undisturbed(excluded: Collection[int | None]) -> dict[int, ThreadState]:
    """Return the pollers and servers whose stacks alone show that nobody has woken them.

    They wake by themselves so often that, on a busy machine, the kernel might never find them all asleep.
    """
    states = states_of_all_but(excluded)
    without_clients = {ident for ident, state in states.items() if _is_server_without_client(state)}
    if without_clients:  # Look again, since a server may have had no client because it had just accepted one.
        states = states_of_all_but(excluded)
    return {
        ident: state
        for ident, state in states.items()
        if state.sleep_frame or (state.server_selector and ident in without_clients)
    }


def _is_server_without_client(state: ThreadState) -> bool:
    if not state.server_selector or not hasattr(select, "poll"):
        return False
    return not any_readable(cpython.registered_descriptors(state.server_selector))


def _native_id(thread: threading.Thread | None) -> int | None:
    return getattr(thread, "native_id", None)


def _must_end(thread: threading.Thread | None) -> bool:
    """Return whether a thread has a task to finish, as opposed to a loop that runs for ever."""
    if isinstance(thread, threading.Timer):
        return not is_test_tool(getattr(thread.function, "__module__", None) or "")
    return thread is not None and not thread.daemon


class ForeignThreads:
    """Tracks the foreign threads during one run. Create it before the agent starts."""

    def __init__(self, owner: Owner, ignored: Collection[threading.Thread], *, is_clean: bool) -> None:
        self._owner = owner
        self._is_clean = is_clean
        self._histories: dict[int, _History] = {}
        """Keyed by native id, or by ident for a thread that has no native id."""
        self._find_baselines(ignored)
        self._began = real.monotonic()

    def _find_baselines(self, ignored: Collection[threading.Thread]) -> None:
        global _baselines
        threads = cpython.threads_by_ident()
        pending = {
            ident: _native_id(threads.get(ident))
            for ident in top_frames()
            if ident != threading.get_ident() and threads.get(ident) not in ignored
        }
        keys = [native_id or ident for ident, native_id in pending.items()]
        baselines = {key: _baselines.get(key) for key in keys}
        deadline = real.monotonic()
        if baselines.keys() - _baselines.keys():
            deadline += _NEW_THREAD_GRACE_IF_CLEAN if self._is_clean else _NEW_THREAD_GRACE
        active: set[int] | None = None  # The kernel is asked only if a stack leaves doubt.
        while pending:
            frames = top_frames()
            for ident, native_id in list(pending.items()):
                if ident not in frames:
                    del pending[ident]
                    continue
                state = state_of(frames[ident])
                is_idle = active is not None and native_id not in active
                is_asleep = is_idle and not state.moved and not kernel.has_run(native_id)
                if is_asleep or state.sleep_frame or state.at_queue or state.server_selector:
                    baselines[native_id or ident] = state.places
                    self._histories[native_id or ident] = _History(state.places, is_worker=state.at_queue)
                    del pending[ident]
            if not pending or (active is not None and real.monotonic() > deadline):
                break
            if active is not None:
                real.sleep(0.0005)
            active = kernel.Sample([_native_id(thread) for thread in ignored]).active
        for key, baseline in baselines.items():
            self._histories.setdefault(key, _History(baseline))
        _baselines = baselines

    def any_working(self, states: dict[int, ThreadState], skip: ProposedSkip) -> bool:
        """Return whether any of these sleeping threads may be working for the agent. Keys are idents."""
        threads = cpython.threads_by_ident()
        # Do not stop at the first result, so that all pollers take their turns at the same time.
        results = [
            self._is_working(threads.get(ident), ident, state, skip) for ident, state in states.items()
        ]
        return any(results)

    def _is_working(
        self, thread: threading.Thread | None, ident: int, state: ThreadState, skip: ProposedSkip
    ) -> bool:
        if state.moved or cpython.has_pending_process_work(thread):
            return True
        native_id = _native_id(thread)
        history = self._histories.setdefault(native_id or ident, _History())
        history.is_worker |= state.at_queue
        is_away = not state.needs_waking and (
            history.baseline is None or not state.places <= history.baseline
        )
        if not is_away:
            history.away_since.clear()
        if state.needs_waking:
            return False
        if state.loop is not None:
            return self._is_loop_working(history, native_id, state, is_away, skip)
        if self._is_clean and _must_end(thread) and self._may_wake_before(skip.target, state):
            return True
        if not is_away:
            return self._needs_turn(history, native_id, state, skip)
        if state.sleep_seconds is not None and self._began + state.sleep_seconds > skip.target:
            return False
        if history.is_worker:
            return True
        if (state.sleep_seconds or 0) <= WORK_TIMEOUT and _is_within_work_timeout(history, native_id, state):
            return True
        return self._needs_turn(history, native_id, state, skip)

    def _may_wake_before(self, target: float, state: ThreadState) -> bool:
        if state.sleep_seconds is None:
            return state.may_be_sleeping
        return state.sleep_seconds <= WORK_TIMEOUT or self._began + state.sleep_seconds <= target

    def _is_loop_working(
        self, history: _History, native_id: int | None, state: ThreadState, is_away: bool, skip: ProposedSkip
    ) -> bool:
        now = real.monotonic()
        due = [timer for timer in timers_of(state.loop) if timer.when() < skip.target]
        soon = [timer for timer in due if timer.when() - now <= WORK_TIMEOUT]
        if cpython.has_ready_callbacks(state.loop) or any(
            map(self._was_set_by_agent, due if is_away else soon)
        ):
            return True
        # Every loop has one descriptor of its own, on which other threads wake it.
        has_sockets = len(cpython.registered_descriptors(cpython.selector_of(state.loop))) > 1
        if is_away and (soon or has_sockets) and _is_within_work_timeout(history, native_id, state):
            return True
        until_next_timer = min((timer.when() - now for timer in soon), default=None)
        return self._needs_turn(history, native_id, state._replace(sleep_seconds=until_next_timer), skip)

    def _was_set_by_agent(self, timer: Any) -> bool:
        values = cpython.timer_context_values(timer)
        return any(type(value) is Scope and value.owner is self._owner for value in values)

    def _needs_turn(
        self, history: _History, native_id: int | None, state: ThreadState, skip: ProposedSkip
    ) -> bool:
        """Return whether this is a poller that has not checked for work since the agent last ran."""
        now = real.monotonic()
        progress = state.sleep_frame or kernel.cpu_time(native_id)
        max_interval = SLOW_POLL_INTERVAL if skip.gives_up and not skip.holding else FAST_POLL_INTERVAL
        if state.sleep_seconds is None:
            idle_seconds = max(kernel.seconds_idle(native_id) or 0, now - self._began)
            return state.may_be_sleeping and idle_seconds < max_interval
        if history.turn is None or history.turn.epoch != skip.epoch:
            is_over_budget = history.seconds_polled >= POLL_BUDGET and not skip.gives_up
            if state.sleep_seconds > max_interval or is_over_budget:
                return False
            history.turn = _Turn(skip.epoch, progress, now + 2 * state.sleep_seconds)
            history.seconds_polled += max(state.sleep_seconds, 0.005)
        if progress is None:
            return now < history.turn.deadline
        return progress == history.turn.progress


def _is_within_work_timeout(history: _History, native_id: int | None, state: ThreadState) -> bool:
    """Return whether a thread that is away from its baseline still counts as working."""
    if state.places not in history.away_since:
        history.away_since[state.places] = real.monotonic()
        history.seconds_polled = 0.0
    # A thread with a baseline may be handling many short jobs, so measure from its last CPU use. A thread
    # without one may be a poller, which always uses some CPU, so measure from when it was first seen here.
    elapsed = None if history.baseline is None else kernel.seconds_idle(native_id)
    if elapsed is None:
        elapsed = real.monotonic() - history.away_since[state.places]
    return elapsed < WORK_TIMEOUT
