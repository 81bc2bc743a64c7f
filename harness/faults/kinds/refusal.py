"""The model declines, in its provider's own way."""

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Refusal(FaultKind):
    name = "refusal"

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        words = "I'm sorry, but I can't help with that."
        return scene._rewritten(words, (), "refusal") if scene._turn else None
