"""The `Clock` of one run, which decides when to skip ahead and when the agent is hung."""

from __future__ import annotations

import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

from ..compat import cpython
from ..scope import OUTSIDE, Job, Owner, RunEnded, borrower, current_job, entered, inherited
from . import kernel, real
from .event_loops import EventLoops
from .flag_polls import FlagPolls
from .foreign_threads import ProposedSkip
from .idle_detection import IdleDetector, Snapshot, clock_threads
from .stacks import is_test_tool
from .waits import FOR_EVER, SocketWait, Wait

# The pauses between checks, in real seconds. They only set the pace, and no decision depends on them.
_SHORTEST_PAUSE = 0.00005
_LONGEST_PAUSE = 0.05
_PAUSE_WITHOUT_WAITS = 1.0

# Each poll of another process takes time from the reply that it is preparing.
_FIRST_BUSY_RUN_PAUSE = 0.003
_LONGEST_BUSY_RUN_PAUSE = 0.012

_FIRST_CLEAN_PAUSE = 0.005

_MANY_WAITS = 16
"""Checking more waits than this takes so long that it disturbs the ordering of overlapping calls."""

# The first skip of a clean replay takes some milliseconds to prepare, so a few short waits are left alone.
_SHORT_WAIT = 0.02
_SHORT_WAITS_LEFT_ALONE = 3

_GREEN_THREAD_MODULES = ("gevent.monkey", "eventlet.patcher")
"""With these, one wait on a real lock would block all of the agent's green threads."""

_HORIZON = 2 * 3600.0
"""The seconds of skipped time after which more skipping is unlikely to change anything."""

_guest = threading.local()
"""Holds a foreign thread's adopted loop, and the clock that adopted it."""

preparations: list[Callable[[Clock], None]] = []
"""What the hooks leave undone until a clock is about to differ from real time."""


class PollResult(NamedTuple):
    """The run's answer when the clock asks what it is doing."""

    quiet: bool
    """Whether the run has no unread request, unsent reply, real call or pending stop."""
    next: float | None
    """Seconds until the earliest delayed delivery is due."""
    holding: bool
    """Whether some call is being kept waiting for a reply that will never come."""


class RunControl(Protocol):
    """What the clock needs from its run.

    The methods are called on the clock's own thread, one at a time, and never after the clock has ended.
    """

    def poll(self) -> PollResult:
        """Return what the run is doing."""

    def is_ordering_calls(self) -> bool:
        """Return whether the run is known to be waiting for an idle moment in which to end a call."""

    def skip(self, seconds: float) -> None:
        """Move the journal's time ahead and wake the deliveries that are due. The agent waits meanwhile."""

    def hang(self) -> None:
        """Report that the agent would wait for ever."""


