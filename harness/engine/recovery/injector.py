"""Decides which fault fires on a call, and how long the delivery of each reply takes.

A tool takes its recorded time on the run's clock. An effect always takes some time, and one that runs beside
the faulted call is still under way when the fault arrives.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import field, replace
from typing import NamedTuple

from harness.core.conversation import Conversation
from harness.core.exchange import Delivery, Exchange, HttpReply, Reply
from harness.core.fault import Fault
from harness.core.journal import Entry, Journal
from harness.core.lazy import dataclass
from harness.core.mcp import is_housekeeping
from harness.core.tools import selects
from harness.engine import turns
from harness.engine.model_calls import dialect_of, read, whole_conversation
from harness.engine.recovery.apologies import apology_in
from harness.engine.recovery.concurrent_calls import concurrent_effects
from harness.engine.recovery.credentials import Credentials
from harness.engine.recovery.script import shows_outcome
from harness.engine.recovery.summaries import mentions_summary, recorded_summaries
from harness.engine.recovery.words import Prompt, Words
from harness.engine.sources import Found
from harness.engine.tool_registry import ToolRegistry
from harness.faults.kind import FaultKind, Scene

# All these times are in seconds.
# A real effect is never instant. Giving it some time exposes an agent that does not wait for it.
_MIN_EFFECT_DURATION = 0.05
_NEGLIGIBLE_DELAY = 0.001
# A stop waits for parallel calls to begin. Those calls then outlast it, so that none can race with it.
_STOP_DELAY = 0.15
# A failure waits too, if an effect runs concurrently with it.
_FAILURE_DELAY = 0.15
# That effect outlasts the stop or the failure, whichever of the two calls began first.
_CONCURRENT_EFFECT_DURATION = 0.5

# These never spoil the stand-in's apology in words, so they spare one that it gives as a tool call too.
_FAULTS_IN_TOOL_CALLS = ("bad_arguments", "unknown_tool")
_MIN_TASK_SHARE = 0.9
"""How much of a conversation's first message a later request must keep. The rest may be a step counter."""


@dataclass
class ArmedFault:
    """A fault whose target has been located in the trunk, with its state during one run."""

    fault: Fault
    kind: FaultKind
    exchanges: Sequence[int]
    """The indexes of its target's exchanges in the trunk."""
    fired: bool = False
    calls_seen: int = field(default=0, repr=False)
    """The number of calls to its target so far. It numbers a live tool's calls that match no exchange."""

    @property
    def arrives(self) -> bool:
        """Whether the call still reaches the server or the tool, so that an effect is applied."""
        return self.kind.arrives(self.fault.argument)

    def position_of(self, exchange: Exchange) -> int | None:
        """Return an exchange's position among those of the fault's target, counting from 1, or None."""
        before = bisect_left(self.exchanges, exchange.index)
        return before + 1 if exchange.index in self.exchanges[before : before + 1] else None


class Injection(NamedTuple):
    """A fault that fires on a call, and what it delivers to the agent."""

    armed: ArmedFault
    delivery: Delivery


