"""One run's clock."""

from __future__ import annotations

import _thread
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..scope import OUTSIDE, Job, Owner, RunEnded, entered
from . import real
from .horizon import Settling, Streak
from .event_loops import Loops
from .outside import Outside, Quiet
from .processes import Alarm
from .idle_detection import Roll, Standstill, clock_threads
from .foreign_threads import Jump
from .waits import FOR_EVER, Wait

# Pauses between looks, in real seconds. They only set the pace: no decision rests on them.
_SHORTEST_PAUSE, _LONGEST_PAUSE, _IDLE_PAUSE = 0.00005, 0.05, 1.0


class Clock:
    """Real time plus all that has been skipped. Make it on the run's own thread, before the agent starts."""

    def __init__(self, owner: Owner, outside: Outside, may_hang: bool = True) -> None:
        self.owner = owner
        self.offset = 0.0
        self.endings = 0
        """How often loops have been told to unwind: again each time that their clean-up is stuck."""
        self.failure: Exception | None = None
        """What broke the clock, after which waits take their real time."""
        self.loops = Loops()
        self._outside = outside
        self._may_hang = may_hang
        self._standstill = Standstill(owner)
        self._alarm = Alarm()
        self._waits: dict[int, Wait] = {}
        self._epoch = 0
        self._streak: Streak | None = None
        self._settling: Settling | None = None
        self._jumping = threading.RLock()
        self._nudge = Wait("the next look")
        self._unstarted = [True]
        self._stopped = False
        self._pid = os.getpid()
        self._first_thread = threading.get_ident()
        self._first_thread_left = False

    @property
    def ended(self) -> bool:
        return self.endings > 0

    def now(self) -> float:
        return real.monotonic() + self.offset

    def end(self) -> None:
        """Make every known wait, present or future, raise `RunEnded`. Any thread may call this."""
        self.endings = self.endings or 1
        self._poke_all()

    def stop(self) -> None:
        """Skip no more. Threads that outlive the run keep its time; the run's own thread goes back."""
        self._give_up()
        if threading.get_ident() == self._first_thread and not self._first_thread_left:
            with self._jumping:
                self._first_thread_left = True
                self.loops.return_to_real_time(self.offset)

    def settle(self, real_seconds: float) -> list[Job]:
        """Let the jobs that the agent left behind go on, and return those that do not end."""
        until = real.monotonic() + real_seconds
        wait = Wait("the threads that were left behind")
        if not self._left_behind():
            return []
        self._settling = settling = Settling(self.now())
        try:
            with self.waiting_in(wait, math.inf):
                pause = 0.0005
                while self._left_behind() and not settling.is_over and real.monotonic() < until:
                    wait.block(pause)
                    pause = min(pause * 1.5, _LONGEST_PAUSE)
        finally:
            self._settling = None
        return self._left_behind()

    def is_parked(self, job: Job) -> bool:
        """Whether a job is merely waiting, with no deadline, as an idle worker does."""
        if job.thread is None:
            return False
        wait = self._waits.get(job.thread.ident or 0)
        if wait is None:
            return self._standstill.is_blocked(job.thread)
        return wait.deadline == math.inf and not wait.is_woken()

    def is_waiting(self, job: Job) -> bool:
        """Whether a job is in a wait, with a deadline or without."""
        return job.thread is not None and (job.thread.ident in self._waits or self.is_parked(job))

    def waiting(self) -> list[str]:
        """The current waits, in words. Ask before `end`, which ends them."""
        lines = []
        for wait in self._waits.copy().values():
            left = max(wait.deadline - self.now(), 0)
            limit = "with no time limit" if left == math.inf else f"for {left:.1f} s more"
            lines.append(f"{wait.thread.name} waits for {wait.what}, {limit}")
        return sorted(lines)

    # For the hooks.

    def covers_this_thread(self) -> bool:
        return not self._first_thread_left or threading.get_ident() != self._first_thread

    def takes_waits(self) -> bool:
        # A fork has none of the other threads, and a dying interpreter kills ours wherever it is.
        return (self.ended or not self._stopped) and self._pid == os.getpid() and not sys.is_finalizing()

    def start(self) -> None:
        """Start the clock's thread if need be. `threading` is not told, as agents count and join its list."""
        # Python 3.12 starts no thread once the main one has returned: that wait then takes its real time.
        with suppress(IndexError, RuntimeError):
            self._unstarted.pop()
            _thread.start_new_thread(self._drive, ())

    def wait(self, wait: Wait, seconds: float | None) -> bool:
        """Block on this clock. True if what was waited for came in time."""
        with self.waiting_in(wait, math.inf if seconds is None else self.now() + seconds):
            while not self.ended:
                left = max(wait.deadline - self.now(), 0)
                came = wait.block(None if left == math.inf else left)
                if (came or not left) and not self.ended:
                    return came
        raise RunEnded

    @contextmanager
    def waiting_in(self, wait: Wait, deadline: float) -> Iterator[None]:
        wait.deadline = deadline if deadline - self.now() < FOR_EVER else math.inf
        ident = threading.get_ident()
        outer = self._waits.get(ident)  # A signal's handler may wait in the middle of a wait.
        try:
            self._waits[ident] = wait
            self.start()
            self._nudge.poke()
            yield
        finally:
            self._epoch += 1
            if outer is None:
                self._waits.pop(ident, None)
            else:
                self._waits[ident] = outer
                outer.poke()
            with self._jumping:  # A jump that is under way must be over before the agent reads the time.
                pass

    # The clock's own thread.

    def _drive(self) -> None:
        clock_threads[threading.get_ident()] = threading.get_native_id()
        try:
            with entered(OUTSIDE):
                pause = _SHORTEST_PAUSE
                while not self._stopped and (not self.owner.closed or self.owner.working()):
                    epoch, waits = self._epoch, self._waits.copy()
                    try:
                        self._look(waits, epoch)
                    except RunEnded:
                        self.end()
                    self._nudge.block(self._poke_due(pause))
                    changed = epoch != self._epoch or waits != self._waits
                    pause = _SHORTEST_PAUSE if changed else min(pause * 1.5, _LONGEST_PAUSE)
        except Exception as error:
            self.failure = error
        finally:
            self._give_up()
            del clock_threads[threading.get_ident()]

    def _look(self, waits: dict[int, Wait], epoch: int) -> None:
        """Jump, or call the run hung, if nothing can happen before the earliest deadline."""
        now = self.now()
        first = min(waits.values(), key=lambda wait: wait.deadline, default=None)
        if first is not None and first.deadline <= now:
            return
        roll = self._standstill.call_roll(waits)
        if roll is None or not (waits or roll.unhooked):
            return
        # Once the run has ended only loops that are cleaning up still wait, and nothing will come for them.
        ended, settling = self.ended, self._settling
        quiet = Quiet(True, None, True) if ended else self._outside.poll()
        held = quiet.quiet and quiet.holding and quiet.next is None and (self._may_hang or ended)
        streak = self._streak = (self._streak or Streak(now, waits.values())) if held else None
        if not quiet.quiet or (settling is not None and settling.is_over):
            return
        deadline = math.inf if first is None else first.deadline
        target = min(deadline, now + self._alarm.left(), math.inf if quiet.next is None else now + quiet.next)
        times_out = first is not None and first.is_timeout and target == deadline
        limit = settling or streak
        stuck = target == math.inf or (limit is not None and limit.is_hopeless(now))
        if stuck and limit is None:
            return
        if streak is not None and not stuck:
            target = streak.stretch(now, target)
        gives_up = settling is None and (stuck or (times_out and not (streak and streak.is_routine())))
        if not self._standstill.confirm(roll, Jump(target, epoch, gives_up, quiet.holding)):
            return
        if stuck:
            if self._is_unchanged(roll, epoch) and settling is self._settling and ended == self.ended:
                self._call_stuck(settling)
        elif self._jump(roll, epoch, target) and limit is not None:
            limit.skips += 1

    def _is_unchanged(self, roll: Roll, epoch: int) -> bool:
        return not self._stopped and self._waits == roll.waits and self._epoch == epoch

    def _jump(self, roll: Roll, epoch: int, target: float) -> bool:
        with self._jumping:
            seconds = target - self.now()
            if seconds <= 0 or not self._is_unchanged(roll, epoch):
                return False
            if not self.ended:
                self._outside.skip(seconds)
            self.offset += seconds
            self._alarm.skip(seconds)
            return True

    def _call_stuck(self, settling: Settling | None) -> None:
        self._streak = None
        if settling is not None:
            settling.is_over = True
        elif self.ended:
            self.endings += 1
        else:
            self._outside.hang()
            self.end()
        self._poke_all()

    def _poke_due(self, pause: float) -> float:
        """Wake the waits that a skip has made due, since their real timers are late. Returns the pause."""
        waits, now = self._waits.copy(), self.now()
        for wait in waits.values():
            if wait.deadline <= now:
                wait.poke()
            else:
                pause = min(pause, wait.deadline - now)
        return pause if waits else _IDLE_PAUSE

    def _poke_all(self) -> None:
        for wait in self._waits.copy().values():
            wait.poke()
        self._nudge.poke()

    def _give_up(self) -> None:
        self._stopped = True
        self._unstarted.clear()
        self._standstill.retire()
        self._poke_all()

    def _left_behind(self) -> list[Job]:
        return [job for job in self.owner.working() if job.thread is not threading.current_thread()]
