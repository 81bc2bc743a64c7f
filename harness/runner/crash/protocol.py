"""The requests that the processes of a crash scenario send to each other, and the data that they carry.

The test process calls `ForkServerApi` and `ChildApi`. A child calls `ParentApi`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.cassette import Status
from harness.core.errors import HarnessError
from harness.core.events import ProblemKind
from harness.core.exchange import Delivery, Ending, FunctionRequest, Headers, Json, Raised, WireRequest
from harness.runner.crash.pickling import EntryPoint, PickledAgent, PickledResult
from harness.runner.crash.user_modules import ModuleLocation
from harness.runner.drivers.base_session import ReportKind
from harness.runner.tools import Declarations
from harness.taps.inside.clock import PollResult
from harness.taps.inside.scope import Scope


@dataclass(frozen=True)
class ProcessState:
    """The state of the test process at the time of a run, which fork servers and children take on."""

    environment: dict[str, str]
    cwd: str
    sys_path: list[str]
    argv: list[str]
    module_locations: dict[str, ModuleLocation]


@dataclass(frozen=True)
class ImportReport:
    """What a fork server has learned from its imports."""

    variables: dict[str, str | None]
    """The environment variables that the imports read, with the values that they had."""
    is_tainted: bool
    """Whether the imports failed, or left state that children must not share."""
    libraries: list[str]
    """The library modules that are now imported."""


@dataclass(frozen=True)
class ChildConfig:
    """Everything that a child needs to run one attempt."""

    agent: PickledAgent
    entry_point: EntryPoint
    scratch: Path
    declared: Declarations
    """The declarations without their functions, which are pickled with the agent."""
    watch: Any
    """The settings of the hooks that log writes, if the run watches any state."""
    wants_clock: bool
    skipped: float
    """How many seconds the run's clock is already ahead of real time."""
    may_be_stopped: bool
    """Whether the run has a `stop` fault, so that the child must serve `ChildApi`."""


class PortableDelivery(NamedTuple):
    """A delivery in a form that can be pickled. Its gates are futures, so they are replaced by ids."""

    without_gates: Delivery
    gates: tuple[tuple[int, int], ...]
    """The position and the id of each gate."""


class OpenedCall(NamedTuple):
    """A call that the test process has opened for a child."""

    call_id: int
    journal_index: int
    delivery: PortableDelivery | None
    buffered: bool
    outgoing: WireRequest | None


class ForkServerApi(ABC):
    """What the test process can ask of a fork server."""

    @abstractmethod
    def load(self, state: ProcessState, required: list[str], optional: list[str]) -> ImportReport:
        """Import modules. A failure to import an optional module is ignored."""

    @abstractmethod
    def fork(self, state: ProcessState) -> int:
        """Fork a child and return its process id.

        The caller must first send four file descriptors: the child's connections for `ParentApi` and for
        `ChildApi`, its standard output and its standard error.
        """

    @abstractmethod
    def reap(self, pid: int) -> int:
        """Wait for a child and return its exit code.

        The child's process id cannot be reused before this call, so until then it is safe to signal.
        """


class ChildApi(ABC):
    """What the test process can ask of a child."""

    @abstractmethod
    def stop(self) -> None:
        """Stop the agent, and block until the stop has been delivered."""


class ParentApi(ABC):
    """What a child can ask of the test process."""

    # The child's life cycle.

    @abstractmethod
    def get_config(self) -> ChildConfig:
        """Return what the child is to run."""

    @abstractmethod
    def load_failed(self, error: HarnessError) -> None:
        """Report that the agent could not be unpickled."""

    @abstractmethod
    def returned(self, result: PickledResult) -> None:
        """Report what the agent returned or raised."""

    @abstractmethod
    def done(self, new_libraries: list[str]) -> None:
        """Report that the child has finished, and which libraries it had to import for itself."""

    # Model and tool calls. Each `call_` method runs the `Call` method of the same name.

    @abstractmethod
    def open_call(self, request: WireRequest | FunctionRequest, parent: int | None) -> OpenedCall:
        """Begin an exchange."""

    @abstractmethod
    def call_is_queued(self, call_id: int, can_wait: bool) -> tuple[bool, PortableDelivery | None, bool]:
        """Return whether the call must still wait, and its `delivery` and `buffered` as they are now."""

    @abstractmethod
    def call_head(self, call_id: int, status: int, headers: Headers) -> None: ...

    @abstractmethod
    def call_data(self, call_id: int, chunk: bytes) -> None: ...

    @abstractmethod
    def call_item(self, call_id: int, value: Json) -> None: ...

    @abstractmethod
    def call_result(self, call_id: int, value: Json, error: Raised | None, generator: bool) -> None: ...

    @abstractmethod
    def call_finish(self, call_id: int, ending: Ending, detail: str | None) -> PortableDelivery | None: ...

    @abstractmethod
    def call_holding(self, call_id: int) -> None: ...

    @abstractmethod
    def call_overrun(self, call_id: int) -> None: ...

    @abstractmethod
    def call_delivered(self, call_id: int, ending: Ending) -> None: ...

    @abstractmethod
    def released_gates(self, gate_ids: list[int]) -> list[int]:
        """Return those of the gates that have been released."""

    # Each of these runs the session's method of the same name.

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def cut(self, status: Status, reason: str) -> None: ...

    @abstractmethod
    def hang(self) -> None: ...

    @abstractmethod
    def report(self, kind: ReportKind, message: str) -> None: ...

    @abstractmethod
    def note_servers(self) -> None: ...

    @abstractmethod
    def note_left(self, template: str, name: str) -> None: ...

    @abstractmethod
    def note_problem(self, kind: ProblemKind, message: str, at_last_call: bool) -> None: ...

    @abstractmethod
    def note_stop(self, how: str) -> None: ...

    @abstractmethod
    def is_stop_noted(self) -> bool: ...

    @abstractmethod
    def end_of_calls_in_flight(self, moment: float) -> float: ...

    # Each of these runs the method of the same name on the session's owner.

    @abstractmethod
    def proxy_address(self) -> tuple[int, str]: ...

    @abstractmethod
    def child_environment(self, base: dict[str, str], scope: Scope) -> dict[str, str]: ...

    @abstractmethod
    def intend(self, message: dict[str, Json]) -> dict[str, Json]: ...

    @abstractmethod
    def poll(self) -> PollResult: ...

    @abstractmethod
    def skip(self, seconds: float) -> None: ...

    @abstractmethod
    def get_token(self) -> str | None:
        """Return the token that marks the run's processes, or None if the child must not look for leaks."""
