"""Keeps track of whose turn it is among calls that overlap.

An agent may use its replies in the order in which they arrive, so a replay must keep that order. The calls
that overlapped in the recording form groups. Each group is a list of `Moment`s in recorded order: a call is
made, a stream begins, a call ends. A tap asks for its turn before the agent can see such a moment, and gets a
gate to wait at. Real calls form one more group, in the order in which they really end.

This module only does the bookkeeping. `taps.turn_scheduler` opens the gates, one at a time.
"""

import math
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import field
from typing import Literal, NamedTuple, TypeAlias

from harness.core.events import Answered, Attempt, Attempted, Delivered, Event, Struck
from harness.core.exchange import Exchange, HttpReply
from harness.core.journal import Entry, Journal
from harness.core.lazy import dataclass
from harness.core.mcp import is_protocol

Point: TypeAlias = Literal["begin", "end"]
"""Where a tap asks for a turn: before the first of an HTTP reply, or before the last of any reply."""

# A call that is due gets the time that it took in the recording, times this factor, plus some seconds.
_SLOWDOWN = 1.25
_SLACK_TO_BE_MADE = 0.05
_SLACK_TO_END = 1.0
_CHUNK_ROUNDING = 0.001


@dataclass(eq=False)
class Moment:
    """A point in one call that the agent can notice."""

    call: "_Call"
    at: float
    """Its time in the recording."""
    position: int = 0
    is_over: bool = False
    """Whether it has passed, or is no longer waited for."""
    gate: Future[None] | None = None
    """Set once a tap has asked for this turn."""


@dataclass(eq=False)
class _Group:
    moments: list[Moment] = field(default_factory=list)
    cursor: int = 0
    """Every moment before this position is over."""
    waiting: set[Moment] = field(default_factory=set)
    lag: float = -math.inf
    """How far this run has at most been behind the recording, at any moment of this group."""
    broken_at: float = math.inf
    """The earliest recorded end of a call that was not made. Later calls may depend on it."""


@dataclass(eq=False)
class _Call:
    group: _Group
    exchange: Exchange | None
    """None for a real call that has no recording."""
    moments: list[Moment] = field(default_factory=list)
    turns: dict[Point, Moment] = field(default_factory=dict)
    made_at: float | None = None
    has_ended: bool = False


class Patience(NamedTuple):
    """How long a moment that has not come is worth waiting for. Times are on the run's clock."""

    longest_timer: float
    """A timer of more seconds than this cannot be what the moment is waiting for."""
    with_timer: float
    """The deadline if the agent has set a timer that could be."""
    unseen: float
    """The deadline if it is not known what the agent is waiting for."""


