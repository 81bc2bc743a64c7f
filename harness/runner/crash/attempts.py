"""Runs the attempts of one scenario: it kills the agent, restarts it, and delivers its task again.

After a redelivery, the output is the first delivery's. It is the second's if the first raised or, under
`redeliver:during`, gave an empty one. A second delivery that raises fails the run, except under `during`,
where it may have found the task taken. There the first process is frozen until the second has ended or gone
idle, as it does when it waits for a lock.
"""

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
from harness.runner.crash import process_tree
from harness.runner.crash.launcher import AgentLauncher
from harness.runner.crash.pickling import EntryPoint
from harness.runner.crash.workers import CommandWorker, Worker
from harness.runner.drivers import leak_detection
from harness.runner.drivers.base_session import AgentResult, watchdog
from harness.runner.request import RESTARTING_FAULTS
from harness.runner.session import Session
from harness.taps.functions import describe
from harness.taps.inside.clock import real
from harness.taps.inside.scope import OUTSIDE, entered

__tracebackhide__ = True

_POLL_INTERVAL = 0.02
_IDLE_POLLS_UNTIL_BLOCKED = 15
"""A second delivery that is idle for this many polls is taken to be waiting for the first.

Polls are counted rather than seconds, because the test process may be the one that is slow.
"""
_DRAIN_TIMEOUT = 2.0


def run(session: Session, launcher: AgentLauncher) -> AgentResult:
    """Run a scenario that has `crash` or `redeliver` faults, and return the result of the whole run."""
    attempts = _AttemptLoop(session, launcher)
    session.followers.append(attempts.on_event)
    with entered(OUTSIDE):
        try:
            restarts = [fault for fault in session.spec.mode.faults if fault.name in RESTARTING_FAULTS]
            launcher.prepare(1 + len(restarts))
            with watchdog(session, attempts.kill_all, immediately=True):
                result = attempts.run()
            if launcher.is_callable:
                _explain_early_error(session, result)
        except (KeyboardInterrupt, HarnessError) as error:
            result = AgentResult(error=error)
        finally:
            attempts.close()
    return result


