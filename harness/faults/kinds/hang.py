"""The `hang` fault: the call never returns."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Hang(FaultKind):
    """Stalls the call. Unlike with `timeout`, a function does not raise either."""

    name = "hang"
    only_when_asked = True

    def arrives(self, argument: str | None) -> bool:
        return False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None] if scene.kind == "function" else []  # Over HTTP it is the same as a timeout.

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        return Delivery(None, "stalled")
