"""One attempt's process, as the test's process sees it: a fork of the template, or a command."""

import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from types import SimpleNamespace

from harness.core.errors import AgentFailed, HarnessError, UsageError
from harness.core.exchange import Delivery, FunctionRequest, WireRequest
from harness.core.journal import Journal, journal_of
from harness.runner.crashes import killing, results
from harness.runner.crashes.fork import Briefing
from harness.runner.crashes.gates import Originals
from harness.runner.crashes.line import Line, serve
from harness.runner.crashes.template import Surroundings
from harness.runner.crashes.templates import Template
from harness.runner.driving import commands
from harness.runner.driving.result import Result
from harness.runner.driving.stopping import Stopper
from harness.runner.session import Session
from harness.taps.inside.scope import RunEnded, start_own_thread

_PATIENCE = 2.0


class Worker:
    pid: int

    def __init__(self, session: Session, on_return: Callable[[Result], None]) -> None:
        self.session = session
        self.ended = threading.Event()
        self.is_killed = False
        self.has_company = False
        """Whether another attempt runs beside it, so that a stray process may be that one's."""
        self._on_return = on_return

    def close(self) -> Result:
        """What came of it. It has ended, or has been killed."""
        raise NotImplementedError


class Command(Worker):
    def __init__(
        self,
        session: Session,
        on_return: Callable[[Result], None],
        command: Sequence[str],
        streams: commands.Streams,
    ) -> None:
        super().__init__(session, on_return)
        self._launched = commands.Launched(session, command, streams)
        self.pid = self._launched.process.pid
        start_own_thread("command", self._wait)

    def close(self) -> Result:
        self._launched.process.kill()
        self.ended.wait()
        return self._launched.result()

    def _wait(self) -> None:
        try:
            self._launched.process.wait()
            if not self.is_killed:
                self._on_return(Result())
        finally:
            self.ended.set()


class Fork(Worker):
    """Its public methods are also what the fork may ask for."""

    def __init__(
        self,
        session: Session,
        on_return: Callable[[Result], None],
        template: Template,
        surroundings: Surroundings,
        briefing: Briefing,
    ) -> None:
        super().__init__(session, on_return)
        self.calls = SimpleNamespace()
        self.gates = Originals()
        self._template = template
        self._briefing = briefing
        self._result: Result | None = None
        (answering, asked), (asking, answered) = socket.socketpair(), socket.socketpair()
        with answering, asked, asking, answered:
            try:
                self.pid = template.fork(surroundings, [asked.fileno(), answered.fileno(), 1, 2])
            except (RunEnded, OSError) as error:
                raise UsageError(
                    f"The agent's process cannot be started: {error or 'its template has gone'}. "
                    "Try again, or run the agent as a command."
                ) from None
            ours, self._to_fork = Connection(answering.detach()), Connection(asking.detach())
        session.stopper = _ForkStopper(session, Line(self._to_fork))
        self._thread = start_own_thread("fork", lambda: self._serve(ours))

    def close(self) -> Result:
        killing.kill_group(self.pid)
        code = self._template.reap(self.pid)
        self._thread.join(_PATIENCE)
        self._to_fork.close()
        if self._result is not None:
            return self._result
        if code == 0:
            return Result()
        how = f"was killed by signal {-code}" if code and code < 0 else f"exited with status {code}"
        return Result(error=AgentFailed(f"the agent's process {how}", code or 1), killed=(code or 0) < 0)

    def briefing(self) -> Briefing:
        return self._briefing

    def open(
        self, request: WireRequest | FunctionRequest, parent: int | None
    ) -> tuple[int, int, Delivery | None, bool]:
        call, number = self.session.open(request, parent), len(vars(self.calls))
        setattr(self.calls, str(number), call)
        return number, call.index, self.gates.numbered(call.delivery), call.buffered

    def journal(self) -> Journal:
        with self.session.pipeline.lock:
            return journal_of(self.session.journal.started, self.session.journal.events)

    def token(self) -> str | None:
        return None if self.has_company else self.session.owner.token

    def refuse(self, error: HarnessError) -> None:
        self._result = Result(error=error)

    def returned(self, packed: results.Packed) -> None:
        self._result = results.unpack(packed)
        self._on_return(self._result)

    def done(self, libraries: list[str]) -> None:
        self._template.wanted += libraries
        self.ended.set()

    def _serve(self, connection: Connection) -> None:
        try:
            serve(connection, self, lambda: not self.is_killed)
        finally:
            self.ended.set()


class _ForkStopper(Stopper):
    """For a call that came in through the proxy. The fork stops itself at any other."""

    def __init__(self, session: Session, line: Line) -> None:
        super().__init__(session, session.plan.options.stop)
        self._line = line

    def stop(self) -> None:
        with suppress(RunEnded, OSError):
            self._line.ask("stopper.stop")
