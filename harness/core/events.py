"""The events that make up the journal of a run.

In every event, `at` is the number of seconds since the run began, on the run's own clock, and `index` is the
position of a call in `Journal.entries`. Secrets are redacted before an event is created.

The class and field names are part of the journal's file format, so they cannot be renamed.
"""

from dataclasses import field
from datetime import datetime
from decimal import Decimal
from typing import Literal, TypeAlias

from harness.core.cassette import Status
from harness.core.changes import ChangeCause
from harness.core.exchange import Ending, Json, Kind, Raised, Reply, Request
from harness.core.lazy import dataclass
from harness.core.reach import Reach
from harness.core.tools import DiscoveredTool, Role
from harness.core.usage import Reading
from harness.core.watch import Changed, Watching
from harness.core.workspace import FolderChanges

Evidence: TypeAlias = Literal["recorded", "trace", "stand-in", "stale", "live"]
"""Where the reply to a call came from."""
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
    """The run began. This is the header of a journal."""

    run_id: str
    task: str
    cassette: str
    mode: str
    started_at: datetime
    versions: dict[str, str]
    pid: int
    functions: tuple[str, ...] = ()
    """The functions that the harness intercepts. Calls of any other function are not in the journal."""
    faults: tuple[str, ...] = ()
    has_outcome: bool = False
    """Whether the user gave an `outcome` function to decide the status."""
    max_spend: Decimal | None = None
    guard: Literal["kernel", "hooks"] = "hooks"
    """What kept child processes off the network. The hooks cover only Python and Node."""


@dataclass(frozen=True, slots=True)
class Attempt:
    """The agent was started or restarted."""

    at: float
    number: int
    cause: Literal["crash", "redeliver"] | None = None


@dataclass(frozen=True, slots=True)
class TurnBegan:
    """A turn of a conversation began. The output of such a run is a list, with one item for each turn."""

    at: float
    number: int


@dataclass(frozen=True, slots=True)
class Killed:
    """A `crash` fault killed the agent and its child processes."""

    at: float
    fault: str


@dataclass(frozen=True, slots=True)
class Change:
    """The details of a call that is an effect, an undo or an escalation."""

    tool: str
    role: Role
    arguments: Json
    """All the arguments except the idempotency key."""
    identity: Json
    """The arguments that decide whether two calls are the same effect."""
    key: str | None = None
    idempotent: bool = False
    declared: bool = True
    undoes: str | None = None
    """For an undo, the target whose effects it reverses."""
    target: str | None = None
    """The target as the user declared it."""


@dataclass(frozen=True, slots=True)
class Attempted:
    """The agent began a call."""

    at: float
    index: int
    kind: Kind
    request: Request
    parent: int | None = None
    change: Change | None = None
    digest: int = 0
    """A hash of the request. Equal requests in one run have equal digests."""


@dataclass(frozen=True, slots=True)
class Answered:
    """A call got its true reply, before any fault changed it."""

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
    """When that exchange began in the recording."""
    reading: Reading | None = None
    cost: Decimal | None = Decimal(0)
    """The cost in USD, or None if the usage or the price is unknown."""
    drift: str | None = None
    """Under relaxed matching, how the request differs from the recorded one."""
    estimated: bool = False
    """Whether the cost is taken from the recorded call that a fault or a stand-in replaced."""
    gave_up: bool = False
    """Whether this is a stand-in model reply that reports a failed call."""
    asks_again: bool = False
    """Whether this is a stand-in model reply that asks for a failed call to be retried."""
    overlaps: int = 0
    """How many later calls had begun by the time of this reply."""
    uncompared: tuple[str, ...] = ()
    """The fields of the request that its trace does not hold, and that could therefore not be compared."""
    renews: bool = False
    """Whether this is a log-in that gives a new credential in place of an expired one."""
    lacks: tuple[str, ...] = ()
    """The ids that were taken out of a model's reply, because a summary had dropped them from its request."""
    reach: Reach | None = None
    """What the tool reached when this reply was recorded, if that was observed."""
    files: tuple[FolderChanges, ...] = ()
    """What the call changed in watched folders, or what was changed there in its place."""


@dataclass(frozen=True, slots=True)
class Struck:
    """A fault fired on a call. The event holds what the agent receives as a result."""

    at: float
    index: int
    fault: str
    name: str
    spoils: bool
    """Whether the fault makes the call fail. A delay, a stop or an edit of a good reply does not."""
    reply: Reply | None = None
    ending: Ending = "complete"
    reading: Reading | None = None
    early: bool = False
    """Whether the call takes effect only if the agent waits for its reply."""


@dataclass(frozen=True, slots=True)
class Stopped:
    """A stop request reached the agent."""

    at: float
    how: str


@dataclass(frozen=True, slots=True)
class OffRecording:
    """A fault led to a call that nothing could answer, so the run was ended at that call."""

    at: float
    index: int
    message: str


@dataclass(frozen=True, slots=True)
class Returned:
    """The agent returned, raised or exited. The harness keeps watching for late calls."""

    at: float
    cpu_wait: float = 0.0
    """About how many of those seconds the run spent waiting for a processor, because the machine was busy."""


@dataclass(frozen=True, slots=True)
class Required:
    """The calls of an effect that has `requires`, and those of the tool that must approve them, by step."""

    at: float
    tool: str
    """The approval tool, as the user declared it."""
    effects: tuple[int, ...]
    approvals: tuple[int, ...]
    key: str | None = None
    """The effect's argument that carries its idempotency key."""


@dataclass(frozen=True, slots=True)
class Left:
    """A thread or a process was still running after the agent had ended."""

    at: float
    what: str


