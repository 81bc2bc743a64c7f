"""What a user sees of a journal. The journal's own types are then free to change."""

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
    kind: Kind
    target: str
    parent: int | None
    """The index of the declared function inside which it was made."""
    attempt: int
    request: Request
    arguments: Json
    """A function's arguments, or a request's body."""
    reply: Reply | None
    """The true one."""
    received: Reply | None
    """What a fault left of it."""
    http_status: int | None
    ending: Ending | None
    evidence: Evidence | None
    recorded: int | None
    """The index of the cassette's exchange that it matched."""
    drift: str | None
    fault: str | None
    denied: bool
    applied: bool
    acknowledged: bool
    key: str | None
    """An effect's idempotency key."""
    text: str | None
    tool_calls: tuple[ToolCall, ...]
    usage: Usage | None
    cost: Decimal | None
    estimated: bool
    """Whether the cost is that of a recorded call which a fault or a stand-in replaced."""
    started: float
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


def exchange_of(entry: Entry) -> Exchange:
    answer, change, reading = entry.answer, entry.call.change, entry.reading
    derived = {
        "drift": answer.drift if answer else None,
        "estimated": answer is not None and answer.estimated,
        "key": change.key if change else None,
        "text": reading.text if reading else None,
        "tool_calls": reading.tool_calls if reading else (),
        "usage": reading.usage if reading else None,
    }
    return Exchange(**_copied(Exchange, entry, derived))


def change_of(event: Changed) -> StateChange:
    return StateChange(**_copied(StateChange, event, {}))


def _copied(view: type, source: object, derived: dict[str, Json]) -> dict[str, Json]:
    return derived | {one.name: getattr(source, one.name) for one in fields(view) if one.name not in derived}
