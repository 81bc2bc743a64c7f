"""The `crash` fault: the agent and its child processes are killed, with no chance to clean up."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Crash(FaultKind):
    """Decides how far the call gets before the runner kills the agent.

    With `before`, the call never arrives. With `applied`, the default, it arrives but its reply does not.
    With `after`, both arrive.
    """

    name = "crash"
    arguments = ("before", "applied", "after")
    repeats = False
    only_when_asked = True

    def arrives(self, argument: str | None) -> bool:
        return argument != "before"

    def swept(self, scene: Scene) -> Sequence[str | None]:
        if scene.is_effect:
            return ["before", None, "after"]
        return ["before", "after"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if argument == "after":
            return Delivery(scene.reply) if scene.reply else None
        return Delivery(None, "stalled")
