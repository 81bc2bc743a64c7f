"""An MCP server exits before it has acted on the call. Its connection and its session go with it."""

from harness.core.exchange import Delivery
from harness.core.mcp import DIED
from harness.faults.kind import FaultKind, Scene


class ServerDies(FaultKind):
    name = "server_dies"

    def arrives(self, argument: str | None) -> bool:
        return False

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        return Delivery(None, "dropped", DIED) if scene.kind == "mcp" else None