class _AttemptLoop:
    """Starts one attempt after another, and acts on the faults as they appear in the journal."""

    def __init__(self, session: Session, launcher: AgentLauncher) -> None:
        self._session = session
        self._launcher = launcher
        self._workers: list[Worker] = []
        self._workers_lock = threading.RLock()
        self._dying: list[psutil.Process] = []
        self._frozen: list[psutil.Process] = []
        self._crash_fault: str | None = None
        """The fault that has killed the current attempt, if any."""
        self._crashes_after_reply: dict[int, str] = {}
        """The `crash:after` faults that are waiting for a reply to be delivered, by the index of its call."""
        self._redeliver_fault: str | None = None
        """The fault that asks for the task to be delivered again after the current attempt, if any."""
        self._is_overlapping = False
        """Whether a `redeliver:during` fault has fired in the current attempt."""
        self._started_at = real.monotonic()
        self._startup_time = 0.0
        """How long the first attempt took to make a call. A restart that is as slow is not a hang."""

    def run(self) -> AgentResult:
        """Run attempts until one ends with no crash or redelivery left to act on."""
        session = self._session
        entry_point: EntryPoint = "agent"
        earlier_deliveries: list[AgentResult] = []
        while True:
            result = self._run_attempt(entry_point)
            if session.cut_short or session.result is not None or isinstance(result.error, HarnessError):
                return _overall_result(earlier_deliveries, result)
            if self._crash_fault is None and self._redeliver_fault is None:
                session.returned(result)
                return _overall_result(earlier_deliveries, result)
            count = len(session.journal.attempts)
            if count >= session.spec.options.max_tries:
                return _died(result, f"it was started {count} times, and never ended")
            if self._crash_fault is None:
                earlier_deliveries.append(result)
                entry_point = "agent"
                self._redeliver_fault = None
                self._note_attempt("redeliver")
            elif self._launcher.can_resume:
                entry_point = "resume"
                self._note_attempt("crash")
            else:
                return _died(result, f"it was killed by {self._crash_fault}, and no `resume` was given")
            self._crash_fault = None
            session.stopper.has_stopped = False

    def on_event(self, event: Event) -> None:
        """Act on a journal event. This runs under the pipeline's lock, before the agent can see the event."""
        match event:
            case Attempted():
                if not self._startup_time:
                    self._startup_time = real.monotonic() - self._started_at
                self._session.grace = 0
            case Attempt():
                self._session.grace = 2 * self._startup_time
            case Stopped():
                self._session.stopper.has_stopped = True
            case Struck(name="crash") if parse_fault(event.fault).argument == "after":
                self._crashes_after_reply[event.index] = event.fault
            case Struck(name="crash"):
                self._crash(event.fault)
            case Delivered() if event.index in self._crashes_after_reply:
                self._crash(self._crashes_after_reply.pop(event.index))
            case Struck(name="redeliver") if parse_fault(event.fault).argument != "during":
                self._redeliver_fault = event.fault
            case Struck(name="redeliver") if not self._is_overlapping:
                self._freeze_for_overlap()

    def kill_all(self) -> None:
        """Kill every running attempt, with all the processes that it has started."""
        with self._workers_lock:
            for worker in self._workers:
                if not worker.is_killed:
                    worker.is_killed = True
                    self._dying += process_tree.kill(worker.pid, self._find_run_processes)

    def close(self) -> None:
        """Kill whatever is still running, and record any leaked processes."""
        self.kill_all()
        self._close_workers()
        leak_detection.check_processes(self._session)
        # A child that ended itself may have left processes behind.
        process_tree.send_signal(self._find_run_processes(), signal.SIGKILL)

    def _run_attempt(self, entry_point: EntryPoint) -> AgentResult:
        worker = self._start_worker(entry_point)
        _wait_for(worker, or_until=lambda: bool(self._frozen))
        if self._frozen:
            self._run_second_delivery(worker)
        with self._session.pipeline.lock:  # Taking the lock waits for any kill that is in progress.
            self._is_overlapping = False
        if isinstance(worker, CommandWorker) and self._session.result is not None:
            leak_detection.check_processes(self._session)
        results = self._close_workers()
        if self._crash_fault is not None:
            self._drain_calls()
        for result in results:
            if result.error is None and not is_empty(describe(result.output)):
                return result
        return results[0]

    def _freeze_for_overlap(self) -> None:
        with self._workers_lock:
            self._is_overlapping = True
            self._frozen = [
                process for worker in self._workers for process in process_tree.freeze(worker.pid)
            ]

    def _run_second_delivery(self, first: Worker) -> None:
        """Deliver the task again. The first delivery stays frozen until the second ends or waits for it."""
        pipeline = self._session.pipeline
        assert pipeline.parts.injector is not None
        self._note_attempt("redeliver")
        pipeline.parts.injector.skip_tool_delays = True
        # With a clock that skips waits, the second delivery would outwait any lease that the first one holds.
        second = self._start_worker("agent", with_clock=False)
        first.is_overlapping = second.is_overlapping = True
        last_progress = None
        idle_polls = 0

        def is_blocked() -> bool:
            nonlocal last_progress, idle_polls
            cpu_time = process_tree.cpu_time_if_idle(second.pid)
            progress = cpu_time, len(pipeline.journal.events)
            if cpu_time is None or progress != last_progress or pipeline.is_waiting_on_live:
                idle_polls = 0
            else:
                idle_polls += 1
            last_progress = progress
            return idle_polls >= _IDLE_POLLS_UNTIL_BLOCKED

        _wait_for(second, or_until=is_blocked)
        process_tree.send_signal(self._frozen, signal.SIGCONT)
        self._frozen = []
        _wait_for(first)
        _wait_for(second)
        pipeline.parts.injector.skip_tool_delays = False

    def _start_worker(self, entry_point: EntryPoint, *, with_clock: bool = True) -> Worker:
        with self._workers_lock:  # The agent may reach its fault before its process id is known here.
            worker = self._launcher.start(entry_point, self._session, self._on_return, with_clock=with_clock)
            self._workers.append(worker)
            self._session.owner.attempt_pids.add(worker.pid)
            return worker

    def _on_return(self, result: AgentResult) -> None:
        if not (self._crash_fault or self._redeliver_fault or self._is_overlapping):
            self._session.returned(result)

    def _crash(self, fault: str) -> None:
        if self._crash_fault is None and self._workers:
            self._crash_fault = fault
            self.kill_all()
            self._session.pipeline.note(Killed(self._session.now(), fault))

    def _find_run_processes(self) -> list[psutil.Process]:
        if not self._session.owner.token:
            return []
        return leak_detection.find_processes(self._session)

    def _close_workers(self) -> list[AgentResult]:
        process_tree.wait_until_dead(self._dying)
        with self._workers_lock:
            workers = self._workers
            self._workers, self._dying = [], []
            self._session.owner.attempt_pids = set()
        return [worker.close() for worker in workers]

    def _drain_calls(self) -> None:
        """Finish the calls that the killed process had sent, so that the next attempt does not get them."""
        deadline = real.monotonic() + _DRAIN_TIMEOUT
        while not self._session.owner.poll().quiet and real.monotonic() < deadline:
            real.sleep(0.001)
        self._crashes_after_reply.clear()
        self._session.pipeline.close_calls()

    def _note_attempt(self, cause: Literal["crash", "redeliver"]) -> None:
        session = self._session
        session.pipeline.note(Attempt(session.now(), len(session.journal.attempts) + 1, cause))


def _explain_early_error(session: Session, result: AgentResult) -> None:
    """Report an error that came before any fault. Its usual cause is state that only the test process has."""
    error = result.error
    if error is None or isinstance(error, HarnessError) or session.journal.problems:
        return
    if not any(entry.struck for entry in session.journal.entries):
        session.pipeline.problem(
            "unfired",
            f"The agent failed before any fault had fired: {type(error).__name__}: {clip(str(error), 200)}. "
            "It ran in a separate process, which imports its modules again. If a fixture sets a module "
            "variable, set it with `monkeypatch` or use an environment variable.",
        )


def _wait_for(worker: Worker, or_until: Callable[[], bool] = lambda: False) -> None:
    while not worker.ended.wait(_POLL_INTERVAL) and not or_until():
        pass


def _overall_result(earlier_deliveries: list[AgentResult], last: AgentResult) -> AgentResult:
    """Return the first successful result, unless the last attempt failed.

    A correct agent may return nothing for a task that is already done, so its first answer is judged.
    """
    if last.error is None:
        for result in earlier_deliveries:
            if result.error is None:
                return result
    return last


def _died(last: AgentResult, reason: str) -> AgentResult:
    return AgentResult(last.output, AgentFailed(reason, -signal.SIGKILL), killed=True)
