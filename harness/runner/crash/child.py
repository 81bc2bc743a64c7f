"""Inside a fork: the agent with its taps and its clock, joined to a run that lives in the test's process."""

import json
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

from harness.core.cassette import Status
from harness.core.errors import HarnessError
from harness.core.exchange import Delivery, Ending, FunctionRequest, WireRequest
from harness.core.journal import Journal
from harness.core.text import clip
from harness.engine.calls import Call
from harness.engine.pipeline import Pipeline
from harness.runner.crashes import parcels, results
from harness.runner.crashes.gates import Copies
from harness.runner.crashes.line import Line, Remote, serve
from harness.runner.declarations import Declarations
from harness.runner.driving import callables
from harness.runner.driving.result import Result
from harness.runner.driving.stage import Stage
from harness.taps.inside import clock
from harness.taps.inside.processes import RUN_VARIABLE, forked
from harness.taps.inside.scope import RunEnded, Scope, start_own_thread
from harness.taps.owner import FORKED, LocalOwner
from harness.taps.port import Port


@dataclass(frozen=True)
class Briefing:
    parcel: parcels.Parcel
    entry: str
    """Which of the parcel's callables to run."""
    scratch: Path
    declared: Declarations
    """Without its functions, which are in the parcel."""
    watch: Any
    wants_clock: bool
    skipped: float
    """How far ahead of real time the run's clock is already."""
    may_be_stopped: bool


class ForkOwner(LocalOwner):
    """The proxy, for the clients that need one, is the run's own."""

    def __init__(self, port: Port, line: Line, briefing: Briefing) -> None:
        super().__init__(port, briefing.scratch, briefing.declared.live_hosts, recording=False)
        self.ignored = briefing.declared.ignored
        self.watch = briefing.watch
        self.wants_clock = briefing.wants_clock
        self._line = line
        self._owner = Remote(line, "session.owner")
        self._address: tuple[int, str] | None = None
        self._skipped_before = briefing.skipped

    def open(self) -> None:
        if self.clock is not None:  # Or else time would go back at a restart.
            self.clock.offset = self._skipped_before
        super().open()

    def proxy_address(self) -> tuple[int, str]:
        self._refuse_a_copy()
        self._address = self._address or self._owner.proxy_address()
        return self._address

    def is_proxy(self, port: int) -> bool:
        return self._address is not None and self._address[0] == port

    def child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        self._refuse_a_copy()
        environment: dict[str, str] = self._owner.child_environment(dict(base), scope._replace(owner=None))
        settings = json.loads(environment[RUN_VARIABLE]) | {"clock": self.wants_clock, "may_hang": False}
        return environment | {RUN_VARIABLE: json.dumps(settings)}

    def intend(self, message: dict[str, Any]) -> dict[str, Any]:
        return cast(dict[str, Any], self._owner.intend(message))

    @property
    def token(self) -> str | None:
        return cast(str | None, self._line.ask("token"))

    def poll(self) -> clock.Quiet:
        quiet: clock.Quiet = self._owner.poll()
        return quiet._replace(quiet=quiet.quiet and not self.stopping)

    def skip(self, seconds: float) -> None:
        self._owner.skip(seconds)

    def _refuse_a_copy(self) -> None:
        if forked(self):
            self.refuse(FORKED)
            raise OSError(FORKED)


class _RemoteCall(Remote):
    def __init__(
        self, line: Line, gates: Copies, number: int, index: int, delivery: Delivery | None, buffered: bool
    ) -> None:
        super().__init__(line, f"calls.{number}")
        self.index, self.delivery, self.buffered = index, gates.restored(delivery), buffered
        self.outgoing = None
        self._gates = gates

    def delivered(self, ending: Ending) -> None:
        self._line.ask(f"{self._path}.delivered", ending)
        self._gates.catch_up()


class ForkStage(Stage):
    """It has no deadline: the session keeps that, and ends a fork by killing it."""

    def __init__(self, line: Line, briefing: Briefing, contents: Mapping[str, Any]) -> None:
        # What it lacks of a port is used only by the proxy, which is the session's.
        owner = ForkOwner(cast(Port, self), line, briefing)
        declared = replace(briefing.declared, functions=contents["functions"])
        super().__init__(owner, declared, contents["stop"], is_scenario=True)
        self._line = line
        self._session = Remote(line, "session")
        self._gates = Copies(line)
        self.pipeline = cast(Pipeline, Remote(line, "session.pipeline"))
        self.pipeline.lock = threading.RLock()

    @property
    def journal(self) -> Journal:
        return cast(Journal, self._line.ask("journal"))

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        self._refuse_a_copy()
        return cast(Call, _RemoteCall(self._line, self._gates, *self._line.ask("open", request, parent)))

    def returned(self, result: Result) -> None:
        self._line.ask("returned", results.pack(result))
        self.result, self.owner.returned_at = result, self.now()

    def report(self, kind: str, message: str) -> None:
        self._session.report(kind, message)

    def now(self) -> float:
        return cast(float, self._session.now())

    def note_servers(self) -> None:
        self._session.note_servers()

    def hang(self) -> None:
        self._session.hang()

    def cut(self, status: Status, reason: str) -> None:
        self._session.cut(status, reason)


def main(asking: int, answering: int, new_libraries: Callable[[], list[str]]) -> None:
    connections = Connection(asking), Connection(answering)
    for connection in connections:
        os.set_inheritable(connection.fileno(), False)
        # A copy that the agent forks must neither talk on them nor keep them open.
        os.register_at_fork(after_in_child=connection.close)
    line = Line(connections[0])
    with suppress(RunEnded):
        briefing: Briefing = line.ask("briefing")
        try:
            contents = parcels.unpack(briefing.parcel)
        except BaseException as error:
            cause = f"loading it there raised {type(error).__name__}: {clip(str(error), 200)}"
            line.ask("refuse", error if isinstance(error, HarnessError) else parcels.unreachable(cause))
            return
        stage = ForkStage(line, briefing, contents)
        if briefing.may_be_stopped:
            start_own_thread("stopper", lambda: serve(connections[1], stage))
        result = callables.call(stage, contents[briefing.entry])
        if stage.result is None:
            stage.returned(result)
        elif result is not stage.result:
            stage.report("unsupported", f"Watching the agent after its return failed: {result.error!r}")
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        line.ask("done", new_libraries())
