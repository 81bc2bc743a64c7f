"""What every dialect can do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Literal

from harness.core.conversation import Conversation
from harness.core.exchange import Headers, HttpReply, HttpRequest, Json
from harness.core.usage import Finish, Reading, ToolCall, Usage
from harness.dialects import sse
from harness.dialects.cuts import cut_calls, cut_text
from harness.dialects.editing import edit
from harness.dialects.replies import Failure, Turn, json_reply, retry_headers, stream_reply
from harness.dialects.values import dump, mapping


class Dialect(ABC):
    name: str
    writable = True
    """False if the format is only recognised. Then its history is unknown, and only errors can be written."""
    stream_type = f"{sse.CONTENT_TYPE}; charset=utf-8"

    @abstractmethod
    def claims(self, request: HttpRequest, path: str) -> bool:
        """Whether this is a model call in this format. `path` is decoded and has no closing slash."""

    @abstractmethod
    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        """What the reply used and said, as far as it got. It never raises, whatever the bytes."""

    @abstractmethod
    def conversation(self, request: HttpRequest) -> Conversation:
        """The request's settings, tools and history. It never raises, whatever the body."""

    @abstractmethod
    def history_errors(self, request: HttpRequest) -> list[str]:
        """Each tool call whose result is not where the provider demands it, and each result with no call."""

    def with_call_ids(self, reply: HttpReply, ids: Mapping[str, str]) -> HttpReply:
        """The same reply, with these tool-call ids replaced."""
        return edit(reply, lambda document: self._rename_calls(document, ids))

    def stream_error(self) -> bytes:
        """The frame in which the provider reports a failure in the middle of a stream."""
        return sse.frame(dump(self._error_body(500)))

    def wants_stream(self, request: HttpRequest) -> bool:
        return bool(mapping(request.body).get("stream"))

    def write(
        self,
        request: HttpRequest,
        *,
        text: str = "",
        tool_calls: Sequence[ToolCall] = (),
        finish: Finish,
        usage: Usage,
    ) -> HttpReply:
        """A well-formed reply, plain or streamed as the request asked. Each frame is one chunk."""
        turn = Turn.answering(request, text, tool_calls, finish, usage)
        if self.wants_stream(request):
            return stream_reply(self._frames(turn), self.stream_type)
        return json_reply(200, self._body(turn), self._headers(turn))

    def cut(
        self, request: HttpRequest, reading: Reading, where: Literal["text", "arguments"]
    ) -> HttpReply | None:
        """A stream of that turn which stops inside its last value, with no finish reason or end mark.

        None if the turn has no such part, or the request did not ask for a stream.
        """
        if not self.writable or not self.wants_stream(request):
            return None
        text = cut_text(reading.text) if where == "text" else reading.text
        calls = [] if where == "text" else cut_calls(reading.tool_calls)
        if text is None or calls is None:
            return None
        turn = Turn.answering(request, text, calls, None, reading.usage)
        return stream_reply(self._frames(turn), self.stream_type)

    def error(self, what: Failure, retry_after: float | None = None) -> HttpReply:
        """The provider's own reply for a status, or for a prompt that is too long."""
        status = 400 if what == "context_overflow" else what
        return json_reply(status, self._error_body(what), retry_headers(retry_after))

    def _headers(self, turn: Turn) -> Headers:
        """What a plain reply says outside its body."""
        return ()

    def _rename_calls(self, document: Json, ids: Mapping[str, str]) -> None:  # noqa: B027
        """In place, in a plain reply or one event of a stream. A format may have no ids."""

    @abstractmethod
    def _body(self, turn: Turn) -> Json:
        """The turn as a plain reply."""

    @abstractmethod
    def _frames(self, turn: Turn) -> list[bytes]:
        """The turn as a stream. If it has no finish, the stream stops after the last delta."""

    @abstractmethod
    def _error_body(self, what: Failure) -> Json:
        """Worded as the provider would."""
