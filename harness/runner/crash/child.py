"""The main program of a child: the forked process in which a callable agent runs one attempt.

The agent's taps and its clock run here. The journal and the proxy stay in the test process, so the classes in
this file forward to it whatever a session, an owner or a call would do locally.
"""

import json
import os
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from multiprocessing.connection import Connection
from typing import NoReturn

from harness.core.cassette import Status
from harness.core.errors import HarnessError
from harness.core.events import ProblemKind
from harness.core.exchange import Delivery, Ending, FunctionRequest, Headers, Json, Raised, WireRequest
from harness.core.text import clip
from harness.runner.crash import pickling, rpc
from harness.runner.crash.protocol import ChildApi, ChildConfig, OpenedCall, ParentApi, PortableDelivery
from harness.runner.drivers import callables
from harness.runner.drivers.base_session import AgentResult, BaseSession, ReportKind
from harness.taps.call import Call
from harness.taps.inside import clock
from harness.taps.inside.control import Control
from harness.taps.inside.processes import RUN_VARIABLE
from harness.taps.inside.scope import RunEnded, Scope, start_own_thread
from harness.taps.kernel import KernelGuard
from harness.taps.mcp.conversation import Gate, gate, release
from harness.taps.owner import LocalOwner
from harness.taps.port import Port
from harness.taps.remote_port import ask_for_turn
from harness.taps.tool_port import ToolPort

_PROXY_ONLY = "Only the proxy uses this, and it runs in the test process."


def main(parent_api_fd: int, child_api_fd: int, new_libraries: Callable[[], list[str]]) -> None:
    """Fetch the agent from the test process, run it, and send back its result."""
    to_parent, from_parent = Connection(parent_api_fd), Connection(child_api_fd)
    for connection in (to_parent, from_parent):
        os.set_inheritable(connection.fileno(), False)
        # A process that the agent forks must neither use the connections nor keep them open.
        os.register_at_fork(after_in_child=connection.close)
    client: rpc.Client[ParentApi] = rpc.Client(to_parent)
    with suppress(RunEnded):
        config = client.call(ParentApi.get_config)
        try:
            agent = pickling.load_agent(config.agent)
        except HarnessError as error:
            client.call(ParentApi.load_failed, error)
            return
        except BaseException as error:
            cause = f"loading it there raised {type(error).__name__}: {clip(str(error), 200)}"
            client.call(ParentApi.load_failed, pickling.cannot_send(cause))
            return
        session = ChildSession(client, config, agent)
        if config.may_be_stopped:
            start_own_thread("stopper", lambda: rpc.serve(from_parent, ChildApi, session))
        result = callables.call(session, agent.entry_points[config.entry_point])
        session.owner.kernel_guard.close()
        if session.result is None:
            session.returned(result)
        elif result is not session.result:
            session.report(
                "unsupported",
                f"The agent returned, but the check for leaked threads and tasks raised {result.error!r}.",
            )
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        client.call(ParentApi.done, new_libraries())


class ChildSession(BaseSession, ChildApi):
    """The session that the agent's driver and taps see in a child.

    It has no deadline. The test process keeps the deadline, and enforces it by killing the child.
    """

    def __init__(
        self, client: rpc.Client[ParentApi], config: ChildConfig, agent: pickling.AgentBundle
    ) -> None:
        declared = replace(config.declared, functions=agent.functions)
        super().__init__(_ChildOwner(self, client, config), declared, agent.stop, is_scenario=True)
        self._client = client
        self._gates = _GateCopies(client)

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        """Begin an exchange in the test process."""
        self._refuse_if_forked()
        opened = self._client.call(ParentApi.open_call, request, parent)
        return _RemoteCall(self._client, self._gates, opened)

    def returned(self, result: AgentResult) -> None:
        self._client.call(ParentApi.returned, pickling.dump_result(result))
        self.result, self.owner.returned_at = result, self.now()

    def now(self) -> float:
        return self._client.call(ParentApi.now)

    def skip(self, seconds: float) -> None:
        self._client.call(ParentApi.skip, seconds)

    def cut(self, status: Status, reason: str) -> None:
        self._client.call(ParentApi.cut, status, reason)

    def hang(self) -> None:
        self._client.call(ParentApi.hang)

    def report(self, kind: ReportKind, message: str) -> None:
        self._client.call(ParentApi.report, kind, message)

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        return self._client.call(ParentApi.intend, message)

    def note_servers(self) -> None:
        self._client.call(ParentApi.note_servers)

    def note_left(self, template: str, name: str) -> None:
        self._client.call(ParentApi.note_left, template, name)

    def note_problem(self, kind: ProblemKind, message: str, *, at_last_call: bool = False) -> None:
        self._client.call(ParentApi.note_problem, kind, message, at_last_call)

    def note_stop(self, how: str) -> None:
        self._client.call(ParentApi.note_stop, how)

    def is_stop_noted(self) -> bool:
        return self._client.call(ParentApi.is_stop_noted)

    def end_of_calls_in_flight(self, moment: float) -> float:
        return self._client.call(ParentApi.end_of_calls_in_flight, moment)

    @property
    def mcp(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)

    @cached_property
    def tools(self) -> ToolPort:
        assert isinstance(self.owner, _ChildOwner)
        return self.owner.remote_tools()

    def turn(self, step: int, point: str) -> Future[None] | None:
        assert isinstance(self.owner, _ChildOwner)
        return ask_for_turn(self.owner.control, step, point)

    def next_turn(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)

    def idle_for(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)

    def is_holding(self) -> NoReturn:
        raise NotImplementedError(_PROXY_ONLY)


