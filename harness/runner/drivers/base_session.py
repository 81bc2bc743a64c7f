"""Delivers a stop: calls the user's `stop=`, cancels the agent's task, or signals its process."""

import inspect
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from harness.core.events import Stopped
from harness.core.text import clip
from harness.taps.inside.clock import real
from harness.taps.inside.scope import OUTSIDE, RunEnded, Scope, entered, inherited

if TYPE_CHECKING:
    import asyncio

    from harness.runner.driving.stage import Stage

# The held call goes on for this long, so that an agent which does not wait for it has returned by then.
_AFTERWARDS = 0.1
_PATIENCE = 2.0
_NO_WAY = (
    "The fault `stop` cannot fire: a synchronous callable can be neither cancelled nor signalled. "
    "Pass the function that stops the agent, as in run(task, stop=agent.stop)."
)


class Stopper:
    def __init__(self, stage: "Stage", function: Callable[[], Any] | None) -> None:
        self.task: asyncio.Task[Any] | None = None
        self.process: subprocess.Popen[bytes] | None = None
        self.has_cancelled = False
        self.has_stopped = False
        self._stage = stage
        self._function = function
        self._unused = [True]
        self._loop_thread = 0
        self._tasks: list[asyncio.Future[Any]] = []

    def follow(self, task: "asyncio.Task[Any]") -> None:
        self.task, self._loop_thread = task, threading.get_ident()

    def stop(self) -> None:
        """From the thread of the held call, or from one of the proxy's."""
        if self.task is not None and not self.task.done():
            self._through_the_loop(self.task)
        elif self._function is not None:
            self._in_a_thread()
        elif self.process is not None:
            self._signal(self.process)
        elif self.task is None:
            self._refuse()
        with suppress(*[RunEnded] if inherited() is OUTSIDE else []):
            self._stage.wait(_AFTERWARDS if self.process is None else _AFTERWARDS / 2)

    async def astop(self) -> None:
        if self._function is None and self.task is None:
            self._refuse()
            raise RunEnded
        if self._function is None and threading.get_ident() != self._loop_thread:
            self.stop()  # The call is on another loop than the agent's own.
            return
        self._deliver()
        await self._stage.await_(_AFTERWARDS)

    def _deliver(self) -> None:
        """Only the first try counts."""
        try:
            self._unused.pop()
        except IndexError:
            return
        self.has_stopped = True
        if self._function is None:
            assert self.task is not None
            self.has_cancelled = True
            self.task.cancel()
            return self._note("its task was cancelled")
        try:
            if inspect.isawaitable(result := self._function()):
                return self._await(result)
        except Exception as error:
            self._broke(error)
        self._note("`stop` was called")

    def _await(self, awaitable: Any) -> None:
        import asyncio

        async def finish() -> None:
            # Noted once it has run up to its first wait, since it may wait for the agent to end.
            asyncio.get_running_loop().call_soon(self._note, "`stop` was called")
            try:
                await awaitable
            except Exception as error:
                self._broke(error)

        try:
            asyncio.get_running_loop()
        except RuntimeError:
            asyncio.run(finish())
        else:
            self._tasks.append(asyncio.ensure_future(finish()))

    def _through_the_loop(self, task: "asyncio.Task[Any]") -> None:
        if threading.get_ident() != self._loop_thread:
            task.get_loop().call_soon_threadsafe(self._deliver)
            self._hold_until(lambda: not self._unused, _PATIENCE / 4)
        # The loop may be blocked in this very call.
        if self._unused:
            self._deliver()
        else:
            self._hold_until(self._is_noted, _PATIENCE)

    def _in_a_thread(self) -> None:
        """A thread of the agent's own, since `stop` may wait for the call that is being held."""
        owner = self._stage.owner
        thread = threading.Thread(target=self._deliver, name="stop", daemon=True)
        with entered(OUTSIDE if self.process else Scope(owner)):
            thread.start()

        def is_waiting() -> bool:
            jobs = (job for job in owner.working() if job.thread is thread)
            return owner.clock is not None and any(owner.clock.is_waiting(job) for job in jobs)

        self._hold_until(lambda: not thread.is_alive() or is_waiting(), _PATIENCE)
        self._note("`stop` was called")

    def _signal(self, process: "subprocess.Popen[bytes]") -> None:
        import psutil

        if not self._unused:
            return
        self._unused.clear()
        self.has_stopped = True
        self._note("SIGTERM")
        process.send_signal(signal.SIGTERM)
        with suppress(psutil.Error):
            seen = psutil.Process(process.pid)
            self._hold_until(lambda: seen.status() != psutil.STATUS_RUNNING, _PATIENCE)

    def _hold_until(self, condition: Callable[[], bool], real_seconds: float) -> None:
        owner, until = self._stage.owner, real.monotonic() + real_seconds
        owner.stopping = True
        try:
            while not condition() and real.monotonic() < until:
                real.sleep(0.0005)
        finally:
            owner.stopping = False

    def _is_noted(self) -> bool:
        return any(isinstance(event, Stopped) for event in reversed(self._stage.journal.events))

    def _note(self, how: str) -> None:
        with self._stage.pipeline.lock:
            if not self._is_noted():
                self._stage.pipeline.note(Stopped(self._stage.now(), how))

    def _broke(self, error: Exception) -> None:
        cause = f"{type(error).__name__}: {clip(str(error), 200)}"
        self._stage.pipeline.problem("callback", f"`stop` raised {cause}. It must take no arguments.")

    def _refuse(self) -> None:
        self._stage.pipeline.problem("unfired", _NO_WAY, len(self._stage.journal.entries) - 1)
        self._stage.cut("failed", "it could not be stopped")
