"""Shows that none of a run's work can go on until time passes."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from types import FrameType
from typing import NamedTuple

from ..scope import Job, Owner
from . import kernel, locks
from .processes import Children
from .stacks import is_clocks, is_in, module_of, outwards, tops
from .foreign_threads import Jump, Strangers, find_dozing, is_harness, postures_of_all_but, threads_by_ident
from .waits import Wait

clock_threads: dict[int, int] = {}
"""The native id of each clock's own thread, by its ident."""
_runs: weakref.WeakValueDictionary[int, Standstill] = weakref.WeakValueDictionary()


class Roll(NamedTuple):
    """What each of the run's jobs was found to be doing."""

    jobs: set[Job]
    waits: dict[int, Wait]
    unhooked: list[threading.Thread]
    """Threads that wait for ever where no hook sees it. Only the kernel knows when they are woken."""


class Standstill:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._children = Children(owner)
        self._strangers = Strangers(owner, self._bystanders())
        _runs[id(self)] = self

    def retire(self) -> None:
        """The threads that this run leaves behind may work for a later one."""
        _runs.pop(id(self), None)

    def call_roll(self, waits: dict[int, Wait]) -> Roll | None:
        """None unless every job is waiting and no child process is running."""
        jobs = set(self._owner.working())
        started = [(job, job.thread) for job in jobs if job.thread is not None]
        unhooked = [thread for _, thread in started if thread.ident not in waits]
        if not all(self.is_blocked(thread) for thread in unhooked):
            return None
        busy = Counter(id(job.pool) for job, _ in started)
        queued = jobs.difference(job for job, _ in started)
        if any(job.pool is None or busy[id(job.pool)] < job.pool._max_workers for job in queued):
            return None
        if self._children.any_running() or any(wait.is_woken() for wait in waits.values()):
            return None
        return Roll(jobs, waits, unhooked)

    def is_blocked(self, thread: threading.Thread) -> bool:
        """Whether a job's thread waits for ever where no hook sees it."""
        top = tops().get(thread.ident or 0)
        if top is None:
            return False
        if is_in(top, "threading", "_shutdown"):
            others = (job.thread for job in self._owner.working())
            return any(other is not None and other is not thread and not other.daemon for other in others)
        # With another run about, the lock's holder may be asleep on a clock that is not ours.
        return not self._other_runs() and locks.is_blocked(top, thread.native_id)

    def confirm(self, roll: Roll, jump: Jump) -> bool:
        """Whether the threads that bookkeeping cannot vouch for are at rest too, and the roll still holds."""
        main = threading.main_thread()
        own = {wait.thread for wait in roll.waits.values()}
        others = self._bystanders()
        if any(wait.joined() in others for wait in roll.waits.values()):
            return False
        familiar = {*(thread.ident for thread in [*own, *others, *roll.unhooked]), *clock_threads.copy()}
        dozing = find_dozing(familiar)
        if self._strangers.any_working(dozing, jump):
            return False
        # A signal wakes the main thread behind our back, and anyone may hold a lock that is wanted.
        vouched = own - {main}
        if not roll.unhooked:
            vouched.update(others, (thread for i, thread in threads_by_ident().items() if i in dozing))
        look = kernel.Look({*(thread.native_id for thread in vouched), *clock_threads.copy().values()})
        if look.moving or (main in own and not _is_inside_wait(tops().get(main.ident or 0))):
            return False
        resting = postures_of_all_but(familiar.union(dozing))
        if resting and not kernel.AVAILABLE:
            if kernel.others_use_cpu(patient=jump.gives_up):
                return False
            resting = postures_of_all_but(familiar.union(dozing))  # One may have moved on to a new wait.
        if self._strangers.any_working(resting, jump):
            return False
        return self.call_roll(roll.waits) == roll and look.still_holds()

    def _other_runs(self) -> list[Owner]:
        runs = (reference() for reference in _runs.valuerefs())  # A copy: other threads change the original.
        return [run._owner for run in runs if run and run is not self and not run._owner.closed]

    def _bystanders(self) -> set[threading.Thread]:
        """The harness's own threads, and those of other runs."""
        threads = {
            job.thread for run in self._other_runs() for job in run.working() if job.thread is not None
        }
        threads.update(filter(is_harness, threads_by_ident().values()))
        return threads.difference(job.thread for job in self._owner.working())


def _is_inside_wait(top: FrameType | None) -> bool:
    """False while a signal's handler is running on top of the wait."""
    caller = next((f for f in outwards(top) if module_of(f) not in ("threading", "selectors")), None)
    return caller is not None and is_clocks(caller)
