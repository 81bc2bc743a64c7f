"""Converts requests and deliveries to and from the JSON of the control channel. See `proxy.control`."""

import base64
from typing import Any, TypeAlias

from harness.core.exchange import (
    Chunk,
    Delivery,
    FunctionReply,
    Headers,
    HttpReply,
    Raised,
    Reply,
    WireRequest,
)

Message: TypeAlias = dict[str, Any]


def read_headers(pairs: Any) -> Headers:
    """Rebuild headers from a list of pairs."""
    return tuple((str(name), str(value)) for name, value in pairs)


def write_request(request: WireRequest) -> Message:
    """Return the JSON for an HTTP request."""
    content = base64.b64encode(request.content).decode()
    return {"method": request.method, "url": request.url, "headers": request.headers, "content": content}


def read_request(request: Message) -> WireRequest:
    """Rebuild an HTTP request."""
    content = base64.b64decode(request["content"])
    return WireRequest(request["method"], request["url"], read_headers(request["headers"]), content)


def write_error(error: Raised | None) -> Message | None:
    """Return the JSON for a stored exception."""
    if error is None:
        return None
    return {"type": error.type, "message": error.message, "state": error.state}


def read_error(error: Message | None) -> Raised | None:
    """Rebuild a stored exception."""
    if error is None:
        return None
    return Raised(str(error["type"]), str(error["message"]), error.get("state"))


def write_delivery(delivery: Delivery | None) -> Message | None:
    """Return the JSON for a delivery, without its gates."""
    if delivery is None:
        return None
    return {
        "delay": delivery.delay,
        "stop_at": delivery.stop_at,
        "ending": delivery.ending,
        "detail": delivery.detail,
        "reply": _write_reply(delivery.reply),
    }


def read_delivery(delivery: Message | None) -> Delivery | None:
    """Rebuild a delivery."""
    if delivery is None:
        return None
    return Delivery(
        _read_reply(delivery["reply"]),
        delivery["ending"],
        delivery["detail"],
        delay=delivery["delay"],
        stop_at=delivery["stop_at"],
    )


def _write_reply(reply: Reply | None) -> Message | None:
    if reply is None:
        return None
    if isinstance(reply, FunctionReply):
        return {"value": reply.value, "error": write_error(reply.error), "items": reply.items}
    chunks = [(chunk.at, base64.b64encode(chunk.data).decode()) for chunk in reply.chunks]
    return {"status": reply.status, "headers": reply.headers, "chunks": chunks, "streamed": reply.streamed}


def _read_reply(reply: Message | None) -> Reply | None:
    if reply is None:
        return None
    if "status" in reply:
        chunks = tuple(Chunk(at, base64.b64decode(data)) for at, data in reply["chunks"])
        return HttpReply(reply["status"], read_headers(reply["headers"]), chunks, reply["streamed"])
    items = None if reply["items"] is None else tuple(reply["items"])
    return FunctionReply(reply["value"], read_error(reply["error"]), items)
