"""Decides whether the recorded reply to a read is still true in a run that has left the recording.

A read was recorded after a certain set of effects. Its reply may be served only while the current run has
applied the same effects, apart from those that raced with the read.
"""

from bisect import bisect_left, insort
from collections.abc import Mapping, Set

from harness.core.effects import change_of, standing_effects
from harness.core.exchange import Exchange
from harness.core.journal import Entry, Journal, took_effect
from harness.core.mcp import asks_for_input, is_protocol
from harness.engine.matching.matcher import Matcher
from harness.engine.model_calls import calls_in
from harness.engine.recovery.concurrent_calls import overlap
from harness.engine.recovery.script import requester_of
from harness.engine.tool_registry import ToolRegistry

_NEW_EFFECT = -1
"""The index that stands for any effect that is not in the trunk."""


class Freshness:
    """Tracks the effects that a run has applied, and compares them with those that each read saw.

    Create it before a branch is added to the matcher, so that it takes only the trunk's effects from there.
    `in_branch` gives the effects that had been applied before each exchange of the branch.
    """

    def __init__(
        self,
        matcher: Matcher,
        tool_registry: ToolRegistry,
        journal: Journal,
        in_branch: Mapping[int, tuple[int, ...]],
    ) -> None:
        self._matcher = matcher
        self._registry = tool_registry
        self._journal = journal
        self._in_branch = in_branch
        self._turns = [exchange for exchange in matcher.exchanges if exchange.kind == "model"]
        self._effects = {
            exchange.index: exchange for exchange in matcher.exchanges if self._is_applied_effect(exchange)
        }
        self._applied: set[int] = set()
        # The sorted indexes of the trunk's effects: those that are in force in this run, and the others.
        self._done: list[int] = []
        self._not_done = sorted(self._effects)
        self._effects_seen = 0
        self._in_progress: list[Entry] = []
        self._last_undo = -1

    def allows(self, exchange: Exchange) -> bool:
        """Return whether a recorded exchange may be served now. Only reads can be out of date."""
        if exchange.kind == "model" or self._registry.change(exchange.kind, exchange.request):
            return True
        if is_protocol(exchange.request) or asks_for_input(exchange.reply):
            return True
        applied = self.applied()
        if exchange.index in self._in_branch:
            return applied == set(self._in_branch[exchange.index])
        if _NEW_EFFECT in applied:
            return False
        missing = self._not_done[: bisect_left(self._not_done, exchange.index)]
        done_early = self._done[bisect_left(self._done, exchange.index) :]
        return all(self._is_race(self._effects[index], exchange) for index in (*missing, *done_early))

    def effects_since(self, read: Exchange) -> list[Entry]:
        """Return the effects in force that a read of the trunk did not see, if nothing else has changed."""
        applied = self.applied()
        missing = self._not_done[: bisect_left(self._not_done, read.index)]
        if read.index in self._in_branch or _NEW_EFFECT in applied or missing:
            return []
        done_early = self._done[bisect_left(self._done, read.index) :]
        return [entry for entry in self._journal.effects if entry.applied and entry.recorded in done_early]

    def applied(self) -> Set[int]:
        """Return the trunk indexes of the effects that are in force.

        This is called for every read, so it examines only the effects that are new or still in progress.
        """
        effects = self._journal.effects
        unsettled = [*self._in_progress, *effects[self._effects_seen :]]
        self._effects_seen = len(effects)
        self._in_progress = [entry for entry in unsettled if not entry.applied and entry.delivery is None]
        for entry in unsettled:
            if not entry.applied:
                continue
            if change_of(entry).role != "effect":
                self._last_undo = max(self._last_undo, entry.index)
            if entry.index <= self._last_undo:
                self._recount()
            else:
                self._add(entry)
        return self._applied

    def _recount(self) -> None:
        """Work out the applied effects from scratch, which is needed after an undo."""
        effects = self._journal.effects
        undos = {entry.recorded for entry in effects if entry.applied and change_of(entry).role != "effect"}
        # An undo that the trunk also makes counts as one more of its effects, and cancels nothing.
        trunk_undos = {index for index in undos if index is not None and index in self._effects}
        in_force = standing_effects(entry for entry in effects if entry.recorded not in trunk_undos)
        self._applied = trunk_undos | set(map(self._trunk_index, in_force))
        self._done = sorted(self._applied - {_NEW_EFFECT})
        self._not_done = sorted(self._effects.keys() - self._applied)

    def _add(self, entry: Entry) -> None:
        index = self._trunk_index(entry)
        if index not in self._applied and index != _NEW_EFFECT:
            insort(self._done, index)
            del self._not_done[bisect_left(self._not_done, index)]
        self._applied.add(index)

    def _trunk_index(self, entry: Entry) -> int:
        return entry.recorded if entry.recorded in self._effects else _NEW_EFFECT

    def _is_applied_effect(self, exchange: Exchange) -> bool:
        change = self._registry.change(exchange.kind, exchange.request)
        return change is not None and took_effect(exchange.reply, exchange.ending)

    def _is_race(self, effect: Exchange, read: Exchange) -> bool:
        """Return whether the two calls race, so that the agent cannot know if the read sees the effect."""
        if overlap(effect, read):
            return True
        tries = [entry for entry in self._journal.effects if entry.recorded == effect.index]
        if any(entry.attempt < len(self._journal.attempts) for entry in tries):
            return False  # The effect was tried before the last restart.
        # Quick calls that the model asked for together may have failed to overlap only by chance.
        may_race = read.index not in self._matcher.served and self._share_a_turn(effect, read)
        if any(entry.disrupted for entry in tries):
            # A read that the effect's own tool makes afterwards would report a change that was never applied.
            return may_race and (read.index < effect.index or not self._share_a_tool_call(effect, read))
        return may_race or any(entry.delivery is None for entry in tries)

    def _share_a_turn(self, first: Exchange, second: Exchange) -> bool:
        """Return whether both calls follow the same model turn, and that turn asked for several tools."""
        turn = self._turn_before(first)
        return turn is not None and turn is self._turn_before(second) and len(calls_in(turn)) > 1

    def _share_a_tool_call(self, first: Exchange, second: Exchange) -> bool:
        """Return whether two calls of one turn may both come from the same tool call of the model."""
        turn = self._turn_before(first)
        assert turn is not None
        positions = {requester_of(call.request, calls_in(turn)) for call in (first, second)}
        return len(positions) == 1 or None in positions

    def _turn_before(self, call: Exchange) -> Exchange | None:
        position = bisect_left(self._turns, call.index, key=lambda turn: turn.index)
        return self._turns[position - 1] if position else None
