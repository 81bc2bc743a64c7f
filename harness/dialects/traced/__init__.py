"""Reads model calls that come from a trace, and not from the wire.

    messages    reads messages in the shape of any provider, framework or tracing convention
    requests    reads a request's model, tools and parameters, and gives the parameters neutral names
    exchanges   stores the steps of a trace as exchanges, and reads them back

`Traced` is the dialect of those exchanges, so that checks, prices and reports treat them like any other call.
"""

from collections.abc import Mapping
from dataclasses import replace

from harness.core.conversation import Conversation
from harness.core.errors import UsageError
from harness.core.exchange import HttpReply, HttpRequest, Json, set_only
from harness.core.trace import ModelCall, TracedFailure, TracedReply, TracedRequest
from harness.core.usage import Reading, Usage
from harness.dialects.base import Dialect
from harness.dialects.replies import Failure, Turn, default_message
from harness.dialects.traced.exchanges import is_traced, read_answer, read_request, write_answer
from harness.dialects.values import mapping, mappings, parse


class Traced(Dialect):
    """Reads the neutral form in which a cassette stores a traced model call. No agent sends this form."""

    name = "trace"

    def claims(self, request: HttpRequest, path: str) -> bool:
        return is_traced(request)

    def read(self, request: HttpRequest, reply: HttpReply | None) -> Reading:
        usage = Usage(model=read_request(request).model)
        if reply is None:
            return Reading(usage)
        answer = read_answer(reply)
        if isinstance(answer, TracedFailure):
            return Reading(usage, terminated=True, error=answer.message)
        return Reading(
            replace(answer.usage, model=answer.usage.model or usage.model),
            text=answer.text,
            tool_calls=answer.tool_calls,
            finish=answer.finish,
            terminated=True,
        )

    def conversation(self, request: HttpRequest) -> Conversation:
        traced = read_request(request)
        tools = {tool.name: tool.schema or {} for tool in traced.tools or ()}
        return Conversation(set_only(model=traced.model) | traced.parameters, tools, traced.entries or ())

    def history_errors(self, request: HttpRequest) -> list[str]:
        return []

    def _body(self, turn: Turn) -> Json:
        reply = TracedReply(turn.text, turn.tool_calls, turn.finish, turn.usage)
        return parse(write_answer(ModelCall(TracedRequest(None), reply)).body)

    def _rename_calls(self, document: Json, ids: Mapping[str, str]) -> None:
        for call in mappings(mapping(document).get("tool_calls")):
            call["id"] = ids.get(call["id"], call["id"])

    def _frames(self, turn: Turn) -> list[bytes]:
        raise UsageError("A traced call has no wire format. Write its reply in the live request's dialect.")

    def _error_body(self, failure: Failure) -> Json:
        return {"error": default_message(failure)}
