"""The part of a session that supervises a running agent.

`BaseSession` is what a driver needs from a session, and `AgentResult` is what a driver returns. `Stopper`
delivers the `stop` fault. `watchdog` enforces the real-time deadline, and interrupts an agent that has not
noticed the end of its run.
"""

import inspect
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias

from harness.core.cassette import Status
from harness.core.errors import CheckFailed
from harness.core.events import Left, ProblemKind, Stopped
from harness.core.lazy import dataclass
from harness.core.text import clip
from harness.engine.pipeline import Pipeline
from harness.runner.tools import Declarations
from harness.taps.inside.clock import real
from harness.taps.inside.compat import running_loop
from harness.taps.inside.processes import forked
from harness.taps.inside.scope import OUTSIDE, Job, RunEnded, Scope, entered, inherited, start_own_thread
from harness.taps.interrupts import Interrupter
from harness.taps.owner import FORKED, LocalOwner
from harness.taps.turns import sleep_on_running_loop

if TYPE_CHECKING:
    import asyncio

ReportKind: TypeAlias = Literal["bypass", "unsupported", "upstream", "unread"]

_HOLD_AFTER_STOP = 0.1
"""Seconds for which a call stays open after a stop. An agent that does not wait for it returns by then."""
_STOP_TIMEOUT = 2.0
"""Real seconds to wait for a stop to reach the agent."""
_WATCHDOG_TICK = 0.05
_TICKS_BETWEEN_INTERRUPTS = 6
"""This gives the agent time to unwind before it is interrupted, or interrupted again."""
_TICKS_AFTER_MISS = 20
"""This gives the agent time to clean up after the error that a miss has caused."""
_STOP_WAS_CALLED = "`stop` was called"
_CTRL_C = "KeyboardInterrupt, as from Ctrl-C"


@dataclass(frozen=True)
class AgentResult:
    """What an agent returned or raised."""

    output: Any = None
    error: BaseException | None = None
    killed: bool = False
    """Whether a signal ended the agent's process."""
    described: Any = None
    """The output as JSON, if it comes from another process. `output` may then be only an approximation."""

    @classmethod
    def from_error(cls, error: BaseException) -> Self:
        """Return the result of an agent that raised `error`. `sys.exit(0)` counts as a normal return."""
        if isinstance(error, SystemExit) and not error.code:
            return cls()
        return cls(error=error)


