"""Defines `Dialect`, the interface for reading and writing one provider's wire format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from harness.core.conversation import Conversation
from harness.core.exchange import Headers, HttpReply, HttpRequest, Json
from harness.core.usage import Finish, Reading, ToolCall, Usage
from harness.dialects import sse
from harness.dialects.cuts import cut_calls, cut_text
from harness.dialects.editing import edit
from harness.dialects.replies import Failure, Thought, Turn, json_reply, retry_headers, stream_reply
from harness.dialects.values import dump, mapping


class Dialect(ABC):
    """Reads and writes the model calls of one wire format.

    A subclass implements the abstract methods. `write`, `cut` and `error` build replies from them.
    """

    name: str
    writable = True
    """False if the format is only recognised. Its history is then unknown, and only errors can be written."""
    usual_retry_after: float | None = 2.0
    """The seconds for which a 429 asks the client to wait, or None if the provider gives no such hint."""
    stream_type = f"{sse.CONTENT_TYPE}; charset=utf-8"

    @abstractmethod
    def claims(self, request: HttpRequest, path: str) -> bool:
        """Return whether this is a model call in this format. `path` is decoded and has no trailing slash."""

    @abstractmethod
    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        """Return the usage, text and tool calls in a reply, which may be incomplete. This never raises."""

    @abstractmethod
    def conversation(self, request: HttpRequest) -> Conversation:
        """Return the request's settings, tools and history. This never raises, whatever the body."""

    @abstractmethod
    def history_errors(self, request: HttpRequest) -> list[str]:
        """Return a message for each tool result that is missing, misplaced or has no matching call."""

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        """Return the reply with its tool-call ids replaced according to `ids`."""
        return edit(reply, lambda document: self._rename_calls(document, ids))

    def stream_error(self) -> bytes:
        """Return the frame that the provider sends to report a failure in the middle of a stream."""
        return sse.frame(dump(self._error_body(500)))

    def wants_stream(self, request: HttpRequest) -> bool:
        """Return whether the request asks for a streamed reply."""
        return bool(mapping(request.body).get("stream"))

    def write(
        self,
        request: HttpRequest,
        *,
        text: str = "",
        tool_calls: Sequence[ToolCall] = (),
        finish: Finish,
        usage: Usage,
        thoughts: Sequence[Thought] = (),
        stored_id: str | None = None,
    ) -> HttpReply:
        """Return a well-formed reply, plain or streamed as the request asked. Each frame is one chunk."""
        turn = Turn.for_request(request, text, tool_calls, finish, usage)
        turn = replace(turn, thoughts=tuple(thoughts), stored_id=stored_id)
        if self.wants_stream(request):
            return stream_reply(self._frames(turn), self.stream_type)
        return json_reply(200, self._body(turn), self._headers(turn))

    def cut(
        self, request: HttpRequest, reading: Reading, where: Literal["text", "arguments"]
    ) -> HttpReply | None:
        """Return the turn as a stream that stops inside its last value, with no finish reason or end marker.

        Return None if the turn has no such value, or if the request did not ask for a stream.
        """
        if not self.writable or not self.wants_stream(request):
            return None
        text: str | None = reading.text
        calls: list[ToolCall] | None = []
        if where == "text":
            text = cut_text(reading.text)
        else:
            calls = cut_calls(reading.tool_calls)
        if text is None or calls is None:
            return None
        turn = Turn.for_request(request, text, calls, None, reading.usage)
        return stream_reply(self._frames(turn), self.stream_type)

    def error(
        self, failure: Failure, retry_after: float | None = None, request: HttpRequest | None = None
    ) -> HttpReply:
        """Return the provider's error reply for an HTTP status, or for a prompt that is too long.

        The provider may use another status for that failure, and has its own way to ask for a wait.
        """
        status = 400 if failure == "context_overflow" else failure
        return json_reply(status, self._error_body(failure), retry_headers(retry_after))

    def _headers(self, turn: Turn) -> Headers:
        """Return any extra headers for a plain reply."""
        return ()

    def _rename_calls(self, document: Json, ids: Mapping[str, str]) -> None:  # noqa: B027
        """Replace tool-call ids in place, in a plain reply or one stream event. Some formats have no ids."""

    @abstractmethod
    def _body(self, turn: Turn) -> Json:
        """Return the body of a plain reply for the turn."""

    @abstractmethod
    def _frames(self, turn: Turn) -> list[bytes]:
        """Return the frames of a streamed reply.

        If the turn has no finish, they stop after the last delta.
        """

    @abstractmethod
    def _error_body(self, failure: Failure) -> Json:
        """Return an error body, worded as the provider would word it."""
