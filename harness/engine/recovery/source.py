"""The source for a fault scenario: a strict replay until a fault fires, and then the best available answer.

The package docstring lists the answers in the order in which they are tried.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from harness.core.cassette import Branch
from harness.core.effects import unresolved_failures
from harness.core.exchange import Exchange, HttpReply, Json
from harness.core.journal import Entry, Journal
from harness.core.lazy import dataclass
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.matching.misses import describe_call, describe_differences
from harness.engine.model_calls import dialect_of, reading_of
from harness.engine.recovery.call_ids import INVENTED_ID_PREFIX, with_current_ids, with_recorded_ids
from harness.engine.recovery.credentials import Credentials
from harness.engine.recovery.doubtful_reads import spoiled_read_answer, stale_read_answer
from harness.engine.recovery.freshness import Freshness
from harness.engine.recovery.lost_ids import LostIds
from harness.engine.recovery.stand_ins import StandIn, StandInPolicy
from harness.engine.recovery.unrecorded_calls import Answerer, escalation_answer, user_answer, would_change
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import (
    Answer,
    Found,
    Live,
    ReplaySource,
    Unanswerable,
    recorded_answer,
    take_match,
)
from harness.engine.tool_registry import ToolRegistry

_ANSWERS_ADVICE = "Provide a reply with the `answers` option."


@dataclass(frozen=True)
class Fallbacks:
    """The ways to answer a call that the trunk cannot answer."""

    branch: Branch | None = None
    answers: Answerer | None = None
    then: StandInPolicy | None = None
    records: Callable[[], str | None] | None = None
    """This is set while the branch is being recorded. It returns any reason to refuse more live calls."""
    allow_effects: bool = False
    clean_output: Json = None
    """The recorded output, which shows a stand-in where the answer is in the model's last reply."""


