"""Prepares an agent and its `resume` to run in processes of their own, and starts each attempt."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from harness.runner.crash import fork_server_pool, pickling
from harness.runner.crash.hash_seeds import seed_variables
from harness.runner.crash.pickling import EntryPoint
from harness.runner.crash.protocol import ChildConfig, ProcessState
from harness.runner.crash.workers import CommandWorker, ForkWorker, Worker
from harness.runner.drivers import commands
from harness.runner.drivers.base_session import AgentResult
from harness.runner.options import Options
from harness.runner.session import Session
from harness.runner.tools import declare


class AgentLauncher:
    """Starts the attempts of an agent, which is a callable or a command. Call `close` after the last run.

    A callable is pickled when the launcher is created. Create it before the agent first runs, because a run
    may change the objects that the callable holds.

    `patches` lists the attributes that the test has replaced, which are copied to the agent's process.
    `replay` is the `Replay` that runs the agent, in case the callable holds it.
    """

    def __init__(
        self,
        agent: Any,
        options: Options,
        *,
        streams: commands.Streams,
        patches: Sequence[pickling.Patch],
        replay: object,
    ) -> None:
        resume = options.resume
        if resume is None and not callable(agent):
            resume = agent  # By default a command resumes by running again.
        self.is_callable = callable(agent)
        self.can_resume = resume is not None
        self._entry_points: dict[EntryPoint, Any] = {"agent": agent, "resume": resume}
        self._streams = streams
        self._servers: list[fork_server_pool.ForkServerHandle] = []
        """Used in rotation, because the children of one server share memory addresses and a `hash()` seed."""
        self._state: ProcessState | None = None
        self._pickled: pickling.PickledAgent | None = None
        functions = declare(options, functions=callable(agent)).functions
        if self.can_resume and not callable(resume):
            # This refuses declared functions, which a command would run for real.
            declare(options, functions=False)
            self._entry_points["resume"] = commands.validate(resume)
        callables = {name: target for name, target in self._entry_points.items() if callable(target)}
        if callables:
            bundle = pickling.AgentBundle(callables, functions, options.stop)
            self._pickled = pickling.dump_agent(bundle, patches, replay)

    def prepare(self, attempts: int) -> None:
        """Get a fork server for each attempt.

        Call this after the run has set its environment variables, which the agent's modules may read.
        """
        while self._pickled is not None and len(self._servers) < attempts:
            previous = self._servers[-1] if self._servers else None
            server, self._state = fork_server_pool.borrow(self._pickled.modules, previous)
            self._servers.append(server)

    def close(self) -> None:
        """Return the fork servers to the pool."""
        while self._servers:
            self._servers.pop().release()

    def start(
        self,
        entry_point: EntryPoint,
        session: Session,
        on_return: Callable[[AgentResult], None],
        *,
        with_clock: bool = True,
    ) -> Worker:
        """Start an attempt. Unless `with_clock` is set, its waits take real time."""
        target = self._entry_points[entry_point]
        session.owner.wants_clock = with_clock
        restarts = len(session.journal.attempts) - 1
        environment = {**os.environ, **seed_variables(restarts)}
        if not callable(target):
            return CommandWorker(session, on_return, commands.validate(target), self._streams, environment)
        assert self._pickled and self._state
        config = ChildConfig(
            agent=self._pickled,
            entry_point=entry_point,
            scratch=session.spec.scratch,
            declared=session.spec.declared.without_functions(),
            watch=session.owner.watch,
            wants_clock=with_clock,
            skipped=session.skipped,
            may_be_stopped=any(fault.name == "stop" for fault in session.spec.mode.faults),
        )
        state = replace(
            self._state, environment={**environment, "HARNESS_SCRATCH": str(session.spec.scratch)}
        )
        server = self._servers[restarts % len(self._servers)]
        return ForkWorker(session, on_return, server, state, config)
