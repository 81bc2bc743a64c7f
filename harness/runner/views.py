"""`Exchange` and `StateChange`: the public views of a journal, which leave its own types free to change."""

from dataclasses import fields
from decimal import Decimal
from typing import Literal

from harness.core.events import Evidence
from harness.core.exchange import Ending, Json, Kind, Reply, Request
from harness.core.journal import Entry
from harness.core.lazy import dataclass
from harness.core.usage import ToolCall, Usage
from harness.core.watch import By, Changed


@dataclass(frozen=True, kw_only=True, repr=False)
class Exchange:
    """One call of a run, already redacted."""

    index: int
    """Its step in the run, from 0."""
    kind: Kind
    """`model`, `http`, `function` or `mcp`."""
    target: str
    """"model", "METHOD url" or the name of the tool."""
    parent: int | None
    """The index of the declared function inside which it was made."""
    attempt: int
    """Which start of the agent made it, from 1."""
    request: Request
    """What the agent sent."""
    arguments: Json
    """A function's arguments, or a request's body."""
    reply: Reply | None
    """The true reply, before any fault."""
    received: Reply | None
    """The reply as the agent got it, after any fault."""
    http_status: int | None
    """The status that the agent got."""
    ending: Ending | None
    """How the true reply ended."""
    evidence: Evidence | None
    """Where the answer came from."""
    recorded: int | None
    """The index of the cassette's exchange that it matched."""
    drift: str | None
    """Under relaxed matching, how the request differs from the recorded one."""
    fault: str | None
    """The fault that was injected into it."""
    denied: bool
    """Whether it was denied by policy."""
    applied: bool
    """Whether the other side did what was asked."""
    acknowledged: bool
    """Whether the agent was told that it was applied."""
    key: str | None
    """An effect's idempotency key."""
    text: str | None
    """The text of a model's true reply."""
    tool_calls: tuple[ToolCall, ...]
    """The tools that this reply asks for."""
    usage: Usage | None
    """Its token counts."""
    cost: Decimal | None
    """Its cost in USD, if that is known."""
    estimated: bool
    """Whether the cost is that of a recorded call which a fault or a stand-in replaced."""
    started: float
    """When it began, in seconds on the run's clock."""
    ended: float | None
    """When it ended."""

    def __repr__(self) -> str:
        return f"<Exchange {self.index}: {self.target}, {self.fault or self.ending or 'no answer'}>"


@dataclass(frozen=True, kw_only=True)
class StateChange:
    """A file, a row or a line of a command's output that changed while it was watched."""

    what: str
    """The file, row or line."""
    how: str
    """`created`, `modified` or `deleted`."""
    by: By
    """Who made the change: `run`, `likely`, `unknown` or `later`."""
    detail: str
    """A description of the difference."""
    step: int | None
    """The step during or after which it changed."""
    during: bool
    """Whether it changed during that step."""
    intent: str | None
    """The stated reason for the change."""
    intent_from: Literal["agent", "model"] | None
    """Whose words those are: `agent` or `model`."""
    attempt: int
    """Which start of the agent made it, from 1."""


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
