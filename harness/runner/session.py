"""A run in progress. The taps pass each call to the session, which passes it to the pipeline."""

import os
import platform
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from harness.core.cassette import Status
from harness.core.errors import UsageError
from harness.core.events import Event, Problem, Returned, Started
from harness.core.exchange import FunctionRequest, Json, WireRequest
from harness.core.journal import Journal
from harness.core.mcp import PREFIX
from harness.core.text import listed
from harness.core.tools import short_name
from harness.core.version import __version__
from harness.dialects.hosted_calls import hosted_names
from harness.engine.call_order import Point
from harness.engine.discovery import ToolDiscovery
from harness.engine.matching.misses import describe_call
from harness.engine.model_calls import conversation_of
from harness.engine.pipeline import Pipeline
from harness.engine.secrets.redaction import Redactor
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.tool_registry import address
from harness.runner.drivers.base_session import AgentResult, PipelineSession, ReportKind
from harness.runner.last_turn import LastRequest, LastTurn
from harness.runner.spec import RunSpec
from harness.runner.storage import RunStorage
from harness.store.journals import new_id
from harness.store.lines import display_path
from harness.taps.call import Call, UnrecordedCall
from harness.taps.functions import name_of
from harness.taps.inside.clock import real
from harness.taps.inside.clock.cpu_wait import cpu_times, cpu_wait_since
from harness.taps.inside.scope import OUTSIDE, RunEnded, entered
from harness.taps.kernel import KernelGuard, why_unavailable
from harness.taps.mcp.connections import McpConnections
from harness.taps.owner import LocalOwner
from harness.taps.racing_calls import RacingCalls
from harness.taps.turn_scheduler import TurnScheduler

if TYPE_CHECKING:
    from harness.runner.reach import ReachRecorder
    from harness.runner.skipping import SkipPolicy
    from harness.runner.watch import StateWatcher

_LATE_CALL_ADVICE = "Make the agent wait for its threads and tasks, or stop them, before it returns."
_SERVER_PROCESS = "the process of the MCP server {}"
_MCP_CLOSE_TIMEOUT = 0.5
"""Real seconds to wait for an MCP connection that is being closed."""


