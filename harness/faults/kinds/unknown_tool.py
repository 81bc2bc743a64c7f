"""The `unknown_tool` fault: the model calls a tool that does not exist."""

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class UnknownTool(FaultKind):
    """Renames the model's last tool call to `no_such_tool`."""

    name = "unknown_tool"

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if scene._turn is None or not scene._turn.tool_calls:
            return None
        return scene._with_last_call(name="no_such_tool")
