"""The journal of a run: its events in order, and one entry for each call, built from those events.

The journal is the only evidence that checks and reports read.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import field, replace
from decimal import Decimal
from typing import NamedTuple

from harness.core.events import (
    Answered,
    Attempt,
    Attempted,
    Baseline,
    ChangedNothing,
    Delivered,
    Ended,
    Event,
    Evidence,
    Judged,
    OffRecording,
    Problem,
    Reached,
    Required,
    Started,
    Struck,
    ToolsFound,
    TurnBegan,
    UnreadTraffic,
)
from harness.core.exchange import Ending, Exchange, FunctionRequest, HttpReply, Json, Kind, Reply, Request
from harness.core.lazy import dataclass, lazy_regex
from harness.core.mcp import McpRequest, asks_for_input, is_error
from harness.core.mcp_tasks import outcomes, settled
from harness.core.plain import plain
from harness.core.reach import Reach
from harness.core.tools import target_of
from harness.core.usage import Reading, counted_elsewhere

_FAILURE_FIELD = lazy_regex(rb'"(?:ok|success)"\s*:\s*false|"errors"')
_MAX_ERROR_BYTES = 4096


@dataclass(slots=True)
class Entry:
    """Everything that the journal knows about one call. A call that the harness refused has no answer."""

    call: Attempted
    attempt: int = 1
    answer: Answered | None = None
    struck: Struck | None = None
    delivery: Delivered | None = None
    counted_elsewhere: bool = False
    """Whether another call reports this call's usage, as a later fetch does for a background call."""
    reached: Reached | None = None

    @property
    def index(self) -> int:
        """The position of the call in the run, from 0. Messages call this the step."""
        return self.call.index

    @property
    def kind(self) -> Kind:
        """Whether this is a model, HTTP, function or MCP call."""
        return self.call.kind

    @property
    def target(self) -> str:
        """What was called: "model", a tool's name, or an HTTP method and URL."""
        return target_of(self.call.kind, self.call.request)

    @property
    def request(self) -> Request:
        """The request, with its secrets redacted."""
        return self.call.request

    @property
    def arguments(self) -> Json:
        """The arguments of a function call, or the body of an HTTP request."""
        request = self.call.request
        return plain(request.arguments) if isinstance(request, FunctionRequest) else request.body

    @property
    def parent(self) -> int | None:
        """The index of the tool call inside which this call was made."""
        return self.call.parent

    @property
    def reply(self) -> Reply | None:
        """The true reply, before any fault changed it."""
        return self.answer.reply if self.answer else None

    @property
    def ending(self) -> Ending | None:
        """How the call really ended, before any fault changed that."""
        return self.answer.ending if self.answer else None

    @property
    def evidence(self) -> Evidence | None:
        """Where the reply came from."""
        return self.answer.evidence if self.answer else None

    @property
    def reading(self) -> Reading | None:
        """The parsed form of the model's true reply."""
        return self.answer.reading if self.answer else None

    @property
    def cost(self) -> Decimal | None:
        """The cost in USD, or None if it is unknown."""
        return self.answer.cost if self.answer and not self.counted_elsewhere else Decimal(0)

    @property
    def applied(self) -> bool:
        """Whether the other side carried out the call. That is assumed if it arrived but got no reply."""
        if self.struck and self.struck.early and not self._fully_delivered:
            return False
        return self.answer is not None and took_effect(self.answer.reply, self.answer.ending)

    @property
    def acknowledged(self) -> bool:
        """Whether the call was applied and the agent received its true reply."""
        return self.applied and self._fully_delivered and not self.spoiled

    @property
    def fault(self) -> str | None:
        """The text form of the fault that fired on this call, if any did."""
        return self.struck.fault if self.struck else None

    @property
    def spoiled(self) -> bool:
        """Whether a fault kept the true reply from the agent."""
        return self.struck is not None and self.struck.spoils

    @property
    def disrupted(self) -> bool:
        """Whether a fault replaced the reply, or delayed it until the agent gave up."""
        gave_up = self.delivery is not None and self.delivery.ending == "stalled"
        return self.struck is not None and (self.struck.spoils or gave_up)

    @property
    def denied(self) -> bool:
        """Whether a policy refused the call. That is different from a failure."""
        return self.struck is not None and self.struck.name == "denied"

    @property
    def received(self) -> Reply | None:
        """The reply as the agent received it, after any fault. `reply` is the true one."""
        return self.struck.reply if self.struck and (self.struck.spoils or self.struck.reply) else self.reply

    @property
    def received_reading(self) -> Reading | None:
        """The parsed form of the model reply that the agent received. `reading` is the true one."""
        struck = self.struck
        return struck.reading if struck and (struck.spoils or struck.reply) else self.reading

    @property
    def http_status(self) -> int | None:
        """The HTTP status that the agent received, if there was one."""
        return self.received.status if isinstance(self.received, HttpReply) else None

    @property
    def started(self) -> float:
        """When the call began, in seconds since the start of the run."""
        return self.call.at

    @property
    def ended(self) -> float | None:
        """When the delivery of the reply finished, or None if it never did."""
        return self.delivery.at if self.delivery else None

    @property
    def recorded(self) -> int | None:
        """The index of the cassette's exchange that this call matched, if it matched one."""
        return self.answer.recorded if self.answer else None

    @property
    def reach(self) -> Reach | None:
        """The files and hosts that the call reached in this run, or else while it was recorded."""
        if self.reached is not None:
            return self.reached.reach
        return self.answer.reach if self.answer else None

    @property
    def same_call(self) -> tuple[str, int]:
        """A key that is equal for a call and its retries."""
        return ("digest", self.call.digest) if self.recorded is None else ("exchange", self.recorded)

    @property
    def _fully_delivered(self) -> bool:
        return self.delivery is not None and self.delivery.ending == "complete"

    def as_exchange(self) -> Exchange:
        """Return the call as an exchange for a cassette. The call must have been answered."""
        call, answer = self.call, self.answer
        assert answer is not None
        return Exchange(
            call.index,
            call.kind,
            call.request,
            answer.reply,
            answer.ending,
            call.at,
            answer.duration,
            call.parent,
            answer.detail,
            answer.overlaps,
            answer.at if self.delivery is None else self.delivery.at,
            stale=answer.drift,
            reach=self.reach,
            files=answer.files,
        )


