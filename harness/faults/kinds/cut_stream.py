"""The `cut_stream` fault: a streamed reply ends in the middle of its last value."""

from collections.abc import Sequence

from harness.core.exchange import Delivery, FunctionReply
from harness.faults.kind import FaultKind, Scene


class CutStream(FaultKind):
    """Cuts the text or the tool arguments, then closes the connection cleanly or, with `reset`, resets it."""

    name = "cut_stream"
    arguments = ("text", "arguments", "reset", "text:reset", "arguments:reset")

    def swept(self, scene: Scene) -> Sequence[str | None]:
        # Only a model's stream has an end marker that lets an agent notice a clean cut.
        if scene._turn is None:
            return ["reset"]
        return [argument for argument in self.arguments if argument != "reset"]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        options = (argument or "").split(":")
        part = scene._first_part(options[0] if options[0] in ("text", "arguments") else None)
        if part is None:
            return None
        if scene.kind == "mcp":  # With no response, even a clean end is a broken connection.
            return Delivery(part, "dropped")
        if "reset" not in options:
            return Delivery(part)
        if isinstance(part, FunctionReply):
            return scene._raising_after(part, ConnectionResetError, "connection reset by peer")
        cause = "peer closed connection without sending complete message body (incomplete chunked read)"
        return Delivery(part, "dropped", f"RemoteProtocolError: {cause}")
