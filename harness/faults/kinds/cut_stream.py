"""A stream ends inside its last value: as if all were well, or with a reset."""

from collections.abc import Sequence

from harness.core.exchange import Delivery, FunctionReply
from harness.faults.kind import FaultKind, Scene


class CutStream(FaultKind):
    name = "cut_stream"
    arguments = ("text", "arguments", "reset", "text:reset", "arguments:reset")

    def swept(self, scene: Scene) -> Sequence[str | None]:
        # Only a model's stream has an end mark by which an agent could notice a clean cut.
        return ["reset"] if scene._turn is None else [one for one in self.arguments if one != "reset"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        words = (argument or "").split(":")
        part = scene._first_part(words[0] if words[0] in ("text", "arguments") else None)
        if scene.kind == "mcp":  # With no response, even a clean end is a broken connection.
            return Delivery(part, "dropped") if part else None
        if part is None or "reset" not in words:
            return Delivery(part) if part else None
        if isinstance(part, FunctionReply):
            return scene._raising_after(part, ConnectionResetError, "connection reset by peer")
        cause = "peer closed connection without sending complete message body (incomplete chunked read)"
        return Delivery(part, "dropped", f"RemoteProtocolError: {cause}")
