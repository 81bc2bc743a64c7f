"""The journal: the events of one run, in order, and the entries that they add up to.

`at` is seconds since the run began, on the run's clock. Everything here is already redacted.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Literal, TypeAlias

from harness.core.cassette import Status
from harness.core.exchange import Ending, Exchange, HttpReply, Json, Kind, Raised, Reply, Request
from harness.core.tools import Role, target_of
from harness.core.usage import Reading

Evidence: TypeAlias = Literal["recorded", "stand-in", "stale", "live"]
ProblemKind: TypeAlias = Literal[
    "miss", "left_over", "no_traffic", "bypass", "unsupported", "upstream", "late", "ceiling", "storage"
]


@dataclass(frozen=True, slots=True)
class Started:
    run_id: str
    task: str
    cassette: str
    mode: str
    started_at: datetime
    versions: dict[str, str]
    pid: int
    functions: tuple[str, ...] = ()
    """Those that are tapped. The journal cannot speak for any other."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """The agent was started, or started again."""

    at: float
    number: int


@dataclass(frozen=True, slots=True)
class Change:
    """What makes a call an effect."""

    tool: str
    role: Role
    arguments: Json
    """All but the idempotency key."""
    identity: Json
    key: str | None = None
    idempotent: bool = False
    declared: bool = True


@dataclass(frozen=True, slots=True)
class Attempted:
    at: float
    index: int
    kind: Kind
    request: Request
    parent: int | None = None
    change: Change | None = None


@dataclass(frozen=True, slots=True)
class Answered:
    """What really came of a call."""

    at: float
    index: int
    reply: Reply | None
    ending: Ending
    evidence: Evidence
    duration: float = 0.0
    detail: str | None = None
    recorded: int | None = None
    """The index of the cassette's exchange that this call matched."""
    recorded_at: float | None = None
    """When that exchange began, in the recording."""
    reading: Reading | None = None
    cost: Decimal | None = Decimal(0)
    """None if the usage or the price is unknown."""
    drift: str | None = None
    """Under relaxed matching, how the request differs from the recorded one."""


@dataclass(frozen=True, slots=True)
class Delivered:
    """What the agent got."""

    at: float
    index: int
    ending: Ending


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that fails the run, whatever the agent makes of it."""

    at: float
    kind: ProblemKind
    message: str
    index: int | None = None


@dataclass(frozen=True, slots=True)
class Ended:
    at: float
    status: Status
    reason: str
    output: Json = None
    error: Raised | None = None


Event: TypeAlias = Started | Attempt | Attempted | Answered | Delivered | Problem | Ended


@dataclass(slots=True)
class Entry:
    """One exchange, as the journal has it. A call that the harness refused has no answer."""

    call: Attempted
    attempt: int = 1
    answer: Answered | None = None
    delivery: Delivered | None = None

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
        return self.answer.cost if self.answer else Decimal(0)

    @property
    def applied(self) -> bool:
        """Whether the other side did what was asked. A reply that never came leaves that possible."""
        return self.answer is not None and took_effect(self.answer.reply, self.answer.ending)

    @property
    def acknowledged(self) -> bool:
        """Whether the agent was told so."""
        return self.applied and self.delivery is not None and self.delivery.ending == "complete"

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
        )


def took_effect(reply: Reply | None, ending: Ending) -> bool:
    if reply is None:
        return ending != "unreachable"
    return reply.status < 400 if isinstance(reply, HttpReply) else reply.error is None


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
    ended: Ended | None = None

    def apply(self, event: Event) -> None:
        self.events.append(event)
        match event:
            case Attempted():
                self.entries.append(Entry(event, max(len(self.attempts), 1)))
            case Answered():
                self.entries[event.index].answer = event
            case Delivered():
                self.entries[event.index].delivery = event
            case Attempt():
                self.attempts.append(event)
            case Problem():
                self.problems.append(event)
            case Ended():
                self.ended = event

    @property
    def model_calls(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.kind == "model"]

    @property
    def effects(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.call.change is not None]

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
