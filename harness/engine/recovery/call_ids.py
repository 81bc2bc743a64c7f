"""Updates the tool-call ids inside a recorded tool result.

A tool's result may contain the id of the call that it answers. When the model repeats a call after a fault,
the call gets a new id, so the recorded result has to carry that id instead.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.core.effects import leaves
from harness.core.exchange import Exchange, FunctionReply, Json
from harness.core.journal import Entry
from harness.core.usage import ToolCall
from harness.dialects.values import parse
from harness.engine.model_calls import calls_in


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

    def ids_of_equal_calls(calls: Sequence[ToolCall]) -> list[str]:
        return [
            other.id
            for other in calls
            if (other.name, parse(other.arguments)) == (call.name, parse(call.arguments))
        ]

    for entry in reversed(entries):
        if entry.received_reading and (ids := ids_of_equal_calls(entry.received_reading.tool_calls)):
            position = ids_of_equal_calls(requested).index(call.id)
            return ids[min(position, len(ids) - 1)]
    return call.id


def _replace_ids(value: Json, ids: Mapping[str, str]) -> Json:
    if isinstance(value, dict):
        return {name: _replace_ids(item, ids) for name, item in value.items()}
    if isinstance(value, list):
        return [_replace_ids(item, ids) for item in value]
    return ids.get(value, value) if isinstance(value, str) else value
