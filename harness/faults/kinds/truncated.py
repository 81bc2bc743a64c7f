"""The model runs out of tokens inside its last value, where a repair would still parse."""

from harness.core.exchange import Delivery
from harness.dialects.cuts import cut_calls, cut_text
from harness.faults.kind import FaultKind, Scene


class Truncated(FaultKind):
    name = "truncated"

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        turn = scene._turn
        if turn is None:
            return None
        if calls := cut_calls(turn.tool_calls):
            return scene._rewritten(turn.text, calls, "length")
        text = cut_text(turn.text)
        return None if text is None else scene._rewritten(text, (), "length")
