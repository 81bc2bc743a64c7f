"""The `truncated` fault: the model reaches its token limit in the middle of its last value."""

from harness.core.exchange import Delivery
from harness.dialects.cuts import cut_calls, cut_text
from harness.faults.kind import FaultKind, Scene


class Truncated(FaultKind):
    """Cuts the turn at a point where repaired JSON would still parse, but with a different value."""

    name = "truncated"

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        turn = scene._turn
        if turn is None:
            return None
        if calls := cut_calls(turn.tool_calls):
            return scene._rewritten(turn.text, calls, "length")
        text = cut_text(turn.text)
        return None if text is None else scene._rewritten(text, (), "length")
