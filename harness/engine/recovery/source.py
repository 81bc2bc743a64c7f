"""The source of a run with faults: strict until one fires, and then whatever can honestly answer."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

from harness.core.cassette import Branch
from harness.core.exchange import Exchange, HttpReply
from harness.core.journal import Entry, Journal
from harness.engine.matching.matcher import Matcher, Sent
from harness.engine.matching.misses import describe_call, drift
from harness.engine.model_calls import dialect_of, reading_of
from harness.engine.recovery.call_ids import with_todays_ids
from harness.engine.recovery.freshness import Freshness
from harness.engine.recovery.stand_ins import StandIn, Then
from harness.engine.recovery.unrecorded_calls import Answerer, handed_over, users_answer, would_change
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Answer, Found, Live, Off, Replaying, found, take
from harness.engine.tool_registry import Toolbox


@dataclass(frozen=True)
class Detours:
    """What may answer a call that the trunk cannot."""

    branch: Branch | None = None
    answers: Answerer | None = None
    then: Then | None = None
    records: Callable[[], str | None] | None = None
    """Set if the branch is being recorded. It gives the reason why nothing more may be paid for, if any."""
    allow_effects: bool = False


class Recovering:
    def __init__(
        self,
        replaying: Replaying,
        matcher: Matcher,
        scrubber: Scrubber,
        toolbox: Toolbox,
        journal: Journal,
        detours: Detours,
    ) -> None:
        self.in_branch: dict[int, tuple[int, ...]] = {}
        """The steps that belong in this scenario's branch, each with the effects applied before it."""
        self._replaying = replaying
        self._matcher = matcher
        self._scrubber = scrubber
        self._toolbox = toolbox
        self._journal = journal
        self._detours = detours
        self._numbers = count(1)
        self._freshness: Freshness | None = None
        self._turns: list[Exchange] = []
        self._heard: set[int] = set()
        self._stale: dict[int, Found] = {}
        self._attempt = 1
        self._place = -1
        """The exchange that was last served since the restart."""
        branch = detours.branch
        pairs = zip(branch.exchanges, branch.applied, strict=True) if branch else ()
        self._branch = {exchange.index: applied for exchange, applied in pairs}
        then = None if detours.records else detours.then
        self._stand_in = then and StandIn(then, matcher, journal, self.fresh_id)

    def fresh_id(self) -> str:
        return f"call_again{next(self._numbers):06}"

    def struck(self, entry: Entry, exchange: Exchange | None) -> None:
        """A fault has fired on this call, which had matched that exchange."""
        if self._freshness is None:
            self._freshness = Freshness(self._matcher, self._toolbox, self._journal, self._branch)
            self._matcher.add(self._detours.branch.exchanges if self._detours.branch else ())
            self._turns = [one for one in self._matcher.exchanges if one.kind == "model"]
        if exchange is not None and entry.spoiled:
            self._matcher.unserve(exchange.index)
            if not (entry.heard and entry.heard.tool_calls):
                self._heard.discard(exchange.index)

    def find(self, index: int, sent: Sent, is_live: bool) -> Answer:
        entry = self._journal.entries[index]
        answer: Answer
        if entry.attempt > self._attempt:
            self._attempt, self._place = entry.attempt, -1
            self._matcher.restart()
        if self._freshness is None:
            answer = self._replaying.find(index, sent, is_live)
        elif is_live:
            answer = Live(self._matcher.take(sent) or self._matcher.take_again(sent, lambda _: True))
        else:
            answer = self._recorded(entry, sent, self._freshness) or self._detour(entry, sent)
            is_recorded = isinstance(answer, Found) and answer.exchange.index in self._branch
            if is_recorded or isinstance(answer, Live):
                self.in_branch[index] = tuple(sorted(self._freshness.applied()))
        if isinstance(answer, Found) and answer.evidence == "stale":
            self._stale[entry.call.digest] = answer
        if not isinstance(answer, Found) or sent.kind != "model" or answer.asks_again or answer.gave_up:
            return answer
        answer = self._with_new_ids(answer)
        if self._stand_in and answer.evidence != "stand-in" and answer.exchange.index not in self._branch:
            self._stand_in.saw(index, answer)
        return answer

    def left_over(self, made: int) -> str | None:
        return None if self._freshness else self._replaying.left_over(made)

    def _recorded(self, entry: Entry, sent: Sent, freshness: Freshness) -> Found | None:
        matcher = self._matcher
        exchange = self._after_a_restart(sent, freshness) if self._attempt > 1 else None
        exchange = exchange or take(matcher, sent, self._scrubber, freshness.allows)
        if exchange := exchange or matcher.take_again(sent, freshness.allows):
            self._place = exchange.index
            answer = found(matcher, exchange)
            today = with_todays_ids(answer.exchange, self._turns, self._journal.entries)
            return replace(answer, exchange=today)
        stale = self._stale.get(entry.call.digest)
        return stale if stale and freshness.allows(stale.exchange) else None

    def _after_a_restart(self, sent: Sent, freshness: Freshness) -> Exchange | None:
        """Among equal requests, an agent that resumes half-way means the next one, not the trunk's first."""

        def is_ahead(exchange: Exchange) -> bool:
            return exchange.index > self._place and freshness.allows(exchange)

        ways = ((allowed, anew) for anew in (False, True) for allowed in (is_ahead, freshness.allows))
        return next(filter(None, (self._matcher.take(sent, one, anew=anew) for one, anew in ways)), None)

    def _detour(self, entry: Entry, sent: Sent) -> Answer:
        detours, change = self._detours, would_change(entry, self._toolbox)
        if answer := users_answer(entry, detours.answers, self._journal):
            return answer
        if change and change.role == "escalation":
            return handed_over(entry)
        if self._stand_in and (answer := self._stand_in.answer(entry.index, sent)):
            return answer
        if detours.records is None:
            return Off(self._why_off(entry, sent))
        if change and not detours.allow_effects:
            reason: str | None = "It is a new effect, which never really runs without `allow_effects`."
        else:
            reason = detours.records()
        return Off(f"{self._why_off(entry, sent)}\n{reason}") if reason else Live()

    def _with_new_ids(self, answer: Found) -> Found:
        """A model that is asked again gives its tool calls new ids."""
        exchange = answer.exchange
        is_again = exchange.index in self._heard
        self._heard.add(exchange.index)
        if not is_again:
            return answer
        dialect, reading = dialect_of(exchange.kind, exchange.request), reading_of(exchange)
        if not (dialect and reading and reading.tool_calls and isinstance(exchange.reply, HttpReply)):
            return answer
        ids = {call.id: self.fresh_id() for call in reading.tool_calls if call.id}
        return replace(answer, exchange=replace(exchange, reply=dialect.with_call_ids(exchange.reply, ids)))

    def _why_off(self, entry: Entry, sent: Sent) -> str:
        lead = f"At step {entry.index} the run left the recording: {describe_call(sent.kind, sent.request)}"
        nearest = self._matcher.nearest(sent)
        remedy = "" if sent.kind == "model" else "\n`answers` can give one."
        if entry.call.change and self._detours.records is None:
            remedy += " A branch can hold this new effect only under `allow_effects`, which really runs it."
        if nearest is None:
            return f"{lead} has no answer.{remedy}"
        if not nearest.differences and not nearest.conflict and sent.kind != "model":
            return (
                f"{lead} was recorded when other effects had been applied, so its answer may be stale. "
                "`answers` can give one."
            )
        difference = f"It differs from exchange {nearest.exchange.index} {drift(nearest)[0]}"
        return f"{lead} has no answer. {difference}{remedy}"