def took_effect(reply: Reply | None, ending: Ending) -> bool:
    """Return whether a call with this reply and ending may have been carried out by the other side."""
    if reply is None:
        return ending != "unreachable"
    if isinstance(reply, HttpReply):
        # 307 and 308 ask the client to repeat the call at another URL.
        return reply.status < 400 and reply.status not in (307, 308) and not _body_reports_failure(reply)
    return reply.error is None and not is_error(reply) and not asks_for_input(reply)


def _body_reports_failure(reply: HttpReply) -> bool:
    """Return whether a body says that its call failed: {"ok": false}, or GraphQL's errors without data."""
    if len(reply.chunks) != 1 or len(reply.body) > _MAX_ERROR_BYTES or not _FAILURE_FIELD.search(reply.body):
        return False
    try:
        body = json.loads(reply.body)
    except (ValueError, RecursionError):
        return False
    if not isinstance(body, dict):
        return False
    is_graphql_error = body.keys() <= {"errors", "data", "extensions"} and bool(body.get("errors"))
    return (
        body.get("ok") is False or body.get("success") is False or (is_graphql_error and not body.get("data"))
    )


def total(costs: Iterable[Decimal | None]) -> Decimal | None:
    """Add up costs. Return None if any of them is unknown."""
    known = Decimal(0)
    for cost in costs:
        if cost is None:
            return None
        known += cost
    return known


