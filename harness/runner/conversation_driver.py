"""Calls the agent once for each turn of a conversation, and keeps the taps installed in between.

The code between two turns belongs to the run too, so nothing that it does can go out for real in a replay.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any

from harness.core.errors import UsageError
from harness.runner.app_server import AppServer, ServerSpec
from harness.runner.drivers import callables, leak_detection
from harness.runner.drivers.base_session import AgentResult, watchdog
from harness.runner.session import Session
from harness.taps.inside.compat import running_loop
from harness.taps.inside.scope import RunEnded
from harness.taps.interrupts import Interrupter

__tracebackhide__ = True


class ConversationDriver:
    """Drives one conversation. `close` must be called, even if `open` has failed."""

    def __init__(self, session: Session) -> None:
        self.server: AppServer | None = None
        self._session = session
        self._taps = ExitStack()
        # Given a loop factory, the runner leaves the thread's current loop as the test had it.
        self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._tasks: set[asyncio.Task[Any]] = set()
        """The tasks that turns have left running."""

    def open(self, server: ServerSpec | None) -> None:
        """Start the app, if there is one, and install the taps."""
        if server is not None:
            # The app starts before this process has a clock, so that its own clock may declare it hung.
            self.server = AppServer(self._session, server)
            self.server.wait_until_ready()
        # If the test has imported the app's tools, these copies are not the ones that will run.
        self._taps.enter_context(callables.taps_installed(self._session, finds_tools=server is None))

    def call(self, action: Callable[[], Any]) -> AgentResult:
        """Take a turn on this thread. An async turn runs on the conversation's own event loop."""
        session = self._session
        session.stopper.interrupter = interrupter = Interrupter(may_be_stopped=session.is_scenario)
        try:
            with interrupter, watchdog(session, interrupter.end_run):
                try:
                    try:
                        output = callables.drained(action())
                    finally:
                        interrupter.is_agent_running = False
                    result = AgentResult(output)
                    if inspect.isawaitable(output) or isinstance(output, AsyncIterator):
                        result = self._run_on_own_loop(output)
                except BaseException as error:
                    result = AgentResult.from_error(interrupter.as_agents_error(error))
                if self.server is not None and not isinstance(result.error, KeyboardInterrupt):
                    self.server.settle()
                return result
        except RunEnded as error:
            return AgentResult(error=error)

    async def acall(self, action: Callable[[], Any]) -> AgentResult:
        """Take a turn on the running event loop."""
        session, loop = self._session, asyncio.get_running_loop()

        def interrupt() -> None:
            if (task := session.stopper.task) is not None:
                loop.call_soon_threadsafe(task.cancel)

        with watchdog(session, interrupt, immediately=True):
            result = await self._run_in_task(action)
            if self.server is not None:
                self.server.settle()
            return result

    async def let_tasks_run(self) -> None:
        """In a scenario, let the tasks that turns have left behind go on, as they would in a server."""
        if self._session.is_scenario:
            with suppress(RunEnded):
                await leak_detection.wait_for_tasks(self._session, self._pending_tasks())

    def close(self, result: AgentResult) -> None:
        """Stop the app, note that the agent has ended with `result`, check for leaks, and remove the taps."""
        session = self._session
        try:
            with self._taps, suppress(RunEnded):
                if self.server is not None:
                    self.server.stop()
                callables.note_return(session, result)
                if running_loop() is None:
                    self._close_own_loop()
                session.note_servers()
                for task in self._pending_tasks():
                    callables.keep_taps_until_done(session, task)
                leak_detection.check_threads(session)
        finally:
            leak_detection.check_processes(session)

    def _close_own_loop(self) -> None:
        interrupter = Interrupter(may_be_stopped=False)
        with interrupter, watchdog(self._session, interrupter.end_run):
            try:
                if any(not task.get_loop().is_running() for task in self._pending_tasks()):
                    self._runner.run(self.let_tasks_run())
                self._session.note_servers()  # Closing the loop would end them.
            finally:
                self._runner.close()

    def _pending_tasks(self) -> list[asyncio.Task[Any]]:
        return [task for task in self._tasks if not task.done()]

    def _run_on_own_loop(self, output: Awaitable[Any] | AsyncIterator[Any]) -> AgentResult:
        if running_loop() is not None:
            if inspect.iscoroutine(output):
                output.close()  # This avoids the warning about a coroutine that was never awaited.
            raise UsageError(
                "An event loop is already running. In an async test, use `await chat.aturn(...)`."
            )
        return self._runner.run(self._run_in_task(lambda: output))

    async def _run_in_task(self, action: Callable[[], Any]) -> AgentResult:
        """Run a turn in a task of its own, so that cancelling the agent does not cancel the test."""

        async def main() -> AgentResult:
            try:
                output = action()
                if inspect.isawaitable(output):
                    output = await output
                return AgentResult(await callables.adrained(output))
            except BaseException as error:
                return AgentResult.from_error(error)

        session, earlier_tasks, caller = self._session, asyncio.all_tasks(), asyncio.current_task()
        earlier_cancellations = caller.cancelling() if caller else 0
        task = asyncio.create_task(main())
        if self.server is None:  # Otherwise a stop is for the app, not for its client.
            session.stopper.set_task(task)
        try:
            result = await task
        finally:
            session.stopper.task = None
            self._tasks |= asyncio.all_tasks() - earlier_tasks
        if caller and caller.cancelling() > earlier_cancellations and session.cut_short is None:
            raise asyncio.CancelledError  # Ctrl-C or the test itself cancelled the caller.
        return result