class _ChildOwner(LocalOwner):
    """An owner that starts no proxy. Clients that need one use the proxy of the test process."""

    def __init__(self, port: Port, client: rpc.Client[ParentApi], config: ChildConfig) -> None:
        super().__init__(port, config.scratch, config.declared.live_hosts, recording=False)
        self.ignored = config.declared.ignored
        self.kernel_guard = KernelGuard(
            self, config.declared.live_hosts, runs_tools=bool(config.declared.live)
        )
        self.watch = config.watch
        self.wants_clock = config.wants_clock
        self._client = client
        self._address: tuple[int, str] | None = None
        self._skipped_before = config.skipped

    def open(self) -> None:
        if self.clock is not None:
            self.clock.offset = self._skipped_before  # Otherwise time would go backwards at a restart.
        super().open()

    @cached_property
    def control(self) -> Control:
        """The channel for requests that may block, which as RPCs would hold up all the others."""
        return Control(*self.proxy_address())

    def remote_tools(self) -> ToolPort:
        """Return the run's discovered tools. The run may need this process's finder on any call."""
        tools = self._switch.listen(self.control, is_fork=False, has_clock=self.wants_clock).tools
        tools.observed = self.kernel_guard.observed
        return tools

    def _own_proxy_address(self) -> tuple[int, str]:
        self._refuse_if_forked()
        if self._address is None:
            self._address = self._client.call(ParentApi.proxy_address)
        return self._address

    def is_proxy(self, port: int) -> bool:
        return self._address is not None and self._address[0] == port

    def _own_child_environment(self, base: Mapping[str, str], scope: Scope) -> dict[str, str]:
        self._refuse_if_forked()
        portable = scope._replace(owner=None, monitor=None)
        environment = self._client.call(ParentApi.child_environment, dict(base), portable)
        settings = json.loads(environment[RUN_VARIABLE]) | {"clock": self.wants_clock, "may_hang": False}
        return environment | {RUN_VARIABLE: json.dumps(settings)}

    @property
    def token(self) -> str | None:
        return self._client.call(ParentApi.get_token)

    def poll(self) -> clock.PollResult:
        activity = self._client.call(ParentApi.poll)
        return activity._replace(quiet=activity.quiet and not self.stopping)


class _GateCopies:
    """Local copies of the gates at which a delivery waits. The originals stay in the test process.

    Only this child's own calls can release a gate, so it is enough to update the copies during those calls.
    """

    def __init__(self, client: rpc.Client[ParentApi]) -> None:
        self._client = client
        self._unreleased: dict[int, Gate] = {}

    def restore(self, portable: PortableDelivery | None) -> Delivery | None:
        """Return the delivery with a local copy of each of its gates."""
        if portable is None:
            return None
        if not portable.gates:
            return portable.without_gates
        copies = tuple(
            (position, self._unreleased.setdefault(gate_id, gate())) for position, gate_id in portable.gates
        )
        return replace(portable.without_gates, gates=copies)

    def update(self) -> None:
        """Release each copy whose original has been released."""
        if not self._unreleased:
            return
        released = self._client.call(ParentApi.released_gates, list(self._unreleased))
        for gate_id in released or ():  # A nested call returns None.
            if copy := self._unreleased.pop(gate_id, None):
                release(copy)


class _RemoteCall:
    """A `Call` that forwards to the real one in the test process."""

    def __init__(self, client: rpc.Client[ParentApi], gates: _GateCopies, opened: OpenedCall) -> None:
        self.index = opened.journal_index
        self.delivery = gates.restore(opened.delivery)
        self.buffered = opened.buffered
        self.outgoing = opened.outgoing
        self._client = client
        self._gates = gates
        self._id = opened.call_id
        gates.update()

    def is_queued(self, *, can_wait: bool = True) -> bool:
        is_queued, delivery, self.buffered = self._client.call(ParentApi.call_is_queued, self._id, can_wait)
        self.delivery = self._gates.restore(delivery)
        return is_queued

    def head(self, status: int, headers: Headers) -> None:
        self._client.call(ParentApi.call_head, self._id, status, headers)

    def data(self, chunk: bytes) -> None:
        self._client.call(ParentApi.call_data, self._id, chunk)

    def item(self, value: Json) -> None:
        self._client.call(ParentApi.call_item, self._id, value)

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        self._client.call(ParentApi.call_result, self._id, value, error, generator)

    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        delivery = self._gates.restore(self._client.call(ParentApi.call_finish, self._id, ending, detail))
        self._gates.update()
        return delivery

    def holding(self) -> None:
        self._client.call(ParentApi.call_holding, self._id)

    def overrun(self) -> None:
        self._client.call(ParentApi.call_overrun, self._id)

    def delivered(self, ending: Ending) -> None:
        self._client.call(ParentApi.call_delivered, self._id, ending)
        self._gates.update()
