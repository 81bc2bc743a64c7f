"""The in-memory form of a cassette: a header, the clean run (the trunk), its outcome and any branches."""

from collections.abc import Iterable, Mapping
from dataclasses import field, replace
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Literal, TypeAlias

from harness.core.exchange import Exchange, Json
from harness.core.lazy import dataclass
from harness.core.prices import Price
from harness.core.tools import DiscoveredTool
from harness.core.trace import TraceOrigin
from harness.core.watch import Footprint

Status: TypeAlias = Literal["completed", "degraded", "escalated", "failed", "stopped", "hung", "died"]
"""How a run ended."""


# The docstrings of this class are part of docs/cassette.schema.json.
@dataclass(frozen=True)
class Declared:
    """The options of a recording that a review needs, since it runs no test. A replay ignores them."""

    reads: tuple[str, ...] = ()
    effects: tuple[str, ...] = ()
    keys: tuple[tuple[str, str], ...] = ()
    """Pairs of an effect and the name of its idempotency key."""
    volatile: tuple[str, ...] = ()


# The docstrings of this class are part of docs/cassette.schema.json.
@dataclass(frozen=True)
class Forked:
    """Where a fork comes from, and what came of it."""

    of: str
    at: int
    changes: tuple[str, ...] = ()
    made_up: tuple[int, ...] = ()
    """The exchanges whose reply the user gave."""
    status: Status | None = None
    billed: Decimal | None = None
    saved: Decimal | None = None


@dataclass(frozen=True)
class Header:
    """When and how a cassette was recorded."""

    recorded_at: datetime
    harness: str
    task: str
    """What was recorded: a pytest node id, a command or a callable's name."""
    recorder: Literal["pytest", "cli", "python", "vcrpy", "trace", "capture"] = "python"
    record: Literal["all", "missing"] = "all"
    commit: str | None = None
    clients: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    prices: Mapping[str, Price] = field(default_factory=dict)
    price_table: str | None = None
    secret_variables: tuple[str, ...] = ()
    """The names of the secret environment variables. A replay gives each unset one a dummy value."""
    reasoning: Literal["keep", "drop"] = "keep"
    note: str | None = None
    declared: Declared | None = None
    fork: Forked | None = None
    tools: tuple[DiscoveredTool, ...] | None = None
    """The discovered tools that were called. None if the recorder did not look for any."""
    trace: TraceOrigin | None = None
    """The trace that the cassette was imported from, if it was."""
    machine: Mapping[str, str] = field(default_factory=dict)
    """The folders, user name, host name and platform of the recording, as far as the cassette holds them."""


@dataclass(frozen=True)
class Outcome:
    """How the clean run ended, and what it produced."""

    status: Status
    output: Json = None
    footprint: Footprint | None = None
    """The changes that the run left in watched state, or None if no state was watched."""


@dataclass(frozen=True)
class Branch:
    """The exchanges that followed a fault, recorded once from the live model."""

    scenario: str
    prefix: int
    """How many trunk exchanges the branch's run used. The branch is dropped when those change."""
    recorded_at: datetime
    exchanges: tuple[Exchange, ...]
    """The exchanges, whose indexes continue from those of the trunk and the earlier branches."""
    applied: tuple[tuple[int, ...], ...]
    """For each exchange, the trunk's effects that had been applied by then."""


@dataclass(frozen=True)
class JudgeCalls:
    """The calls of one `judged` check or one `judging` block, which are kept apart from the agent's."""

    scenario: str
    """The faults of the run that was judged, or "clean"."""
    number: int
    """Which of its task's judges this is, counted from 0. The header of `recording` names the task."""
    recording: "Cassette"
    is_reusable: bool = True
    """False if the judge's reply could not be read, so that a new recording asks again."""


@dataclass(frozen=True)
class CaseResult:
    """Whether the recorded run got its case of a data set right."""

    test: str
    """The data set's test, without the case."""
    id: str
    passed: bool
    group: str | None = None
    """The case's value in the field that the score is broken down by."""


@dataclass(frozen=True)
class Cassette:
    """A recording of one task."""

    header: Header
    trunk: tuple[Exchange, ...]
    """The exchanges of the clean run, which is the run without faults."""
    outcome: Outcome | None = None
    """How the clean run ended. It is None in a draft, whose run did not finish successfully."""
    highest_secret: int = 0
    """The highest number in any secret placeholder. A replay numbers its own secrets from there on."""
    branches: tuple[Branch, ...] = ()
    judges: tuple[JudgeCalls, ...] = ()
    case: CaseResult | None = None
    content: bytes = field(default=b"", compare=False, repr=False)
    """The file that it was loaded from, if that is a cassette. A replay's journal refers to a copy of it."""
    derived: dict[str, Json] = field(default_factory=dict, init=False, compare=False, repr=False)
    """A cache of values computed from the trunk, which all the scenarios of a sweep share."""

    @cached_property
    def duration(self) -> float:
        """How many seconds passed from the start of the clean run to the end of its last call."""
        return max((exchange.started + exchange.duration for exchange in self.trunk), default=0)

    def branch(self, scenario: str) -> Branch | None:
        """Return the branch recorded for a scenario, or None if there is none."""
        return next((branch for branch in self.branches if branch.scenario == scenario), None)

    def with_branches(self, branches: Iterable[Branch]) -> "Cassette":
        """Return a copy that has these branches, with their exchanges renumbered to follow the trunk."""
        renumbered = []
        first_index = len(self.trunk)
        for branch in branches:
            new_indexes = {
                exchange.index: first_index + offset for offset, exchange in enumerate(branch.exchanges)
            }
            exchanges = []
            for exchange in branch.exchanges:
                parent = None if exchange.parent is None else new_indexes.get(exchange.parent)
                exchanges.append(replace(exchange, index=new_indexes[exchange.index], parent=parent))
            renumbered.append(replace(branch, exchanges=tuple(exchanges)))
            first_index += len(new_indexes)
        return replace(self, branches=tuple(renumbered))
