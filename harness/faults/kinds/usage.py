"""The `usage` fault: the model's reply is the real one, but reports far more tokens."""

from collections.abc import Sequence

from harness.core.exchange import Delivery, HttpReply
from harness.dialects.token_counts import with_more_tokens
from harness.faults.kind import FaultKind, Scene

_EXTRA_TOKENS = 1_000_000


class InflatedUsage(FaultKind):
    """Adds the number in the argument, or a million, to the input tokens and to the output tokens."""

    name = "usage"
    arguments = ("TOKENS",)
    repeats = False
    spoils = False

    def accepts(self, argument: str) -> bool:
        return argument.isdecimal() and len(argument) < 16 and int(argument) > 0

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None] if scene._turn else []

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        reply = scene.reply
        if scene.kind != "model" or not isinstance(reply, HttpReply) or reply.status >= 400:
            return None
        inflated = with_more_tokens(reply, int(argument or _EXTRA_TOKENS))
        return None if inflated == reply else Delivery(inflated)
