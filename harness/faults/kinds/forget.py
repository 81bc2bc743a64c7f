"""The `forget` fault: a summary of the conversation leaves out its ids."""

from collections.abc import Sequence

from harness.core.exchange import Delivery, HttpRequest
from harness.faults.forgetting import ids_in, without_ids
from harness.faults.kind import FaultKind, Scene


class Forget(FaultKind):
    """Takes the ids out of a summary. `engine.recovery.lost_ids` keeps them out of the later replies.

    Unlike the other faults, it fires on the first summary from its call on, and not on that call.
    """

    name = "forget"
    repeats = False
    spoils = False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None] if scene._is_summary else []

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        turn, request = scene._turn, scene.request
        if turn is None or turn.tool_calls or not isinstance(request, HttpRequest):
            return None
        assert scene._dialect is not None
        ids = ids_in(turn.text, request.body)
        return Delivery(without_ids(scene._dialect, request, turn, ids)) if ids else None
