"""The `redeliver` fault: a queue gives the same task to a second agent process."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Redeliver(FaultKind):
    """Delivers the real reply, and marks the call at which the runner starts the second process.

    With `after`, the default, it starts once the first has finished. With `during`, it starts while the first
    waits for this call's reply.
    """

    name = "redeliver"
    arguments = ("after", "during")
    repeats = False
    only_when_asked = True
    spoils = False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None, "during"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        return Delivery(scene.reply) if scene.reply else None
