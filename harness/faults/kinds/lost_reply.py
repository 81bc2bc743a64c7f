"""The `lost_reply` fault: the call's effect is applied, but its reply never arrives."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.dialects.hosted_calls import hosted_calls
from harness.faults.kind import FaultKind, Scene
from harness.faults.kinds.disconnect import Disconnect
from harness.faults.kinds.timeout import Timeout


class LostReply(FaultKind):
    """Looks exactly like `timeout` or, with `reset`, like `disconnect`.

    Those faults apply no effect, so an agent that simply retries will apply this one twice.
    """

    name = "lost_reply"
    arguments = ("reset",)

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None, "reset"] if scene.is_effect or hosted_calls(scene.reply) else []

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if argument:
            return Disconnect().strike(None, scene)
        return Timeout().strike(None, scene)
