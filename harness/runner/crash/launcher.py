"""The agent and its `resume`, made ready to start in processes of their own."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from harness.runner.crashes import parcels, templates
from harness.runner.crashes.fork import Briefing
from harness.runner.crashes.template import Surroundings
from harness.runner.crashes.workers import Command, Fork, Worker
from harness.runner.declarations import declare
from harness.runner.driving import commands
from harness.runner.driving.result import Result
from harness.runner.host import Host
from harness.runner.options import Options
from harness.runner.session import Session


class Tasks:
    """Make it before any run of the agent, which might leave something in the objects that it holds."""

    def __init__(self, agent: Any, options: Options, host: Host, replay: object) -> None:
        resume = agent if options.resume is None and not callable(agent) else options.resume
        self.is_callable = callable(agent)
        self.can_resume = resume is not None
        self._agents = {"agent": agent, "resume": resume}
        self._streams = host.streams
        self._templates: list[templates.Template] = []
        """Used in turn: the forks of one share its addresses and its seed of `hash()`."""
        self._turn = 0
        self._surroundings: Surroundings | None = None
        self._parcel: parcels.Parcel | None = None
        functions = declare(options, functions=callable(agent)).functions
        if self.can_resume and not callable(resume):
            declare(options, functions=False)  # It refuses the functions that a command would really run.
            self._agents["resume"] = commands.checked(resume)
        if callables := {name: one for name, one in self._agents.items() if callable(one)}:
            contents = {**callables, "functions": functions, "stop": options.stop}
            self._parcel = parcels.pack(contents, functions, host.patches(), replay)

    def prepare(self, attempts: int) -> None:
        """Once the run has set its variables, which the agent's modules may read."""
        while self._parcel is not None and len(self._templates) < attempts:
            template, self._surroundings = templates.borrow(self._parcel.modules, *self._templates[-1:])
            self._templates.append(template)

    def close(self) -> None:
        while self._templates:
            self._templates.pop().release()

    def start(
        self, entry: str, session: Session, on_return: Callable[[Result], None], *, is_second: bool = False
    ) -> Worker:
        """A second delivery has no clock, or it would wait out any lease that the first one holds."""
        agent = self._agents[entry]
        session.owner.wants_clock = not is_second
        if not callable(agent):
            words: Sequence[str] = commands.checked(agent)
            return Command(session, on_return, words, self._streams)
        assert self._parcel and self._surroundings
        self._turn += 1
        briefing = Briefing(
            self._parcel,
            entry,
            session.scratch,
            replace(session.plan.declared, functions={}, answers={}),
            session.owner.watch,
            session.owner.wants_clock,
            session.skipped,
            any(fault.name == "stop" for fault in session.plan.faults),
        )
        environment = {**os.environ, "HARNESS_SCRATCH": str(session.scratch)}
        surroundings = replace(self._surroundings, environment=environment)
        return Fork(
            session, on_return, self._templates[self._turn % len(self._templates)], surroundings, briefing
        )
