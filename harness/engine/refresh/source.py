"""The source of a recording. The package's docstring has its rules."""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.exchange import Exchange, FunctionRequest, WireRequest
from harness.core.journal import Entry, Journal
from harness.core.mcp import is_protocol
from harness.core.text import brief
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.matching.misses import describe_call, describe_differences
from harness.engine.recovery.unrecorded_calls import would_change
from harness.engine.refresh.effects import RecordedEffects, target_without_port
from harness.engine.refresh.logins import MUST_LOG_IN, Logins, Send
from harness.engine.refresh.pins import Pins
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import (
    Answer,
    Found,
    Live,
    Miss,
    Unanswerable,
    is_required,
    is_reusable,
    recorded_answer,
    take_match,
)
from harness.engine.tool_registry import ToolRegistry

# An agent gets this many refusals in which to wind down, so that its other calls can finish and be kept.
_MAX_REFUSALS = 10
_IN_CASSETTE = "the cassette holds it"
_REFUSED_INSIDE = "a call inside it was refused"


class RefreshSource:
    """Serves what the cassette and the drafts of earlier attempts hold, and makes the other calls for real.

    The pipeline must call `prepare` before each `find`.
    """

    def __init__(
        self,
        cassette: Matcher | None,
        drafts: Sequence[Matcher],
        pins: Pins | None,
        scrubber: Scrubber,
        tool_registry: ToolRegistry,
        journal: Journal,
        send: Send,
    ) -> None:
        self.logins = Logins(scrubber, tool_registry, send)
        self.refused_effects: list[int] = []
        """The steps that were refused because they are new effects."""
        self._from_cassette: set[int] = set()
        self._cassette = cassette
        self._matchers = [*filter(None, [cassette]), *drafts]
        self._effects = {matcher: RecordedEffects(matcher, tool_registry) for matcher in self._matchers}
        self._pins = pins
        self._scrubber = scrubber
        self._registry = tool_registry
        self._journal = journal
        self._wire: WireRequest | FunctionRequest
        self._refusals = 0
        self._has_changed = False
        self._has_new_effect = False
        self._logins_made: set[int] = set()

    def prepare(self, wire: WireRequest | FunctionRequest, sent: SentRequest) -> None:
        """Note the request as the agent made it, with its secrets."""
        self._wire = wire

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Answer:
        """Return a stored reply if there is one, and otherwise ask for the real call or refuse it."""
        answer = self._answer(self._journal.entries[index], sent, is_live)
        if isinstance(answer, Found):
            self.logins.note_replayed(index, self._wire, answer)
        elif isinstance(answer, Miss):
            self._refusals += 1
            if self._refusals > _MAX_REFUSALS:
                return Unanswerable(answer.message)
        return answer

    def left_over(self, made: int) -> str | None:
        """Return None, because a recording simply drops the exchanges that it did not use."""
        return None

    def unused(self) -> list[Exchange]:
        """Return the cassette's exchanges that the agent has not asked for."""
        cassette = self._cassette
        return [step for step in cassette.unserved() if is_required(cassette, step)] if cassette else []

    @property
    def changed_nothing(self) -> bool:
        """Whether the run matched the existing cassette completely, so that it need not be rewritten."""
        return self._cassette is not None and not self._has_changed and not self.unused()

    def unusable(self) -> dict[int, str]:
        """Return the steps whose replies the next attempt must not take from the draft, each with why."""
        entries = self._journal.entries
        steps = dict.fromkeys(self._from_cassette, _IN_CASSETTE)
        steps |= dict.fromkeys(self.logins.needed, MUST_LOG_IN)
        for entry in (entry for entry in entries if entry.answer is None):
            # The function may have turned the refusal into its result. An effect still must not run twice.
            for outer in self._enclosing(entry):
                if outer.call.change is None:
                    steps[outer.index] = _REFUSED_INSIDE
        return steps

    def _answer(self, entry: Entry, sent: SentRequest, is_live: bool) -> Answer:
        if is_live or self._is_part_of_login(entry):
            return self._real_call(entry, sent, self._cassette.take(sent) if self._cassette else None)
        if self._pins and (pinned := self._pins.find(entry.index, sent)):
            self._has_changed |= self._pins.has_new_request
            self._from_cassette.add(entry.index)
            return pinned
        is_effect = self._is_effect(entry)
        stored = self._stored(sent, is_effect)
        if any(exchange.detail == MUST_LOG_IN for _, exchange in stored):
            return self._log_in(entry, sent, stored[0][1])
        is_read = not (is_effect or sent.kind == "model" or is_protocol(sent.request))
        is_read = is_read or any(exchange.reach and exchange.reach.changed_nothing for _, exchange in stored)
        is_outdated = is_read and self._has_new_effect  # The cassette's reads never saw that effect.
        for matcher, exchange in stored:
            is_usable = not is_outdated if matcher is self._cassette else is_reusable(exchange)
            if is_usable:
                return self._serve(entry, sent, matcher, exchange, is_effect)
        return self._new_call(entry, sent, is_effect)

    def _stored(self, sent: SentRequest, is_effect: bool) -> list[tuple[Matcher, Exchange]]:
        """Ask every recording, so that none gives the same answer again to a later, identical request."""
        stored = []
        for matcher in self._matchers:
            exchange = take_match(matcher, sent, self._scrubber)
            if exchange is None and is_effect:
                exchange = self._effects[matcher].take(sent, self._call_ids())
                self._has_changed |= exchange is not None
            # A stale reply was given to another request, and a refresh is what brings it up to date.
            if exchange is not None and (is_effect or not exchange.stale):
                stored.append((matcher, exchange))
        return stored

    def _serve(
        self, entry: Entry, sent: SentRequest, matcher: Matcher, exchange: Exchange, is_effect: bool
    ) -> Answer:
        found = recorded_answer(matcher, exchange)
        is_model_live = self._has_changed or matcher is not self._cassette
        if self.logins.cannot_be_replayed(matcher, found, is_model_live=is_model_live):
            return self._log_in(entry, sent, exchange)
        if matcher is self._cassette:
            self._from_cassette.add(entry.index)
        else:
            self._has_changed = True
            self._has_new_effect |= is_effect
        return found

    def _log_in(self, entry: Entry, sent: SentRequest, recorded: Exchange) -> Live | Miss:
        self._logins_made.add(entry.index)
        return self._real_call(entry, sent, recorded)

    def _real_call(self, entry: Entry, sent: SentRequest, recorded: Exchange | None) -> Live | Miss:
        answer = self.logins.real_call(entry.index, sent, self._wire)
        return replace(answer, recorded=recorded) if isinstance(answer, Live) else answer

    def _new_call(self, entry: Entry, sent: SentRequest, is_effect: bool) -> Answer:
        self._has_changed = True
        if is_effect and self._registry.refuses_new_effects:
            return self._refuse_effect(entry, sent)
        is_blocked = self._registry.refuses_new_effects and any(
            problem.kind == "bypass" for problem in self._journal.problems
        )
        if self._refusals or is_blocked:  # The agent is reacting to a refusal, which is not worth paying for.
            call = describe_call(sent.kind, sent.request)
            return Miss(f"Step {entry.index}, {call}, was not sent, because an earlier call was refused.")
        self._has_new_effect |= is_effect
        return self._real_call(entry, sent, None)

    def _is_part_of_login(self, entry: Entry) -> bool:
        if self._logins_made.isdisjoint(outer.index for outer in self._enclosing(entry)):
            return False
        change = self._registry.change(entry.kind, entry.request)
        return entry.kind != "model" and not (change and change.declared)

    def _is_effect(self, entry: Entry) -> bool:
        """Return whether a call changes the world. A POST inside a read does only if it is declared to."""
        if entry.kind == "model":
            return False
        change = self._registry.change(entry.kind, entry.request)
        if change is None or change.declared:
            return change is not None
        for outer in self._enclosing(entry):
            if tool := self._registry.declared(outer.kind, outer.request):
                return tool.role != "read"
        return would_change(entry, self._registry) is not None

    def _refuse_effect(self, entry: Entry, sent: SentRequest) -> Miss:
        assert self._cassette is not None
        self.refused_effects.append(entry.index)
        call = describe_call(sent.kind, sent.request)
        nearest, target = self._cassette.nearest(sent), target_without_port(sent.kind, sent.request)
        if nearest is None or target_without_port(sent.kind, nearest.exchange.request) != target:
            if entry.kind == "http" and entry.arguments is not None:
                call += f" with {brief(entry.arguments, 300)}"
            return Miss(f"Step {entry.index} is a new effect, and was not run: {call}")
        if not nearest.differences and not nearest.conflict:
            return Miss(
                f"Step {entry.index} is a new effect, and was not run: {call}\n"
                f"It repeats exchange {nearest.exchange.index}, which this run has already been served."
            )
        lines = [
            f"Step {entry.index} is a changed effect, and was not run: {call}",
            f"It differs from exchange {nearest.exchange.index}, as [-recorded-]{{+sent+}}:",
            *(f"  {line}" for line in describe_differences(nearest)),
        ]
        return Miss("\n".join(lines))

    def _call_ids(self) -> set[str]:
        readings = (entry.reading for entry in self._journal.model_calls if entry.reading)
        return {call.id for reading in readings for call in reading.tool_calls}

    def _enclosing(self, entry: Entry) -> list[Entry]:
        """Return the function calls that a call is made inside, innermost first."""
        if entry.parent is None:
            return []
        outer = self._journal.entries[entry.parent]
        return [outer, *self._enclosing(outer)]