class BaseSession(ABC):
    """A run as its agent's process sees it: where the agent's threads wait, and how they are stopped.

    The journal may be in another process, as it is in a crash scenario. Drivers therefore reach it only
    through the abstract methods.
    """

    has_deadline = False
    """Whether the watchdog should keep checking `overdue`."""
    series: object = None
    """Runs with the same value have the same agent, and so share one search for its tools."""

    def __init__(
        self, owner: LocalOwner, declared: Declarations, stop: Callable[[], Any] | None, *, is_scenario: bool
    ) -> None:
        self.owner = owner
        self.declared = declared
        for function, tapped in declared.functions.items():
            owner.declare(function, tapped.skip, tapped.types, declared.live)
        self.is_scenario = is_scenario
        self.stopper = Stopper(self, stop)
        self.job = Job("the agent")
        self.result: AgentResult | None = None
        """Set once the agent has ended by itself. Whatever the harness ends after that is a leak."""
        self.direct_calls: set[int] = set()
        """The real HTTP calls for which a forked copy of the agent's process is connecting by itself."""
        self.jobs_at_return: list[Job] = []
        """The agent's other threads that were still working when it returned."""
        self.cut_short: tuple[Status, str] | None = None
        """The status and the reason, if the harness had to end the run."""
        self.on_cut_short: Callable[[], None] = lambda: None
        self.has_missed = False
        """Whether a call had no answer in the cassette. The agent's next call then ends the run."""
        self.on_miss: Callable[[], None] = lambda: None
        self.over = threading.Event()
        """Set when the run ends, which wakes every thread in `wait`."""

    @abstractmethod
    def now(self) -> float:
        """Return the seconds since the run began, on the run's clock."""

    @abstractmethod
    def returned(self, result: AgentResult) -> None:
        """Record that the agent has ended by itself."""

    @abstractmethod
    def cut(self, status: Status, reason: str) -> None:
        """End the run although the agent has not returned."""

    @abstractmethod
    def report(self, kind: ReportKind, message: str) -> None:
        """Fail the run for traffic that cannot be recorded or replayed."""

    @abstractmethod
    def note_servers(self) -> None:
        """Record the MCP servers that are still open as leaks."""

    @abstractmethod
    def note_left(self, template: str, name: str) -> None:
        """Record a leak. The name is redacted and shortened, and then replaces the {} in `template`."""

    @abstractmethod
    def note_problem(self, kind: ProblemKind, message: str, *, at_last_call: bool = False) -> None:
        """Record a problem that fails the run, and optionally attach it to the latest call."""

    @abstractmethod
    def note_stop(self, how: str) -> None:
        """Record how the agent was stopped, unless a stop is already in the journal."""

    @abstractmethod
    def is_stop_noted(self) -> bool:
        """Return whether a stop is in the journal."""

    @abstractmethod
    def end_of_calls_in_flight(self, moment: float) -> float:
        """Return when the calls that were in flight at `moment` had ended, or `moment` if none has."""

    def end_after_miss(self) -> None:
        """End the run, because the agent has gone on after a miss."""
        self.cut("failed", "it left the recording")

    def overdue(self) -> str | None:
        """Return why the run counts as hung if its deadline has passed, and otherwise None."""
        return None

    def wait(self, seconds: float | None) -> None:
        """Block on the run's clock, for ever if `seconds` is None. Raise `RunEnded` if the run ends first."""
        if self.over.wait(seconds):
            raise RunEnded

    async def await_(self, seconds: float | None) -> None:
        """Sleep on the agent's event loop, for ever if `seconds` is None."""
        clock = self.owner.clock
        with nullcontext() if clock is None or seconds == 0 else clock.holding_task():
            await sleep_on_running_loop(seconds)

    def has_cancelled(self) -> bool:
        """Return whether a stop has cancelled the agent's task."""
        return self.stopper.has_cancelled

    def stop(self) -> None:
        """Stop the agent, and block until the stop has been delivered."""
        self.stopper.stop()

    async def astop(self) -> None:
        """Stop the agent from its own event loop."""
        await self.stopper.astop()

    def _refuse_if_forked(self) -> None:
        """Fail the run if this process is a copy that the agent forked, whose calls cannot be journalled."""
        if forked(self.owner):
            self.owner.refuse(FORKED)
            raise CheckFailed(FORKED)


class PipelineSession(BaseSession):
    """A session that has the run's pipeline in its own process, and so writes to the journal directly."""

    pipeline: Pipeline
    skipped: float
    """The seconds by which the run's clock is ahead of real time."""

    @abstractmethod
    def idle_for(self) -> float:
        """Return the real seconds since the last event."""

    @abstractmethod
    def is_holding(self) -> bool:
        """Return whether any call is being kept waiting."""

    @abstractmethod
    def note_abandoned_servers(self) -> None:
        """Record as leaks the MCP servers that a command did not shut down before it exited."""

    def note_left(self, template: str, name: str) -> None:
        name = clip(self.pipeline.parts.scrubber.text(name), 80)
        self.pipeline.note(Left(self.now(), template.format(name)))

    def note_problem(self, kind: ProblemKind, message: str, *, at_last_call: bool = False) -> None:
        index = len(self.pipeline.journal.entries) - 1 if at_last_call else None
        self.pipeline.problem(kind, message, index)

    def note_stop(self, how: str) -> None:
        with self.pipeline.lock:
            if not self.is_stop_noted():
                self.pipeline.note(Stopped(self.now(), how))

    def is_stop_noted(self) -> bool:
        return any(isinstance(event, Stopped) for event in reversed(self.pipeline.journal.events))

    def end_of_calls_in_flight(self, moment: float) -> float:
        with self.pipeline.lock:
            ends = [entry.ended or 0 for entry in self.pipeline.journal.entries if entry.started <= moment]
        return max([moment, *ends])


