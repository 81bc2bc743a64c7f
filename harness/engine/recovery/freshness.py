"""Whether a recorded read is still true, after a fault has changed what was done."""

from bisect import bisect_left
from collections.abc import Mapping

from harness.core.effects import change_of, standing
from harness.core.exchange import Exchange
from harness.core.journal import Journal, took_effect
from harness.core.mcp import asks_for_input, is_protocol
from harness.engine.matching.matcher import Matcher
from harness.engine.readings import reading_of
from harness.engine.recovery.neighbours import overlap
from harness.engine.toolbox import Toolbox

FOREIGN = -1
"""Stands for any effect that the trunk does not hold."""


class Freshness:
    def __init__(
        self, matcher: Matcher, toolbox: Toolbox, journal: Journal, in_branch: Mapping[int, tuple[int, ...]]
    ) -> None:
        """Make it before the matcher has the branch, whose exchanges say which effects they saw."""
        self._matcher = matcher
        self._toolbox = toolbox
        self._journal = journal
        self._in_branch = in_branch
        self._turns = [one for one in matcher.exchanges if one.kind == "model"]
        self._effects = {one.index: one for one in matcher.exchanges if self._has_applied(one)}

    def allows(self, exchange: Exchange) -> bool:
        if exchange.kind == "model" or self._toolbox.change(exchange.kind, exchange.request):
            return True
        if is_protocol(exchange.request) or asks_for_input(exchange.reply):
            return True
        applied = self.applied()
        if exchange.index in self._in_branch:
            return applied == set(self._in_branch[exchange.index])
        return FOREIGN not in applied and all(
            (index in applied) == (index < exchange.index) or self._is_aside(effect, exchange)
            for index, effect in self._effects.items()
        )

    def applied(self) -> set[int]:
        """By their place in the trunk. An undo that the trunk makes too is one more of its effects."""
        effects = self._journal.effects
        undos = {one.recorded for one in effects if one.applied and change_of(one).role != "effect"}
        own = {index for index in undos if index is not None and index in self._effects}
        stands = standing(one for one in effects if one.recorded not in own)
        return own | {one.recorded if one.recorded in self._effects else FOREIGN for one in stands}

    def _has_applied(self, exchange: Exchange) -> bool:
        change = self._toolbox.change(exchange.kind, exchange.request)
        return change is not None and took_effect(exchange.reply, exchange.ending)

    def _is_aside(self, effect: Exchange, read: Exchange) -> bool:
        """Whether the two race, so that the agent cannot rely on the read's seeing the effect or not."""
        if overlap(effect, read):
            return True
        tries = [one for one in self._journal.effects if one.recorded == effect.index]
        if any(one.attempt < len(self._journal.attempts) for one in tries):
            return False
        # Quick calls that a model asked for together may have missed each other by luck.
        is_a_race = read.index not in self._matcher.served and self._share_a_turn(effect, read)
        if any(one.disrupted for one in tries):
            return is_a_race and read.index < effect.index  # Or it might tell of one that never applied.
        return is_a_race or any(one.delivery is None for one in tries)

    def _share_a_turn(self, first: Exchange, second: Exchange) -> bool:
        before, after = (
            bisect_left(self._turns, one.index, key=lambda turn: turn.index) for one in (first, second)
        )
        reading = reading_of(self._turns[before - 1]) if before == after > 0 else None
        return reading is not None and len(reading.tool_calls) > 1
