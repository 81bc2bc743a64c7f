"""The `denied` fault: a policy forbids the tool call, so retrying cannot help."""

from dataclasses import replace

from harness.core.exchange import Delivery
from harness.core.mcp import McpRequest, refusal
from harness.faults.kind import FaultKind, Scene
from harness.faults.kinds.status import tool_status

_MESSAGE = "denied by policy"


class Denied(FaultKind):
    """Raises `PermissionError` from a function, or returns an HTTP 403 or an MCP error."""

    name = "denied"

    def arrives(self, argument: str | None) -> bool:
        return False

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if isinstance(scene.request, McpRequest):
            return Delivery(refusal(scene.request, _MESSAGE))
        if scene.kind == "function":
            # Ignore the declared `raises` type: the agent must be able to tell a denial from a failure.
            return replace(scene, _raises=None).raising(PermissionError, _MESSAGE)
        if scene.kind == "model":
            return None
        return Delivery(tool_status(403, _MESSAGE))
