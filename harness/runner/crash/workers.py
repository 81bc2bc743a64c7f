"""The process of one attempt, as the test process sees it: either a command or a forked child."""

import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from harness.core.cassette import Status
from harness.core.errors import AgentFailed, HarnessError, UsageError
from harness.core.events import ProblemKind
from harness.core.exchange import Delivery, Ending, FunctionRequest, Headers, Json, Raised, WireRequest
from harness.runner.crash import pickling, process_tree, rpc
from harness.runner.crash.fork_server_pool import ForkServerHandle
from harness.runner.crash.protocol import (
    ChildApi,
    ChildConfig,
    OpenedCall,
    ParentApi,
    PortableDelivery,
    ProcessState,
)
from harness.runner.drivers import commands
from harness.runner.drivers.base_session import AgentResult, ReportKind, Stopper
from harness.runner.session import Session
from harness.taps.call import Call
from harness.taps.inside.clock import PollResult
from harness.taps.inside.scope import RunEnded, Scope, start_own_thread
from harness.taps.mcp.conversation import Gate

_JOIN_TIMEOUT = 2.0
_STDOUT_FD, _STDERR_FD = 1, 2


class Worker(ABC):
    """The process of one attempt. Creating a worker starts the process."""

    pid: int

    def __init__(self, on_return: Callable[[AgentResult], None]) -> None:
        self.on_return = on_return
        """Called from another thread when the agent ends by itself."""
        self.ended = threading.Event()
        self.is_killed = False
        self.is_overlapping = False
        """Whether another attempt runs at the same time. A process that looks leaked may belong to it."""

    @abstractmethod
    def close(self) -> AgentResult:
        """Clean up after a process that has ended or been killed, and return the attempt's result."""


class CommandWorker(Worker):
    """An attempt that runs a command."""

    def __init__(
        self,
        session: Session,
        on_return: Callable[[AgentResult], None],
        command: Sequence[str],
        streams: commands.Streams,
        environment: Mapping[str, str],
    ) -> None:
        super().__init__(on_return)
        self._command = commands.RunningCommand(session, command, streams, environment)
        self.pid = self._command.process.pid
        start_own_thread("command", self._wait)

    def close(self) -> AgentResult:
        self._command.process.kill()
        self.ended.wait()
        return self._command.result()

    def _wait(self) -> None:
        try:
            self._command.process.wait()
            if not self.is_killed:
                self.on_return(AgentResult())
        finally:
            self.ended.set()


class ForkWorker(Worker):
    """An attempt that runs a callable in a child of a fork server. A thread answers the child's requests."""

    def __init__(
        self,
        session: Session,
        on_return: Callable[[AgentResult], None],
        server: ForkServerHandle,
        state: ProcessState,
        config: ChildConfig,
    ) -> None:
        super().__init__(on_return)
        self.server = server
        self.result: AgentResult | None = None
        """The result that the child has reported, if any."""
        parent_api_server, parent_api_client = socket.socketpair()
        child_api_client, child_api_server = socket.socketpair()
        with parent_api_server, parent_api_client, child_api_client, child_api_server:
            descriptors = [parent_api_client.fileno(), child_api_server.fileno(), _STDOUT_FD, _STDERR_FD]
            try:
                self.pid = server.fork(state, descriptors)
            except (RunEnded, OSError) as error:
                cause = str(error) or "the fork server has exited"
                raise UsageError(
                    f"The agent's process cannot be started: {cause}. "
                    "Try again, or run the agent as a command."
                ) from None
            from_child = Connection(parent_api_server.detach())
            self._to_child = Connection(child_api_client.detach())
        session.stopper = _ChildStopper(session, rpc.Client(self._to_child))
        handler = _RequestHandler(self, session, config)
        self._thread = start_own_thread("fork", lambda: self._serve(from_child, handler))

    def close(self) -> AgentResult:
        process_tree.kill_group(self.pid)
        code = self.server.reap(self.pid)
        self._thread.join(_JOIN_TIMEOUT)
        self._to_child.close()
        if self.result is not None:
            return self.result
        if code == 0:
            return AgentResult()
        error = AgentFailed(f"the agent's process {commands.describe_exit(code)}", code or 1)
        return AgentResult(error=error, killed=code is not None and code < 0)

    def _serve(self, connection: Connection, handler: ParentApi) -> None:
        try:
            rpc.serve(connection, ParentApi, handler, should_answer=lambda: not self.is_killed)
        finally:
            self.ended.set()


