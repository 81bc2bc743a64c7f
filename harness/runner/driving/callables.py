"""Runs an agent in this process, with the taps in place."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from harness.core.errors import UsageError
from harness.runner.driving import aftermath
from harness.runner.driving.result import Result
from harness.runner.driving.watchdog import interruptible, watched
from harness.runner.session import Session
from harness.taps import functions, httpx_transports
from harness.taps.inside import guard, mcp_sdk, processes, reroute, threads, witness
from harness.taps.inside.scope import Job, RunEnded, Scope, doing

Agent = Callable[[], Any]


def call(session: Session, agent: Agent) -> Result:
    __tracebackhide__ = True
    try:
        with interruptible() as interrupt, watched(session, interrupt), _tapped(session):
            try:
                output = agent()
            except BaseException as error:
                result = _returned(session, Result.of_error(error))
            else:
                is_async = inspect.isawaitable(output)
                result = _run_loop(session, output) if is_async else _returned(session, Result(output))
            aftermath.watch_threads(session)
            session.note_servers()
    except RunEnded as error:
        result = session.result or Result(error=error)
    except BaseException as error:
        result = Result.of_error(error)
    aftermath.watch_processes(session)
    return result


async def acall(session: Session, agent: Agent) -> Result:
    __tracebackhide__ = True
    import asyncio

    def interrupt() -> None:
        if session.stopper.task is not None:
            loop.call_soon_threadsafe(session.stopper.task.cancel)

    loop = asyncio.get_running_loop()
    before = asyncio.all_tasks()
    with watched(session, interrupt, at_once=True), _tapped(session), suppress(RunEnded):
        try:
            result = await _in_a_task(session, agent)
        except (asyncio.CancelledError, RunEnded) as error:
            result = session.result or Result(error=error)
        for left in asyncio.all_tasks() - before:
            _hold_hooks_for(session, left)
        aftermath.watch_threads(session)
    aftermath.watch_processes(session)
    return result


def _returned(session: Session, result: Result) -> Result:
    session.returned(result, aftermath.working_threads(session))
    return result


async def _in_a_task(session: Session, agent: Agent) -> Result:
    """A task of its own, so that cancelling the agent does not cancel the test."""
    __tracebackhide__ = True
    import asyncio

    async def main() -> Result:
        __tracebackhide__ = True
        try:
            output = agent()
            return _returned(session, Result(await output if inspect.isawaitable(output) else output))
        except BaseException as error:
            return _returned(session, Result.of_error(error))

    before, outer = asyncio.all_tasks(), asyncio.current_task()
    cancelled = outer.cancelling() if outer else 0
    session.stopper.follow(task := asyncio.create_task(main()))
    result = await task
    if outer and outer.cancelling() > cancelled and session.cut_short is None:
        session.result = None
        raise asyncio.CancelledError  # By Ctrl-C or by the test itself, which is no stop of ours.
    if session.plan.is_scenario:
        await aftermath.let_tasks_run_on(session, asyncio.all_tasks() - before)
    session.note_servers()  # Closing the loop would end them, but a service's loop goes on.
    return result


def _hold_hooks_for(session: Session, task: Any) -> None:
    job = Job(task.get_name())
    session.owner.begin(job)
    task.add_done_callback(lambda _: session.owner.end(job))


def _run_loop(session: Session, awaitable: Awaitable[Any]) -> Result:
    __tracebackhide__ = True
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        getattr(awaitable, "close", lambda: None)()
        raise UsageError(
            "An event loop is running already. In an async test, use `await replay.arun(agent)`."
        )
    # With a factory, the thread's current loop is left as the test had it.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(_in_a_task(session, lambda: awaitable))


@contextmanager
def _tapped(session: Session) -> Iterator[None]:
    owner = session.owner
    for hooks in (threads, guard, reroute, processes, httpx_transports, mcp_sdk):
        owner.install(hooks.install)
    if owner.watch:
        owner.install(witness.install)
    for function, tapped in session.plan.declared.functions.items():
        live = functions.name_of(function) in session.plan.declared.live
        functions.tap(owner, session, function, skip=tapped.skip, types=tapped.types, live=live)
        owner.functions.add(function.__name__)
    if owner.wants_clock:
        from harness.taps.inside import clock

        owner.install(clock.install)
        owner.clock = clock.Clock(owner, owner)
    owner.begin(session.job)
    owner.open()
    with doing(Scope(owner), session.job):
        yield
