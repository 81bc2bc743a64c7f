"""The `loop` fault: the model repeats the same tool calls forever."""

from dataclasses import replace

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Loop(FaultKind):
    """Answers each model call in the conversation with the same tool calls, under new ids."""

    name = "loop"
    repeats = False
    follows = True

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if scene._turn is None or not scene._turn.tool_calls:
            return None
        calls = [replace(call, id=scene._fresh_id()) for call in scene._turn.tool_calls]
        return scene._rewritten(scene._turn.text, calls, "tool_calls")