class _ChildStopper(Stopper):
    """Forwards a stop that fires on a call through the proxy. On any other call the child stops itself."""

    def __init__(self, session: Session, client: rpc.Client[ChildApi]) -> None:
        super().__init__(session, session.spec.options.stop)
        self._client = client

    def stop(self) -> None:
        with suppress(RunEnded, OSError):
            self._client.call(ChildApi.stop)


class _RequestHandler(ParentApi):
    """Answers one child's requests."""

    def __init__(self, worker: ForkWorker, session: Session, config: ChildConfig) -> None:
        self._worker = worker
        self._session = session
        self._config = config
        # The id of a call or a gate is its position in the list.
        self._calls: list[Call] = []
        self._gates: list[Gate] = []

    def get_config(self) -> ChildConfig:
        return self._config

    def load_failed(self, error: HarnessError) -> None:
        self._worker.result = AgentResult(error=error)

    def returned(self, result: pickling.PickledResult) -> None:
        self._worker.result = pickling.load_result(result)
        self._worker.on_return(self._worker.result)

    def done(self, new_libraries: list[str]) -> None:
        self._worker.server.libraries_to_preload += new_libraries
        self._worker.ended.set()

    def open_call(self, request: WireRequest | FunctionRequest, parent: int | None) -> OpenedCall:
        call = self._session.open(request, parent)
        self._calls.append(call)
        return OpenedCall(
            len(self._calls) - 1, call.index, self._make_portable(call.delivery), call.buffered, call.outgoing
        )

    def call_is_queued(self, call_id: int, can_wait: bool) -> tuple[bool, PortableDelivery | None, bool]:
        call = self._calls[call_id]
        return call.is_queued(can_wait=can_wait), self._make_portable(call.delivery), call.buffered

    def call_head(self, call_id: int, status: int, headers: Headers) -> None:
        self._calls[call_id].head(status, headers)

    def call_data(self, call_id: int, chunk: bytes) -> None:
        self._calls[call_id].data(chunk)

    def call_item(self, call_id: int, value: Json) -> None:
        self._calls[call_id].item(value)

    def call_result(self, call_id: int, value: Json, error: Raised | None, generator: bool) -> None:
        self._calls[call_id].result(value, error, generator=generator)

    def call_finish(self, call_id: int, ending: Ending, detail: str | None) -> PortableDelivery | None:
        return self._make_portable(self._calls[call_id].finish(ending, detail))

    def call_holding(self, call_id: int) -> None:
        self._calls[call_id].holding()

    def call_overrun(self, call_id: int) -> None:
        self._calls[call_id].overrun()

    def call_delivered(self, call_id: int, ending: Ending) -> None:
        self._calls[call_id].delivered(ending)

    def released_gates(self, gate_ids: list[int]) -> list[int]:
        return [gate_id for gate_id in gate_ids if self._gates[gate_id].done()]

    def now(self) -> float:
        return self._session.now()

    def cut(self, status: Status, reason: str) -> None:
        self._session.cut(status, reason)

    def hang(self) -> None:
        self._session.hang()

    def report(self, kind: ReportKind, message: str) -> None:
        self._session.report(kind, message)

    def note_servers(self) -> None:
        self._session.note_servers()

    def note_left(self, template: str, name: str) -> None:
        self._session.note_left(template, name)

    def note_problem(self, kind: ProblemKind, message: str, at_last_call: bool) -> None:
        self._session.note_problem(kind, message, at_last_call=at_last_call)

    def note_stop(self, how: str) -> None:
        self._session.note_stop(how)

    def is_stop_noted(self) -> bool:
        with self._session.pipeline.lock:
            return self._session.is_stop_noted()

    def end_of_calls_in_flight(self, moment: float) -> float:
        return self._session.end_of_calls_in_flight(moment)

    def proxy_address(self) -> tuple[int, str]:
        return self._session.owner.proxy_address()

    def child_environment(self, base: dict[str, str], scope: Scope) -> dict[str, str]:
        return self._session.owner.child_environment(base, scope)

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        return self._session.owner.intend(message)

    def poll(self) -> PollResult:
        return self._session.owner.poll()

    def skip(self, seconds: float) -> None:
        self._session.owner.skip(seconds)

    def get_token(self) -> str | None:
        if self._worker.is_overlapping:
            return None
        return self._session.owner.token

    def _make_portable(self, delivery: Delivery | None) -> PortableDelivery | None:
        if delivery is None:
            return None
        if not delivery.gates:
            return PortableDelivery(delivery, ())
        numbered = []
        for position, original in delivery.gates:
            numbered.append((position, len(self._gates)))
            self._gates.append(original)
        return PortableDelivery(replace(delivery, gates=()), tuple(numbered))
