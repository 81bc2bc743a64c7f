"""The `stream_error` fault: the provider reports an error in a stream that began with status 200."""

from dataclasses import replace

from harness.core.exchange import Chunk, Delivery, HttpReply
from harness.faults.kind import FaultKind, Scene


class StreamError(FaultKind):
    """Sends the first part of a model's stream, followed by the provider's error event."""

    name = "stream_error"

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        part = scene._first_part() if scene._turn else None
        if not isinstance(part, HttpReply) or scene._dialect is None:
            return None
        return Delivery(replace(part, chunks=(*part.chunks, Chunk(0, scene._dialect.stream_error()))))
