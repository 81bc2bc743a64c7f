"""Which of a clean run's calls may be under way at the same time."""

from collections.abc import Sequence

from harness.core.exchange import Exchange
from harness.engine.model_calls import calls_in
from harness.engine.tool_registry import Toolbox


def overlap(one: Exchange, other: Exchange) -> bool:
    first, second = (one, other) if one.index < other.index else (other, one)
    return second.index <= first.index + first.overlaps


def effects_beside(call: Exchange, trunk: Sequence[Exchange], toolbox: Toolbox) -> set[int]:
    """Those that overlapped it, or that the model asked for in the same turn: quick calls miss by luck."""
    if call.kind == "model":
        return set()
    turns = [one for one in trunk if one.kind == "model" and one.parent is None]
    before = next((one for one in reversed(turns) if one.index < call.index), None)
    after = next((one.index for one in turns if one.index > call.index), len(trunk))
    together = range(before.index, after) if before and len(calls_in(before)) > 1 else range(0)
    return {
        one.index
        for one in trunk
        if one.index != call.index and one.parent is None and (one.index in together or overlap(call, one))
        if toolbox.change(one.kind, one.request)
    }