class CallOrder:
    """The order of one run's overlapping calls. `recordings` holds each trunk and branch that it may replay.

    Callers hold `lock`, which is the pipeline's, except when they call `turn`.
    """

    def __init__(self, journal: Journal, recordings: Sequence[Sequence[Exchange]], lock: threading.RLock):
        self.version = 0
        """Changes whenever an ordered call makes progress."""
        self.on_change: Callable[[], None] = lambda: None
        self._journal = journal
        self._recordings = recordings
        self._lock = lock
        self._recorded = _ordered_calls(recordings)
        self._calls: dict[int, _Call] = {}
        """The ordered calls of this run, by step."""
        self._real = _Group()
        self._real_in_flight: set[int] = set()
        self._real_overlapping: set[int] = set()
        self._groups_waiting: dict[_Group, None] = {}
        self._is_closed = False

    @property
    def is_waiting(self) -> bool:
        """Whether any tap is waiting at a gate."""
        return bool(self._groups_waiting)

    def follow(self, event: Event) -> None:
        """Take note of an event that has been added to the journal."""
        if not (self._recorded or self._real_in_flight):
            return
        match event:
            case Answered(evidence="live") if event.index in self._real_in_flight:
                self._end_real_call(event)
            case Answered(recorded=int(index), recorded_at=float(started)) if event.evidence != "live":
                self._note_made(self._journal.entries[event.index], (index, started))
            case Struck() if call := self._calls.pop(event.index, None):
                self._drop(call)  # The fault decides when this call ends.
            case Delivered() if call := self._calls.get(event.index):
                # The tap reports a real call's end first, and asks for its turn afterwards.
                if self._journal.entries[event.index].evidence != "live" or event.ending == "stalled":
                    self._drop(self._calls.pop(event.index))
                call.has_ended = True
            case Attempted() if self._groups_waiting:
                self._changed()
            case Attempt(number=number) if number > 1:
                self._open_all_gates()
                self._recorded = _ordered_calls(self._recordings)

    def begin_real_call(self, entry: Entry, recorded: Exchange | None) -> None:
        """Note that a call is really made. A tool that runs again keeps its place in the recording."""
        if is_protocol(entry.request):
            return
        if recorded is not None and entry.kind != "model":
            self._note_made(entry, (recorded.index, recorded.started))
        if entry.index in self._calls:
            return
        others = self._real_in_flight.copy()
        parent = entry.parent
        while parent is not None:
            others.discard(parent)
            parent = self._journal.entries[parent].parent
        if others:
            self._real_overlapping |= {entry.index, *others}
        self._real_in_flight.add(entry.index)

    def forget_real_call(self, step: int) -> None:
        """Note that a real call will not be made after all."""
        self._real_in_flight.discard(step)

    def turn(self, step: int, point: Point) -> Future[None] | None:
        """Return the gate at which a call must wait, or None if it may go on."""
        call = self._calls.get(step)
        if call is None or (moment := call.turns.get(point)) is None:
            return None
        with self._lock:
            if moment.gate is None and not self._is_closed:
                moment.gate = Future()
                moment.gate.set_running_or_notify_cancel()  # A task that is cancelled must not cancel it.
                _wait_again_for(moment)
                call.group.waiting.add(moment)
                self._groups_waiting[call.group] = None
                self._changed()
            return None if moment.gate is None or moment.gate.done() else moment.gate

    def next_moments(self) -> Iterator[Moment]:
        """Yield the moment that comes next in each group in which a tap is waiting."""
        for group in list(self._groups_waiting):
            while group.moments[group.cursor].is_over:
                group.cursor += 1
            yield group.moments[group.cursor]

    def release(self, moment: Moment, now: float) -> None:
        """Let a moment pass, and open its gate."""
        group = moment.call.group
        group.lag = max(group.lag, now - moment.at)
        self._end(moment)
        self._changed()

    def patience(self, moment: Moment) -> Patience | None:
        """Return how long to wait for a moment whose tap is not at the gate, or None for not at all."""
        call, exchange = moment.call, moment.call.exchange
        if exchange is None or call.has_ended:
            return None
        if call.made_at is not None:
            seconds = (moment.at - exchange.started) * _SLOWDOWN + _SLACK_TO_END
            return Patience(seconds, call.made_at + seconds, call.made_at + seconds)
        if moment.at >= call.group.broken_at:
            return None
        # A timer may have been set at any time since the run began. Without one, only the group counts.
        slack = (moment.at - call.group.moments[0].at) * (_SLOWDOWN - 1) + _SLACK_TO_BE_MADE
        expected = moment.at + call.group.lag + slack
        longest = moment.at * _SLOWDOWN + _SLACK_TO_BE_MADE
        return Patience(longest, max(expected, longest), expected)

    def give_up(self, moment: Moment) -> None:
        """Stop waiting for a moment. It gets its place back if its tap asks for the turn after all."""
        call = moment.call
        moment.is_over = True
        if call.made_at is None:
            call.group.broken_at = min(call.group.broken_at, call.moments[-1].at)
            for later in call.moments:
                later.is_over = True

    def close(self) -> None:
        """Open every gate, because the run is over."""
        self._is_closed = True
        self._open_all_gates()

    def _note_made(self, entry: Entry, recorded: tuple[int, float]) -> None:
        call = self._recorded.get(recorded)
        if call is None or call.made_at is not None:  # A retry has no place in the recording.
            return
        call.made_at = entry.started
        self._calls[entry.index] = call
        for moment in call.moments:
            _wait_again_for(moment)
        self.release(call.moments[0], entry.started)

    def _end_real_call(self, answer: Answered) -> None:
        self._real_in_flight.remove(answer.index)
        if answer.index in self._real_overlapping:
            call = self._calls[answer.index] = _Call(self._real, None, made_at=answer.at)
            call.turns["end"] = moment = Moment(call, answer.at, len(self._real.moments))
            call.moments.append(moment)
            self._real.moments.append(moment)

    def _drop(self, call: _Call) -> None:
        for moment in call.moments:
            self._end(moment)
        self._changed()

    def _end(self, moment: Moment) -> None:
        moment.is_over = True
        group = moment.call.group
        if moment.gate is not None and moment in group.waiting:
            group.waiting.remove(moment)
            if not group.waiting:
                del self._groups_waiting[group]
            moment.gate.set_result(None)

    def _open_all_gates(self) -> None:
        self._calls.clear()
        for group in list(self._groups_waiting):
            for moment in sorted(group.waiting, key=lambda moment: moment.position):
                self._end(moment)
        self._changed()

    def _changed(self) -> None:
        self.version += 1
        self.on_change()


