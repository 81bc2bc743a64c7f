"""Stores the steps of a trace as exchanges, and reads them back.

A model call is a `TRACE trace://PROVIDER` request, whose body lists what the trace holds. It is not a guess
at the body that the agent sent. A tool run is a call of the function `trace:NAME`. The readers never raise,
since a cassette may have been edited.
"""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import get_args

from harness.core.conversation import Called, Entry, Returned, Said
from harness.core.exchange import (
    Chunk,
    Exchange,
    FunctionReply,
    FunctionRequest,
    HttpReply,
    HttpRequest,
    Json,
    Raised,
    Request,
    set_only,
)
from harness.core.tools import TRACED_PREFIX
from harness.core.trace import ModelCall, ToolDefinition, ToolRun, TracedFailure, TracedReply, TracedRequest
from harness.core.usage import Finish, ToolCall, Usage
from harness.dialects.values import count, encode, mapping, mappings, parse, string

METHOD = "TRACE"
URL_PREFIX = "trace://"
UNKNOWN_STATUS = 599
"""The status under which a failed call is stored if the trace does not give one."""

_UNKNOWN_PROVIDER = "model"
_USAGE_FIELDS = tuple(field.name for field in fields(Usage))
_USAGE_TEXTS = ("model", "service_tier", "region")
_WHOLE_ARGUMENTS = "$arguments"


def is_traced(request: Request) -> bool:
    """Return whether a request is a model call or a tool run from a trace."""
    if isinstance(request, FunctionRequest):
        return request.name.startswith(TRACED_PREFIX)
    return request.method == METHOD and request.url.startswith(URL_PREFIX)


def to_exchanges(steps: Sequence[ModelCall | ToolRun]) -> list[Exchange]:
    """Return an exchange for each step of a trace."""
    exchanges = []
    written: dict[int, Json] = {}  # Histories share entries, which are then in memory only once.
    for index, step in enumerate(steps):
        times: Json = {"started": step.started, "duration": step.duration}
        times["overlaps"] = _count_overlaps(steps, index)
        if isinstance(step, ModelCall):
            provider = re.sub(r"[^\w.-]", "-", step.provider or _UNKNOWN_PROVIDER, flags=re.ASCII)
            request = HttpRequest(
                METHOD, URL_PREFIX + provider, (), "json", _write_request(step.request, written)
            )
            exchanges.append(Exchange(index, "model", request, write_answer(step), **times))
        else:
            arguments = step.arguments
            if not isinstance(arguments, dict):
                arguments = {_WHOLE_ARGUMENTS: arguments}
            error = None if step.error is None else Raised("builtins:RuntimeError", step.error)
            call = FunctionRequest(TRACED_PREFIX + step.name, arguments)
            reply = FunctionReply(step.result, error)
            exchanges.append(Exchange(index, "function", call, reply, detail=step.call_id or None, **times))
    return exchanges


def from_exchange(exchange: Exchange) -> ModelCall | ToolRun | None:
    """Return the step that an exchange stores, or None if the exchange does not come from a trace."""
    request, reply = exchange.request, exchange.reply
    if not is_traced(request):
        return None
    if isinstance(request, FunctionRequest):
        result = reply if isinstance(reply, FunctionReply) else FunctionReply()
        return ToolRun(
            request.name.removeprefix(TRACED_PREFIX),
            request.arguments.get(_WHOLE_ARGUMENTS, request.arguments),
            result.value,
            result.error.message if result.error else None,
            exchange.detail or "",
            exchange.started,
            exchange.duration,
        )
    answer = read_answer(reply) if isinstance(reply, HttpReply) else TracedFailure("There is no reply.")
    provider = request.url.removeprefix(URL_PREFIX)
    return ModelCall(
        read_request(request),
        answer if isinstance(answer, TracedReply) else None,
        answer if isinstance(answer, TracedFailure) else None,
        None if provider == _UNKNOWN_PROVIDER else provider,
        exchange.started,
        exchange.duration,
    )


