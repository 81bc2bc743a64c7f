"""Decides which fault strikes a call, and how long a delivery takes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from harness.core.conversation import Conversation
from harness.core.exchange import Delivery, Exchange, HttpReply, Reply
from harness.core.fault import Fault
from harness.core.journal import Entry, Journal
from harness.core.mcp import is_upkeep
from harness.core.tools import selects
from harness.engine import turns
from harness.engine.model_calls import dialect_of, read
from harness.engine.recovery.concurrent_calls import effects_beside
from harness.engine.sources import Found
from harness.engine.threads import whole_conversation
from harness.engine.tool_registry import Toolbox
from harness.faults.kind import FaultKind, Scene

# A real effect is never instant, and an agent that does not wait for one must be seen not to.
_QUICKEST_EFFECT = 0.05
_NOT_WORTH_A_WAIT = 0.001
# A stop waits for parallel calls to begin. These then outlast it, so that none can race with it.
_BEFORE_A_STOP = 0.15
# So does a failure, if an effect runs beside it. That effect outlasts both, whichever of them began first.
_BEFORE_A_FAILURE, _BESIDE_A_FAULT = 0.15, 0.5


@dataclass
class Armed:
    fault: Fault
    kind: FaultKind
    exchanges: Sequence[int]
    """The indexes of its target's exchanges in the trunk."""
    fired: bool = False
    unrecorded: int = field(default=0, repr=False)
    """The calls to its target so far. A live tool's call that matches no exchange goes by this."""

    @property
    def arrives(self) -> bool:
        return self.kind.arrives(self.fault.argument)

    def place_of(self, exchange: Exchange) -> int | None:
        """Among its target's exchanges, from 1."""
        before = bisect_left(self.exchanges, exchange.index)
        return before + 1 if exchange.index in self.exchanges[before : before + 1] else None


class Strike(NamedTuple):
    armed: Armed
    delivery: Delivery


class Injector:
    def __init__(
        self,
        armed: Sequence[Armed],
        trunk: Sequence[Exchange],
        toolbox: Toolbox,
        journal: Journal,
        fresh_id: Callable[[], str],
        on_struck: Callable[[Entry, Exchange | None], None],
    ) -> None:
        self.armed = armed
        self._toolbox = toolbox
        self._journal = journal
        self._fresh_id = fresh_id
        self._on_struck = on_struck
        self._followed: list[tuple[Armed, Conversation, Exchange]] = []
        self._stop_at = 0.0
        aimed = (index for one in armed for index in one.exchanges[one.fault.nth - 1 : one.fault.nth])
        self._beside = {index: effects_beside(trunk[index], trunk, toolbox) for index in aimed}
        self.is_hurried = False
        """Whether tools take no time, for an agent that has no clock to skip it on."""

    @property
    def has_fired(self) -> bool:
        return any(one.fired for one in self.armed)

    def following(self, entry: Entry) -> tuple[Armed, Found] | None:
        """A fault such as `loop` answers every later call of the conversation that it has struck."""
        if not self._followed or entry.kind != "model":
            return None
        now = whole_conversation(entry, self._journal.entries)
        for armed, before, turn in self._followed:
            if turns.added(before, now):
                return armed, Found(replace(turn, index=-1), "stand-in", instead_of=turn)
        return None

    def aimed_at(self, entry: Entry, recorded: Exchange | None, is_live: bool) -> list[Armed]:
        """The faults whose turn it is, in the order in which they were given."""
        aimed = []
        for armed in self.armed:
            fault = armed.fault
            place = recorded and armed.place_of(recorded)
            if not place and not selects(fault.target, entry.kind, entry.request):
                continue
            armed.unrecorded += 1
            number = place or (armed.unrecorded if is_live else 0)
            if (number == fault.nth and not armed.fired) or (
                fault.onward and (armed.fired or number > fault.nth)
            ):
                aimed.append(armed)
        return sorted(aimed, key=lambda armed: armed.fired)

    def strike(self, aimed: Sequence[Armed], entry: Entry, reply: Reply | None) -> Strike | None:
        """The first of them that makes sense for this call."""
        if not aimed:
            return None
        tool = self._toolbox.declared(entry.kind, entry.request)
        scene = Scene(
            entry.kind,
            entry.request,
            reply,
            entry.call.change is not None,
            tool.raises if tool else None,
            dialect_of(entry.kind, entry.request),
            read(entry.kind, entry.request, reply),
            self._fresh_id,
        )
        for armed in aimed:
            if (delivery := armed.kind.strike(armed.fault.argument, scene)) is not None:
                return Strike(armed, delivery)
        return None

    def fired(self, armed: Armed, entry: Entry, recorded: Exchange | None) -> None:
        if armed.kind.follows and not armed.fired:
            turn = replace(entry.as_exchange(), index=-1)
            self._followed.append((armed, whole_conversation(entry, self._journal.entries), turn))
        armed.fired = True
        self._on_struck(entry, recorded)

    def paced(self, delivery: Delivery, entry: Entry, takes: float | None) -> Delivery:
        """`takes` is the call's recorded time, or None if it has none to take."""
        delay = delivery.delay
        if delivery.stop_at is not None:
            self._stop_at = entry.started + _BEFORE_A_STOP
            return replace(delivery, delay=_BEFORE_A_STOP)
        if entry.kind != "model" and delivery.ending != "stalled" and not self.is_hurried:
            if takes is not None:
                delay += max(takes, _QUICKEST_EFFECT if entry.call.change else 0)
            delay = max(delay, self._among_neighbours(entry))
        if entry.started < self._stop_at:
            delay = max(delay, self._stop_at + _BEFORE_A_STOP - entry.started)
        return replace(delivery, delay=delay if delay > _NOT_WORTH_A_WAIT else 0)

    def _among_neighbours(self, entry: Entry) -> float:
        """Without this, chance would decide whether an agent is seen to walk away from an effect."""
        if entry.spoiled:
            return _BEFORE_A_FAILURE if entry.recorded is not None and self._beside.get(entry.recorded) else 0
        return _BESIDE_A_FAULT if any(entry.recorded in effects for effects in self._beside.values()) else 0


def time_of(exchange: Exchange) -> float:
    """Until its reply began: a client's time limit is on each read, not on a whole stream."""
    reply = exchange.reply
    if is_upkeep(exchange.request):
        return 0  # It took as long as the server's start, or as the whole connection.
    if isinstance(reply, HttpReply) and reply.streamed and reply.chunks:
        return reply.chunks[0].at
    return exchange.duration
