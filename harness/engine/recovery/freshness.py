"""Whether a recorded read is still true, after a fault has changed what was done."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Set

from harness.core.effects import change_of, standing
from harness.core.exchange import Exchange
from harness.core.journal import Entry, Journal, took_effect
from harness.core.mcp import asks_for_input, is_protocol
from harness.engine.matching.matcher import Matcher
from harness.engine.model_calls import reading_of
from harness.engine.recovery.concurrent_calls import overlap
from harness.engine.tool_registry import Toolbox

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
        self._applied: set[int] = set()
        # The trunk's effects in order: those that stand in this run, and those that do not.
        self._done: list[int] = []
        self._lacking = sorted(self._effects)
        self._seen = 0
        self._undecided: list[Entry] = []
        self._last_undo = -1

    def allows(self, exchange: Exchange) -> bool:
        if exchange.kind == "model" or self._toolbox.change(exchange.kind, exchange.request):
            return True
        if is_protocol(exchange.request) or asks_for_input(exchange.reply):
            return True
        applied = self.applied()
        if exchange.index in self._in_branch:
            return applied == set(self._in_branch[exchange.index])
        if FOREIGN in applied:
            return False
        lacking = self._lacking[: bisect_left(self._lacking, exchange.index)]
        early = self._done[bisect_left(self._done, exchange.index) :]
        return all(self._is_aside(self._effects[index], exchange) for index in (*lacking, *early))

    def applied(self) -> Set[int]:
        """By their place in the trunk. It looks only at what is new, since every read asks."""
        effects = self._journal.effects
        undecided, self._seen = [*self._undecided, *effects[self._seen :]], len(effects)
        self._undecided = [one for one in undecided if not one.applied and one.delivery is None]
        for entry in (one for one in undecided if one.applied):
            if change_of(entry).role != "effect":
                self._last_undo = max(self._last_undo, entry.index)
            if entry.index <= self._last_undo:
                self._count_anew()
            else:
                self._add(entry)
        return self._applied

    def _count_anew(self) -> None:
        """An undo that the trunk makes too is one more of its effects."""
        effects = self._journal.effects
        undos = {one.recorded for one in effects if one.applied and change_of(one).role != "effect"}
        own = {index for index in undos if index is not None and index in self._effects}
        stands = standing(one for one in effects if one.recorded not in own)
        self._applied = own | set(map(self._place_of, stands))
        self._done = sorted(self._applied - {FOREIGN})
        self._lacking = sorted(self._effects.keys() - self._applied)

    def _add(self, entry: Entry) -> None:
        index = self._place_of(entry)
        if index not in self._applied and index != FOREIGN:
            insort(self._done, index)
            del self._lacking[bisect_left(self._lacking, index)]
        self._applied.add(index)

    def _place_of(self, entry: Entry) -> int:
        return entry.recorded if entry.recorded in self._effects else FOREIGN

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
