"""Translates between the tool-call ids of the recording and those that the harness invents.

A tool's arguments or its result may contain the id of the call that it answers. When the model repeats a call
after a fault, the call gets a new id. The arguments are then matched under the recorded id, and the recorded
result has to carry the new one.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.core.effects import leaves
from harness.core.exchange import Exchange, FunctionReply, FunctionRequest, Json, Request
from harness.core.journal import Entry
from harness.core.usage import ToolCall
from harness.dialects.values import parse
from harness.engine.model_calls import calls_in

INVENTED_ID_PREFIX = "call_again"


def with_recorded_ids(request: Request, turns: Sequence[Exchange], entries: Sequence[Entry]) -> Request:
    """Return a tool's request with the recorded id in place of each invented one.

    `turns` are the recorded model calls in order, and `entries` are the calls of the current run.
    """
    is_function = isinstance(request, FunctionRequest)
    content = request.arguments if isinstance(request, FunctionRequest) else request.body
    invented = {value for value in leaves(content) if value.startswith(INVENTED_ID_PREFIX)}
    ids: dict[str, str] = {}
    for entry in entries if invented else ():
        received = entry.received_reading.tool_calls if entry.received_reading else ()
        for call in received:
            if call.id in invented:
                # The turn that this reply stands for comes first, since other turns may have an equal call.
                ordered = sorted(turns, key=lambda turn: turn.index != entry.recorded)
                recorded = _ids_of_equal_calls(call, [other for turn in ordered for other in calls_in(turn)])
                position = _ids_of_equal_calls(call, received).index(call.id)
                ids[call.id] = recorded[min(position, len(recorded) - 1)] if recorded else call.id
    if not ids:
        return request
    return replace(request, **{"arguments" if is_function else "body": _replace_ids(content, ids)})


def with_current_ids(exchange: Exchange, turns: Sequence[Exchange], entries: Sequence[Entry]) -> Exchange:
    """Return a recorded exchange with the current run's tool-call ids in its result.

    `turns` are the recorded model calls in order, and `entries` are the calls of the current run.
    """
    reply = exchange.reply
    if not isinstance(reply, FunctionReply) or not isinstance(reply.value, dict | list):
        return exchange
    turns_before = bisect_left(turns, exchange.index, key=lambda turn: turn.index)
    requested = calls_in(turns[turns_before - 1]) if turns_before else ()
    values = set(leaves(reply.value))
    ids = {call.id: _current_id(call, requested, entries) for call in requested if call.id in values}
    if not ids:
        return exchange
    return replace(exchange, reply=replace(reply, value=_replace_ids(reply.value, ids)))


def _current_id(call: ToolCall, requested: Sequence[ToolCall], entries: Sequence[Entry]) -> str:
    """Return the call's id in the latest turn that asked for it. Equal calls in a turn pair up in order."""
    for entry in reversed(entries):
        if entry.received_reading and (ids := _ids_of_equal_calls(call, entry.received_reading.tool_calls)):
            position = _ids_of_equal_calls(call, requested).index(call.id)
            return ids[min(position, len(ids) - 1)]
    return call.id


def _ids_of_equal_calls(call: ToolCall, calls: Sequence[ToolCall]) -> list[str]:
    content = call.name, parse(call.arguments)
    return [other.id for other in calls if (other.name, parse(other.arguments)) == content]


def _replace_ids(value: Json, ids: Mapping[str, str]) -> Json:
    if isinstance(value, dict):
        return {name: _replace_ids(item, ids) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_ids(item, ids) for item in value]
    return ids.get(value, value) if isinstance(value, str) else value
