"""One run, attempt after attempt: it kills the agent, starts it again, and delivers its task twice."""

import signal
import threading
from collections.abc import Callable
from typing import Literal

import psutil

from harness.core.errors import AgentFailed, HarnessError
from harness.core.events import Attempt, Attempted, Delivered, Event, Killed, Stopped, Struck
from harness.core.fault import parse_fault
from harness.core.text import clip
from harness.engine.turns import is_empty
from harness.runner.crashes import killing
from harness.runner.crashes.tasks import Tasks
from harness.runner.crashes.workers import Command, Worker
from harness.runner.driving import aftermath
from harness.runner.driving.result import Result
from harness.runner.driving.watchdog import watched
from harness.runner.session import Session
from harness.taps.functions import describe
from harness.taps.inside.clock import real
from harness.taps.inside.scope import OUTSIDE, entered

__tracebackhide__ = True

_TICK = 0.02
_TICKS_AT_REST = 15
"""After these, a second delivery is taken to be waiting for the first. Not a time: we may be the slow one."""
_PATIENCE = 2.0


def run(session: Session, tasks: Tasks) -> Result:
    attempts = _Attempts(session, tasks)
    session.followers.append(attempts.follow)
    with entered(OUTSIDE):
        try:
            tasks.prepare(1 + sum(one.name in ("crash", "redeliver") for one in session.plan.faults))
            with watched(session, attempts.kill_all, at_once=True):
                result = attempts.run()
            if tasks.is_callable:
                _explain_an_early_error(session, result)
        except (KeyboardInterrupt, HarnessError) as error:
            result = Result(error=error)
        finally:
            attempts.end()
    return result


