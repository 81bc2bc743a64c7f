"""Finds the tools whose results reach the model with no exchange behind them."""

from collections.abc import Sequence

from harness.core.conversation import Called
from harness.core.effects import leaves
from harness.core.exchange import Exchange, FunctionRequest
from harness.core.mcp import is_protocol
from harness.core.usage import ToolCall
from harness.dialects.values import parse
from harness.engine import turns
from harness.engine.model_calls import calls_in
from harness.engine.threads import whole_conversation


def unseen_tools(trunk: Sequence[Exchange]) -> list[str]:
    asked: list[tuple[ToolCall, Exchange]] = []
    recorded = {_name(one) for one in trunk}
    unseen: list[str] = []
    for exchange in trunk:
        if exchange.kind != "model" or exchange.parent is not None:
            continue
        steps = turns.steps(whole_conversation(exchange, trunk).entries) if asked else []
        answered = [call for call, result in steps if result]
        # A result that no reply asked for is an example in the prompt.
        new = [(call, by) for wanted, by in asked for call in answered if _is_echo(call, wanted)]
        asked = [one for one in asked if not any(_is_echo(call, one[0]) for call, _ in new)]
        if new:
            first = min(by.index for _, by in new)
            calls = [call for call, _ in new if call.name not in recorded]
            between = [one for one in trunk[first + 1 : exchange.index] if one.parent is None]
            between = [one for one in between if not is_protocol(one.request)]
            named = {call.name for call, _ in new}
            unseen += _unexplained(calls, [one for one in between if _name(one) not in named])
        asked += [(call, exchange) for call in calls_in(exchange)]
    return list(dict.fromkeys(unseen))


def _is_echo(call: Called, wanted: ToolCall) -> bool:
    """Where ids are optional, a client may drop the model's or make up its own."""
    if call.name != wanted.name:
        return False
    has_no_id = not wanted.id or call.id == call.name
    return call.id == wanted.id or (has_no_id and call.arguments == parse(wanted.arguments))


def _unexplained(calls: Sequence[Called], spare: Sequence[Exchange]) -> list[str]:
    """Any exchange may be behind any tool, but each tool needs one. The least likely ones go without."""
    text = " ".join(repr(one.request) for one in spare if one.kind != "model")

    def likelihood(name: str) -> int:
        values = {value for call in calls if call.name == name for value in leaves(call.arguments)}
        return sum(word in text for word in (*values, *name.split("_")))

    return sorted(dict.fromkeys(call.name for call in calls), key=likelihood, reverse=True)[len(spare) :]


def _name(exchange: Exchange) -> str | None:
    request = exchange.request
    return request.name.replace(":", ".").rpartition(".")[2] if isinstance(request, FunctionRequest) else None