class Injector:
    """Applies the faults of one scenario. `on_fault` is called each time that a fault fires."""

    def __init__(
        self,
        armed: Sequence[ArmedFault],
        trunk: Sequence[Exchange],
        tool_registry: ToolRegistry,
        journal: Journal,
        fresh_id: Callable[[], str],
        on_fault: Callable[[Entry, Exchange | None], None],
        credentials: Credentials,
    ) -> None:
        self.armed = armed
        self.credentials = credentials
        self.skip_tool_delays = False
        """Whether tools reply at once. It is set for an agent that has no virtual clock to skip the wait."""
        self._journal = journal
        self._fresh_id = fresh_id
        self._on_fault = on_fault
        self._ongoing: list[tuple[ArmedFault, Conversation, Exchange]] = []
        self._stop_at = 0.0
        waits_for_summary = any(fault.kind.name == "forget" for fault in armed)
        self._summaries = recorded_summaries(trunk) if waits_for_summary else set()
        self._tool_registry = tool_registry
        self._concurrent_effects: dict[int, set[int]] = {}
        """Maps each exchange that a fault is aimed at to the effects that may run at the same time."""
        for armed_fault in armed:
            nth = armed_fault.fault.nth
            for index in armed_fault.exchanges[nth - 1 : nth]:
                self._concurrent_effects[index] = concurrent_effects(trunk[index], trunk, tool_registry)

    @property
    def has_fired(self) -> bool:
        """Whether any fault has fired yet."""
        return any(armed.fired for armed in self.armed)

    def ongoing_fault(self, entry: Entry) -> tuple[ArmedFault, Found] | None:
        """Return the fault that has taken over this call's conversation, with the turn that it repeats.

        Once it has fired, a fault such as `loop` answers every later call in the same conversation.
        """
        if not self._ongoing or entry.kind != "model":
            return None
        conversation = whole_conversation(entry, self._journal.entries)
        for armed, earlier, turn in self._ongoing:
            if turns.added(earlier, conversation) or self._continues_in_own_form(
                armed, earlier, conversation
            ):
                return armed, Found(replace(turn, index=-1), "stand-in", instead_of=turn)
        return None

    def due_faults(self, entry: Entry, recorded: Exchange | None, is_live: bool) -> list[ArmedFault]:
        """Count a call, and return the faults that are due on it.

        Those that have not fired yet come first. Otherwise they keep the order in which they were given.
        """
        due = []
        for armed in self.armed:
            fault = armed.fault
            position = recorded and armed.position_of(recorded)
            is_target = bool(position) or selects(fault.target, entry.kind, entry.request)
            if armed.fired and self.credentials.is_refused(entry, armed, is_target=is_target):
                due.append(armed)
                continue
            if not is_target:
                continue
            if not position and fault.target == "tool" and self._tool_registry.runs_and_calls(entry.request):
                continue
            armed.calls_seen += 1
            number = position or (armed.calls_seen if is_live else 0)
            if armed.kind.name == "forget":
                if (fault.onward or not armed.fired) and self._is_summary_for(armed, entry, recorded):
                    due.append(armed)
                continue
            is_first_firing = number == fault.nth and not armed.fired
            is_repeat = fault.onward and (armed.fired or number > fault.nth)
            if is_first_firing or is_repeat:
                due.append(armed)
        return sorted(due, key=lambda armed: armed.fired)

    def inject(self, due: Sequence[ArmedFault], entry: Entry, reply: Reply | None) -> Injection | None:
        """Return the result of the first due fault that applies to this call, or None if none does."""
        if not due:
            return None
        tool = self._tool_registry.declared(entry.kind, entry.request)
        reading = read(entry.kind, entry.request, reply)
        scene = Scene(
            entry.kind,
            entry.request,
            reply,
            entry.call.change is not None,
            tool.raises if tool else None,
            dialect_of(entry.kind, entry.request),
            reading,
            self._fresh_id,
        )
        is_apology = apology_in(reading) is not None
        for armed in due:
            if is_apology and armed.fault.name in _FAULTS_IN_TOOL_CALLS:
                continue
            if (delivery := armed.kind.strike(armed.fault.argument, scene)) is not None:
                return Injection(armed, delivery)
            if armed.kind.name == "usage" and armed.kind.swept(scene):
                # A trace holds the usage even if the agent asks for a stream that does not report it.
                return Injection(armed, Delivery(reply))
        return None

    def mark_fired(self, armed: ArmedFault, entry: Entry, recorded: Exchange | None) -> None:
        """Record that a fault has fired on a call, and notify the source."""
        if armed.kind.follows and not armed.fired:
            turn = replace(entry.as_exchange(), index=-1)
            self._ongoing.append((armed, whole_conversation(entry, self._journal.entries), turn))
        if armed.kind.name == "expired":
            self.credentials.expire(entry, armed)
        armed.fired = True
        self._on_fault(entry, recorded)

    def with_delay(self, delivery: Delivery, entry: Entry, recorded_duration: float | None) -> Delivery:
        """Return the delivery with the time that it must take.

        `recorded_duration` is None if the call has no recorded time to reproduce.
        """
        delay = delivery.delay
        if delivery.stop_at is not None:
            self._stop_at = entry.started + _STOP_DELAY
            return replace(delivery, delay=_STOP_DELAY)
        if entry.kind != "model" and delivery.ending != "stalled" and not self.skip_tool_delays:
            if recorded_duration is not None:
                delay += max(recorded_duration, _MIN_EFFECT_DURATION if entry.call.change else 0)
            delay = max(delay, self._concurrency_delay(entry))
        if entry.started < self._stop_at:
            delay = max(delay, self._stop_at + _STOP_DELAY - entry.started)
        return replace(delivery, delay=delay if delay > _NEGLIGIBLE_DELAY else 0)

    def _is_summary_for(self, armed: ArmedFault, entry: Entry, recorded: Exchange | None) -> bool:
        """Return whether a call is a summary that the `forget` fault has been waiting for."""
        position = armed.position_of(recorded) if recorded else None
        if recorded is None or position is None:  # An earlier fault has led to this call.
            return mentions_summary(Prompt(whole_conversation(entry, self._journal.entries)))
        if self._summaries.isdisjoint(armed.exchanges[armed.fault.nth - 1 :]):
            # The user may know a summary that the harness does not recognise.
            return position == armed.fault.nth and len(self.armed) == 1
        return position >= armed.fault.nth and recorded.index in self._summaries

    def _continues_in_own_form(self, armed: ArmedFault, first: Conversation, now: Conversation) -> bool:
        """Return whether an agent that rewrites its history is passing back the reply of an ongoing fault."""
        latest = next(entry for entry in reversed(self._journal.entries) if entry.fault == str(armed.fault))
        prompt, before = Prompt(now), Prompt(whole_conversation(latest, self._journal.entries))
        has_same_task = Words(before.dialogue_values[:1]).share_in(prompt.dialogue) >= _MIN_TASK_SHARE
        is_same_agent = first.tools == now.tools and has_same_task
        return is_same_agent and shows_outcome(prompt, before, latest.received_reading, ())

    def _concurrency_delay(self, entry: Entry) -> float:
        """Return the delay that keeps a concurrent effect in progress when a call fails.

        Without it, chance would decide whether an agent is caught abandoning that effect.
        """
        if entry.spoiled:
            if entry.recorded is not None and self._concurrent_effects.get(entry.recorded):
                return _FAILURE_DELAY
        elif any(entry.recorded in effects for effects in self._concurrent_effects.values()):
            return _CONCURRENT_EFFECT_DURATION
        return 0


def time_to_first_byte(exchange: Exchange) -> float:
    """Return how long a recorded reply took to begin.

    The rest of a stream does not count, because a client's timeout applies to each read.
    """
    reply = exchange.reply
    if is_housekeeping(exchange.request):
        return 0  # Its recorded time is that of the server's startup, or of the whole connection.
    if isinstance(reply, HttpReply) and reply.streamed and reply.chunks:
        return reply.chunks[0].at
    return exchange.duration
