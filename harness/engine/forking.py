"""The source for a fork or a trial, which replays the recording up to a step and then uses a live model."""

from collections.abc import Callable, Sequence
from dataclasses import field, replace

from harness.core.events import Change
from harness.core.exchange import Exchange, FunctionRequest, Reply, WireRequest
from harness.core.journal import Entry, Journal, took_effect
from harness.core.lazy import dataclass
from harness.core.mcp import is_about_task, is_housekeeping
from harness.core.mcp_tasks import created_task
from harness.engine.edits import Editor, Edits
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.matching.misses import describe_call, explain_left_over
from harness.engine.recovery.freshness import Freshness
from harness.engine.recovery.unrecorded_calls import Answerer, escalation_answer, user_answer, would_change
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import (
    Answer,
    Found,
    Live,
    Miss,
    Unanswerable,
    is_required,
    is_reusable,
    miss_for,
    recorded_answer,
    take_match,
)
from harness.engine.tool_registry import ToolRegistry


@dataclass(frozen=True)
class ForkConfig:
    """The step at which a run leaves its recording, and how the run continues from there."""

    at: int = 0
    edits: Edits = field(default_factory=Edits)
    made_up: Callable[[Entry, Exchange], Reply] | None = None
    """Builds the reply that step `at` gets instead of its recorded one."""
    recorded_reads: bool = False
    """Whether later reads are answered from the recording, as long as the recorded reply is still valid."""
    new_reads: bool = True
    """Whether a read that the recording cannot answer really runs."""


