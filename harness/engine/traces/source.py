"""Gives the answers of any source the wire format of the live request, where they come from a trace."""

import ast
import json
from contextlib import suppress
from dataclasses import replace

from harness.core.exchange import Exchange, FunctionRequest, HttpReply, HttpRequest, Json
from harness.core.journal import Journal
from harness.core.trace import HIDDEN, ModelCall, ToolRun, TracedFailure, TracedReply
from harness.dialects import Dialect
from harness.dialects.replies import Thought, json_reply
from harness.dialects.traced.exchanges import from_exchange, is_traced, read_answer, read_request
from harness.dialects.values import mapping, mappings, parse, string
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.model_calls import dialect_of
from harness.engine.sources import Answer, Found, Live, Miss, Source
from harness.engine.traces.comparison import read_live, uncompared
from harness.engine.traces.matcher import TraceMatcher
from harness.engine.traces.tools import added_arguments

INVENTED_SIGNATURE = "invented-by-replay-harness"

_MAX_ERROR_LENGTH = 10_000


class TraceSource:
    """Wraps the source of a run whose cassette is a trace, or was made from one."""

    def __init__(self, source: Source, matcher: Matcher | None, journal: Journal) -> None:
        self._source = source
        self._matcher = matcher
        self._journal = journal

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Answer:
        """Return the other source's answer in a form that the agent can read."""
        answer = self._source.find(index, sent, is_live)
        if isinstance(answer, Live) and sent.kind == "model" and _has_invented_signature(sent):
            return Miss(
                f"Step {index} was not sent to the live model. The trace does not hold the signatures of "
                "the model's earlier thinking, so the replay invented them, and the provider would reject "
                "this request. Fork at step 0, record from scratch, or import a trace that keeps signatures."
            )
        if isinstance(answer, Miss) and isinstance(self._matcher, TraceMatcher):
            return replace(answer, message=answer.message + self._advice(sent))
        if not isinstance(answer, Found) or not is_traced(answer.exchange.request):
            return answer
        if answer.evidence == "recorded":
            answer = replace(answer, evidence="trace")
        request = answer.exchange.request
        if not isinstance(request, HttpRequest):
            return replace(answer, uncompared=_uncompared_arguments(answer.exchange, sent))
        assert isinstance(sent.request, HttpRequest)
        unknown = uncompared(read_request(request), read_live(sent.request))
        return replace(answer, exchange=_written(answer.exchange, sent.request), uncompared=unknown)

    def left_over(self, made: int) -> str | None:
        """Return the other source's message about unused exchanges."""
        self.settle()
        return self._source.left_over(made)

    def settle(self) -> tuple[str, ...]:
        """Forget the tool runs that the ended agent had no call for. Return what that leaves uncompared."""
        found = self._journal.tools_found
        if isinstance(self._matcher, TraceMatcher):
            self._matcher.forget_runs_without_calls({tool.name for tool in found.tools} if found else ())
            if self._matcher.has_unseen_runs:
                return ("tool calls",)
        return ()

    def _advice(self, sent: SentRequest) -> str:
        dialect = dialect_of(sent.kind, sent.request)
        if dialect is not None and not dialect.writable:
            return (
                "\nA trace answers only chat calls, and this call has another form, such as an embedding. "
                "Declare the function that makes it under `reads`, or list its host under `live`."
            )
        if sent.kind in ("http", "mcp"):
            return (
                "\nA trace holds no HTTP or MCP traffic, only what the model and its tools said. Make this "
                "call inside a tool's function or before the run, or list it under `live`."
            )
        if sent.kind == "function" and self._lacks_requests():
            return (
                "\nThis trace does not hold every request to the model, and a tool's result is read from the "
                "next request. Import a trace that keeps its inputs (unset OPENINFERENCE_HIDE_INPUTS, for "
                "example), or list the tool under `live` if it is safe to run."
            )
        return ""

    def _lacks_requests(self) -> bool:
        steps = map(from_exchange, self._matcher.exchanges if self._matcher else ())
        return any(isinstance(step, ModelCall) and step.request.entries is None for step in steps)


def _uncompared_arguments(exchange: Exchange, sent: SentRequest) -> tuple[str, ...]:
    """Name the arguments of a tool's call that the trace cannot vouch for."""
    run = from_exchange(exchange)
    if not isinstance(run, ToolRun) or not isinstance(sent.request, FunctionRequest):
        return ()
    names = ["..."] if run.arguments == HIDDEN else added_arguments(run.arguments, sent.request)
    return tuple(f"{run.name}({name})" for name in names)


def _has_invented_signature(sent: SentRequest) -> bool:
    assert isinstance(sent.request, HttpRequest)
    messages = mappings(mapping(sent.request.body).get("messages"))
    blocks = (block for message in messages for block in mappings(message.get("content")))
    return any(block.get("signature") == INVENTED_SIGNATURE for block in blocks)


def _written(exchange: Exchange, request: HttpRequest) -> Exchange:
    """Return a traced model call as the exchange that the live request would have had."""
    dialect = dialect_of("model", request)
    assert dialect is not None and isinstance(exchange.reply, HttpReply)
    answer = read_answer(exchange.reply)
    if isinstance(answer, TracedFailure):
        return replace(exchange, request=request, reply=_failure(dialect, answer, request))
    calls = [
        replace(call, id=call.id or f"call_trace{exchange.index:03}{number:03}")
        for number, call in enumerate(answer.tool_calls)
    ]
    finish = answer.finish if answer.finish in ("length", "refusal") else None
    reply = dialect.write(
        request,
        text=answer.text,
        tool_calls=calls,
        finish=finish or ("tool_calls" if calls else "stop"),
        usage=answer.usage,
        thoughts=_thoughts(answer, request),
        stored_id=answer.id,
    )
    return replace(exchange, request=request, reply=reply)


def _thoughts(reply: TracedReply, request: HttpRequest) -> list[Thought]:
    """Return the reply's reasoning. Anthropic's format has no thinking without a signature."""
    parts: list[Json] = list(reply.reasoning)
    body = mapping(request.body)
    if not parts and mapping(body.get("thinking")).get("type") == "enabled":
        last = mappings(body.get("messages"))[-1:]
        blocks = [block for message in last for block in mappings(message.get("content"))]
        if not any(block.get("type") == "tool_result" for block in blocks):
            parts.append({})  # The model began its turn by thinking, and the source dropped that.
    return [
        Thought(
            string(part.get("text")),
            string(part.get("signature")) or INVENTED_SIGNATURE,
            string(part.get("id")) if part.get("signature") else "",
        )
        for part in parts
    ]


def _failure(dialect: Dialect, failure: TracedFailure, request: HttpRequest) -> HttpReply:
    """Return the provider's error. An SDK's own retries leave no mark in a trace, so none is asked for."""
    reply = dialect.error(failure.status or 500, None, request)
    body = _quoted_body(failure.message) or mapping(parse(reply.body))
    if "{" not in failure.message and isinstance(body.get("error"), dict):
        body["error"]["message"] = failure.message
    headers = tuple(pair for pair in reply.headers if pair[0] != "content-type")
    return json_reply(reply.status, body, (*headers, ("x-should-retry", "false")))


def _quoted_body(message: str) -> dict[str, Json]:
    """Return the provider's error body, which SDKs quote in their message as JSON or as a Python dict."""
    quoted = message[message.find("{") : message.rfind("}") + 1][:_MAX_ERROR_LENGTH]
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return mapping(parse(quoted) or parse(json.dumps(ast.literal_eval(quoted))))
    return {}
