"""All that a tap may know about the run behind it."""

from typing import TYPE_CHECKING, Literal, Protocol

from harness.core.exchange import Delivery, Ending, FunctionRequest, Headers, Json, Raised, WireRequest

if TYPE_CHECKING:
    from harness.taps.mcp.connections import McpConnections


class Call(Protocol):
    """One exchange on its way through the pipeline. Any thread may use it.

    If `delivery` is set, the tap performs it and then says how that went, with `delivered`.
    Otherwise the tap makes the real call, reports what comes back, and ends with `finish`.
    After the end, further reports are ignored.
    """

    @property
    def index(self) -> int:
        """Its place in the journal: the `parent` of the calls that are made inside it."""

    @property
    def delivery(self) -> Delivery | None: ...

    @property
    def buffered(self) -> bool:
        """Whether to keep the real reply from the agent, and perform what `finish` returns instead."""

    @property
    def outgoing(self) -> WireRequest | None:
        """What to send in the place of the agent's request, to the same host, if a fork has changed it."""

    def head(self, status: int, headers: Headers) -> None:
        """The real reply's status and headers, as they came."""

    def data(self, chunk: bytes) -> None:
        """A piece of the real reply's body, still in its Content-Encoding. Raises once there is too much."""

    def item(self, value: Json) -> None:
        """What the real generator yielded."""

    def result(self, value: Json = None, error: Raised | None = None, *, generator: bool = False) -> None:
        """What the real function returned or raised."""

    def finish(self, ending: Ending, detail: str | None = None) -> Delivery | None:
        """End the real call, before the agent can tell that it has ended: this puts it on disk."""

    def holding(self) -> None:
        """All of a `stalled` or `abandoned` delivery is sent, and the agent is being kept waiting."""

    def overrun(self) -> None:
        """The agent wants more of an `abandoned` delivery than the recording holds."""

    def delivered(self, ending: Ending) -> None:
        """How the delivery ended for the agent."""


class Port(Protocol):
    """One run."""

    @property
    def mcp(self) -> "McpConnections": ...

    def open(self, request: WireRequest | FunctionRequest, parent: int | None = None) -> Call:
        """Begin an exchange. Raises `RunEnded` once the harness has had to end the run."""

    def report(self, kind: Literal["bypass", "unsupported", "upstream"], message: str) -> None:
        """Fail the run for traffic that cannot be recorded or replayed. The message gets redacted."""

    def now(self) -> float:
        """Seconds since the run began, on the run's clock."""

    def skip(self, seconds: float) -> None:
        """Move the run's clock ahead."""

    def idle_for(self) -> float:
        """Real seconds since an exchange last began or ended."""

    def is_holding(self) -> bool:
        """Whether some call is being kept waiting for a reply that will never come."""

    def hang(self) -> None:
        """The agent will wait for ever: end the run as `hung`."""

    def wait(self, seconds: float | None) -> None:
        """Block on the run's clock; None is for ever. Raises `RunEnded` if the run ends first."""

    async def await_(self, seconds: float | None) -> None:
        """`wait`, for the agent's own event loop."""

    def has_cancelled(self) -> bool:
        """Whether a stop has cancelled the agent's task. An async call must then yield before it opens."""

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        """Pass on what `harness.intent` says, and block until watched state has been looked at."""

    def stop(self) -> None:
        """Stop the agent, and block until the stop has been delivered."""

    async def astop(self) -> None:
        """`stop`, for the agent's own event loop. It may raise the cancellation that it caused."""
