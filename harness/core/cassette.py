"""A cassette in memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from decimal import Decimal
from typing import Literal, TypeAlias

from harness.core.exchange import Exchange, Json
from harness.core.prices import Price
from harness.core.watch import Footprint

Status: TypeAlias = Literal["completed", "degraded", "escalated", "failed", "stopped", "hung", "died"]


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
    recorded_at: datetime
    harness: str
    task: str
    """What was recorded: a pytest node id, a command or a callable's name."""
    recorder: Literal["pytest", "cli", "python", "vcrpy"] = "python"
    record: Literal["all", "missing"] = "all"
    commit: str | None = None
    clients: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    prices: Mapping[str, Price] = field(default_factory=dict)
    price_table: str | None = None
    secret_variables: tuple[str, ...] = ()
    """Names only. Replay gives each a dummy value, if it has none."""
    reasoning: Literal["keep", "drop"] = "keep"
    note: str | None = None
    fork: Forked | None = None


@dataclass(frozen=True)
class Outcome:
    status: Status
    output: Json = None
    footprint: Footprint | None = None
    """None if no state was watched."""


@dataclass(frozen=True)
class Branch:
    """What followed a fault, recorded once from the live model."""

    scenario: str
    prefix: int
    """How much of the trunk its run used. It is dropped when that part changes."""
    recorded_at: datetime
    exchanges: tuple[Exchange, ...]
    """Numbered on from the trunk's and the earlier branches'."""
    applied: tuple[tuple[int, ...], ...]
    """For each of them, the trunk's effects that had been applied by then."""


@dataclass(frozen=True)
class Cassette:
    header: Header
    trunk: tuple[Exchange, ...]
    outcome: Outcome | None = None
    """None in a draft, whose run never ended well."""
    highest_secret: int = 0
    """The highest number in a placeholder. A replay numbers its own secrets from there on."""
    branches: tuple[Branch, ...] = ()
    derived: dict[str, Json] = field(default_factory=dict, init=False, compare=False, repr=False)
    """What is worked out from the trunk once, for all the scenarios of a sweep."""

    def branch(self, scenario: str) -> Branch | None:
        return next((branch for branch in self.branches if branch.scenario == scenario), None)

    def with_branches(self, branches: Iterable[Branch]) -> "Cassette":
        numbered, first = [], len(self.trunk)
        for branch in branches:
            places = {one.index: first + offset for offset, one in enumerate(branch.exchanges)}
            exchanges = (
                replace(
                    one,
                    index=places[one.index],
                    parent=None if one.parent is None else places.get(one.parent),
                )
                for one in branch.exchanges
            )
            numbered.append(replace(branch, exchanges=tuple(exchanges)))
            first += len(places)
        return replace(self, branches=tuple(numbered))