class Session(PipelineSession):
    """One run, from just before its agent starts until its journal is complete."""

    def __init__(self, spec: RunSpec) -> None:
        mode, declared = spec.mode, spec.declared
        owner = LocalOwner(self, spec.scratch, declared.live_hosts, recording=mode.goes_live)
        super().__init__(owner, declared, spec.options.stop, is_scenario=mode.is_scenario)
        self.spec = spec
        self.series = spec.series
        self.has_deadline = mode.has_deadline
        owner.ignored = declared.ignored
        owner.is_clean_replay = not (self.has_deadline or mode.goes_live) and hasattr(os, "fork")
        owner.wants_clock = owner.is_clean_replay or (self.has_deadline and not mode.writes_cassette)
        runs_tools = mode.goes_live or bool(declared.live)
        owner.kernel_guard = KernelGuard(
            owner, declared.live_hosts, self._excuse_child, runs_tools=runs_tools
        )
        self.skipped = 0.0
        """Seconds by which the run's clock is ahead of real time."""
        self.grace = 0.0
        """Real seconds on top of the deadline, while the agent is starting again."""
        self.may_skip: Callable[[], bool] = lambda: True
        """Returns False while the run's clock must keep to real time."""
        self.last_turn: LastTurn | None = None
        self.followers: list[Callable[[Event], None]] = []
        """Each is called with an event once that is on disk."""
        self.mcp = self._connect_mcp()

        first_secret = max((cassette.highest_secret for cassette in mode.known_cassettes), default=0) + 1
        replayed = None if mode.writes_cassette else mode.cassette
        redactor = Redactor(dict(os.environ), spec.options.redact, first_secret, replayed)
        scrubber = Scrubber(redactor, str(spec.scratch))
        journal = Journal(_started(spec, scrubber))
        parts = mode.build_parts(scrubber, journal, spec.started_at)
        self.tools = ToolDiscovery(
            parts.tool_registry,
            declared.stored,
            mode.cassette,
            self.mcp.catalogue.names,
            is_recording=mode.observes_tools,
            live_hosts=declared.live_hosts,
        )
        self.racing_calls = RacingCalls(owner, self.job)
        self.followers += [self.tools.follow, self.racing_calls.follow]
        self._watcher = _state_watcher(spec, journal.started.run_id)
        self.storage = RunStorage(spec, journal.started, scrubber.redactor)
        self._searches: set[int] = set()
        """The model calls whose tools are being looked for."""
        self._cpu_times = cpu_times()
        self._time_in_skipped_waits = 0.0
        """The real time that may have passed inside waits which were then skipped. It delayed nothing."""
        self._began = self._last_event_at = self._last_skip_at = real.monotonic()
        recordings = [cassette.trunk for cassette in mode.known_cassettes]
        recordings += [branch.exchanges for cassette in mode.known_cassettes for branch in cassette.branches]
        self.pipeline = Pipeline(journal, parts, self.now, self._on_event, recordings)
        self._reach: ReachRecorder | None = None
        if runs_tools:
            from harness.runner import reach

            self._reach = reach.ReachRecorder(spec, self.pipeline, owner.kernel_guard)
            self.tools.on_reached = self._reach.add
        self._this_thread = threading.local()
        self._turns = TurnScheduler(self.pipeline, owner)
        if self._watcher is not None:
            owner.watch = self._watcher.settings()
            self._watcher.begin(self.pipeline)
            self.followers.append(self._watcher.follow)
            spec.workspaces.append(self._watcher.workspace)

    @property
    def journal(self) -> Journal:
        return self.pipeline.journal

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        """Begin a call. Raises RunEnded if the run is over, or if this call ends it."""
        self._refuse_if_forked()
        if isinstance(request, WireRequest):
            if self.owner.app_port is not None and self.owner.is_app(*address(request.url)):
                return UnrecordedCall(None)  # A child process, such as curl, is calling the app.
            if self.declared.is_ignored(request.url):
                return self.pipeline.ignore()
            if self.pipeline.parts.injector:
                self._this_thread.wire = request  # An MCP call comes back here without its HTTP request.
            if mcp_call := self.mcp.over_http(request, parent):
                return mcp_call
        opened: Call | None = None
        with entered(OUTSIDE), self.pipeline.lock:
            if self.owner.closed:
                late = describe_call(*self.pipeline.parts.intake.request(request))
                message = f"After the run had ended, the agent called {late}. {_LATE_CALL_ADVICE}"
                self.pipeline.problem("late", message)
            elif self.last_turn and self.last_turn.refusals:
                if not self.last_turn.is_exhausted:
                    return self.last_turn.refuse(request)
            elif not self.over.is_set() and not self.has_missed:
                if injector := self.pipeline.parts.injector:
                    injector.credentials.note_request(getattr(self._this_thread, "wire", None))
                try:
                    call: Call = self.pipeline.open(request, parent)
                except LastRequest:
                    assert self.last_turn is not None
                    return self.last_turn.refuse(request)
                if not self.pipeline.must_end:
                    opened = call
        if opened is not None:
            self._reconcile_tools(opened)
            return opened
        if not self.owner.closed:
            is_off = self.has_missed or self.journal.off_recording is not None
            self.cut("failed", "it left the recording" if is_off else "the harness ended it at a ceiling")
        raise RunEnded

    def begin_last_turn(self) -> None:
        """Answer no call from the next model request on."""
        self.last_turn = LastTurn()
        self.followers.append(self.last_turn.follow)

    def returned(self, result: AgentResult) -> None:
        with self.pipeline.lock:
            if self.cut_short is None:
                self.result, self.owner.returned_at = result, self.now()
                cpu_wait = cpu_wait_since(self._cpu_times, real.monotonic() - self._began)
                cpu_wait = max(cpu_wait - self._time_in_skipped_waits, 0.0)
                self.pipeline.note(Returned(self.owner.returned_at, round(cpu_wait, 3)))

    def report(self, kind: ReportKind, message: str) -> None:
        """Record a problem that a tap has found, or traffic that it could not read."""
        if kind == "unread":
            self.pipeline.note_unread_traffic(message)
        else:
            self.pipeline.problem("late" if self.journal.ended else kind, message)

    def now(self) -> float:
        return real.monotonic() - self._began + self.skipped

    def skip(self, seconds: float) -> None:
        """Move the run's clock forward."""
        now = real.monotonic()
        self._time_in_skipped_waits += now - max(self._last_event_at, self._last_skip_at)
        self._last_skip_at = now
        self.skipped += seconds
        self.spec.mode.seconds_skipped = self.skipped
        if self.owner.is_clean_replay:
            self._skip_policy.count_skip()
        self._turns.wake()

    def turn(self, step: int, point: Point) -> Future[None] | None:
        """Return the gate at which an overlapping call must wait, or None if it may go on."""
        return self._turns.turn(step, point)

    def next_turn(self) -> float | None:
        """Return how far the run's clock may skip before a gate opens, or None if no call is at one."""
        is_careful = self.owner.is_clean_replay and not self.has_missed
        if not self.may_skip() or (is_careful and not self._skip_policy.may_skip()):
            return 0
        return self._turns.seconds_until_next()

    def idle_for(self) -> float:
        """Return the real seconds since the last event. The harness's own search for tools does not count."""
        return 0 if self._searches else real.monotonic() - self._last_event_at

    def is_holding(self) -> bool:
        """Return whether any call is being kept waiting."""
        return bool(self.pipeline.held)

    def hang(self) -> None:
        """End the run, because the clock has found that nothing can wake the agent."""
        if self.has_missed:
            self.end_after_miss()
        else:
            self.cut("hung", self._describe_wait("waits for ever"))

    def overdue(self) -> str | None:
        # The deadline is for waits that the clock cannot see. A recorded silence may take as long as it did.
        with self.pipeline.lock:
            answers = [self.journal.entries[call.index].answer for call in self.pipeline.held]
        injector = self.pipeline.parts.injector
        is_after_fault = injector is not None and injector.has_fired and not self.pipeline.is_waiting_on_live
        if (not answers and not is_after_fault) or self.pipeline.order.is_waiting:
            return None
        silence = max((answer.duration for answer in answers if answer), default=0)
        if self.idle_for() <= silence + self.grace + self.spec.options.deadline:
            return None
        remedy = "if it has a longer time limit that the harness cannot see, raise `deadline`"
        if failure := self.owner.clock and self.owner.clock.failure:
            remedy = f"the run's clock broke with {failure!r}, which is a bug in replay-harness"
        wait = self._describe_wait("was still waiting")
        return f"{wait} after {self.idle_for():.0f} s of real time ({remedy})"

    def cut(self, status: Status, reason: str) -> None:
        with self.pipeline.lock:
            if self.cut_short is not None or self.over.is_set():
                return
            self.cut_short = status, reason
        if (clock := self.owner.clock) is not None:
            if clock.is_clean:
                clock.refuses_replies = True  # The agent's clean-up may need its other waits.
            else:
                clock.end()
        self.over.set()
        self.on_cut_short()

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        """Handle a message from `harness.intent`."""
        return self._watcher.intend(message) if self._watcher else {}

    def note_servers(self) -> None:
        # A stdio server that the agent never ended would outlive it, and its client may wait for it for ever.
        if self.result is None:
            return
        self._wait_for_mcp_to_close()
        with self.mcp.lock:
            for connection in list(self.mcp.processes):
                self.note_left(_SERVER_PROCESS, connection.server)
                del self.mcp.processes[connection]
                connection.close("still open when the agent returned")

    def note_abandoned_servers(self) -> None:
        """Record the MCP servers that a command did not end before it exited."""
        self._wait_for_mcp_to_close()
        with self.mcp.lock:
            for server in self.mcp.abandoned:
                self.note_left(_SERVER_PROCESS, server)

    def close(self, result: AgentResult) -> None:
        """Stop taking calls, and end those that are still open."""
        if self.owner.clock is not None:
            self.owner.clock.stop()
        self._turns.close()
        if self._reach is not None:
            self._reach.close()
        self.owner.kernel_guard.close()
        self.owner.close_proxy()
        self.mcp.close()
        is_complete = self.spec.mode.learns_tools and self.result is not None and result.error is None
        if is_complete and (problem := self.declared.unknown_name(self.mcp.catalogue, self._knows_tool)):
            self.pipeline.problem("unsupported", problem)
        with self.pipeline.lock:
            self.owner.closed = True
            self.pipeline.close_calls()
        self.over.set()
        self.owner.close()

    def end_watching(self) -> None:
        """Scan watched state for the last time."""
        if self._watcher is not None:
            self._watcher.end()

    def remove_late_secrets(self) -> None:
        """Redact the secrets that became known only after they had been journalled."""
        self.pipeline.journal = self.storage.remove_late_secrets(self.journal)

    def _reconcile_tools(self, call: Call) -> None:
        """Discover a model call's tools, and end the run if its reply would make one run unseen."""
        entry = self.journal.entries[call.index]
        if entry.kind != "model":
            return
        with entered(OUTSIDE):  # Without the pipeline's lock, since a finder may wait for another process.
            self._searches.add(call.index)
            try:
                problem = self.tools.before_reply(entry)
            finally:
                self._last_event_at = real.monotonic()
                self._searches.discard(call.index)
        if problem is not None:
            self.pipeline.problem("bypass", problem, call.index)
            self.cut("failed", "a tool would have run unseen")
            raise RunEnded

    def _excuse_child(self, what: str | None) -> bool:
        """Return whether a child process may reach outside, because a tool that may do so is running."""
        if self.direct_calls:
            return True
        with self.pipeline.lock:
            running = [
                entry.request.name
                for entry in self.journal.entries
                if isinstance(entry.request, FunctionRequest) and not (entry.answer or entry.delivery)
            ]
        return self.tools.excuse(running, what)

    def _connect_mcp(self) -> McpConnections:
        mode, declared = self.spec.mode, self.declared

        def is_live(server: str, tools: set[str]) -> bool:
            verifies = self.spec.options.verify_reads and not mode.faults
            if mode.goes_live or verifies or any(PREFIX + tool in declared.live for tool in tools):
                return True
            return "://" in server and declared.is_live_host(*address(server))

        def learn_secrets(variables: Mapping[str, str]) -> None:
            with self.pipeline.lock:
                self.pipeline.parts.scrubber.redactor.add_variables(variables)

        def is_recorded(name: str) -> bool:
            if any(name in (tool.name, short_name(tool.function)) for tool in declared.stored):
                return True
            return any(
                name in conversation_of(call.kind, call.request).tools or name in hosted_names(call.reply)
                for call in recorded
                if call.kind == "model"
            )

        recorded = [exchange for cassette in mode.known_cassettes for exchange in cassette.trunk]
        connections = McpConnections(self, recorded, is_live, learn_secrets, recording=mode.writes_cassette)
        if not mode.learns_tools and (problem := declared.unknown_name(connections.catalogue, is_recorded)):
            raise UsageError(problem)
        return connections

    def _knows_tool(self, name: str) -> bool:
        replies = (entry.reply for entry in self.pipeline.journal.model_calls)
        return self.tools.knows(name) or any(name in hosted_names(reply) for reply in replies)

    def _wait_for_mcp_to_close(self) -> None:
        deadline = real.monotonic() + _MCP_CLOSE_TIMEOUT
        while self.mcp.processes and real.monotonic() < deadline:
            real.sleep(0.005)

    def _describe_wait(self, verb: str) -> str:
        with self.pipeline.lock:
            entries = [
                self.journal.entries[index] for index in sorted(call.index for call in self.pipeline.held)
            ]
        if not entries:
            return "the agent was blocked, but not on a model or tool call"
        calls = [f"step {entry.index}, {describe_call(entry.kind, entry.request)}" for entry in entries]
        return f"it {verb} on {listed(calls, 3)}"

    def _on_event(self, event: Event) -> None:
        self._last_event_at = real.monotonic()
        self.storage.add(event, self.journal)
        for follow in self.followers:
            follow(event)
        if isinstance(event, Problem) and event.kind == "miss":
            self._note_miss()

    def _note_miss(self) -> None:
        """Answer no more calls. The agent still gets the error, so that it can clean up as usual."""
        if not (self.has_missed or self.spec.mode.goes_live or self.owner.closed):
            self.has_missed = True
            if self.owner.clock is not None:
                self.owner.clock.note_miss()
            self.on_miss()

    @cached_property
    def _skip_policy(self) -> "SkipPolicy":
        from harness.runner.skipping import SkipPolicy

        cassette = self.spec.mode.cassette
        trunk = cassette.trunk if cassette else ()
        return SkipPolicy(self, trunk, verifies_reads=self.spec.options.verify_reads)


def _started(spec: RunSpec, scrubber: Scrubber) -> Started:
    return Started(
        run_id=new_id(datetime.fromtimestamp(real.timestamp(), UTC)),
        task=scrubber.text(spec.task),
        cassette=display_path(spec.mode.path),
        mode=spec.mode.label,
        started_at=spec.started_at,
        versions={"harness": __version__, "python": platform.python_version()},
        pid=os.getpid(),
        functions=tuple(map(name_of, spec.declared.functions)),
        faults=tuple(map(str, spec.mode.faults)),
        has_outcome=spec.options.outcome is not None,
        max_spend=spec.mode.max_spend,
        guard="hooks" if why_unavailable() else "kernel",
    )


def _state_watcher(spec: RunSpec, run_id: str) -> "StateWatcher | None":
    if not spec.options.watch:
        return None
    from harness.runner.watch import StateWatcher

    mode = spec.mode
    return StateWatcher(
        options=spec.options,
        root=spec.root,
        cassette_path=mode.path,
        scratch=spec.scratch,
        run_id=run_id,
        cassette=mode.cassette,
        updates=mode.updates_outcome,
        recording=mode.writes_cassette,
        goes_live=mode.goes_live,
    )
