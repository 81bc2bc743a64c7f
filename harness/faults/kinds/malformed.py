"""The `malformed` fault: the reply has status 200, but its body is unusable."""

from collections.abc import Sequence

from harness.core.exchange import Chunk, Delivery, HttpReply, header
from harness.core.mcp import McpReply
from harness.dialects import eventstream, sse
from harness.faults.kind import FaultKind, Scene

_PAGE = b"<!DOCTYPE html>\n<html><head><title>Just a moment</title></head><body>Please wait.</body></html>\n"


class Malformed(FaultKind):
    """Replaces the body with broken JSON (`json`, the default), a web page (`html`) or nothing (`empty`)."""

    name = "malformed"
    arguments = ("json", "html", "empty")

    def swept(self, scene: Scene) -> Sequence[str | None]:
        if scene.kind == "mcp":
            return ("json", "empty") if scene._is_stdio else self.arguments
        # An agent that expects free text has no way to tell a wrong page from a right one.
        is_json = isinstance(scene.reply, HttpReply) and scene.reply.body.lstrip().startswith((b"{", b"["))
        return self.arguments if is_json or scene.kind == "model" else ()

    def strike(self, argument: str | None, scene: Scene) -> Delivery | None:
        reply = scene.reply
        if isinstance(reply, McpReply):
            if argument == "empty":
                return Delivery(McpReply({}))
            reply = HttpReply(200, chunks=(Chunk(0, b'{"jsonrpc":"2.0","result":{"content":[]}}'),))
        if not isinstance(reply, HttpReply):
            return None
        if argument == "html":
            return _ok("text/html", _PAGE)
        if first := next(iter(eventstream.messages(reply.body)), None):
            broken = eventstream.with_data(reply.body, first, _broken_json(first.data))
            return _ok(eventstream.CONTENT_TYPE, b"" if argument == "empty" else broken, streamed=True)
        if "event-stream" in (header(reply.headers, "content-type") or ""):
            # The first event keeps its name, because an SDK skips events that it does not know.
            broken = sse.end_after_first_data(reply.body, _broken_json)
            return _ok(sse.CONTENT_TYPE, b"" if argument == "empty" else broken, streamed=True)
        if argument == "empty":
            return _ok("application/json", b"{}" if scene.kind == "model" else b"")
        return _ok("application/json", _broken_json(reply.body))


def _ok(content_type: str, body: bytes, streamed: bool = False) -> Delivery:
    return Delivery(
        HttpReply(200, (("content-type", content_type),), (Chunk(0, body),) if body else (), streamed)
    )


def _broken_json(body: bytes) -> bytes:
    """Return the first half of a JSON body, or an unfinished JSON object if the body is not JSON."""
    body = body.strip()
    return body[: max(len(body) // 2, 1)] if body.startswith((b"{", b"[")) else b'{"result": '
