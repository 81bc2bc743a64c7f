"""Runs an agent in this process, with the taps in place."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from harness.core.errors import UsageError
from harness.runner.result import Result
from harness.runner.session import Session
from harness.runner.watchdog import interruptible, watched
from harness.taps import functions, httpx_transports
from harness.taps.inside import guard, processes, reroute, threads
from harness.taps.inside.scope import Job, Scope, doing

Agent = Callable[[], Any]


def call(session: Session, agent: Agent) -> Result:
    __tracebackhide__ = True
    try:
        with interruptible() as interrupt, watched(session, interrupt), _tapped(session):
            output = agent()
            return Result(_run_loop(output) if inspect.isawaitable(output) else output)
    except BaseException as error:
        return Result.of_error(error)


async def acall(session: Session, agent: Agent) -> Result:
    __tracebackhide__ = True
    import asyncio

    async def main() -> Result:
        __tracebackhide__ = True
        try:
            output = agent()
            return Result(await output if inspect.isawaitable(output) else output)
        except BaseException as error:
            return Result.of_error(error)

    def interrupt() -> None:
        loop.call_soon_threadsafe(task.cancel)

    loop = asyncio.get_running_loop()
    before = asyncio.all_tasks()
    with watched(session, interrupt), _tapped(session):
        # A task of its own, so that cancelling the agent does not cancel the test.
        task = loop.create_task(main())
        result = await task
        for left in asyncio.all_tasks() - before:
            _hold_hooks_for(session, left)
    return result


def _hold_hooks_for(session: Session, task: Any) -> None:
    job = Job(task.get_name())
    session.owner.begin(job)
    task.add_done_callback(lambda _: session.owner.end(job))


def _run_loop(awaitable: Awaitable[Any]) -> Any:
    __tracebackhide__ = True
    import asyncio

    async def main() -> Any:
        __tracebackhide__ = True
        return await awaitable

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
        return runner.run(main())


@contextmanager
def _tapped(session: Session) -> Iterator[None]:
    owner = session.owner
    for hooks in (threads, guard, reroute, processes, httpx_transports):
        owner.install(hooks.install)
    for function, tapped in session.plan.declared.functions.items():
        live = functions.name_of(function) in session.plan.declared.live
        functions.tap(owner, session, function, skip=tapped.skip, types=tapped.types, live=live)
    if owner.wants_clock:
        from harness.taps.inside import clock

        owner.install(clock.install)
        owner.clock = clock.Clock(owner, owner)
    job = Job("the agent")
    owner.begin(job)
    owner.open()
    with doing(Scope(owner), job):
        yield
