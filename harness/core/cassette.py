"""A cassette in memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from harness.core.exchange import Exchange, Json
from harness.core.prices import Price

Status: TypeAlias = Literal["completed", "degraded", "escalated", "failed", "stopped", "hung", "died"]


@dataclass(frozen=True)
class Header:
    recorded_at: datetime
    harness: str
    task: str
    """What was recorded: a pytest node id, a command or a callable's name."""
    recorder: Literal["pytest", "cli", "python"] = "python"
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


@dataclass(frozen=True)
class Outcome:
    status: Status
    output: Json = None


@dataclass(frozen=True)
class Cassette:
    header: Header
    trunk: tuple[Exchange, ...]
    outcome: Outcome | None = None
    """None in a draft, whose run never ended well."""
    highest_secret: int = 0
    """The highest number in a placeholder. A replay numbers its own secrets from there on."""
