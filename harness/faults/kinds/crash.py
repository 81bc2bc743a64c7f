"""The agent and its children are killed, with no chance to clean up."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Crash(FaultKind):
    """`before`: the call never arrives. `applied`, the default: its reply never does. `after`: both do."""

    name = "crash"
    arguments = ("before", "applied", "after")
    repeats = False
    only_when_asked = True

    def arrives(self, argument: str | None) -> bool:
        return argument != "before"

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return ["before", *[None] * scene.is_effect, "after"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if argument == "after":
            return Delivery(scene.reply) if scene.reply else None
        return Delivery(None, "stalled")