@dataclass(frozen=True, slots=True)
class CleanEffect:
    """An effect of the clean run. `recorded` is the index of its exchange in the cassette."""

    recorded: int
    change: Change
    applied: bool
    overlaps: int


@dataclass(frozen=True, slots=True)
class CleanResult:
    """What a tool call gave in the clean run, without the nested data and long texts of its result."""

    recorded: int
    value: Json


@dataclass(frozen=True, slots=True)
class Baseline:
    """The clean run, for the checks to compare with. Its volatile values are replaced with this run's."""

    at: float
    status: Status | None
    output: Json = None
    effects: tuple[CleanEffect, ...] = ()
    empty_results: tuple[str, ...] = ()
    """The tools whose results reach the model empty even in the clean run. Set only if a call failed."""
    exchanges: int = 0
    """The length of the trunk. Indexes from this number on belong to branches."""
    racing: tuple[tuple[int, int], ...] = ()
    """This run's steps that came from threads running side by side, each with a number for its thread."""
    withheld: tuple[CleanResult, ...] = ()
    """The results that faults kept from the agent in this run."""
    hosted_reads: tuple[str, ...] = ()
    """The tools that the provider runs by itself, and that the user has listed under `reads`."""
    uncompared: tuple[str, ...] = ()
    """The parts of the outcome that a trace gave nothing to compare with."""


@dataclass(frozen=True, slots=True)
class Delivered:
    """The delivery of a reply to the agent finished."""

    at: float
    index: int
    ending: Ending


@dataclass(frozen=True, slots=True)
class Problem:
    """Something happened that fails the run, however the agent handles it."""

    at: float
    kind: ProblemKind
    message: str
    index: int | None = None
    cause: ChangeCause | None = None
    """For a miss, how the request differs from the nearest recorded one."""


@dataclass(frozen=True, slots=True)
class Ended:
    """The run ended, with this status and output."""

    at: float
    status: Status
    reason: str
    output: Json = None
    error: Raised | None = None


@dataclass(frozen=True, slots=True)
class Cause:
    """Why a check failed, in a form that is the same in every scenario that shows the same bug."""

    key: str
    rests_on: Literal["agent", "stand-in"] = "agent"
    """`stand-in` if the failure needs a choice that the stand-in made and a real model might not."""
    assumed_effect: str | None = None
    """A tool that the failure depends on, and that counts as an effect only because nobody has listed it."""


@dataclass(frozen=True, slots=True)
class Judged:
    """The built-in checks reached a verdict on the run."""

    at: float
    scenario: str
    verdict: Judgement
    recovery: Recovery | None = None
    failed: dict[str, str] = field(default_factory=dict)
    """The message of each failed check, by the name of the check."""
    reason: str = ""
    """Why the scenario is inconclusive or was not run. A failed one may be partly undecided too."""
    waived: tuple[tuple[str, str], ...] = ()
    """The check name and the scenario pattern of each waiver that was used."""
    causes: dict[str, Cause] = field(default_factory=dict)
    """The root cause of each failed check, by the name of the check."""


@dataclass(frozen=True, slots=True)
class Rejected:
    """The run did not pass. `message` is the error that its front end got, which a test may expect."""

    at: float
    verdict: Literal["fail", "inconclusive"]
    message: str
    rerun: str | None = None
    """The command that repeats the run, if it was a replay on the command line."""
    record: str | None = None
    """The command that refreshes the cassette, if the run does not match it."""


@dataclass(frozen=True, slots=True)
class Checked:
    """A check of `run.expect` did not pass, or it set a limit on spend. Other checks leave no event."""

    at: float
    check: str
    result: Literal["pass", "fail", "inconclusive"]
    message: str = ""
    spend_limit: Decimal | None = None
    turn: int | None = None
    """The turn of a conversation that was checked, or None for the whole run."""


@dataclass(frozen=True, slots=True)
class Graded:
    """A judge graded the run after it had ended. The judge's calls are in the journal `run_id`."""

    at: float
    rubric: str
    grade: Literal["pass", "fail", "unreadable"]
    reason: str
    run_id: str


@dataclass(frozen=True, slots=True)
class ToolsFound:
    """The tools that the run discovered, whether or not they were called."""

    at: float
    tools: tuple[DiscoveredTool, ...]
    not_effects: tuple[int, ...] = ()
    """Steps that were journalled as effects, but whose parent or children are the real ones."""
    unseen: tuple[str, ...] = ()
    """The tools that ran in a recording with nothing intercepting them."""
    unlisted: tuple[str, ...] = ()
    """The tools that a recording found, and that are in none of `reads`, `effects` and `live`."""


@dataclass(frozen=True, slots=True)
class UnreadTraffic:
    """The agent exchanged bytes that no tap could read with a host that may be a model provider."""

    at: float
    host: str


@dataclass(frozen=True, slots=True)
class Reached:
    """A tool call that really ran reached these files and hosts. A later event for the step replaces it."""

    at: float
    index: int
    reach: Reach


@dataclass(frozen=True, slots=True)
class ChangedNothing:
    """A recording saw that these steps, which were journalled as effects, were commands that only read."""

    at: float
    steps: tuple[int, ...]


Event: TypeAlias = (
    Started
    | Attempt
    | TurnBegan
    | Killed
    | Attempted
    | Answered
    | Struck
    | Delivered
    | Stopped
    | OffRecording
    | Returned
    | Required
    | Left
    | Watching
    | Changed
    | ToolsFound
    | UnreadTraffic
    | Reached
    | ChangedNothing
    | Baseline
    | Problem
    | Ended
    | Judged
    | Rejected
    | Checked
    | Graded
)