class Stopper:
    """Delivers a stop: it calls the user's `stop` function, or else does what suits the kind of agent.

    An async agent's task is cancelled, a synchronous one gets Ctrl-C, and a command is sent SIGTERM.
    A stop fires in the middle of a call, and that call is held open until the stop has reached the agent.
    """

    def __init__(self, session: BaseSession, stop_function: Callable[[], Any] | None) -> None:
        self.task: asyncio.Task[Any] | None = None
        """The agent's task, if the agent is async."""
        self.process: subprocess.Popen[bytes] | None = None
        """The agent's process, if the agent is a command."""
        self.interrupter: Interrupter | None = None
        """What reaches the agent's thread, if the agent is a callable."""
        self.has_cancelled = False
        self.has_stopped = False
        self._session = session
        self._stop_function = stop_function
        self._undelivered = [True]
        """Emptied by the first delivery. `list.pop` is atomic, so only one thread can be the first."""
        self._loop_thread_id = 0
        self._stop_tasks: list[asyncio.Future[Any]] = []
        """An event loop keeps only weak references to its tasks."""

    def set_task(self, task: "asyncio.Task[Any]") -> None:
        """Remember the agent's task. Call this on the thread that runs its event loop."""
        self.task = task
        self._loop_thread_id = threading.get_ident()

    def stop(self) -> None:
        """Stop the agent from the thread of the held call, or from one of the proxy's threads."""
        if self.task is not None and not self.task.done():
            self._deliver_on_loop(self.task)
        elif self._stop_function is not None:
            self._deliver_in_thread()
        elif self.process is not None:
            self._send_sigterm(self.process)
        elif self.task is None:
            self._send_ctrl_c()
        try:
            self._session.wait(_HOLD_AFTER_STOP if self.process is None else _HOLD_AFTER_STOP / 2)
        except RunEnded:
            if inherited() is not OUTSIDE:  # Only the agent's threads need to unwind.
                raise

    async def astop(self) -> None:
        """Stop the agent from an async call."""
        if self._stop_function is None and self.task is None:
            if (loop := running_loop()) is not None:
                loop.call_soon(self._send_ctrl_c)  # A real one finds the loop waiting, outside any task.
            else:
                self._send_ctrl_c()
        elif self._stop_function is None and threading.get_ident() != self._loop_thread_id:
            self.stop()  # The call runs on a different event loop from the agent's task.
            return
        else:
            self._deliver()
        await self._session.await_(_HOLD_AFTER_STOP)

    def _claim_delivery(self) -> bool:
        """Return True to the first caller only, since an agent is stopped once."""
        try:
            self._undelivered.pop()
        except IndexError:
            return False
        self.has_stopped = True
        return True

    def _deliver(self) -> None:
        if not self._claim_delivery():
            return
        if self._stop_function is None:
            assert self.task is not None
            self.has_cancelled = True
            self.task.cancel()
            self._session.note_stop("its task was cancelled")
            return
        try:
            returned = self._stop_function()
            if inspect.isawaitable(returned):
                self._run_async_stop(returned)
                return
        except Exception as error:
            self._note_stop_error(error)
        self._session.note_stop(_STOP_WAS_CALLED)

    def _run_async_stop(self, awaitable: Awaitable[Any]) -> None:
        import asyncio

        async def run() -> None:
            # Record the stop at the function's first wait, because it may be waiting for the agent to end.
            asyncio.get_running_loop().call_soon(self._session.note_stop, _STOP_WAS_CALLED)
            try:
                await awaitable
            except Exception as error:
                self._note_stop_error(error)

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            asyncio.run(run())
        else:
            self._stop_tasks.append(asyncio.ensure_future(run()))

    def _deliver_on_loop(self, task: "asyncio.Task[Any]") -> None:
        if threading.get_ident() != self._loop_thread_id:
            task.get_loop().call_soon_threadsafe(self._deliver)
            self._hold_call_until(lambda: not self._undelivered, _STOP_TIMEOUT / 4)
        if self._undelivered:
            self._deliver()  # The loop may be blocked in the very call that is being held.
        else:
            self._hold_call_until(self._session.is_stop_noted, _STOP_TIMEOUT)
            self._let_agent_react()

    def _deliver_in_thread(self) -> None:
        """Call the `stop` function in a new thread, because it may wait for the call that is being held."""
        owner = self._session.owner
        thread = threading.Thread(target=self._deliver, name="stop", daemon=True)
        # If the agent is a callable, the thread counts as one of the agent's own.
        with entered(OUTSIDE if self.process else Scope(owner)):
            thread.start()

        def is_waiting() -> bool:
            jobs = (job for job in owner.working() if job.thread is thread)
            return owner.clock is not None and any(owner.clock.is_waiting(job) for job in jobs)

        self._hold_call_until(lambda: not thread.is_alive() or is_waiting(), _STOP_TIMEOUT)
        self._session.note_stop(_STOP_WAS_CALLED)
        self._let_agent_react()

    def _send_ctrl_c(self) -> None:
        """Interrupt a synchronous agent. Another thread first lets it reach its next wait."""
        interrupter, session = self.interrupter, self._session
        if interrupter is None or not interrupter.is_agent_running or not self._claim_delivery():
            return
        clock = session.owner.clock

        def note() -> None:
            self.has_cancelled = True  # The handler that `asyncio.run` sets cancels its main task.
            session.note_stop(_CTRL_C)

        def is_delivered() -> bool:
            interrupter.ctrl_c(note)
            return interrupter.has_sent_ctrl_c or not interrupter.is_agent_running

        if threading.get_ident() == interrupter.thread_id:
            interrupter.ctrl_c(note)
            return
        if clock is not None:
            self._hold_call_until(lambda: clock.is_waiting(session.job), _STOP_TIMEOUT / 4)
        self._hold_call_until(is_delivered, _STOP_TIMEOUT)
        self._let_agent_react()

    def _let_agent_react(self) -> None:
        """Hold the call until the agent's thread has run after the stop, and has waited again or returned.

        Otherwise the call could end first, and a worker would begin a task that the agent is about to cancel.
        """
        session = self._session
        clock, thread = session.owner.clock, session.job.thread
        if clock is None or thread is None or thread is threading.current_thread():
            return
        clock.wake(thread)  # An asynchronous exception does not end a wait.
        self._hold_call_until(
            lambda: session.result is not None or session.over.is_set() or clock.waits_again(thread),
            _STOP_TIMEOUT if sys.platform == "linux" else _STOP_TIMEOUT / 4,  # Only Linux shows every wait.
        )

    def _send_sigterm(self, process: "subprocess.Popen[bytes]") -> None:
        import psutil

        if not self._claim_delivery():
            return
        self._session.note_stop("SIGTERM")
        process.send_signal(signal.SIGTERM)
        with suppress(psutil.Error):
            target = psutil.Process(process.pid)
            self._hold_call_until(lambda: target.status() != psutil.STATUS_RUNNING, _STOP_TIMEOUT)

    def _hold_call_until(self, condition: Callable[[], bool], real_seconds: float) -> None:
        """Wait in real time, and keep the run's clock from skipping meanwhile."""
        owner = self._session.owner
        deadline = real.monotonic() + real_seconds
        owner.stopping = True
        try:
            while not condition() and real.monotonic() < deadline:
                real.sleep(0.0005)
        finally:
            owner.stopping = False

    def _note_stop_error(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {clip(str(error), 200)}"
        self._session.note_problem("callback", f"`stop` raised {cause}. It must take no arguments.")


@contextmanager
def watchdog(
    session: BaseSession,
    interrupt: Callable[[], None],
    *,
    immediately: bool = False,
    after_miss: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Enforce the session's deadline inside the block, and interrupt the agent if the run is cut short.

    `interrupt` is called repeatedly until the block exits. The agent first gets a moment to unwind by itself,
    unless `immediately` is set. After a miss it always gets that moment, which begins with `after_miss`. The
    watchdog's thread starts only when it is needed.
    """
    done = threading.Event()
    threads: list[threading.Thread] = []

    def watch() -> None:
        ticks = ticks_after_miss = 0
        while not done.wait(_WATCHDOG_TICK):
            if session.cut_short is not None:
                ticks += 1
                if ticks % _TICKS_BETWEEN_INTERRUPTS == 0:
                    interrupt()
            elif session.has_missed:
                ticks_after_miss += 1
                if ticks_after_miss >= _TICKS_AFTER_MISS:
                    session.end_after_miss()
            elif reason := session.overdue():
                session.cut("hung", reason)

    def start() -> None:
        if not threads and not done.is_set():
            threads.append(start_own_thread("watchdog", watch))

    def on_cut_short() -> None:
        if session.has_missed and not done.is_set():
            after_miss()
        elif immediately and not done.is_set():
            interrupt()
        start()

    session.on_cut_short, session.on_miss = on_cut_short, start
    if session.has_deadline:
        start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()
