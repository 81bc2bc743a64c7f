"""Lets the clock skip past a loop that only polls a flag, such as `while not stop.is_set(): sleep(0.05)`.

Some frameworks run such a loop beside each model call, so a timeout of two minutes would take 2,400 skips.
The loop cannot do anything until other code sets its flag, so its turns need not be taken one by one.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from .waits import Wait

_MARGIN = 0.05
"""A long skip ends this many seconds early, so that every poll gets one more turn before a timeout."""


class FlagPolls:
    """Follows one clock's skips."""

    def __init__(self) -> None:
        self._situation: object = None
        """What the agent has been waiting for, while every skip has led only to a poll."""
        self._all_polled_at = math.inf
        self._proposed: tuple[object, float] = (None, math.inf)

    def extend(self, waits: Collection[Wait], now: float, target: float, limit: float) -> float:
        """Return where a skip to `target` may end instead. It may not pass `limit`."""
        timers = [timer for wait in waits for timer in wait.timers()]
        polls = [timer.due for timer in timers if timer.is_flag_poll]
        others = sorted(timer.due for timer in timers if not timer.is_flag_poll)
        limit = min([limit, *others[:1]]) - _MARGIN
        situation = (others, len(polls), len(waits))
        self._proposed = (None, math.inf)
        if not polls or limit <= target:
            return target
        if situation == self._situation and now >= self._all_polled_at:
            return limit
        self._proposed = (situation, max(polls))  # The code that ran last may have set a flag.
        return target

    def note_skip(self) -> None:
        """Note that the clock has skipped, which proves that no other code was running."""
        if self._proposed[0] != self._situation:
            self._situation, self._all_polled_at = self._proposed
        self._proposed = (None, math.inf)
