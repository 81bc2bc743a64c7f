"""Gets the usage of an OpenAI-style stream whose request did not ask for it, unseen by the agent.

The request that goes to the provider asks for the usage, and what that adds is removed from the stream. The
usage is stored in a header of the reply, which a replay does not deliver. The stored request and the stored
body are therefore exactly what the agent sent and received.
"""

from dataclasses import replace
from urllib.parse import urlsplit

from harness.core.exchange import Headers, HttpReply, Json, Reply, WireRequest, header
from harness.core.lazy import lazy_regex
from harness.dialects import sse
from harness.dialects.values import mapping, mappings, parse
from harness.dialects.wire import is_signed, json_body, with_json_body

HEADER = "harness-usage"
REJECTED = (400, 422)
"""The statuses with which a host may reject the option. The agent's own request is then sent instead."""

# These hosts always report the usage, so the agent would have received that frame.
_ALWAYS_REPORT = lazy_regex(r"(^|\.)(openrouter\.ai|groq\.com|mistral\.ai|deepseek\.com|perplexity\.ai)$")
_NULL_USAGE = lazy_regex(rb',\s*"usage":\s*null|"usage":\s*null,\s*')


def asking_for_usage(wire: WireRequest) -> WireRequest | None:
    """Return the request with the usage asked for, or None if it needs no change or cannot be changed."""
    if wire.method != "POST" or not wire.url.partition("?")[0].rstrip("/").endswith("/completions"):
        return None
    if b'"stream"' not in wire.content or _ALWAYS_REPORT.search(urlsplit(wire.url).hostname or ""):
        return None
    body = mapping(json_body(wire))
    options = mapping(body.get("stream_options"))
    is_stream = body.get("stream") is True and ("messages" in body or "prompt" in body)
    if not is_stream or options.get("include_usage") or is_signed(wire):
        return None
    asking = with_json_body(wire, body | {"stream_options": options | {"include_usage": True}})
    headers = [pair for pair in asking.headers if pair[0] != "accept-encoding"]
    return replace(asking, headers=(*headers, ("accept-encoding", "identity")))


def can_filter(status: int, headers: Headers) -> bool:
    """Return whether a reply is a stream of events in plain bytes."""
    is_events = sse.CONTENT_TYPE in (header(headers, "content-type") or "").lower()
    return status == 200 and is_events and header(headers, "content-encoding") in (None, "identity")


class UsageFilter:
    """Removes the usage from a stream that arrives in pieces of any size."""

    def __init__(self) -> None:
        self.usage: Json = None
        """The usage that has been removed, if any."""
        self.unfinished = b""
        """The start of a frame that has not ended yet."""

    def feed(self, piece: bytes) -> bytes:
        """Return the frames that this piece completes, as they would be had nobody asked for the usage."""
        frames = sse.split_frames(self.unfinished + piece)
        is_closed = not frames or frames[-1].endswith((b"\n\n", b"\r\n\r\n", b"\r\r"))
        self.unfinished = b"" if is_closed or sse.ends_with_done(frames[-1]) else frames.pop()
        return b"".join(map(self._filtered, frames))

    def _filtered(self, frame: bytes) -> bytes:
        if b'"usage"' not in frame:
            return frame
        document = mapping(parse("".join(sse.data(frame))))
        if "usage" in document and document["usage"] is None:
            return _NULL_USAGE.sub(b"", frame)
        if not document.get("usage") or "error" in document:
            return frame
        if any(map(_says_something, mappings(document.get("choices")))):
            return frame
        self.usage = document["usage"]
        return b""


def stored_usage(reply: HttpReply) -> dict[str, Json]:
    """Return the usage that was removed from a reply's stream, or an empty dict."""
    text = header(reply.headers, HEADER)
    return mapping(parse(text)) if text else {}


def without_stored_usage(reply: Reply) -> Reply:
    """Return a reply as the agent is to receive it."""
    if not isinstance(reply, HttpReply) or not reply.streamed or header(reply.headers, HEADER) is None:
        return reply
    return replace(reply, headers=tuple(pair for pair in reply.headers if pair[0] != HEADER))


def _says_something(choice: dict[str, Json]) -> bool:
    delta = mapping(choice.get("delta"))
    has_content = any(value for name, value in delta.items() if name != "role")
    return has_content or bool(choice.get("finish_reason") or choice.get("text"))
