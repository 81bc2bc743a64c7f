"""The journal: the events of one run, in order, and the entries that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal

from harness.core.events import (
    Answered,
    Attempt,
    Attempted,
    Baseline,
    Delivered,
    Ended,
    Event,
    Evidence,
    Judged,
    OffRecording,
    Problem,
    Started,
    Struck,
)
from harness.core.exchange import Ending, Exchange, FunctionRequest, HttpReply, Json, Kind, Reply, Request
from harness.core.mcp import asks_for_input, is_error
from harness.core.plain import plain
from harness.core.tools import target_of
from harness.core.usage import Reading, counted_elsewhere


@dataclass(slots=True)
class Entry:
    """One exchange, as the journal has it. A call that the harness refused has no answer."""

    call: Attempted
    attempt: int = 1
    answer: Answered | None = None
    struck: Struck | None = None
    delivery: Delivered | None = None
    counted_elsewhere: bool = False
    """Whether another call reports this one's usage, as a fetch does for a call in the background."""

    @property
    def index(self) -> int:
        return self.call.index

    @property
    def kind(self) -> Kind:
        return self.call.kind

    @property
    def target(self) -> str:
        return target_of(self.call.kind, self.call.request)

    @property
    def request(self) -> Request:
        return self.call.request

    @property
    def arguments(self) -> Json:
        """A function's arguments, or a request's body."""
        request = self.call.request
        return plain(request.arguments) if isinstance(request, FunctionRequest) else request.body

    @property
    def parent(self) -> int | None:
        return self.call.parent

    @property
    def reply(self) -> Reply | None:
        return self.answer.reply if self.answer else None

    @property
    def ending(self) -> Ending | None:
        return self.answer.ending if self.answer else None

    @property
    def evidence(self) -> Evidence | None:
        return self.answer.evidence if self.answer else None

    @property
    def reading(self) -> Reading | None:
        return self.answer.reading if self.answer else None

    @property
    def cost(self) -> Decimal | None:
        return self.answer.cost if self.answer and not self.counted_elsewhere else Decimal(0)

    @property
    def applied(self) -> bool:
        """Whether the other side did what was asked. A reply that never came leaves that possible."""
        if self.struck and self.struck.early and not self._got_through:
            return False
        return self.answer is not None and took_effect(self.answer.reply, self.answer.ending)

    @property
    def acknowledged(self) -> bool:
        """Whether the agent was told so."""
        return self.applied and self._got_through and not self.spoiled

    @property
    def fault(self) -> str | None:
        return self.struck.fault if self.struck else None

    @property
    def spoiled(self) -> bool:
        """Whether a fault kept the true reply from the agent."""
        return self.struck is not None and self.struck.spoils

    @property
    def disrupted(self) -> bool:
        """Spoiled, or so late that the agent gave up on it."""
        gave_up = self.delivery is not None and self.delivery.ending == "stalled"
        return self.struck is not None and (self.struck.spoils or gave_up)

    @property
    def denied(self) -> bool:
        """Whether a policy refused the call, which is not the same as its failing."""
        return self.struck is not None and self.struck.name == "denied"

    @property
    def received(self) -> Reply | None:
        """The reply as the agent got it. `reply` is the true one."""
        return self.struck.reply if self.struck and self.struck.spoils else self.reply

    @property
    def heard(self) -> Reading | None:
        """What the agent got of the model's turn. `reading` is the true one."""
        return self.struck.reading if self.struck and self.struck.spoils else self.reading

    @property
    def http_status(self) -> int | None:
        return self.received.status if isinstance(self.received, HttpReply) else None

    @property
    def started(self) -> float:
        return self.call.at

    @property
    def ended(self) -> float | None:
        return self.delivery.at if self.delivery else None

    @property
    def recorded(self) -> int | None:
        return self.answer.recorded if self.answer else None

    @property
    def same_call(self) -> tuple[str, int]:
        """Equal for a call and its retries."""
        return ("digest", self.call.digest) if self.recorded is None else ("exchange", self.recorded)

    @property
    def _got_through(self) -> bool:
        return self.delivery is not None and self.delivery.ending == "complete"

    def as_exchange(self) -> Exchange:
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
        )


def took_effect(reply: Reply | None, ending: Ending) -> bool:
    if reply is None:
        return ending != "unreachable"
    if isinstance(reply, HttpReply):
        return reply.status < 400 and reply.status not in (307, 308)  # Those ask for the call again.
    return reply.error is None and not is_error(reply) and not asks_for_input(reply)


def total(costs: Iterable[Decimal | None]) -> Decimal | None:
    """One unknown cost makes the sum unknown."""
    known = Decimal(0)
    for cost in costs:
        if cost is None:
            return None
        known += cost
    return known


@dataclass
class Journal:
    started: Started
    events: list[Event] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    attempts: list[Attempt] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    effects: list[Entry] = field(default_factory=list)
    off_recording: OffRecording | None = None
    baseline: Baseline | None = None
    ended: Ended | None = None
    judged: Judged | None = None

    def apply(self, event: Event) -> None:
        self.events.append(event)
        match event:
            case Attempted():
                self.entries.append(Entry(event, max(len(self.attempts), 1)))
                self.effects += self.entries[-1:] if event.change else []
            case Struck():
                self.entries[event.index].struck = event
            case OffRecording():
                self.off_recording = self.off_recording or event
            case Baseline():
                self.baseline = event
            case Answered():
                self.entries[event.index].answer = event
                if event.reading and event.reading.stored and event.reading.stored.fetched:
                    free = counted_elsewhere([entry.reading for entry in self.entries])
                    for place, entry in enumerate(self.entries):
                        entry.counted_elsewhere = place in free
            case Delivered():
                self.entries[event.index].delivery = event
            case Attempt():
                self.attempts.append(event)
            case Problem():
                self.problems.append(event)
            case Ended():
                self.ended = event
            case Judged():
                self.judged = event

    @property
    def model_calls(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == "model"]

    def since(self, kind: type) -> list[Event] | None:
        """The events after the first of this kind, or None if there is none."""
        first = next((at for at, event in enumerate(self.events) if isinstance(event, kind)), None)
        return None if first is None else self.events[first + 1 :]

    @property
    def spend(self) -> Decimal | None:
        """What the run would cost with every call live."""
        return total(entry.cost for entry in self.entries)

    @property
    def billed(self) -> Decimal | None:
        return total(entry.cost for entry in self.entries if entry.evidence == "live")

    @property
    def evidence(self) -> Evidence:
        """The weakest evidence that any exchange rests on."""
        seen = {entry.evidence for entry in self.entries}
        weakest: tuple[Evidence, ...] = ("stale", "stand-in", "recorded", "live")
        return next((evidence for evidence in weakest if evidence in seen), "recorded")


def journal_of(started: Started, events: Iterable[Event]) -> Journal:
    journal = Journal(started)
    for event in events:
        journal.apply(event)
    return journal
