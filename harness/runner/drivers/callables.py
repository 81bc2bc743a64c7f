"""Runs an agent in this process, with the taps in place."""

import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from harness.core.errors import UsageError
from harness.runner.driving import aftermath
from harness.runner.driving.result import Result
from harness.runner.driving.stage import Stage
from harness.runner.driving.watchdog import interruptible, watched
from harness.taps import functions, httpx_transports
from harness.taps.inside import guard, mcp_sdk, processes, reroute, threads, witness
from harness.taps.inside.scope import Job, RunEnded, Scope, doing

Agent = Callable[[], Any]


def call(stage: Stage, agent: Agent) -> Result:
    __tracebackhide__ = True
    try:
        with interruptible() as interrupt, watched(stage, interrupt), _tapped(stage):
            try:
                output = agent()
            except BaseException as error:
                result = _returned(stage, Result.of_error(error))
            else:
                is_async = inspect.isawaitable(output)
                result = _run_loop(stage, output) if is_async else _returned(stage, Result(output))
            aftermath.watch_threads(stage)
            stage.note_servers()
    except RunEnded as error:
        result = stage.result or Result(error=error)
    except BaseException as error:
        result = Result.of_error(error)
    aftermath.watch_processes(stage)
    return result


async def acall(stage: Stage, agent: Agent) -> Result:
    __tracebackhide__ = True
    import asyncio

    def interrupt() -> None:
        if stage.stopper.task is not None:
            loop.call_soon_threadsafe(stage.stopper.task.cancel)

    loop = asyncio.get_running_loop()
    before = asyncio.all_tasks()
    with watched(stage, interrupt, at_once=True), _tapped(stage), suppress(RunEnded):
        try:
            result = await _in_a_task(stage, agent)
        except (asyncio.CancelledError, RunEnded) as error:
            result = stage.result or Result(error=error)
        for left in asyncio.all_tasks() - before:
            _hold_hooks_for(stage, left)
        aftermath.watch_threads(stage)
    aftermath.watch_processes(stage)
    return result


def _returned(stage: Stage, result: Result) -> Result:
    stage.left_running = aftermath.working_threads(stage)
    stage.returned(result)
    return result


async def _in_a_task(stage: Stage, agent: Agent) -> Result:
    """A task of its own, so that cancelling the agent does not cancel the test."""
    __tracebackhide__ = True
    import asyncio

    async def main() -> Result:
        __tracebackhide__ = True
        try:
            output = agent()
            return _returned(stage, Result(await output if inspect.isawaitable(output) else output))
        except BaseException as error:
            return _returned(stage, Result.of_error(error))

    before, outer = asyncio.all_tasks(), asyncio.current_task()
    cancelled = outer.cancelling() if outer else 0
    stage.stopper.follow(task := asyncio.create_task(main()))
    result = await task
    if outer and outer.cancelling() > cancelled and stage.cut_short is None:
        stage.result = None
        raise asyncio.CancelledError  # By Ctrl-C or by the test itself, which is no stop of ours.
    if stage.is_scenario:
        await aftermath.let_tasks_run_on(stage, asyncio.all_tasks() - before)
    stage.note_servers()  # Closing the loop would end them, but a service's loop goes on.
    return result


def _hold_hooks_for(stage: Stage, task: Any) -> None:
    job = Job(task.get_name())
    stage.owner.begin(job)
    task.add_done_callback(lambda _: stage.owner.end(job))


def _run_loop(stage: Stage, awaitable: Awaitable[Any]) -> Result:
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
        return runner.run(_in_a_task(stage, lambda: awaitable))


@contextmanager
def _tapped(stage: Stage) -> Iterator[None]:
    owner = stage.owner
    for hooks in (threads, guard, reroute, processes, httpx_transports, mcp_sdk):
        owner.install(hooks.install)
    if owner.watch:
        owner.install(witness.install)
    for function, tapped in stage.declared.functions.items():
        live = functions.name_of(function) in stage.declared.live
        functions.tap(owner, owner.port, function, skip=tapped.skip, types=tapped.types, live=live)
        owner.functions.add(function.__name__)
    if owner.wants_clock:
        from harness.taps.inside import clock

        owner.install(clock.install)
        owner.clock = clock.Clock(owner, owner)
    owner.begin(stage.job)
    owner.open()
    with doing(Scope(owner), stage.job):
        yield
