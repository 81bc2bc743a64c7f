"""Finds the calls of a recorded run that may be in progress at the same time."""

from collections.abc import Sequence

from harness.core.exchange import Exchange
from harness.engine.model_calls import calls_in
from harness.engine.tool_registry import ToolRegistry


def overlap(first: Exchange, second: Exchange) -> bool:
    """Return whether one of the two calls began before the other had ended, in either order."""
    earlier, later = (first, second) if first.index < second.index else (second, first)
    return later.index <= earlier.index + earlier.overlaps


def concurrent_effects(call: Exchange, trunk: Sequence[Exchange], tool_registry: ToolRegistry) -> set[int]:
    """Return the indexes of the effects that may run at the same time as a tool call.

    These are the effects that overlapped it, and those that the model asked for in the same turn. Quick calls
    from one turn may have failed to overlap in the recording only by chance.
    """
    if call.kind == "model":
        return set()
    running = tool_registry.running_parents(trunk)
    top_level = [exchange for exchange in trunk if exchange.parent is None or exchange.parent in running]
    turns = [exchange for exchange in top_level if exchange.kind == "model"]
    previous_turn = next((turn for turn in reversed(turns) if turn.index < call.index), None)
    next_turn_index = next((turn.index for turn in turns if turn.index > call.index), len(trunk))
    same_turn = range(0)
    if previous_turn and len(calls_in(previous_turn)) > 1:
        same_turn = range(previous_turn.index, next_turn_index)
    return {
        other.index
        for other in top_level
        if other.index != call.index
        and (other.index in same_turn or overlap(call, other))
        and tool_registry.change(other.kind, other.request)
    }
