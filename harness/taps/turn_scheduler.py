"""Lets overlapping calls end one at a time, in the order that `engine.call_order` keeps.

Opening the gates in order is not enough, because the thread or task behind one gate may be overtaken on its
way to the agent's list of results. So a gate opens only once the agent has nothing left to do. The same
signal prevents a deadlock. If the agent is idle and the next moment has not come, then either a timer will
bring it or the agent has changed, and the moment is passed over.

The timers of a command cannot be seen, so there the wait is as long as the call took to appear in the
recording. A thread that never sleeps is waited for once, for a second of its CPU time, and is then left out.
"""

import math
import threading
from collections.abc import Hashable
from concurrent.futures import Future

from harness.engine.call_order import Moment, Point
from harness.engine.pipeline import Pipeline
from harness.taps.activity import PROXY, Activity, WakeSources
from harness.taps.inside.clock import real
from harness.taps.inside.clock.waits import Wait
from harness.taps.inside.scope import OUTSIDE, entered, start_own_thread
from harness.taps.owner import LocalOwner

_NAME = "turns"
# The pauses between checks of the agent, in real seconds.
_SHORTEST_PAUSE = 0.0001
_LONGEST_PAUSE = 0.01
_PAUSE_WHILE_BLOCKED = 0.05
# Work that exceeds one of these without any progress of the calls is taken to be a loop that never sleeps.
_MAX_CPU_SECONDS = 1.0
_MAX_REAL_SECONDS = 10.0
_MAX_DOUBTFUL_SECONDS = 0.3
"""The limit where the signs of work mislead.

The proxy is never idle while a client leaves a large reply unread. Beside a loop that never sleeps, any
thread that wakes now and then is always waiting for the GIL.
"""
_MAX_CHECKS_WITH_POLLERS = 3
"""A check of hundreds of threads can take so long that an unrelated poll loop wakes during every one."""


class TurnScheduler:
    """Opens the gates of one run. Its thread starts when the first call has to wait."""

    def __init__(self, pipeline: Pipeline, owner: LocalOwner) -> None:
        self._pipeline = pipeline
        self._order = pipeline.order
        self._activity = Activity(owner, f"harness-{_NAME}")
        self._pause = Wait("the next turn")
        self._thread: threading.Thread | None = None
        self._never_idle: set[Hashable] = set()
        """The threads and processes that are not waited for, until they are seen to be idle."""
        self._blocked_at = (-1, math.inf)
        """The order's version when nothing could be done, and when a missing moment will be passed over."""
        self._is_closed = False
        self._order.on_change = self.wake

    def turn(self, step: int, point: Point) -> Future[None] | None:
        """Return the gate at which a call must wait, or None if it may go on."""
        if (gate := self._order.turn(step, point)) is None:
            return None
        if not threading.current_thread().name.startswith("harness-"):
            self._activity.threads.add(threading.get_ident())
        with entered(OUTSIDE), self._pipeline.lock:
            if self._thread is None:
                self._thread = start_own_thread(_NAME, self._run)
        return gate

    def seconds_until_next(self) -> float | None:
        """Return how far the run's clock may skip before a gate opens, or None if no call is waiting."""
        if not self._order.is_waiting:
            return None
        version, deadline = self._blocked_at
        return max(deadline - self._pipeline.now(), 0) if version == self._order.version else 0

    def wake(self) -> None:
        """Check the agent again, because a call has made progress or the run's clock has skipped."""
        self._pause.interrupt()

    def close(self) -> None:
        """Open every gate, and end the thread."""
        with entered(OUTSIDE):
            with self._pipeline.lock:
                self._is_closed = True
                self._order.close()
            if self._thread is not None:
                self._thread.join()

    def _run(self) -> None:
        try:
            while not self._is_closed:
                if not self._order.is_waiting:
                    self._pause.block(None)
                elif (version := self._wait_until_idle()) is not None and not self._open_next(version):
                    self._pass_over_or_wait(version)
        except Exception as error:
            self._pipeline.problem(
                "unsupported",
                f"Keeping overlapping calls in order failed with {error!r}. This is a bug in replay-harness; "
                "please report it.",
            )
            with self._pipeline.lock:
                self._order.close()

    def _wait_until_idle(self) -> int | None:
        """Return the order's version once the agent is idle, or None if the order changes first."""
        version, began, pause = self._order.version, real.monotonic(), _SHORTEST_PAUSE
        first_cpu: dict[Hashable, float] = {}
        checks_with_pollers = 0
        while self._order.version == version:
            real.sleep(_LONGEST_PAUSE if self._never_idle else pause)
            at_work = self._activity.at_work(has_real_calls=self._pipeline.is_waiting_on_live)
            self._never_idle.intersection_update(at_work)
            elapsed = real.monotonic() - began
            for worker, cpu in at_work.items():
                limit = _MAX_DOUBTFUL_SECONDS if worker == PROXY or self._never_idle else _MAX_REAL_SECONDS
                if cpu - first_cpu.setdefault(worker, cpu) > _MAX_CPU_SECONDS or elapsed > limit:
                    self._never_idle.add(worker)
            if not (busy := at_work.keys() - self._never_idle):
                return version
            checks_with_pollers = checks_with_pollers + 1 if self._activity.are_polling(busy) else 0
            if checks_with_pollers >= _MAX_CHECKS_WITH_POLLERS and elapsed > _LONGEST_PAUSE:
                return version
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        return None

    def _open_next(self, version: int) -> bool:
        """Open the gate whose turn it is. Return False if the moments that come next all have no gate."""
        with self._pipeline.lock:
            if self._order.version != version:
                return True
            for moment in self._order.next_moments():
                if moment.gate is not None:
                    self._order.release(moment, self._pipeline.now())
                    return True
            return False

    def _pass_over_or_wait(self, version: int) -> None:
        """Give up on the moments that the idle agent will not reach, and otherwise wait for them."""
        # A timer may fire at any time, and is then not seen. So check on both sides of an idle instant.
        now, before = self._pipeline.now(), self._activity.wake_sources()
        if self._wait_until_idle() != version:
            return
        after = self._activity.wake_sources()
        is_unseen = self._pipeline.is_waiting_on_live or bool(self._never_idle)
        sources = WakeSources(
            min(before.timer, after.timer), is_unseen or before.is_partly_unseen or after.is_partly_unseen
        )
        with self._pipeline.lock:
            while self._order.version == version and not self._open_next(version):
                deadlines = {moment: self._deadline(moment, sources) for moment in self._order.next_moments()}
                moment = min(deadlines, key=deadlines.__getitem__)
                if deadlines[moment] > now:
                    self._blocked_at = version, deadlines[moment]
                    break
                self._order.give_up(moment)
            else:
                return
        self._pause.block(min(max(self._blocked_at[1] - self._pipeline.now(), 0), _PAUSE_WHILE_BLOCKED))

    def _deadline(self, moment: Moment, sources: WakeSources) -> float:
        if (patience := self._order.patience(moment)) is None:
            return -math.inf
        if sources.timer <= patience.longest_timer:
            return patience.with_timer
        return patience.unseen if sources.is_partly_unseen else -math.inf
