"""Runs an agent that is a Python callable in this process, with the taps installed."""

import inspect
import io
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from harness.core.errors import UsageError
from harness.runner.drivers import leak_detection
from harness.runner.drivers.base_session import AgentResult, BaseSession, watchdog
from harness.taps import httpx_transports
from harness.taps.functions import discovery, name_of, tap
from harness.taps.inside import (
    guard,
    mcp_sdk,
    native_sockets,
    processes,
    reroute,
    threads,
    touches,
    write_hooks,
)
from harness.taps.inside.compat import running_loop
from harness.taps.inside.scope import Job, RunEnded, Scope, doing
from harness.taps.interrupts import Interrupter

if TYPE_CHECKING:
    import asyncio

Agent = Callable[[], Any]

_MAX_ITEMS = 1_000_000


def call(session: BaseSession, agent: Agent) -> AgentResult:
    """Run the agent on this thread and check for leaks. An async agent gets a new event loop."""
    __tracebackhide__ = True
    session.stopper.interrupter = interrupter = Interrupter(may_be_stopped=session.is_scenario)
    try:
        with interrupter, watchdog(session, interrupter.end_run), taps_installed(session):
            try:
                try:
                    output = drained(agent())
                finally:
                    interrupter.is_agent_running = False
            except BaseException as error:
                result = note_return(session, AgentResult.from_error(interrupter.as_agents_error(error)))
            else:
                if inspect.isawaitable(output) or isinstance(output, AsyncIterator):
                    result = _run_on_new_loop(session, output)
                else:
                    result = note_return(session, AgentResult(output))
            leak_detection.check_threads(session)
            session.note_servers()
    except RunEnded as error:
        result = session.result or AgentResult(error=error)
    except BaseException as error:
        result = AgentResult.from_error(error)
    leak_detection.check_processes(session)
    return result


async def acall(session: BaseSession, agent: Agent) -> AgentResult:
    """Run the agent on the running event loop and check for leaks."""
    __tracebackhide__ = True
    import asyncio

    def interrupt() -> None:
        if session.stopper.task is not None:
            loop.call_soon_threadsafe(session.stopper.task.cancel)

    loop = asyncio.get_running_loop()
    earlier_tasks = asyncio.all_tasks()
    with watchdog(session, interrupt, immediately=True), taps_installed(session), suppress(RunEnded):
        try:
            result = await _run_in_task(session, agent)
        except (asyncio.CancelledError, RunEnded) as error:
            result = session.result or AgentResult(error=error)
        for task in asyncio.all_tasks() - earlier_tasks:
            keep_taps_until_done(session, task)
        leak_detection.check_threads(session)
    leak_detection.check_processes(session)
    return result


def drained(output: object) -> object:
    """Read a generator or a stream to its end. Its calls would otherwise be made after the run."""
    if not isinstance(output, Iterator) or isinstance(output, io.IOBase):
        return output
    return _within_limit(list(islice(output, _MAX_ITEMS + 1)))


async def adrained(output: object) -> object:
    """Do what `drained` does, for an async iterator too."""
    if not isinstance(output, AsyncIterator):
        return drained(output)
    items = []
    async for item in output:
        items.append(item)
        _within_limit(items)
    return items


def _within_limit(items: list[object]) -> list[object]:
    if len(items) > _MAX_ITEMS:
        raise UsageError(
            f"The agent returned an iterator with more than {_MAX_ITEMS:,} items, which may never end. Read "
            "as much of it as the test needs inside the run, and return that."
        )
    return items


def note_return(session: BaseSession, result: AgentResult) -> AgentResult:
    """Record that the agent has ended by itself, and which of its threads are still working."""
    session.jobs_at_return = leak_detection.background_jobs(session)
    session.returned(result)
    return result


async def _run_in_task(session: BaseSession, agent: Agent) -> AgentResult:
    """Run the agent in a task of its own, so that cancelling the agent does not cancel the test."""
    __tracebackhide__ = True
    import asyncio

    async def main() -> AgentResult:
        __tracebackhide__ = True
        try:
            output = agent()
            if inspect.isawaitable(output):
                output = await output
            return note_return(session, AgentResult(await adrained(output)))
        except BaseException as error:
            return note_return(session, AgentResult.from_error(error))

    earlier_tasks = asyncio.all_tasks()
    caller = asyncio.current_task()
    earlier_cancellations = caller.cancelling() if caller else 0
    task = asyncio.create_task(main())
    session.stopper.set_task(task)
    result = await task
    if caller and caller.cancelling() > earlier_cancellations and session.cut_short is None:
        # Ctrl-C or the test itself cancelled the caller. That is not a `stop` fault, so pass it on.
        session.result = None
        raise asyncio.CancelledError
    if session.is_scenario:
        await leak_detection.wait_for_tasks(session, asyncio.all_tasks() - earlier_tasks)
    # Closing the loop would end any open MCP servers, but a real service's loop keeps running.
    session.note_servers()
    return result


def keep_taps_until_done(session: BaseSession, task: "asyncio.Task[Any]") -> None:
    """Keep the taps installed for a task that outlives the run, so that its calls cannot go out for real."""
    job = Job(task.get_name())
    session.owner.begin(job)
    task.add_done_callback(lambda _: session.owner.end(job))


def _run_on_new_loop(session: BaseSession, awaitable: Awaitable[Any] | AsyncIterator[Any]) -> AgentResult:
    __tracebackhide__ = True
    import asyncio

    if running_loop() is not None:
        if hasattr(awaitable, "close"):
            awaitable.close()  # This avoids the warning about a coroutine that was never awaited.
        raise UsageError(
            "An event loop is already running. In an async test, use `await replay.arun(agent)`."
        )
    # Given a loop factory, the runner leaves the thread's current loop as the test had it.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(_run_in_task(session, lambda: awaitable))


@contextmanager
def taps_installed(session: BaseSession, *, finds_tools: bool = True) -> Iterator[None]:
    """Install the taps and run the block as the agent's job. The owner removes them when it is closed."""
    owner = session.owner
    for hooks in (threads, guard, touches, reroute, processes, httpx_transports, mcp_sdk):
        owner.install(hooks.install)
    if owner.watch:
        owner.install(write_hooks.install)
    for function, tapped in session.declared.functions.items():
        live = name_of(function) in session.declared.live
        tap(owner, owner.port, function, skip=tapped.skip, types=tapped.types, live=live)
        owner.functions.add(function.__name__)
    if finds_tools:
        discovery.install(owner, owner.port, session.series)
    if owner.wants_clock:
        from harness.taps.inside import clock

        owner.install(clock.install)
        owner.clock = clock.Clock(owner, owner, is_clean=owner.is_clean_replay)
    owner.begin(session.job)
    owner.open()
    with doing(Scope(owner), session.job), native_sockets.watching(owner):
        yield
