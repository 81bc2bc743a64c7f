"""Which clock the code that is executing lives by.

The thread decides, not the context. A coroutine that is sent to an older loop takes the run's context
with it, and would otherwise set its timers by one clock for a loop that reads another.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..scope import current_job, inherited

if TYPE_CHECKING:
    from .run_clock import Clock


def threads_clock() -> Clock | None:
    job = current_job()
    clock: Clock | None = job[0].clock if job else None
    return clock if clock is not None and clock.covers_this_thread() else None


def codes_clock() -> Clock | None:
    """The thread's clock, unless the harness is doing work of its own on the agent's thread."""
    clock = threads_clock()
    scope = clock and inherited()
    return clock if scope and scope.owner is not None else None


def waiting_clock() -> Clock | None:
    """The clock that wants to know if this code waits."""
    clock = codes_clock()
    return clock if clock is not None and clock.takes_waits() else None