def _wait_again_for(moment: Moment) -> None:
    moment.is_over = False
    moment.call.group.cursor = min(moment.call.group.cursor, moment.position)


def _ordered_calls(recordings: Sequence[Sequence[Exchange]]) -> dict[tuple[int, float], _Call]:
    """Return the calls that overlapped others, by the index and the start of their exchanges."""
    calls: dict[tuple[int, float], _Call] = {}
    for recording in recordings:
        if any(exchange.overlaps for exchange in recording):
            for call in _Timeline(recording).calls():
                assert call.exchange is not None
                calls[call.exchange.index, call.exchange.started] = call
    return calls


class _Timeline:
    """Puts the moments of one trunk or branch in order.

    Format 1 has times only to the millisecond, but knows exactly which call had last begun when another one
    ended. So moments are sorted by that call's position first, and by time second. Two calls of format 1 that
    ended within one millisecond may still change places.
    """

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        self._exchanges = exchanges
        self._starts = [exchange.started for exchange in exchanges]
        self._parents = {exchange.index: exchange.parent for exchange in exchanges}

    def calls(self) -> Iterator[_Call]:
        """Yield the calls that overlapped others, each with its moments placed in its group."""
        for positions in self._overlapping():
            group = _Group()
            places: dict[Moment, tuple[int, bool, float]] = {}
            for position in positions:
                call = _Call(group, self._exchanges[position])
                places |= self._add_moments(call, position)
                yield call
            group.moments = sorted(places, key=places.__getitem__)
            for number, moment in enumerate(group.moments):
                moment.position = number

    def _add_moments(self, call: _Call, position: int) -> dict[Moment, tuple[int, bool, float]]:
        """Give a call its moments, and return the key by which each is sorted."""
        exchange, last = self._exchanges[position], self._last_begun(position)
        end = Moment(call, exchange.started + exchange.duration if exchange.ended is None else exchange.ended)
        places = {Moment(call, exchange.started): (position, False, exchange.started)}
        reply, is_cut_off = exchange.reply, exchange.ending in ("stalled", "abandoned")
        if isinstance(reply, HttpReply) and reply.streamed and len(reply.chunks) > (0 if is_cut_off else 1):
            at = min(exchange.started + reply.chunks[0].at, end.at)
            begun = bisect_right(self._starts, at - _CHUNK_ROUNDING) - 1
            call.turns["begin"] = first = Moment(call, at)
            places[first] = min(max(begun, position), last), True, at
        elif exchange.ending != "stalled":
            call.turns["begin"] = end
        if not is_cut_off:  # Otherwise it was the agent that ended the call.
            call.turns["end"] = end
        places[end] = last, True, end.at
        call.moments = list(places)
        return places

    def _last_begun(self, position: int) -> int:
        """Return the position of the last call that had begun when this one ended."""
        exchange = self._exchanges[position]
        if exchange.ended is None:
            return position + exchange.overlaps
        return max(position, bisect_right(self._starts, exchange.ended) - 1)

    def _overlapping(self) -> list[list[int]]:
        """Return the positions of the calls in each group. A call does not overlap those inside it."""
        in_flight: dict[int, int] = {}
        overlapping: dict[int, int] = {}
        for position, exchange in enumerate(self._exchanges):
            if is_protocol(exchange.request):
                continue
            in_flight = {other: last for other, last in in_flight.items() if last >= position}
            ancestors = set(self._ancestors(exchange))
            others = {
                other: last
                for other, last in in_flight.items()
                if self._exchanges[other].index not in ancestors
            }
            in_flight[position] = self._last_begun(position)
            if others:
                overlapping |= others | {position: in_flight[position]}
        groups: list[list[int]] = []
        reach = -1
        for position, last in sorted(overlapping.items()):
            if position > reach:
                groups.append([])
            groups[-1].append(position)
            reach = max(reach, last)
        return groups

    def _ancestors(self, exchange: Exchange) -> Iterator[int]:
        parent = exchange.parent
        while parent is not None:
            yield parent
            parent = self._parents.get(parent)
