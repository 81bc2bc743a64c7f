"""A queue hands the same task to another process."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Redeliver(FaultKind):
    """`after`, the default: once the first has finished. `during`: while it waits for this call's reply."""

    name = "redeliver"
    arguments = ("after", "during")
    repeats = False
    only_when_asked = True
    spoils = False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None, "during"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        return Delivery(scene.reply) if scene.reply else None
