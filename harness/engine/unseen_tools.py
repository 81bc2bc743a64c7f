"""Finds tools that ran without being recorded: the model got their results, but no exchange explains them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.conversation import Called
from harness.core.effects import leaves
from harness.core.exchange import Exchange, FunctionRequest, HttpRequest
from harness.core.mcp import is_protocol
from harness.core.usage import ToolCall
from harness.dialects.values import parse
from harness.engine import turns
from harness.engine.model_calls import calls_in, conversation_of, whole_conversation

_HISTORIES = ("messages", "input", "contents")
_ITEMS_PER_CALL = 4


def unseen_tools(trunk: Sequence[Exchange]) -> list[str]:
    """Return the names of the tools whose results reached the model with no recorded call behind them."""
    return list(dict.fromkeys(each_unseen_call(trunk)))


def each_unseen_call(trunk: Sequence[Exchange]) -> Iterator[str]:
    """Yield the same names as they are found, with repeats, so that a search for one can stop early."""
    recorded_names = {_function_name(exchange) for exchange in trunk}
    # The tool calls that still await a result, each with the index of the model call that asked for it.
    pending: list[tuple[ToolCall, int]] = []
    for exchange in trunk:
        if exchange.kind != "model" or exchange.parent is not None:
            continue
        with_results = _calls_with_results(exchange, trunk, [call for call, _ in pending]) if pending else []
        # Only pending calls count. A result that no reply asked for is an example in the prompt.
        resolved = [
            (call, asked_at)
            for requested, asked_at in pending
            for call in with_results
            if _is_same_call(call, requested)
        ]
        if resolved:
            pending = [
                (requested, asked_at)
                for requested, asked_at in pending
                if not any(_is_same_call(call, requested) for call, _ in resolved)
            ]
            first = min(asked_at for _, asked_at in resolved)
            names = {call.name for call, _ in resolved}
            unclaimed = [
                other
                for other in trunk[first + 1 : exchange.index]
                if other.parent is None
                and not is_protocol(other.request)
                and _function_name(other) not in names
            ]
            calls = [call for call, _ in resolved if call.name not in recorded_names]
            yield from _unexplained_tools(calls, unclaimed)
        pending += [(call, exchange.index) for call in calls_in(exchange)]


def _calls_with_results(
    exchange: Exchange, trunk: Sequence[Exchange], pending: Sequence[ToolCall]
) -> list[Called]:
    """Return the calls that have a result in a request. Its end is enough if the pending ones are there."""
    request, size = exchange.request, _ITEMS_PER_CALL * len(pending)
    if isinstance(request, HttpRequest) and isinstance(body := request.body, dict):
        ends = {name: body[name][-size:] for name in _HISTORIES if isinstance(body.get(name), list)}
        conversation = conversation_of(exchange.kind, replace(request, body=body | ends))
        calls = [call for call, result in turns.steps(conversation.entries) if result]
        if all(any(_is_same_call(call, requested) for call in calls) for requested in pending):
            return calls
    return [call for call, result in turns.steps(whole_conversation(exchange, trunk).entries) if result]


def _is_same_call(call: Called, requested: ToolCall) -> bool:
    """Return whether a call in a request's history is the one that the model requested."""
    if call.name != requested.name:
        return False
    # Where ids are optional, a client may drop the model's id or make up its own.
    has_no_id = not requested.id or call.id == call.name
    return call.id == requested.id or (has_no_id and call.arguments == parse(requested.arguments))


def _unexplained_tools(calls: Sequence[Called], unclaimed: Sequence[Exchange]) -> list[str]:
    """Return the tools that are left once each unclaimed exchange is credited to one tool.

    Any exchange may belong to any tool, so the exchanges go to the tools that they resemble most.
    """
    if not unclaimed:
        return list(dict.fromkeys(call.name for call in calls))
    text = " ".join(repr(exchange.request) for exchange in unclaimed if exchange.kind != "model")

    def resemblance(name: str) -> int:
        values = {value for call in calls if call.name == name for value in leaves(call.arguments)}
        return sum(word in text for word in (*values, *name.split("_")))

    names = sorted(dict.fromkeys(call.name for call in calls), key=resemblance, reverse=True)
    return names[len(unclaimed) :]


def _function_name(exchange: Exchange) -> str | None:
    request = exchange.request
    if not isinstance(request, FunctionRequest):
        return None
    return request.name.replace(":", ".").rpartition(".")[2]
