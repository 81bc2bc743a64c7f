"""The effect applies, and its reply never comes."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene
from harness.faults.kinds.disconnect import Disconnect
from harness.faults.kinds.timeout import Timeout


class LostReply(FaultKind):
    """To the agent it looks just like a fault that applies nothing. That is the danger."""

    name = "lost_reply"
    arguments = ("reset",)

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None, "reset"] if scene.is_effect else []

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        return (Disconnect() if argument else Timeout()).strike(None, scene)
