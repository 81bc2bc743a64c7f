"""The `tool_error` fault: a tool reports a failure, and applies no effect."""

from collections.abc import Sequence

from harness.core.exchange import Delivery, HttpReply
from harness.core.mcp import McpRequest, refusal
from harness.dialects.replies import json_reply
from harness.dialects.values import mapping, parse
from harness.faults.kind import FaultKind, Scene
from harness.faults.kinds.status import tool_status

_MESSAGE = "the tool failed"


class ToolError(FaultKind):
    """Raises from a function, or returns an MCP error or an HTTP 500. With `200`, only the body says so."""

    name = "tool_error"
    arguments = ("200",)

    def arrives(self, argument: str | None) -> bool:
        return False

    def swept(self, scene: Scene) -> Sequence[str | None]:
        # An error with status 200 is realistic only for an API whose replies have a success flag.
        return [None, "200"] if _success_flags(scene) else [None]

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        if isinstance(scene.request, McpRequest):
            return None if argument else Delivery(refusal(scene.request, _MESSAGE))
        if scene.kind == "function":
            return None if argument else scene.raising(RuntimeError, _MESSAGE)
        if scene.kind == "model":
            return None
        if argument is None:
            return Delivery(tool_status(500, _MESSAGE))
        return Delivery(
            json_reply(200, {**dict.fromkeys(_success_flags(scene) or ["ok"], False), "error": _MESSAGE})
        )


def _success_flags(scene: Scene) -> list[str]:
    body = mapping(parse(scene.reply.body)) if isinstance(scene.reply, HttpReply) else {}
    return [name for name in ("ok", "success") if body.get(name) is True]
