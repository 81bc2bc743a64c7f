"""A policy forbids the call. Asking again cannot help."""

from dataclasses import replace

from harness.core.exchange import Delivery
from harness.core.mcp import McpRequest, refusal
from harness.faults.kind import FaultKind, Scene
from harness.faults.kinds.status import tool_status

_MESSAGE = "denied by policy"


class Denied(FaultKind):
    name = "denied"

    def arrives(self, argument: str | None) -> bool:
        return False

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if isinstance(scene.request, McpRequest):
            return Delivery(refusal(scene.request, _MESSAGE))
        if scene.kind == "function":
            # Never the type in `raises`: the agent must be able to tell a denial from a failure.
            return replace(scene, _raises=None).raising(PermissionError, _MESSAGE)
        return None if scene.kind == "model" else Delivery(tool_status(403, _MESSAGE))
