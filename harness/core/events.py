"""The events of a run. `at` is seconds since it began, on its clock. All are already redacted."""

from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Literal, TypeAlias

from harness.core.cassette import Status
from harness.core.exchange import Ending, Json, Kind, Raised, Reply, Request
from harness.core.tools import Role
from harness.core.usage import Reading
from harness.core.watch import Changed, Watching

Evidence: TypeAlias = Literal["recorded", "stand-in", "stale", "live"]
Judgement: TypeAlias = Literal["pass", "fail", "inconclusive", "not run"]
Recovery: TypeAlias = Literal["recovered", "failed cleanly", "failed half-way", "stopped"]
ProblemKind: TypeAlias = Literal[
    "miss",
    "left_over",
    "no_traffic",
    "bypass",
    "unsupported",
    "upstream",
    "late",
    "ceiling",
    "storage",
    "unfired",
    "callback",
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
    faults: tuple[str, ...] = ()
    has_outcome: bool = False
    """Whether the user's `outcome` function has a say in the status."""
    max_spend: Decimal | None = None


@dataclass(frozen=True, slots=True)
class Attempt:
    """The agent was started, or started again."""

    at: float
    number: int
    cause: Literal["crash", "redeliver"] | None = None


@dataclass(frozen=True, slots=True)
class Killed:
    """A `crash` has ended the agent and its children."""

    at: float
    fault: str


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
    undoes: str | None = None
    """For an undo, the target whose effects it takes back."""
    target: str | None = None
    """As it was declared."""


@dataclass(frozen=True, slots=True)
class Attempted:
    at: float
    index: int
    kind: Kind
    request: Request
    parent: int | None = None
    change: Change | None = None
    digest: int = 0
    """Equal for equal requests of this run."""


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
    estimated: bool = False
    """Whether the cost is another call's: the recorded one that a fault or a stand-in replaced."""
    gave_up: bool = False
    """Whether this is a stand-in's word that a call failed."""
    asks_again: bool = False
    """Whether this is a stand-in asking once more for a call that failed."""
    overlaps: int = 0
    """How many later calls had begun by now."""


@dataclass(frozen=True, slots=True)
class Struck:
    """A fault fired, and this is what the agent is to get."""

    at: float
    index: int
    fault: str
    name: str
    spoils: bool
    """False if the true reply still gets through, as under a delay or a stop."""
    reply: Reply | None = None
    ending: Ending = "complete"
    reading: Reading | None = None
    early: bool = False
    """Whether the call takes effect only if the agent waits for its reply."""


@dataclass(frozen=True, slots=True)
class Stopped:
    """A stop reached the agent."""

    at: float
    how: str


@dataclass(frozen=True, slots=True)
class OffRecording:
    """A fault led to a call that nothing could answer, so the run was ended there."""

    at: float
    index: int
    message: str


@dataclass(frozen=True, slots=True)
class Returned:
    """The agent returned, raised or exited. The harness goes on watching."""

    at: float


@dataclass(frozen=True, slots=True)
class Left:
    """A thread or a process that outlived the agent."""

    at: float
    what: str


@dataclass(frozen=True, slots=True)
class CleanEffect:
    recorded: int
    change: Change
    applied: bool
    overlaps: int


@dataclass(frozen=True, slots=True)
class Baseline:
    """The clean run, in this run's own volatile values, for the checks to compare with."""

    at: float
    status: Status | None
    output: Json = None
    effects: tuple[CleanEffect, ...] = ()
    empty_results: tuple[str, ...] = ()
    """The tools whose results reach the model empty even when all is well. Filled in if a call failed."""
    exchanges: int = 0
    """The length of the trunk. A later index is a branch's."""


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


@dataclass(frozen=True, slots=True)
class Judged:
    """What the built-in checks made of the run."""

    at: float
    scenario: str
    verdict: Judgement
    recovery: Recovery | None = None
    failed: dict[str, str] = field(default_factory=dict)
    """Each failed check's message."""
    reason: str = ""
    """Why it is inconclusive, or was not run."""
    waived: tuple[tuple[str, str], ...] = ()
    """The check and the scenario pattern of each waiver that it needed."""


Event: TypeAlias = (
    Started
    | Attempt
    | Killed
    | Attempted
    | Answered
    | Struck
    | Delivered
    | Stopped
    | OffRecording
    | Returned
    | Left
    | Watching
    | Changed
    | Baseline
    | Problem
    | Ended
    | Judged
)