class _Attempts:
    def __init__(self, session: Session, tasks: Tasks) -> None:
        self._session = session
        self._tasks = tasks
        self._workers: list[Worker] = []
        self._starting = threading.RLock()
        self._dying: list[psutil.Process] = []
        self._frozen: list[psutil.Process] = []
        self._crash: str | None = None
        self._after: dict[int, str] = {}
        """The crashes that wait for a call's reply to be delivered."""
        self._redelivery: str | None = None
        self._is_overlapping = False
        self._began = real.monotonic()
        self._start_up = 0.0
        """How long the first attempt took to make a call. A slow start is no hang."""

    def run(self) -> Result:
        session, entry = self._session, "agent"
        delivered: list[Result] = []
        while True:
            result = self._attempt(entry)
            if session.cut_short or session.result is not None or isinstance(result.error, HarnessError):
                return _outcome_of(delivered, result)
            if self._crash is None and self._redelivery is None:
                session.returned(result)
                return _outcome_of(delivered, result)
            if len(session.journal.attempts) >= session.plan.options.max_tries:
                return _died(result, f"it was started {len(session.journal.attempts)} times, and never ended")
            if self._crash is None:
                delivered.append(result)
                entry, self._redelivery = "agent", None
            elif self._tasks.can_resume:
                entry = "resume"
            else:
                return _died(result, f"it was killed by {self._crash}, and no `resume` was given")
            self._note_attempt("crash" if self._crash else "redeliver")
            self._crash, session.stopper.has_stopped = None, False

    def follow(self, event: Event) -> None:
        """Under the pipeline's lock, and before the agent can learn of the event."""
        match event:
            case Attempted():
                self._start_up = self._start_up or real.monotonic() - self._began
                self._session.grace = 0
            case Attempt():
                self._session.grace = 2 * self._start_up
            case Stopped():
                self._session.stopper.has_stopped = True
            case Struck(name="crash") if parse_fault(event.fault).argument == "after":
                self._after[event.index] = event.fault
            case Struck(name="crash"):
                self._kill_for(event.fault)
            case Delivered() if event.index in self._after:
                self._kill_for(self._after.pop(event.index))
            case Struck(name="redeliver") if parse_fault(event.fault).argument != "during":
                self._redelivery = event.fault
            case Struck(name="redeliver") if not self._is_overlapping:
                with self._starting:
                    self._is_overlapping = True
                    self._frozen = [one for worker in self._workers for one in killing.freeze(worker.pid)]

    def kill_all(self) -> None:
        with self._starting:
            for worker in self._workers:
                if not worker.is_killed:
                    worker.is_killed = True
                    self._dying += killing.kill(worker.pid, self._strays)

    def end(self) -> None:
        self.kill_all()
        self._close_workers()
        aftermath.watch_processes(self._session)
        killing.send(self._strays(), signal.SIGKILL)  # Those of a fork that has ended itself.

    def _attempt(self, entry: str) -> Result:
        first = self._start(entry)
        _wait_until(first, lambda: bool(self._frozen))
        if self._frozen:
            self._overlap(first)
        with self._session.pipeline.lock:  # A kill that is under way is over once this is free.
            self._is_overlapping = False
        if isinstance(first, Command) and self._session.result is not None:
            aftermath.watch_processes(self._session)
        results = self._close_workers()
        if self._crash is not None:
            self._let_calls_end()
        return next((one for one in results if one.error is None and _has_output(one)), results[0])

    def _overlap(self, first: Worker) -> None:
        """The first delivery stands still until the second has ended, or waits for it."""
        pipeline = self._session.pipeline
        assert pipeline.parts.injector is not None
        self._note_attempt("redeliver")
        pipeline.parts.injector.is_hurried = True
        second = self._start("agent", is_second=True)
        first.has_company = second.has_company = True
        seen, ticks = None, 0

        def is_waiting() -> bool:
            nonlocal seen, ticks
            now = killing.effort(second.pid), len(pipeline.journal.events)
            is_busy = now != seen or now[0] is None or pipeline.is_waiting_on_live
            seen, ticks = now, 0 if is_busy else ticks + 1
            return ticks >= _TICKS_AT_REST

        _wait_until(second, is_waiting)
        killing.send(self._frozen, signal.SIGCONT)
        self._frozen = []
        for worker in (first, second):
            _wait_until(worker, lambda: False)
        pipeline.parts.injector.is_hurried = False

    def _start(self, entry: str, *, is_second: bool = False) -> Worker:
        with self._starting:  # It may reach its fault before its id is known here.
            self._workers.append(self._tasks.start(entry, self._session, self._returned, is_second=is_second))
            return self._workers[-1]

    def _returned(self, result: Result) -> None:
        if not (self._crash or self._redelivery or self._is_overlapping):
            self._session.returned(result)

    def _kill_for(self, fault: str) -> None:
        if self._crash is None and self._workers:
            self._crash = fault
            self.kill_all()
            self._session.pipeline.note(Killed(self._session.now(), fault))

    def _strays(self) -> list[psutil.Process]:
        return aftermath.processes_of(self._session) if self._session.owner.token else []

    def _close_workers(self) -> list[Result]:
        killing.wait_until_dead(self._dying)
        with self._starting:
            workers, self._workers, self._dying = self._workers, [], []
        return [worker.close() for worker in workers]

    def _let_calls_end(self) -> None:
        """What the dead process had sent belongs to its attempt, and not to the next."""
        session, until = self._session, real.monotonic() + _PATIENCE
        while not session.owner.poll().quiet and real.monotonic() < until:
            real.sleep(0.001)
        self._after.clear()
        session.pipeline.close_calls()

    def _note_attempt(self, cause: Literal["crash", "redeliver"]) -> None:
        session = self._session
        session.pipeline.note(Attempt(session.now(), len(session.journal.attempts) + 1, cause))


def _explain_an_early_error(session: Session, result: Result) -> None:
    error, journal = result.error, session.journal
    if error is None or isinstance(error, HarnessError) or journal.problems:
        return
    if not any(one.fired for one in session.plan.armed):
        session.pipeline.problem(
            "unfired",
            f"The agent failed before any fault had fired: {type(error).__name__}: {clip(str(error), 200)}. "
            "It ran in a process of its own, which imports its modules anew. If a fixture sets a module's "
            "variable, have it use `monkeypatch`, or an environment variable.",
        )


def _wait_until(worker: Worker, condition: Callable[[], bool]) -> None:
    while not worker.ended.wait(_TICK) and not condition():
        pass


def _has_output(result: Result) -> bool:
    return not is_empty(describe(result.output))


def _outcome_of(earlier: list[Result], last: Result) -> Result:
    """A sound agent may have nothing to say about a task that is done, so the first answer stands."""
    answers = (one for one in earlier if one.error is None and last.error is None)
    return next(answers, last)


def _died(last: Result, reason: str) -> Result:
    return Result(last.output, AgentFailed(reason, -signal.SIGKILL), killed=True)
