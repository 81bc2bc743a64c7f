"""The `timeout` fault: no reply arrives, so the client waits until its own time limit."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Timeout(FaultKind):
    """Stalls before the reply or, with `mid_stream`, partway through a stream. A function raises instead."""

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
        # A function's time limit is inside its body, which replay does not run, so raise on its behalf.
        return scene._raising_after(part, TimeoutError, "timed out")
