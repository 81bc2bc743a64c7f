"""What the HTTP taps share for a real request: its wait under `max_spend`, and the usage of its stream."""

from harness.core.exchange import Headers, WireRequest
from harness.dialects import stream_usage
from harness.dialects.values import dump
from harness.taps.call import Call

QUEUE_POLL_INTERVAL = 0.01
"""Seconds between two questions to `Call.is_queued`."""


class UsageRequest:
    """A request that also asks for its stream's usage, which is reported to the call and kept from the agent.

    The tap sends `wire`, and passes the reply through `head` and then `feed`. If the status is in `REJECTED`,
    it sends the agent's own request instead.
    """

    REJECTED = stream_usage.REJECTED

    def __init__(self, call: Call, wire: WireRequest) -> None:
        self.wire = wire
        self._call = call
        self._head: tuple[int, Headers] = (0, ())
        self._filter: stream_usage.UsageFilter | None = None

    @classmethod
    def instead_of(cls, wire: WireRequest, call: Call) -> "UsageRequest | None":
        """Return what to send in place of the agent's request, or None if there is no need."""
        asking = stream_usage.asking_for_usage(call.outgoing or wire)
        return None if asking is None else cls(call, asking)

    def head(self, status: int, headers: Headers) -> Headers:
        """Return the headers to report and to pass on. A stream that loses a frame loses its length too."""
        if not stream_usage.can_filter(status, headers):
            return headers
        self._filter = stream_usage.UsageFilter()
        self._head = status, tuple(pair for pair in headers if pair[0] != "content-length")
        return self._head[1]

    def feed(self, piece: bytes) -> bytes:
        """Return the bytes to report and to pass on for a piece of the body. There may be none."""
        if self._filter is None:
            return piece
        known = self._filter.usage
        kept = self._filter.feed(piece)
        if self._filter.usage is not known:
            status, headers = self._head
            usage = dump(self._filter.usage).encode("ascii", "replace").decode()
            self._call.head(status, (*headers, (stream_usage.HEADER, usage)))
        return kept

    def rest(self) -> bytes:
        """Return the bytes that are still held back when the body ends."""
        return self._filter.unfinished if self._filter else b""
