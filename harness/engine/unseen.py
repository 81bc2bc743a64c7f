"""Finds the tools whose results reach the model with no exchange behind them."""

from collections.abc import Sequence

from harness.core.conversation import Called
from harness.core.effects import leaves
from harness.core.exchange import Exchange, FunctionRequest
from harness.engine import turns
from harness.engine.readings import calls_in, conversation_of


def unseen_tools(trunk: Sequence[Exchange]) -> list[str]:
    asked: dict[tuple[str, str], Exchange] = {}
    recorded = {_name(one) for one in trunk}
    unseen: list[str] = []
    for exchange in trunk:
        if exchange.kind != "model" or exchange.parent is not None:
            continue
        steps = turns.steps(conversation_of(exchange.kind, exchange.request).entries) if asked else []
        answered = {(call.id, call.name): call for call, result in steps if result}
        # A result that no reply asked for is an example in the prompt.
        new = {key: asked.pop(key) for key in answered if key in asked}
        if new:
            first = min(one.index for one in new.values())
            calls = [call for key, call in answered.items() if key in new and call.name not in recorded]
            between = [one for one in trunk[first + 1 : exchange.index] if one.parent is None]
            named = {name for _, name in new}
            unseen += _unexplained(calls, [one for one in between if _name(one) not in named])
        asked.update({(call.id, call.name): exchange for call in calls_in(exchange)})
    return list(dict.fromkeys(unseen))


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
