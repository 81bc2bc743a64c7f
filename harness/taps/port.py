"""Defines `Port`, the interface through which a tap talks to the run that it serves."""

from typing import TYPE_CHECKING, Literal, Protocol

from harness.core.exchange import Json
from harness.taps.call import CallPort
from harness.taps.tool_port import ToolPort

if TYPE_CHECKING:
    from concurrent.futures import Future

    from harness.core.cassette import Status
    from harness.taps.mcp.connections import McpConnections


class Port(CallPort, Protocol):
    """One run, as a tap sees it: its calls, its MCP connections, its clock and a way to stop its agent."""

    @property
    def mcp(self) -> "McpConnections":
        """The run's MCP connections."""

    @property
    def tools(self) -> ToolPort:
        """The run's discovered tools."""

    @property
    def direct_calls(self) -> set[int]:
        """The real HTTP calls for which a forked copy is connecting by itself, as the guard must allow."""

    @property
    def has_missed(self) -> bool:
        """Whether a miss has failed the run."""

    def now(self) -> float:
        """Return the seconds since the run began, on the run's clock."""

    def skip(self, seconds: float) -> None:
        """Move the run's clock ahead."""

    def idle_for(self) -> float:
        """Return the real seconds since an exchange last began or ended."""

    def is_holding(self) -> bool:
        """Return whether some call is being kept waiting for a reply that will never come."""

    def turn(self, step: int, point: Literal["begin", "end"]) -> "Future[None] | None":
        """Return the gate at which an overlapping call must wait, or None if it may go on.

        A tap asks before the agent sees the beginning of an HTTP reply, and before it sees the end of any
        call. For a real call, it asks only after `finish`. See `harness.taps.turns`.
        """

    def next_turn(self) -> float | None:
        """Return how far the run's clock may skip before a gate opens, or None if no call is at one."""

    def hang(self) -> None:
        """End the run as `hung`, because the agent would otherwise wait for ever."""

    def cut(self, status: "Status", reason: str) -> None:
        """End the run although the agent has not returned."""

    def wait(self, seconds: float | None) -> None:
        """Block for that long on the run's clock, or for ever if None.

        Raises `RunEnded` if the run ends first.
        """

    async def await_(self, seconds: float | None) -> None:
        """Do the same as `wait`, on the agent's event loop."""

    def has_cancelled(self) -> bool:
        """Return whether a stop has cancelled the agent's task.

        If so, an async call must yield to the event loop before it opens, so that the cancellation arrives
        first.
        """

    def intend(self, message: dict[str, Json]) -> dict[str, Json]:
        """Pass a message from `harness.intent` to the run, and block until it has read the watched state."""

    def stop(self) -> None:
        """Stop the agent, and block until the stop has been delivered."""

    async def astop(self) -> None:
        """Do the same as `stop`, on the agent's event loop. It may raise the cancellation that it caused."""