class ForkSource:
    """Replays the steps before the fork (the prefix) strictly, and sends later model calls to the provider.

    An effect that the recording holds is never run again, and a new one runs only under `allow_effects`.
    The pipeline must call `prepare` before each `find`.
    """

    def __init__(
        self,
        config: ForkConfig,
        matcher: Matcher,
        drafts: Sequence[Matcher],
        scrubber: Scrubber,
        tool_registry: ToolRegistry,
        journal: Journal,
        answers: Answerer,
        *,
        allow_effects: bool,
    ) -> None:
        self._drafts = drafts
        self._scrubber = scrubber
        self.editor = Editor(config.edits)
        self._config = config
        self._matcher = matcher
        self._registry = tool_registry
        self._journal = journal
        self._answers = answers
        self._allow_effects = allow_effects
        # A step whose reply is replaced must still match, so it belongs to the prefix.
        self._prefix_length = config.at if config.made_up is None else config.at + 1
        self._freshness = Freshness(matcher, tool_registry, journal, {})
        self._has_missed = False
        # `prepare` sets these two for the `find` that follows it.
        self._matched: Exchange | None = None
        self._is_in_prefix = False

    def prepare(self, wire: WireRequest | FunctionRequest, sent: SentRequest) -> WireRequest | None:
        """Match the request as the agent made it, and return the edited request to send instead, if any."""
        matcher, scrubber = self._matcher, self._scrubber
        in_prefix = take_match(matcher, sent, scrubber, lambda exchange: exchange.index < self._prefix_length)
        if self._has_missed:  # The fork has already failed, so no more live calls are paid for.
            self._matched, self._is_in_prefix = in_prefix, True
            return None
        self._matched = in_prefix or take_match(matcher, sent, scrubber, self._freshness.allows)
        # A step that overlapped the fork's step in the recording may come after it in this run.
        is_prefix_unfinished = any(
            exchange.index + exchange.overlaps < self._prefix_length for exchange in self._unserved_prefix()
        )
        is_too_soon = is_prefix_unfinished and not is_housekeeping(sent.request)
        self._is_in_prefix = in_prefix is not None or (is_too_soon and self._matched is None)
        if self._is_in_prefix or not isinstance(wire, WireRequest):
            return None
        return self.editor.apply_to_wire(wire, sent.kind, sent.request)

    def find(self, index: int, sent: SentRequest, is_live: bool) -> Answer:
        """Return the answer to the request that `prepare` has just matched."""
        entry, matched = self._journal.entries[index], self._matched
        draft_or_live = Live() if is_live else self._from_drafts(sent)
        if matched and matched.index == self._config.at and self._config.made_up:
            reply = self._scrubber.reply(self._config.made_up(entry, matched))
            exchange = replace(matched, reply=reply, ending="complete", detail=None)
            return Found(
                exchange,
                "stand-in",
                instead_of=matched if sent.kind == "model" else None,
                matcher=self._matcher,
            )
        if is_live:
            return Live(matched)
        if self._is_in_prefix:
            return recorded_answer(self._matcher, matched) if matched else self._miss(index, sent)
        if sent.kind == "model":
            return draft_or_live
        if change := would_change(entry, self._registry):
            return self._answer_effect(entry, sent, change, draft_or_live)
        return self._answer_read(entry, sent, draft_or_live)

    def left_over(self, made: int) -> str | None:
        """Return a message if the agent never asked for some of the steps before the fork."""
        unserved = self._unserved_prefix()
        if not unserved or self._journal.off_recording:
            return None
        return explain_left_over(unserved, made)

    def _from_drafts(self, sent: SentRequest) -> Found | Live:
        """Return what an earlier attempt has paid for, or else ask for the real call."""
        # Every draft is asked, so that none gives the same answer again to a later, identical request.
        matches = [(draft, take_match(draft, sent, self._scrubber)) for draft in self._drafts]
        for draft, exchange in matches:
            if exchange is not None and is_reusable(exchange):
                return recorded_answer(draft, exchange)
        return Live()

    def _unserved_prefix(self) -> list[Exchange]:
        return [
            exchange
            for exchange in self._matcher.unserved()
            if exchange.index < self._prefix_length and is_required(self._matcher, exchange)
        ]

    def _miss(self, index: int, sent: SentRequest) -> Miss:
        """Return a miss in the prefix. The first one also says how it relates to the fork's step."""
        message = miss_for(self._matcher, index, sent).message
        if self._has_missed:
            return Miss(message)
        self._has_missed = True
        first = self._unserved_prefix()[0].index
        if first == self._config.at:
            return Miss(f"{message}\nThe fork replaces the reply to this step, so its request has to match.")
        return Miss(
            f"{message}\nThe fork is at step {self._config.at}, but the run differs from the recording "
            f"before that. If this is intended, fork at step {first}."
        )

    def _answer_read(self, entry: Entry, sent: SentRequest, draft_or_live: Answer) -> Answer:
        # The real server does not have a task that a replayed call started.
        is_replayed = self._config.recorded_reads or self._is_about_replayed_task(sent)
        if is_replayed and (
            exchange := self._matched or self._matcher.take_again(sent, self._freshness.allows)
        ):
            return recorded_answer(self._matcher, exchange)
        if answer := user_answer(entry, self._answers, self._journal):
            return answer
        if self._config.new_reads:
            return draft_or_live
        return _unanswerable(
            entry,
            "which the cassette does not hold, or which was recorded after a different set of effects. "
            "Provide a reply with `answers`, or list the tool under `live`.",
        )

    def _is_about_replayed_task(self, sent: SentRequest) -> bool:
        if not (isinstance(sent.request, FunctionRequest) and is_about_task(sent.request)):
            return False
        task = sent.request.arguments.get("taskId")
        return any(
            entry.evidence != "live" and task is not None and created_task(entry.request, entry.reply) == task
            for entry in self._journal.entries
        )

    def _answer_effect(
        self, entry: Entry, sent: SentRequest, change: Change, draft_or_live: Answer
    ) -> Answer:
        if exchange := self._matched or self._matcher.take_again(sent, lambda _: True):
            return recorded_answer(self._matcher, exchange)
        same_identity = self._recorded_effects_like(sent, change)
        for recorded, recorded_change in same_identity:
            if recorded_change.arguments == change.arguments:
                return recorded_answer(self._matcher, recorded)
        if isinstance(draft_or_live, Found):
            return draft_or_live
        if answer := user_answer(entry, self._answers, self._journal):
            return answer
        if same_identity:
            recorded, _ = same_identity[0]
            return _unanswerable(
                entry,
                f"which repeats the effect of exchange {recorded.index} with different arguments. A recorded "
                "effect is never done twice. Provide a reply with `answers`.",
            )
        if self._allow_effects:
            return Live()
        if change.role == "escalation":
            return escalation_answer(entry)
        return _unanswerable(
            entry,
            "a new effect, which was not run. Provide a reply with `answers`, list it under `reads` if it "
            "changes nothing, or let it really run with `live` or `allow_effects` (--allow-effects).",
        )

    def _recorded_effects_like(self, sent: SentRequest, change: Change) -> list[tuple[Exchange, Change]]:
        """Return the recorded effects with the same identity, including those inside declared functions."""
        matcher = self._matcher
        nested = [child for children in matcher.children.values() for child in children]
        effects = []
        for exchange in (*matcher.exchanges, *nested):
            if exchange.kind == sent.kind and took_effect(exchange.reply, exchange.ending):
                request = matcher.exchange_today(replace(exchange, reply=None)).request
                recorded = self._registry.change(exchange.kind, request)
                same_url = getattr(request, "url", None) == getattr(sent.request, "url", None)
                if recorded is None or not same_url:
                    continue
                if (recorded.tool, recorded.identity) == (change.tool, change.identity):
                    effects.append((exchange, recorded))
        return effects


def _unanswerable(entry: Entry, reason: str) -> Unanswerable:
    call = describe_call(entry.kind, entry.request)
    return Unanswerable(f"At step {entry.index} the agent called {call}, {reason}")
