"""Decides when skipping has gone on for so long that it will lead nowhere."""

from __future__ import annotations

from collections.abc import Collection

from .waits import FOR_EVER, Wait

HORIZON = 2 * 3600.0
HUNG_SKIPS = 2_000
CAREFUL_SKIPS = 100
EXACT_SKIPS = 5_000
SETTLE_SKIPS = 100, 1_000


class Streak:
    """Skips in a row during which a call has been held, and the run has had nothing else to do."""

    def __init__(self, now: float, waits: Collection[Wait]) -> None:
        self.skips = 0
        self._began = now
        # A time limit that is already set gets its chance, however far off it is.
        limits = (wait.last_deadline() for wait in waits)
        self._horizon = max([now + HORIZON, *(limit for limit in limits if limit - now < FOR_EVER)])

    def is_routine(self) -> bool:
        """Whether the timeouts that keep expiring are, by now, plainly a heartbeat's."""
        return self.skips > CAREFUL_SKIPS

    def is_hopeless(self, now: float) -> bool:
        return self.skips > HUNG_SKIPS and now > self._horizon + 60

    def stretch(self, now: float, target: float) -> float:
        """Lets a quick heartbeat oversleep: at 10 ms, the horizon would be 720,000 skips away."""
        if self.skips < EXACT_SKIPS:
            return target
        return max(target, now + (now - self._began) / 200)


class Settling:
    """The time after the agent has returned, in which the threads that it left behind go on."""

    def __init__(self, now: float) -> None:
        self.skips = 0
        self.is_over = False
        self._began = now

    def is_hopeless(self, now: float) -> bool:
        fewest, most = SETTLE_SKIPS
        return self.skips >= (fewest if now - self._began > HORIZON else most)
