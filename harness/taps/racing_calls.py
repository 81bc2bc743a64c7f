"""Notes which calls are made by threads that run side by side.

Two quick calls from such threads may not overlap, and yet their order is a matter of chance.
"""

from collections.abc import Hashable

from harness.core.events import Attempted, Event
from harness.taps.inside.scope import Job, Owner, current_job


class RacingCalls:
    """Follows the events of one run. `main` is the job of the agent's own thread."""

    def __init__(self, owner: Owner, main: Job) -> None:
        self._owner = owner
        self._main = main
        self._callers: dict[int, Hashable] = {}
        self._racing: set[Hashable] = set()

    def follow(self, event: Event) -> None:
        """Note the job that begins a call. This runs on the thread that reports the call."""
        if not isinstance(event, Attempted):
            return
        workers = [job for job in self._owner.working() if job is not self._main]
        current = current_job()
        # The proxy reports a call on a thread of its own, so any of the workers may have made it.
        caller = self._callers[event.index] = current[1] if current else event.index
        if len(workers) > (0 if caller is self._main else 1):
            self._racing.update([caller, *workers])

    def threads_by_step(self) -> tuple[tuple[int, int], ...]:
        """Return each step that a racing thread made, with a number for that thread."""
        numbers: dict[Hashable, int] = {}
        return tuple(
            (step, numbers.setdefault(caller, len(numbers)))
            for step, caller in list(self._callers.items())
            if caller in self._racing
        )