def read_request(request: HttpRequest) -> TracedRequest:
    """Return the traced request that an exchange's request stores."""
    body = mapping(request.body)
    tools = tuple(
        ToolDefinition(
            string(tool.get("name")), string(tool.get("description")), tool.get("schema"), tool.get("strict")
        )
        for tool in mappings(body.get("tools"))
    )
    return TracedRequest(
        tuple(map(_read_entry, mappings(body["history"]))) if "history" in body else None,
        string(body.get("model")) or None,
        tools if "tools" in body else None,
        mapping(body.get("parameters")),
        tuple(string(body.get("recorded")).split()),
        mapping(body.get("defaults")),
        tuple(string(body.get("unknown")).split()),
    )


def read_answer(reply: HttpReply) -> TracedReply | TracedFailure:
    """Return the traced reply or failure that an exchange's reply stores."""
    body = mapping(parse(reply.body))
    if reply.status >= 400:
        status = None if reply.status == UNKNOWN_STATUS else reply.status
        return TracedFailure(string(body.get("error")), status)
    stored = mapping(body.get("usage"))
    usage: Json = {
        name: (string(stored.get(name)) or None) if name in _USAGE_TEXTS else count(stored.get(name))
        for name in _USAGE_FIELDS
    }
    return TracedReply(
        string(body.get("text")),
        tuple(
            ToolCall(string(call.get("id")), string(call.get("name")), string(call.get("arguments")))
            for call in mappings(body.get("tool_calls"))
        ),
        body["finish"] if body.get("finish") in get_args(Finish) else None,
        Usage(**usage),
        string(body.get("id")) or None,
        tuple(mappings(body.get("reasoning"))),
    )


def _count_overlaps(steps: Sequence[ModelCall | ToolRun], index: int) -> int:
    """Count the later steps that began before this one ended. One turn's tool runs may go in any order."""
    step, later = steps[index], index + 1
    while later < len(steps) and (
        steps[later].started < step.started + step.duration
        or (isinstance(step, ToolRun) and isinstance(steps[later], ToolRun))
    ):
        later += 1
    return later - index - 1


def _write_request(request: TracedRequest, written: dict[int, Json]) -> Json:
    history = [
        written.get(id(entry)) or written.setdefault(id(entry), _write_entry(entry))
        for entry in request.entries or ()
    ]
    tools = request.tools and [
        set_only(name=tool.name, description=tool.description or None, schema=tool.schema, strict=tool.strict)
        for tool in request.tools
    ]
    return set_only(
        model=request.model,
        history=None if request.entries is None else history,
        tools=None if tools is None else list(tools),
        parameters=request.parameters or None,
        defaults=request.defaults or None,
        recorded=" ".join(request.recorded) or None,
        unknown=" ".join(request.unknown) or None,
    )


def _write_entry(entry: Entry) -> Json:
    if isinstance(entry, Said):
        return {"role": entry.role, "content": entry.content}
    if isinstance(entry, Called):
        return {"call": entry.name, "id": entry.id, "arguments": entry.arguments}
    return {"result": entry.content, "id": entry.id, **set_only(is_error=entry.is_error or None)}


def _read_entry(entry: dict[str, Json]) -> Entry:
    if "call" in entry:
        return Called(string(entry.get("id")), string(entry["call"]), entry.get("arguments"))
    if "result" in entry:
        return Returned(string(entry.get("id")), entry["result"], bool(entry.get("is_error")))
    return Said(string(entry.get("role")), entry.get("content"))


def write_answer(call: ModelCall) -> HttpReply:
    """Return the reply that stores a call's answer or its failure."""
    if (reply := call.reply) is None:
        failure = call.failure or TracedFailure("There is no reply.")
        status, body = failure.status or UNKNOWN_STATUS, {"error": failure.message}
    else:
        calls = [{"id": made.id, "name": made.name, "arguments": made.arguments} for made in reply.tool_calls]
        status = 200
        body = set_only(
            text=reply.text or None,
            tool_calls=calls or None,
            finish=reply.finish,
            reasoning=list(reply.reasoning) or None,
            usage=set_only(**{name: getattr(reply.usage, name) for name in _USAGE_FIELDS}) or None,
            id=reply.id,
        )
    return HttpReply(status, (("content-type", "application/json"),), (Chunk(call.duration, encode(body)),))
