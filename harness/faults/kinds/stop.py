"""The agent is told to stop while this call is held."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.exchange import Chunk, Delivery, FunctionReply, HttpReply
from harness.dialects import sse
from harness.faults.kind import FaultKind, Scene


class Stop(FaultKind):
    """`before`: if the agent drops the call, nothing is applied. `during`, the default: it is."""

    name = "stop"
    arguments = ("before", "during", "mid_stream")
    repeats = False
    spoils = False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        return [None, "mid_stream", *["before"] * scene.is_effect]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        reply = scene.reply
        if reply is None or argument != "mid_stream":
            return Delivery(reply, stop_at=0) if reply else None
        if isinstance(reply, FunctionReply):
            pieces = len(reply.items or ())
        else:
            reply = _split_single_chunk(reply)
            pieces = len(reply.chunks) * reply.streamed
        return Delivery(reply, stop_at=pieces // 2) if pieces > 1 else None


def _split_single_chunk(reply: HttpReply) -> HttpReply:
    """Split a stream into its frames if it was recorded as one chunk, as happens with a fast server."""
    if not reply.streamed or len(reply.chunks) != 1:
        return reply
    return replace(reply, chunks=tuple(Chunk(0, frame) for frame in sse.split_frames(reply.body)))
