"""Decides which runs need processes of their own. Only those load the rest of this package."""

import re
from typing import TYPE_CHECKING, Self

from harness.core.errors import NotRun, UsageError
from harness.runner.driving.result import Result
from harness.runner.scenarios.series import Series
from harness.runner.session import Session
from harness.taps.inside.scope import OUTSIDE, entered
from harness.taps.platforms import need_posix

if TYPE_CHECKING:
    from harness.runner.crashes.tasks import Tasks

__tracebackhide__ = True

_FAULTS = {"crash", "redeliver"}


class Restarts:
    def __init__(self, agent: object, series: Series, replay: object) -> None:
        options, host = series.main.options, series.main.host
        names = set(map(_name, options.faults if host.scenario is None else host.scenario))
        if "crash" in names and host.scenario and callable(agent) and options.resume is None:
            raise NotRun("There is no way to start the agent again. Give one: run(task, resume=resume).")
        if host.name == "pytest" and host.scenario == () and options.resume and options.crash is None:
            raise UsageError(
                "This sweep has no crash scenarios, because its `resume` could not be seen when it was "
                "planned. Mark it sweep(crash=True), or sweep(crash=False) to do without them."
            )
        self._tasks: Tasks | None = None
        if names & _FAULTS:
            need_posix("A run with `crash` or `redeliver`", "forks and signals")
            from harness.runner.crashes import tasks

            with entered(OUTSIDE):
                self._tasks = tasks.Tasks(agent, options, host, replay)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._tasks is not None:
            self._tasks.close()

    def cover(self, session: Session) -> bool:
        return any(fault.name in _FAULTS for fault in session.plan.faults)

    def run(self, session: Session) -> Result:
        from harness.runner.crashes import attempts

        assert self._tasks is not None
        return attempts.run(session, self._tasks)

    async def arun(self, session: Session) -> Result:
        """The test's loop goes on meanwhile, since it may be serving the agent."""
        import asyncio

        running = asyncio.ensure_future(asyncio.to_thread(self.run, session))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError as error:
            session.cut("stopped", "it was interrupted")
            await running
            session.cut_short = None
            return Result(error=error)


def _name(fault: object) -> str:
    return re.split("[:@]", fault.strip())[0] if isinstance(fault, str) else getattr(fault, "name", "")