class RecoverySource:
    """Answers the calls of a fault scenario. The injector must call `on_fault` whenever a fault fires."""

    def __init__(
        self,
        replaying: ReplaySource,
        matcher: Matcher,
        scrubber: Scrubber,
        tool_registry: ToolRegistry,
        journal: Journal,
        fallbacks: Fallbacks,
    ) -> None:
        self.in_branch: dict[int, tuple[int, ...]] = {}
        """The steps that belong in this scenario's branch, each with the effects applied before it."""
        self.credentials = Credentials(scrubber)
        self._lost_ids = LostIds(journal)
        self._replay_source = replaying
        self._matcher = matcher
        self._scrubber = scrubber
        self._registry = tool_registry
        self._journal = journal
        self._fallbacks = fallbacks
        self._id_counter = count(1)
        self._freshness: Freshness | None = None
        """This is None until the first fault fires."""
        self._turns: list[Exchange] = []
        self._received_turns: set[int] = set()
        """The recorded model calls whose replies the agent has already received."""
        self._stale_answers: dict[int, Found] = {}
        """The answers that relaxed matching gave, by request digest, so that a retry gets the same one."""
        self._attempt = 1
        self._last_served = -1
        """The index of the exchange that was last served since the restart."""
        self._branch_effects: dict[int, tuple[int, ...]] = {}
        """Maps each exchange of the stored branch to the effects that had been applied before it."""
        if branch := fallbacks.branch:
            for exchange, applied in zip(branch.exchanges, branch.applied, strict=True):
                self._branch_effects[exchange.index] = applied
        self._stand_in: StandIn | None = None
        if fallbacks.then and not fallbacks.records:
            self._stand_in = StandIn(fallbacks.then, matcher, journal, self.fresh_id, fallbacks.clean_output)

    def fresh_id(self) -> str:
        """Return a tool-call id that has not been used in this run."""
        return f"{INVENTED_ID_PREFIX}{next(self._id_counter):06}"

    def on_fault(self, entry: Entry, exchange: Exchange | None) -> None:
        """Note that a fault has fired on a call. `exchange` is the one that the call matched, if any."""
        if self._freshness is None:
            self._freshness = Freshness(self._matcher, self._registry, self._journal, self._branch_effects)
            if self._fallbacks.branch:
                self._matcher.add(self._fallbacks.branch.exchanges)
            self._turns = [recorded for recorded in self._matcher.exchanges if recorded.kind == "model"]
        self._lost_ids.note_fault(entry)
        if exchange is not None and entry.spoiled:
            self._matcher.unserve(exchange.index)
            if not (entry.received_reading and entry.received_reading.tool_calls):
                self._received_turns.discard(exchange.index)

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Answer:
        """Return the answer to the call at step `index`."""
        entry = self._journal.entries[index]
        answer: Answer
        if entry.attempt > self._attempt:
            self._attempt, self._last_served = entry.attempt, -1
            self._matcher.restart()
        records = self._fallbacks.records
        if is_live and sent.kind == "model" and records and (reason := records()):
            # While branches are recorded, this is the only limit on what a `live` model host costs.
            return Unanswerable(f"The live model call at step {index} was not sent. {reason}")
        if self._freshness and sent.kind != "model":
            request = with_recorded_ids(sent.request, self._turns, self._journal.entries)
            sent = sent if request is sent.request else self._matcher.with_request(sent, request)
        if (request := self.credentials.as_recorded(sent.request)) is not sent.request:
            sent = self._matcher.with_request(sent, request)
        if self._freshness is None:
            answer = self._replay_source.find(index, sent, is_live)
        elif is_live:
            answer = Live(self._matcher.take(sent) or self._matcher.take_again(sent, lambda _: True))
        else:
            answer = (
                self._log_in_again(entry, sent)
                or self._find_recorded(entry, sent, self._freshness)
                or self._find_despite_lost_ids(entry, sent, self._freshness)
                or self._find_fallback(entry, sent)
            )
            is_from_branch = isinstance(answer, Found) and answer.exchange.index in self._branch_effects
            if is_from_branch or isinstance(answer, Live):
                self.in_branch[index] = tuple(sorted(self._freshness.applied()))
        if isinstance(answer, Found) and answer.drift:
            self._stale_answers[entry.call.digest] = answer
        if not isinstance(answer, Found) or answer.gave_up:
            return answer
        if sent.kind != "model":
            return self.credentials.renewed(answer, self._journal.entries)
        is_from_branch = answer.exchange.index in self._branch_effects
        if not answer.asks_again:
            answer = self._with_new_ids(answer)
            if self._stand_in and answer.recorded and not is_from_branch and answer.instead_of is None:
                self._stand_in.note_trunk_answer(index, answer)
        if self._lost_ids.ids and not is_from_branch:
            return self._lost_ids.without_unknown_ids(entry, answer)
        return answer

    def left_over(self, made: int) -> str | None:
        """Return a message about unused exchanges. After a fault, the agent is free to skip them."""
        return None if self._freshness else self._replay_source.left_over(made)

    def _find_recorded(self, entry: Entry, sent: SentRequest, freshness: Freshness) -> Found | None:
        matcher = self._matcher
        exchange = (
            self._take_after_restart(sent, freshness)
            or take_match(matcher, sent, self._scrubber, freshness.allows)
            or matcher.take_again(sent, freshness.allows)
        )
        if exchange:
            self._last_served = exchange.index
            answer = recorded_answer(matcher, exchange)
            updated = with_current_ids(answer.exchange, self._turns, self._journal.entries)
            return replace(answer, exchange=updated)
        stale = self._stale_answers.get(entry.call.digest)
        return stale if stale and freshness.allows(stale.exchange) else None

    def _log_in_again(self, entry: Entry, sent: SentRequest) -> Found | None:
        """Repeat the log-in whose token has expired, whatever effects have been applied since.

        The recording's later log-ins stay for the calls that had their tokens.
        """
        if sent.kind == "model" or not self.credentials.has_expired:
            return None
        failures = unresolved_failures(self._journal.entries[: entry.index])
        if not any(failure.struck and failure.struck.name == "expired" for failure in failures):
            return None
        exchange = self._matcher.take_again(sent, self.credentials.gave_expired_token)
        return None if exchange is None else recorded_answer(self._matcher, exchange)

    def _find_despite_lost_ids(self, entry: Entry, sent: SentRequest, freshness: Freshness) -> Found | None:
        """Match a request that differs from a recorded one only by the ids that a summary has dropped."""
        is_model = sent.kind == "model"
        if not self._lost_ids.ids or (is_model and self._fallbacks.records):
            return None
        request = self._lost_ids.as_recorded(entry, sent.request)
        if self._stand_in and is_model:
            self._stand_in.read_as(entry, request)
        found = self._find_recorded(entry, self._matcher.with_request(sent, request), freshness)
        return replace(found, evidence="stand-in") if found and is_model else found

    def _take_after_restart(self, sent: SentRequest, freshness: Freshness) -> Exchange | None:
        """Match a request from a restarted agent, which may have new volatile values.

        Among identical requests, an agent that resumes half-way means the next one, not the trunk's first.
        """
        if self._attempt <= 1:
            return None

        def is_ahead(exchange: Exchange) -> bool:
            return exchange.index > self._last_served and freshness.allows(exchange)

        for may_rebind in (False, True):
            for allowed in (is_ahead, freshness.allows):
                if exchange := self._matcher.take(sent, allowed, may_rebind=may_rebind):
                    return exchange
        return None

    def _find_fallback(self, entry: Entry, sent: SentRequest) -> Answer:
        fallbacks = self._fallbacks
        change = would_change(entry, self._registry)
        if answer := user_answer(entry, fallbacks.answers, self._journal):
            return self.credentials.with_users_login(answer)
        if not fallbacks.records and (
            answer := self.credentials.unrecorded_login(entry, self._matcher.exchanges)
        ):
            return answer
        if change and change.role == "escalation":
            return escalation_answer(entry)
        if self._stand_in and (answer := self._stand_in.answer(entry.index, sent)):
            return answer
        is_read = change is None and sent.kind != "model"
        if self._stand_in and is_read and (answer := self._answer_doubtful_read(entry, sent)):
            return answer
        if fallbacks.records is None:
            return Unanswerable(self._explain_unanswerable(entry, sent))
        if change and not fallbacks.allow_effects:
            reason: str | None = "This call is a new effect, which never really runs without `allow_effects`."
        else:
            reason = fallbacks.records()
        if reason:
            return Unanswerable(f"{self._explain_unanswerable(entry, sent)}\n{reason}")
        return Live()

    def _answer_doubtful_read(self, entry: Entry, sent: SentRequest) -> Found | None:
        matcher, freshness = self._matcher, self._freshness
        assert freshness is not None

        def is_outdated(exchange: Exchange) -> bool:
            return bool(freshness.effects_since(exchange))

        if exchange := matcher.take_again(sent, is_outdated) or matcher.take(sent, is_outdated):
            recorded = recorded_answer(matcher, exchange)
            return stale_read_answer(entry, recorded, freshness.effects_since(exchange), self._journal)
        nearest = matcher.nearest(sent)
        if nearest and not nearest.differences:
            return None  # The arguments are the recorded ones.
        tool = self._registry.declared(entry.kind, entry.request)
        return spoiled_read_answer(entry, self._journal, tool.raises if tool else None)

    def _with_new_ids(self, answer: Found) -> Found:
        """Give the tool calls new ids if the agent has had this reply before, as a real model would."""
        exchange = answer.exchange
        if exchange.index not in self._received_turns:
            self._received_turns.add(exchange.index)
            return answer
        dialect, reading = dialect_of(exchange.kind, exchange.request), reading_of(exchange)
        if not (dialect and reading and reading.tool_calls and isinstance(exchange.reply, HttpReply)):
            return answer
        ids = {call.id: self.fresh_id() for call in reading.tool_calls if call.id}
        return replace(answer, exchange=replace(exchange, reply=dialect.with_call_ids(exchange.reply, ids)))

    def _explain_unanswerable(self, entry: Entry, sent: SentRequest) -> str:
        start = f"At step {entry.index} the run left the recording: {describe_call(sent.kind, sent.request)}"
        nearest = self._matcher.nearest(sent)
        if nearest and not nearest.differences and not nearest.conflict and sent.kind != "model":
            return (
                f"{start} was recorded after a different set of effects, so its recorded reply may be stale. "
                f"{_ANSWERS_ADVICE}"
            )
        message = f"{start} has no answer."
        if nearest:
            how = describe_differences(nearest)[0]
            message += f" It differs from exchange {nearest.exchange.index} "
            message += how if nearest.differences else f"in that {how}."
        if sent.kind != "model":
            message += f"\n{_ANSWERS_ADVICE}"
        if entry.call.change and self._fallbacks.records is None:
            message += " To record this new effect in a branch, set `allow_effects`, which really runs it."
        return message