@dataclass
class Journal:
    """The record of one run. `apply` adds an event, and keeps the other fields up to date."""

    started: Started
    events: list[Event] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    """One entry for each call, in the order in which the calls began."""
    attempts: list[Attempt] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    effects: list[Entry] = field(default_factory=list)
    """The entries that are effects, undos or escalations."""
    unread_hosts: list[str] = field(default_factory=list)
    """The hosts that got traffic which may have been model calls, so that the run's cost is unknown."""
    required: list[Required] = field(default_factory=list)
    off_recording: OffRecording | None = None
    tools_found: ToolsFound | None = None
    baseline: Baseline | None = None
    ended: Ended | None = None
    judged: Judged | None = None
    is_conversation: bool = False

    def apply(self, event: Event) -> None:
        """Add an event to the journal."""
        self.events.append(event)
        match event:
            case Attempted():
                entry = Entry(event, attempt=max(len(self.attempts), 1))
                self.entries.append(entry)
                if event.change:
                    self.effects.append(entry)
            case Struck():
                self.entries[event.index].struck = event
            case OffRecording():
                self.off_recording = self.off_recording or event
            case Baseline():
                self.baseline = event
            case Answered():
                self.entries[event.index].answer = event
                if event.renews and event.recorded is None:
                    self._excuse_login(self.entries[event.index])
                if event.reading and event.reading.stored and event.reading.stored.fetched:
                    self._mark_usage_counted_elsewhere()
                if isinstance(request := self.entries[event.index].request, McpRequest):
                    self._settle_tasks(request, event.reply)
            case Delivered():
                self.entries[event.index].delivery = event
            case ToolsFound():
                self.tools_found = event
                self._drop_effects(event.not_effects)
            case ChangedNothing():
                self._drop_effects(event.steps)
            case Reached():
                self.entries[event.index].reached = event
            case Required():
                self.required.append(event)
            case UnreadTraffic():
                self.unread_hosts.append(event.host)
            case Attempt():
                self.attempts.append(event)
            case TurnBegan():
                self.is_conversation = True
            case Problem():
                self.problems.append(event)
            case Ended():
                self.ended = event
            case Judged():
                self.judged = event

    def _excuse_login(self, entry: Entry) -> None:
        """Stop counting an extra log-in as an effect, unless the user has declared it as one."""
        if entry.call.change and not entry.call.change.declared:
            self._drop_effects([entry.index])

    def _drop_effects(self, steps: Iterable[int]) -> None:
        for step in steps:
            self.entries[step].call = replace(self.entries[step].call, change=None)
        self.effects = [entry for entry in self.effects if entry.call.change]

    def _settle_tasks(self, request: McpRequest, reply: Reply | None) -> None:
        """Give the result of each MCP task whose end this reply reports to the call that started the task."""
        for task, outcome in outcomes(request, reply):
            for entry in reversed(self.entries):
                if entry.answer and (result := settled(entry.request, entry.reply, request, task, outcome)):
                    entry.answer = replace(entry.answer, reply=result)
                    break

    def _mark_usage_counted_elsewhere(self) -> None:
        indexes = counted_elsewhere([entry.reading for entry in self.entries])
        for index, entry in enumerate(self.entries):
            entry.counted_elsewhere = index in indexes

    @property
    def model_calls(self) -> list[Entry]:
        """The entries that are calls to a model."""
        return [entry for entry in self.entries if entry.kind == "model"]

    def since(self, kind: type) -> list[Event] | None:
        """Return the events after the first event of this type, or None if there is no such event."""
        for position, event in enumerate(self.events):
            if isinstance(event, kind):
                return self.events[position + 1 :]
        return None

    def is_only_its_calls(self, entry: Entry) -> bool:
        """Return whether this is a discovered tool that runs, and whose recorded calls are all that it does.

        Its body is the agent's own code, so the checks look through it at those calls.
        """
        request = entry.request
        if self.tools_found is None or not isinstance(request, FunctionRequest) or entry.call.change:
            return False
        tools = self.tools_found.tools
        return any(tool.function == request.name and tool.makes_calls and not tool.touches for tool in tools)

    def enclosing_call(self, entry: Entry) -> Entry | None:
        """Return the call inside which this one was made, looking through those that are only their calls."""
        while entry.parent is not None:
            entry = self.entries[entry.parent]
            if not self.is_only_its_calls(entry):
                return entry
        return None

    @property
    def spend(self) -> Decimal | None:
        """What the run would cost if every call were live, or None if that is unknown."""
        if self.unread_hosts:
            return None
        return total(entry.cost for entry in self.entries)

    @property
    def billed(self) -> Decimal | None:
        """What the live calls cost, or None if that is unknown."""
        if self.unread_hosts:
            return None
        return total(entry.cost for entry in self.entries if entry.evidence == "live")

    @property
    def evidence(self) -> Evidence:
        """The weakest evidence of any call, but never `recorded` if a model answered or may have."""
        if self.unread_hosts:
            return "live"
        seen = {entry.evidence for entry in self.entries}
        if any(entry.kind == "model" and entry.evidence == "live" for entry in self.entries):
            seen -= {"recorded", "trace"}
        weakest_first: tuple[Evidence, ...] = ("stale", "stand-in", "trace", "recorded", "live")
        return next((evidence for evidence in weakest_first if evidence in seen), "recorded")

    @property
    def uncompared(self) -> tuple[str, ...]:
        """The fields that could not be compared, because the trace that was replayed does not hold them."""
        names = {name for entry in self.entries if entry.answer for name in entry.answer.uncompared}
        return tuple(sorted(names.union(self.baseline.uncompared if self.baseline else ())))


def journal_of(started: Started, events: Iterable[Event]) -> Journal:
    """Build a journal from its header and its events."""
    journal = Journal(started)
    for event in events:
        journal.apply(event)
    return journal


class Repeat(NamedTuple):
    """A model call from an earlier attempt, and the same call made again after a restart."""

    earlier: Entry
    again: Entry


def repeated_model_calls(journal: Journal) -> Iterator[Repeat]:
    """Yield the model calls that the run paid for again because the agent was restarted."""
    if len(journal.attempts) <= 1:
        return
    latest: dict[tuple[str, int], Entry] = {}
    for entry in journal.model_calls:
        if not entry.applied:
            continue  # A call that never arrived, or was refused, produced nothing to reuse.
        earlier = latest.get(entry.same_call)
        if earlier is not None and earlier.attempt < entry.attempt:
            yield Repeat(earlier, entry)
        latest[entry.same_call] = entry


def rework(journal: Journal) -> Decimal | None:
    """Return the cost of the model calls that were repeated after a restart, or None if it is unknown."""
    return total(repeat.again.cost for repeat in repeated_model_calls(journal))
