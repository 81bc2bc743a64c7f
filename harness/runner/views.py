"""`Exchange` and `StateChange`: the public views of a journal, which leave its own types free to change."""

from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Literal

from harness.core.events import Evidence
from harness.core.exchange import Ending, Json, Kind, Reply, Request
from harness.core.journal import Entry
from harness.core.usage import ToolCall, Usage
from harness.core.watch import By, Changed


@dataclass(frozen=True, kw_only=True, repr=False)
class Exchange:
    """One call of a run, already redacted."""

    index: int
    """Its step in the run, from 0."""
    kind: Kind
    target: str
    parent: int | None
    """The index of the declared function inside which it was made."""
    attempt: int
    """Which start of the agent made it, from 1."""
    request: Request
    arguments: Json
    """A function's arguments, or a request's body."""
    reply: Reply | None
    """The true reply."""
    received: Reply | None
    """The reply as the agent got it, after any fault."""
    http_status: int | None
    ending: Ending | None
    evidence: Evidence | None
    recorded: int | None
    """The index of the cassette's exchange that it matched."""
    drift: str | None
    """Under relaxed matching, how the request differs from the recorded one."""
    fault: str | None
    denied: bool
    applied: bool
    """Whether the other side did what was asked."""
    acknowledged: bool
    """Whether the agent was told so."""
    key: str | None
    """An effect's idempotency key."""
    text: str | None
    tool_calls: tuple[ToolCall, ...]
    usage: Usage | None
    cost: Decimal | None
    estimated: bool
    """Whether the cost is that of a recorded call which a fault or a stand-in replaced."""
    started: float
    """Seconds on the run's clock."""
    ended: float | None

    def __repr__(self) -> str:
        return f"<Exchange {self.index}: {self.target}, {self.fault or self.ending or 'no answer'}>"


@dataclass(frozen=True, kw_only=True)
class StateChange:
    """A file, a row or a line of a command's output that changed while it was watched."""

    what: str
    how: str
    by: By
    detail: str
    step: int | None
    during: bool
    intent: str | None
    intent_from: Literal["agent", "model"] | None
    attempt: int


def exchange_view(entry: Entry) -> Exchange:
    """Return the public view of a journal's entry."""
    answer, change, reading = entry.answer, entry.call.change, entry.reading
    derived = {
        "drift": answer.drift if answer else None,
        "estimated": answer is not None and answer.estimated,
        "key": change.key if change else None,
        "text": reading.text if reading else None,
        "tool_calls": reading.tool_calls if reading else (),
        "usage": reading.usage if reading else None,
    }
    return Exchange(**_field_values(Exchange, entry, derived))


def state_change_view(event: Changed) -> StateChange:
    """Return the public view of a change to watched state."""
    return StateChange(**_field_values(StateChange, event, {}))


def _field_values(view: type, source: object, derived: dict[str, Json]) -> dict[str, Json]:
    names = (field.name for field in fields(view))
    return derived | {name: getattr(source, name) for name in names if name not in derived}
