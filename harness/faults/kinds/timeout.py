"""No reply comes, or no more of one, until the client's own time limit ends the wait."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Timeout(FaultKind):
    name = "timeout"
    arguments = ("mid_stream",)

    def arrives(self, argument: str | None) -> bool:
        return argument is not None

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None, "mid_stream"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        part = scene._first_part() if argument else None
        if argument and part is None:
            return None
        if scene.kind != "function":
            return Delivery(part, "stalled")
        # A function's own time limit is in the body that replay skips.
        return scene._raising_after(part, TimeoutError, "timed out")
