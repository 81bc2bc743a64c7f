"""The `server_dies` fault: an MCP server exits before it handles the call."""

from harness.core.exchange import Delivery
from harness.core.mcp import DIED
from harness.faults.kind import FaultKind, Scene


class ServerDies(FaultKind):
    """Drops the MCP server's connection, which also ends its session."""

    name = "server_dies"

    def arrives(self, argument: str | None) -> bool:
        return False

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        return Delivery(None, "dropped", DIED) if scene.kind == "mcp" else None