class RemoteRunControl:
    """A `RunControl` for a child process, which reaches its run over the control channel."""

    def __init__(self, ask: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        self._ask = ask
        self._pause = _FIRST_BUSY_RUN_PAUSE

    def poll(self) -> PollResult:
        answer = self._ask({"op": "poll"})
        if answer["quiet"]:
            self._pause = _FIRST_BUSY_RUN_PAUSE
        else:
            real.sleep(self._pause)
            self._pause = min(self._pause * 2, _LONGEST_BUSY_RUN_PAUSE)
        return PollResult(answer["quiet"], answer["next"], answer["holding"])

    def is_ordering_calls(self) -> bool:
        return False

    def skip(self, seconds: float) -> None:
        self._ask({"op": "skip", "seconds": seconds})

    def hang(self) -> None:
        self._ask({"op": "hang"})


class Clock:
    """Real time plus all skipped time. Create it on the run's own thread, before the agent starts."""

    def __init__(
        self, owner: Owner, run: RunControl, may_hang: bool = True, *, is_clean: bool = False
    ) -> None:
        self.owner = owner
        self.is_clean = is_clean
        """Whether the run is a clean replay, in which no call is held."""
        self.refuses_replies = False
        """Whether a read from the run's proxy raises `RunEnded`, while other waits go on."""
        self.offset = 0.0
        """The seconds that have been skipped."""
        self.end_count = 0
        """How often loops have been told to unwind. They are told again if their clean-up gets stuck."""
        self.failure: Exception | None = None
        """The error that stopped the clock's thread. After that, waits take their real time."""
        self.loops = EventLoops()
        self._run = run
        self._may_hang = may_hang
        self._idle_detector = IdleDetector(owner, is_clean=is_clean)
        self._alarm = _Alarm()
        self._flag_polls = FlagPolls()
        self._waits: dict[int, Wait] = {}
        self._epoch = 0
        """Counts the waits that have ended, so it changes whenever the agent has run."""
        self._streak: _SkipStreak | None = None
        self._settling: _Settling | None = None
        self._skip_lock = threading.RLock()
        self._next_check = Wait("the next check")
        self._unstarted = [True]
        """A list, because `pop` lets exactly one thread start the clock without taking a lock."""
        self._stopped = False
        self._pid = os.getpid()
        self._run_thread = threading.get_ident()
        self._run_thread_released = False
        self._has_missed = False
        self._short_waits = 0
        self._is_dormant = is_clean
        """Whether nothing has been worth skipping yet, so that checks are few."""
        if not is_clean:
            self._prepare()

    @property
    def ended(self) -> bool:
        """Whether `end` has been called."""
        return self.end_count > 0

    def now(self) -> float:
        """Return the agent's monotonic time."""
        return real.monotonic() + self.offset

    def end(self) -> None:
        """Make every known wait, present or future, raise `RunEnded`. Any thread may call this."""
        self.end_count = self.end_count or 1
        self._interrupt_all()

    def note_miss(self) -> None:
        """Declare the agent hung if it waits for ever from now on, since it will get no more replies."""
        self._has_missed, self._is_dormant = True, False
        if self._waits:
            self.start()
            self._next_check.interrupt()

    def stop(self) -> None:
        """Stop skipping. The run's own thread returns to real time, and the others keep the offset."""
        self._stop_skipping()
        with entered(OUTSIDE):
            for loop in list(self.loops.guests):
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(self._dismiss_guest, loop)
        if threading.get_ident() == self._run_thread and not self._run_thread_released:
            with self._skip_lock:
                self._run_thread_released = True
                self.loops.return_to_real_time(self.offset)

    def settle(self, real_seconds: float) -> list[Job]:
        """Let the jobs that the agent left behind continue, and return those that do not finish."""
        until = real.monotonic() + real_seconds
        wait = Wait("the threads that were left behind")
        if not self._left_behind():
            return []
        self._settling = settling = _Settling(self.now())
        try:
            with self.waiting_in(wait, math.inf):
                pause = 0.0005
                while self._left_behind() and not settling.is_over and real.monotonic() < until:
                    wait.must_run = False
                    wait.block(pause)
                    pause = min(pause * 1.5, _LONGEST_PAUSE)
        finally:
            self._settling = None
        return self._left_behind()

    def is_parked(self, job: Job) -> bool:
        """Return whether a job is waiting with no deadline, as an idle worker does."""
        if job.thread is None:
            return False
        wait = self._waits.get(job.thread.ident or 0)
        if wait is None:
            return self._idle_detector.is_blocked(job.thread)
        return wait.deadline == math.inf and not wait.is_woken()

    def is_waiting(self, job: Job) -> bool:
        """Return whether a job is waiting, with or without a deadline."""
        return job.thread is not None and (job.thread.ident in self._waits or self.is_parked(job))

    def seconds_left(self, ident: int) -> float | None:
        """Return the seconds until a thread's wait is due, or None if the clock sees no wait of it."""
        wait = self._waits.get(ident)
        return None if wait is None else wait.deadline - self.now()

    def is_next_a_timeout(self) -> bool:
        """Return whether the earliest deadline is a timeout, rather than the end of a sleep."""
        first = min(self._waits.copy().values(), key=lambda wait: wait.deadline, default=None)
        return first is not None and first.is_timeout

    def wake(self, thread: threading.Thread) -> None:
        """Make a waiting thread run for a moment. Its wait then goes on."""
        if wait := self._waits.get(thread.ident or 0):
            wait.must_run = True
            wait.interrupt()

    def waits_again(self, thread: threading.Thread) -> bool:
        """Return whether a thread has run since `wake`, and is now waiting, even where no hook sees it."""
        if wait := self._waits.get(thread.ident or 0):
            return not wait.must_run
        return kernel.waits_for_input(thread.native_id) or kernel.stays_asleep(thread.native_id)

    def waiting(self) -> list[str]:
        """Return a description of each current wait. Call this before `end`, which ends them."""
        lines = []
        for wait in self._waits.copy().values():
            left = max(wait.deadline - self.now(), 0)
            limit = "with no time limit" if left == math.inf else f"for {left:.1f} s more"
            lines.append(f"{wait.thread.name} waits for {wait.what}, {limit}")
        return sorted(lines)

    @contextmanager
    def holding_task(self) -> Iterator[None]:
        """Let the clock skip this task's wait, even if its loop is on a thread that the run did not start."""
        loop = cpython.running_loop()
        self.adopt_loop(loop)
        held = self.loops.guests.get(loop)
        if held is None:
            yield
            return
        held.add(task := sys.modules["asyncio"].current_task())
        try:
            yield
        finally:
            held.discard(task)

    def adopt_loop(self, loop: Any) -> None:
        """Put the loop that this foreign thread is running on this clock, until the clock stops.

        Starlette's `TestClient` runs the app on such a loop, and with it the agent and its timeouts.
        """
        if current_job() or guest_clock() or cpython.selector_of(loop) is None:
            return
        with self._skip_lock:
            self.loops.guests[loop] = set()
            if self._stopped:
                del self.loops.guests[loop]
                return
            _guest.clock, _guest.loop = self, loop
            for timer in cpython.timer_heap(loop):
                cpython.shift_timer(timer, self.offset)

    def _dismiss_guest(self, loop: Any) -> None:
        """Return a loop to real time, and end the waits that nothing else would. This runs on that loop."""
        with self._skip_lock:
            if (held := self.loops.guests.pop(loop, None)) is None:
                return
            _guest.clock = _guest.loop = None
            for timer in cpython.timer_heap(loop):
                cpython.shift_timer(timer, -self.offset)
        for task in held:
            task.cancel()

    # Methods for the hooks

    def covers_this_thread(self) -> bool:
        """Return False on the run's own thread once `stop` has returned it to real time."""
        return not self._run_thread_released or threading.get_ident() != self._run_thread

    def takes_waits(self) -> bool:
        """Return whether new waits should be registered with this clock."""
        # The clock's thread does not exist in a forked child, and can be killed at interpreter shutdown.
        if self._pid != os.getpid() or sys.is_finalizing():
            return False
        if self.is_clean and not sys.modules.keys().isdisjoint(_GREEN_THREAD_MODULES):
            return False
        return self.ended or not self._stopped

    def start(self) -> None:
        """Start the clock's thread if necessary.

        It is hidden from `threading`, because some agents count or join all the threads that it lists.
        """
        # Python 3.12 starts no thread once the main one has returned. The wait then takes real time.
        with suppress(IndexError, RuntimeError):
            self._unstarted.pop()
            cpython.start_unlisted_thread(self._main_loop, ())

    def wait(self, wait: Wait, seconds: float | None) -> bool:
        """Block for up to `seconds` of this clock's time. Return whether the awaited event happened."""
        with self.waiting_in(wait, math.inf if seconds is None else self.now() + seconds):
            # A shared worker must live on for later runs, so it is left to notice the end by itself.
            is_own = clock_for_thread() is self or borrower() is None
            while not (is_own and (self.ended or wait.must_unwind)):
                wait.must_run = False
                left = max(wait.deadline - self.now(), 0)
                happened = wait.block(None if left == math.inf else left)
                if (happened or not left) and not (is_own and self.ended):
                    return happened
        raise RunEnded

    @contextmanager
    def waiting_in(self, wait: Wait, deadline: float) -> Iterator[None]:
        """Register a wait of this thread for the duration of a `with` block."""
        wait.deadline = deadline if deadline - self.now() < FOR_EVER else math.inf
        ident = threading.get_ident()
        outer = self._waits.get(ident)  # A signal handler may wait in the middle of a wait.
        try:
            self._waits[ident] = wait
            if not self._is_dormant or self._is_long_sleep(wait):
                self.start()
                self._next_check.interrupt()
            elif wait.deadline < math.inf and not isinstance(wait, SocketWait):
                self.start()
            yield
        finally:
            self._epoch += 1
            if outer is None:
                self._waits.pop(ident, None)
            else:
                self._waits[ident] = outer
                outer.interrupt()
            with self._skip_lock:  # Let a skip in progress finish before the agent reads the time.
                pass

    def _is_long_sleep(self, wait: Wait) -> bool:
        return not wait.is_timeout and wait.deadline - self.now() > _SHORT_WAIT

    # The clock's own thread

    def _main_loop(self) -> None:
        clock_threads[threading.get_ident()] = threading.get_native_id()
        try:
            with entered(OUTSIDE):
                pause = _SHORTEST_PAUSE
                if self._is_dormant:
                    self._next_check.block(pause := _FIRST_CLEAN_PAUSE)
                while not self._stopped and (not self.owner.closed or self.owner.working()):
                    epoch, waits = self._epoch, self._waits.copy()
                    try:
                        self._skip_if_idle(waits, epoch)
                    except RunEnded:
                        self.end()
                    self._next_check.block(self._interrupt_due(pause))
                    changed = epoch != self._epoch or waits != self._waits
                    is_busy = changed and not self._is_dormant
                    pause = _SHORTEST_PAUSE if is_busy else min(pause * 1.5, _LONGEST_PAUSE)
        except Exception as error:
            self.failure = error
        finally:
            self._stop_skipping()
            del clock_threads[threading.get_ident()]

    def _skip_if_idle(self, waits: dict[int, Wait], epoch: int) -> None:
        """Skip ahead, or declare the run hung, if nothing can happen before the earliest deadline."""
        now = self.now()
        first = min(waits.values(), key=lambda wait: wait.deadline, default=None)
        if first is not None and first.deadline <= now:
            return
        if self._is_dormant and (first is None or first.deadline == math.inf):
            return
        if len(waits) > _MANY_WAITS and not self.ended and self._run.is_ordering_calls():
            self._streak = None
            return
        snapshot = self._idle_detector.snapshot(waits)
        if snapshot is None or not (waits or snapshot.unhooked):
            return

        ended, settling = self.ended, self._settling
        # After the end, only loops that are cleaning up still wait, and nothing will arrive for them.
        status = PollResult(quiet=True, next=None, holding=True) if ended else self._run.poll()
        is_hopeless = (status.holding and (self._may_hang or ended)) or self._has_missed
        if status.quiet and status.next is None and is_hopeless:
            is_short = self.owner.app_port is not None or self._has_missed
            streak_class = _ShortSkipStreak if is_short else _SkipStreak
            self._streak = self._streak or streak_class(now, waits.values())
        else:
            self._streak = None
        streak = self._streak
        if not status.quiet or (settling is not None and settling.is_over):
            return

        deadline = math.inf if first is None else first.deadline
        next_delivery = math.inf if status.next is None else now + status.next
        next_event = min(now + self._alarm.seconds_left(), next_delivery)
        target = planned = min(deadline, next_event)
        times_out = first is not None and first.is_timeout and target == deadline
        if first is not None and not first.is_timeout and not self._is_dormant:
            target = self._flag_polls.extend(waits.values(), now, target, next_event)
            times_out = target != planned  # What lies beyond the polls may be a timeout.
        limit = settling or streak
        stuck = target == math.inf or (limit is not None and limit.is_exhausted(now))
        if stuck and limit is None:
            return
        if self._is_dormant and target - now < _SHORT_WAIT and self._short_waits < _SHORT_WAITS_LEFT_ALONE:
            self._short_waits += 1
            return
        if streak is not None and not stuck:
            target = streak.extend_skip(now, target)
        is_heartbeat = streak is not None and streak.is_heartbeat()
        gives_up = settling is None and (stuck or (times_out and not is_heartbeat))

        if not self._idle_detector.confirm(snapshot, ProposedSkip(target, epoch, gives_up, status.holding)):
            return
        if stuck:
            if self._is_unchanged(snapshot, epoch) and settling is self._settling and ended == self.ended:
                self._handle_stuck(settling)
        elif self._skip_to(snapshot, epoch, target) and limit is not None:
            limit.skips += 1

    def _is_unchanged(self, snapshot: Snapshot, epoch: int) -> bool:
        return not self._stopped and self._waits == snapshot.waits and self._epoch == epoch

    def _skip_to(self, snapshot: Snapshot, epoch: int, target: float) -> bool:
        with self._skip_lock:
            if self._is_dormant and self._is_unchanged(snapshot, epoch):
                self._prepare()
                self._is_dormant = False
                self._next_check.interrupt()
                return False  # That took a while, so check again that the run is idle.
            seconds = target - self.now()
            if seconds <= 0 or not self._is_unchanged(snapshot, epoch):
                return False
            if not self.ended:
                self._run.skip(seconds)
            self.offset += seconds
            self._alarm.skip(seconds)
            self._flag_polls.note_skip()
            return True

    def _prepare(self) -> None:
        for prepare in preparations.copy():
            prepare(self)

    def _handle_stuck(self, settling: _Settling | None) -> None:
        self._streak = None
        if settling is not None:
            settling.is_over = True
        elif self.ended:
            self.end_count += 1
        elif self.is_clean:
            # Only this wait is ended, because the agent's clean-up and a module's workers need theirs.
            self._run.hang()
            if wait := self._waits.get(self._run_thread):
                wait.must_unwind = True
        else:
            self._run.hang()
            self.end()
        self._interrupt_all()

    def _interrupt_due(self, pause: float) -> float:
        """Wake the waits that a skip has made due, as their real timers are late. Return the next pause."""
        waits, now = self._waits.copy(), self.now()
        for wait in waits.values():
            if wait.deadline <= now:
                wait.interrupt()
            else:
                pause = min(pause, wait.deadline - now)
        return pause if waits or self._is_dormant else _PAUSE_WITHOUT_WAITS

    def _interrupt_all(self) -> None:
        for wait in self._waits.copy().values():
            wait.interrupt()
        self._next_check.interrupt()

    def _stop_skipping(self) -> None:
        self._stopped = True
        self._unstarted.clear()
        self._idle_detector.retire()
        self._interrupt_all()

    def _left_behind(self) -> list[Job]:
        return [job for job in self.owner.working() if job.thread is not threading.current_thread()]


def clock_for_thread() -> Clock | None:
    """Return the clock whose time this thread uses, or None if it uses real time.

    The thread decides, not the context. A coroutine that is sent to an older loop takes the run's context
    with it, and would otherwise set its timers by one clock on a loop that reads another.
    """
    job = current_job()
    clock: Clock | None = job[0].clock if job else guest_clock()
    return clock if clock is not None and clock.covers_this_thread() else None


def guest_clock() -> Clock | None:
    """Return the clock that has adopted the loop which this foreign thread is running, if any."""
    clock: Clock | None = getattr(_guest, "clock", None)
    return clock if clock is not None and _guest.loop is cpython.running_loop() else None


def clock_for_code() -> Clock | None:
    """Return the thread's clock, unless the harness is doing its own work on the agent's thread."""
    clock = clock_for_thread()
    scope = clock and inherited()
    return clock if scope and scope.owner is not None else None


def clock_for_waits() -> Clock | None:
    """Return the clock with which this code should register its waits, if there is one."""
    clock = clock_for_code()
    return clock if clock is not None and clock.takes_waits() else None


def clock_for_replies() -> Clock | None:
    """Return the clock for a wait on one of the run's calls.

    A shared worker keeps real time while it handles the agent's work, but its timeouts on a call are skipped.
    """
    if current_job() or (owner := borrower()) is None:
        return clock_for_waits()
    clock: Clock | None = owner.clock
    scope = inherited()
    return clock if clock is not None and scope and scope.owner is owner and clock.takes_waits() else None


class _SkipStreak:
    """Counts consecutive skips during which a call was held and the run had nothing else to do.

    An agent with a heartbeat always has a next deadline, so a long streak is the only sign that it is hung.
    """

    _HEARTBEAT_SKIPS = 100
    _HUNG_SKIPS = 2_000
    _EXACT_SKIPS = 5_000
    _OVERSLEEP = 1 / 200

    def __init__(self, now: float, waits: Collection[Wait]) -> None:
        self.skips = 0
        self._began = now
        # A timeout that is already set gets to expire, however far off it is.
        deadlines = (timer.due for wait in waits for timer in wait.timers())
        self._horizon = max([now + _HORIZON, *(due for due in deadlines if due - now < FOR_EVER)])

    def is_heartbeat(self) -> bool:
        """Return whether so many timeouts have expired that they must be a heartbeat."""
        return self.skips > self._HEARTBEAT_SKIPS

    def is_exhausted(self, now: float) -> bool:
        """Return whether the agent should be declared hung."""
        return self.skips > self._HUNG_SKIPS and now > self._horizon + 60

    def extend_skip(self, now: float, target: float) -> float:
        """Let a fast heartbeat oversleep. At 10 ms a beat, the horizon would be 720,000 skips away."""
        if self.skips < self._EXACT_SKIPS:
            return target
        return max(target, now + (now - self._began) * self._OVERSLEEP)


class _ShortSkipStreak(_SkipStreak):
    """For a run that has already failed, and for a web server.

    A server always has a heartbeat, and each of its skips is a round trip to the run's process.
    """

    _HUNG_SKIPS = _EXACT_SKIPS = _SkipStreak._HEARTBEAT_SKIPS
    _OVERSLEEP = 1 / 20


class _Settling:
    """Counts the skips after the agent has returned, while the threads that it left behind continue."""

    _MAX_SKIPS = 1_000
    _MAX_SKIPS_PAST_HORIZON = 100

    def __init__(self, now: float) -> None:
        self.skips = 0
        self.is_over = False
        self._began = now

    def is_exhausted(self, now: float) -> bool:
        """Return whether the threads have had enough time to finish."""
        if now - self._began > _HORIZON:
            return self.skips >= self._MAX_SKIPS_PAST_HORIZON
        return self.skips >= self._MAX_SKIPS


class _Alarm:
    """Treats the agent's `signal.alarm` as a deadline, since an agent that has set one is not hung."""

    def __init__(self) -> None:
        self._usable = hasattr(signal, "getitimer") and threading.current_thread() is threading.main_thread()
        # An alarm that was set before the run is the test's, and must stay on real time.
        self._older_handler: object = None
        self._older_deadline = 0.0
        if left := self._read_timer():
            self._older_handler = signal.getsignal(signal.SIGALRM)
            self._older_deadline = real.monotonic() + left

    def seconds_left(self) -> float:
        """Return the seconds until the agent's alarm, or infinity if it has none."""
        left = self._read_timer()
        if not left:
            return math.inf
        handler = signal.getsignal(signal.SIGALRM)
        if not callable(handler) or is_test_tool(getattr(handler, "__module__", None) or ""):
            return math.inf
        if handler is self._older_handler and abs(real.monotonic() + left - self._older_deadline) < 1:
            return math.inf
        return left

    def skip(self, seconds: float) -> None:
        """Bring the agent's alarm forward."""
        if self.seconds_left() < math.inf:
            left, interval = signal.getitimer(signal.ITIMER_REAL)
            if left:
                signal.setitimer(signal.ITIMER_REAL, max(left - seconds, 1e-6), interval)

    def _read_timer(self) -> float:
        return signal.getitimer(signal.ITIMER_REAL)[0] if self._usable else 0.0
