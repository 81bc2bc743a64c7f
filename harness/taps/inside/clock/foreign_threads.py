"""Judges whether threads that are not the run's own, such as a module's worker, are working for it.

One that is runnable always may be. For one that sleeps, the evidence is its *home*: where it was resting
when the run began, before the agent could have asked anything of it.
"""

from __future__ import annotations

import select
import threading
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from ..scope import Owner, Scope
from . import kernel, real
from .event_loops import timers_of
from .thread_state import Posture, posture_of
from .stacks import tops
from .waits import any_readable

PATIENCE = 5.0
"""Real seconds for which a thread that is away from home counts as working, with no other sign of it."""
SLOWEST_POLLER = 1.0
"""A thread that polls this often gets a turn before the agent gives up with no call being held."""
QUICK_POLLER = 0.1
"""One that polls this often gets a turn before other skips too."""
POLLING = 0.25
"""But once its turns have taken this long, it gets them only before the agent gives up."""

_homes: dict[int, frozenset[Hashable] | None] = {}


class Jump(NamedTuple):
    target: float
    epoch: int
    """Changes whenever the agent has run."""
    gives_up: bool
    """Whether it ends in a timeout or a hang, and not merely at the end of a sleep."""
    holding: bool


class _Stranger:
    def __init__(self, home: frozenset[Hashable] | None = None, *, is_worker: bool = False) -> None:
        self.home = home
        self.is_worker = is_worker
        self.away_since: dict[Hashable, float] = {}
        self.polled = 0.0
        self.turn: tuple[int, object, float] | None = None


def threads_by_ident() -> dict[int, threading.Thread]:
    # Not `threading.enumerate()`, whose lock the agent's thread may be holding.
    return dict(vars(threading)["_active"])


def is_harness(thread: threading.Thread) -> bool:
    return thread.name.startswith("harness-")


def _task_of(thread: threading.Thread | None) -> int | None:
    return getattr(thread, "native_id", None)


def postures_of_all_but(idents: Collection[int | None]) -> dict[int, Posture]:
    return {ident: posture_of(top) for ident, top in tops().items() if ident not in idents}


def find_dozing(excluded: Collection[int | None]) -> dict[int, Posture]:
    """The pollers and servers whose stacks alone show that nobody has woken them.

    They wake by themselves so often that, on a busy machine, the kernel might never find all at rest.
    """
    postures = postures_of_all_but(excluded)
    listening = {
        ident
        for ident, posture in postures.items()
        if posture.listens_to and hasattr(select, "poll") and not any_readable(_watched(posture.listens_to))
    }
    if listening:  # Again, since a server may have had no client only because it has just accepted one.
        postures = postures_of_all_but(excluded)
    return {i: p for i, p in postures.items() if p.doze or (p.listens_to and i in listening)}


def _watched(selector: Any) -> list[int]:
    return list(getattr(selector, "_fd_to_key", ()))


