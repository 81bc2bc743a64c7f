"""The agent is told to stop while this call is held."""

import re
from collections.abc import Sequence
from dataclasses import replace

from harness.core.exchange import Chunk, Delivery, FunctionReply, HttpReply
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
            reply = _in_pieces(reply)
            pieces = len(reply.chunks) * reply.streamed
        return Delivery(reply, stop_at=pieces // 2) if pieces > 1 else None


def _in_pieces(reply: HttpReply) -> HttpReply:
    """A quick server's whole stream may have been recorded as one chunk."""
    frames = [frame for frame in re.split(rb"(?<=\n\n)", reply.body) if frame]
    is_one = reply.streamed and len(reply.chunks) == 1
    return replace(reply, chunks=tuple(Chunk(0, frame) for frame in frames)) if is_one else reply
