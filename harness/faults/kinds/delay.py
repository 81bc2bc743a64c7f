"""The `delay` fault: the real reply arrives late."""

from collections.abc import Sequence

from harness.core.exchange import Delivery
from harness.faults.kind import FaultKind, Scene


class Delay(FaultKind):
    """Delays the reply by the number of seconds in the argument, or by 2 seconds."""

    name = "delay"
    arguments = ("SECONDS",)
    repeats = False
    spoils = False

    def accepts(self, argument: str) -> bool:
        return argument.replace(".", "", 1).isdecimal() and float(argument) > 0

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        return Delivery(scene.reply, delay=float(argument or 2)) if scene.reply else None
