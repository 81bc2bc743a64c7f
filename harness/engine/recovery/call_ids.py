"""A tool's result may carry the id of the call that it answers, and a model that asks again changes that."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace

from harness.core.effects import leaves
from harness.core.exchange import Exchange, FunctionReply, Json
from harness.core.journal import Entry
from harness.core.usage import ToolCall
from harness.dialects.values import parse
from harness.engine.model_calls import calls_in


def with_todays_ids(exchange: Exchange, turns: Sequence[Exchange], entries: Sequence[Entry]) -> Exchange:
    """`turns` are the recorded model calls, in order."""
    reply = exchange.reply
    if not isinstance(reply, FunctionReply) or not isinstance(reply.value, dict | list):
        return exchange
    before = bisect_left(turns, exchange.index, key=lambda turn: turn.index)
    asked, held = calls_in(turns[before - 1]) if before else (), set(leaves(reply.value))
    ids = {call.id: _today(call, asked, entries) for call in asked if call.id in held}
    return replace(exchange, reply=replace(reply, value=_renamed(reply.value, ids))) if ids else exchange


def _today(call: ToolCall, asked: Sequence[ToolCall], entries: Sequence[Entry]) -> str:
    """Its id in the last turn that asked for it. Equal calls of one turn pair up in order."""

    def equals(calls: Sequence[ToolCall]) -> list[str]:
        return [
            one.id for one in calls if (one.name, parse(one.arguments)) == (call.name, parse(call.arguments))
        ]

    for entry in reversed(entries):
        if entry.heard and (ids := equals(entry.heard.tool_calls)):
            return ids[min(equals(asked).index(call.id), len(ids) - 1)]
    return call.id


def _renamed(value: Json, ids: Mapping[str, str]) -> Json:
    if isinstance(value, dict):
        return {name: _renamed(item, ids) for name, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, ids) for item in value]
    return ids.get(value, value) if isinstance(value, str) else value
