"""The `refusal` fault: the model refuses to answer."""

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Refusal(FaultKind):
    """Replaces the model's turn with a refusal in its provider's format."""

    name = "refusal"

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if scene._turn is None:
            return None
        return scene._rewritten("I'm sorry, but I can't help with that.", (), "refusal")