class Strangers:
    def __init__(self, owner: Owner, ignored: Collection[threading.Thread]) -> None:
        self._owner = owner
        self._known: dict[int, _Stranger] = {}
        self._find_homes(ignored)
        self._began = real.monotonic()

    def _find_homes(self, ignored: Collection[threading.Thread]) -> None:
        global _homes
        threads = threads_by_ident()
        tasks = {
            ident: _task_of(threads.get(ident))
            for ident in tops()
            if ident != threading.get_ident() and threads.get(ident) not in ignored
        }
        homes = {task or ident: _homes.get(task or ident) for ident, task in tasks.items()}
        # A thread that was started a moment ago is still on its way home.
        until = real.monotonic() + (0.25 if homes.keys() - _homes.keys() else 0)
        while tasks:
            moving = kernel.Look([_task_of(thread) for thread in ignored]).moving
            frames = tops()
            for ident, task in list(tasks.items()):
                if ident not in frames:
                    del tasks[ident]
                    continue
                posture = posture_of(frames[ident])
                at_rest = task not in moving and not posture.moved and not kernel.has_run(task)
                if at_rest or posture.doze or posture.at_queue or posture.listens_to:
                    homes[task or ident] = posture.places
                    self._known[task or ident] = _Stranger(posture.places, is_worker=posture.at_queue)
                    del tasks[ident]
            if not tasks or real.monotonic() > until:
                break
            real.sleep(0.0005)
        for key, home in homes.items():
            self._known.setdefault(key, _Stranger(home))
        _homes = homes

    def any_working(self, postures: dict[int, Posture], jump: Jump) -> bool:
        """`postures` are by ident, and of strangers that are dozing or at rest."""
        threads = threads_by_ident()
        # No short cut: all pollers take their turns at the same time.
        verdicts = [self._is_working(threads.get(i), i, posture, jump) for i, posture in postures.items()]
        return any(verdicts)

    def _is_working(self, thread: threading.Thread | None, ident: int, posture: Posture, jump: Jump) -> bool:
        if posture.moved or getattr(
            thread, "pending_work_items", None
        ):  # A process pool's manager has these.
            return True
        task = _task_of(thread)
        stranger = self._known.setdefault(task or ident, _Stranger())
        stranger.is_worker |= posture.at_queue
        away = not posture.on_call and (stranger.home is None or not posture.places <= stranger.home)
        if not away:
            stranger.away_since.clear()
        if posture.on_call:
            return False
        if posture.loop is not None:
            return self._is_loop_working(stranger, task, posture, away, jump)
        if not away:
            return self._awaits_turn(stranger, task, posture, jump)
        if posture.nap is not None and self._began + posture.nap > jump.target:
            return False
        if stranger.is_worker or ((posture.nap or 0) <= PATIENCE and _is_trusted(stranger, task, posture)):
            return True
        return self._awaits_turn(stranger, task, posture, jump)

    def _is_loop_working(
        self, stranger: _Stranger, task: int | None, posture: Posture, away: bool, jump: Jump
    ) -> bool:
        now = real.monotonic()
        due = [timer for timer in timers_of(posture.loop) if timer.when() < jump.target]
        soon = [timer for timer in due if timer.when() - now <= PATIENCE]
        if getattr(posture.loop, "_ready", None) or any(map(self._is_agents, due if away else soon)):
            return True
        has_sockets = len(_watched(getattr(posture.loop, "_selector", None))) > 1
        if away and (soon or has_sockets) and _is_trusted(stranger, task, posture):
            return True
        nap = min((timer.when() - now for timer in soon), default=None)
        return self._awaits_turn(stranger, task, posture._replace(nap=nap), jump)

    def _is_agents(self, timer: Any) -> bool:
        return any(type(value) is Scope and value.owner is self._owner for value in timer._context.values())

    def _awaits_turn(self, stranger: _Stranger, task: int | None, posture: Posture, jump: Jump) -> bool:
        """Whether it is a poller that has not yet woken and looked since the agent last ran."""
        now, mark = real.monotonic(), posture.doze or kernel.cpu_of(task)
        longest = SLOWEST_POLLER if jump.gives_up and not jump.holding else QUICK_POLLER
        if posture.nap is None:
            return posture.may_nap and max(kernel.still_for(task) or 0, now - self._began) < longest
        if stranger.turn is None or stranger.turn[0] != jump.epoch:
            if posture.nap > longest or (stranger.polled >= POLLING and not jump.gives_up):
                return False
            stranger.turn = jump.epoch, mark, now + 2 * posture.nap
            stranger.polled += max(posture.nap, 0.005)
        _, mark_then, surely_awake = stranger.turn
        return now < surely_awake if mark is None else mark == mark_then


def _is_trusted(stranger: _Stranger, task: int | None, posture: Posture) -> bool:
    """Whether a thread that is away from home has not yet outlasted our patience."""
    if posture.places not in stranger.away_since:
        stranger.away_since[posture.places], stranger.polled = real.monotonic(), 0.0
    # One with a home may be on its hundredth errand. One without may be a poller, which is never still.
    still = None if stranger.home is None else kernel.still_for(task)
    return (real.monotonic() - stranger.away_since[posture.places] if still is None else still) < PATIENCE
