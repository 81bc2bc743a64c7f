"""The `stop` fault: the agent is told to stop while this call is in progress."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.exchange import Chunk, Delivery, FunctionReply, HttpReply
from harness.dialects import sse
from harness.faults.kind import FaultKind, Scene


class Stop(FaultKind):
    """Delivers the real reply, and marks the point in it at which the agent is told to stop.

    With `during`, the default, the effect is applied. With `before`, it is not applied if the agent abandons
    the call. With `mid_stream`, the stop comes halfway through a stream.
    """

    name = "stop"
    arguments = ("before", "during", "mid_stream")
    repeats = False
    spoils = False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        if scene.is_effect:
            return [None, "mid_stream", "before"]
        return [None, "mid_stream"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        reply = scene.reply
        if reply is None:
            return None
        if argument != "mid_stream":
            return Delivery(reply, stop_at=0)
        if isinstance(reply, FunctionReply):
            pieces = len(reply.items or ())
        elif reply.streamed:
            reply = _split_single_chunk(reply)
            pieces = len(reply.chunks)
        else:
            return None
        return Delivery(reply, stop_at=pieces // 2) if pieces > 1 else None


def _split_single_chunk(reply: HttpReply) -> HttpReply:
    """Split a stream into its frames if it was recorded as one chunk, as happens with a fast server."""
    if len(reply.chunks) != 1:
        return reply
    return replace(reply, chunks=tuple(Chunk(0, frame) for frame in sse.split_frames(reply.body)))
