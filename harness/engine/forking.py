"""The source of a fork or a trial: the recording up to a step, and from there a live model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from harness.core.events import Change
from harness.core.exchange import Exchange, FunctionRequest, Reply, WireRequest
from harness.core.journal import Entry, Journal, took_effect
from harness.core.mcp import is_upkeep
from harness.engine.ceilings import Ceilings
from harness.engine.edits import Editor, Edits
from harness.engine.matching.matcher import Matcher, Sent
from harness.engine.matching.misses import describe_call, explain_left_over
from harness.engine.recovery.freshness import Freshness
from harness.engine.recovery.unrecorded_calls import Answerer, handed_over, users_answer, would_change
from harness.engine.secrets.scrubber import Scrubber
from harness.engine.sources import Answer, Found, Live, Miss, Off, Recording, found, is_owed, missed, take
from harness.engine.tool_registry import Toolbox


@dataclass(frozen=True)
class Course:
    """Where a run leaves its recording, and how it goes on."""

    at: int = 0
    edits: Edits = field(default_factory=Edits)
    made_up: Callable[[Entry, Exchange], Reply] | None = None
    """What step `at` gets in the place of its recorded reply."""
    recorded_reads: bool = False
    new_reads: bool = True
    """Whether a read that the recording cannot answer really runs."""


class PaidCeilings(Ceilings):
    """What is replayed is free, so it does not count."""

    def add(self, entry: Entry) -> None:
        if entry.evidence == "live":
            super().add(entry)


class Forking(Recording):
    def __init__(
        self,
        course: Course,
        matcher: Matcher,
        drafts: Sequence[Matcher],
        scrubber: Scrubber,
        toolbox: Toolbox,
        journal: Journal,
        answers: Answerer,
        *,
        allow_effects: bool,
    ) -> None:
        super().__init__(None, drafts, scrubber)
        self.editor = Editor(course.edits)
        self._course = course
        self._matcher = matcher
        self._toolbox = toolbox
        self._journal = journal
        self._answers = answers
        self._allow_effects = allow_effects
        self._replayed = course.at + (course.made_up is not None)
        self._freshness = Freshness(matcher, toolbox, journal, {})
        self._matched: Exchange | None = None
        self._is_early = False
        self._has_missed = False

    def prepare(self, wire: WireRequest | FunctionRequest, sent: Sent) -> WireRequest | None:
        """Matches the request as the agent made it. Returns the one to send in its place, if any."""
        matcher, scrubber = self._matcher, self._scrubber
        early = take(matcher, sent, scrubber, lambda one: one.index < self._replayed)
        if self._has_missed:  # The fork has failed, so nothing more is paid for.
            self._matched, self._is_early = early, True
            return None
        self._matched = early or take(matcher, sent, scrubber, self._freshness.allows)
        # A step that overlapped the fork's in the recording may well come after it today.
        is_too_soon = any(one.index + one.overlaps < self._replayed for one in self._owed())
        is_too_soon = is_too_soon and not is_upkeep(sent.request)
        self._is_early = early is not None or (is_too_soon and self._matched is None)
        if self._is_early or not isinstance(wire, WireRequest):
            return None
        return self.editor.wire(wire, sent.kind, sent.request)

    def find(self, index: int, sent: Sent, is_live: bool) -> Answer:  # type: ignore[override]
        entry, matched = self._journal.entries[index], self._matched
        drafted = super().find(index, sent, is_live)
        if matched and matched.index == self._course.at and self._course.made_up:
            reply = self._scrubber.reply(self._course.made_up(entry, matched))
            exchange = replace(matched, reply=reply, ending="complete", detail=None)
            return Found(exchange, "stand-in", instead_of=matched if sent.kind == "model" else None)
        if is_live:
            return Live(matched)
        if self._is_early:
            return found(self._matcher, matched) if matched else self._miss(index, sent)
        if sent.kind == "model":
            return drafted
        if change := would_change(entry, self._toolbox):
            return self._effect(entry, sent, change, drafted)
        return self._read(entry, sent, drafted)

    def left_over(self, made: int) -> str | None:
        owed = self._owed()
        return explain_left_over(owed, made) if owed and not self._journal.off_recording else None

    @property
    def changed_nothing(self) -> bool:
        return False

    def _owed(self) -> list[Exchange]:
        early = (one for one in self._matcher.unserved() if one.index < self._replayed)
        return [one for one in early if is_owed(self._matcher, one)]

    def _miss(self, index: int, sent: Sent) -> Miss:
        words = missed(self._matcher, index, sent).message
        if self._has_missed:
            return Miss(words)
        self._has_missed, first = True, self._owed()[0].index
        if first == self._course.at:
            return Miss(f"{words}\nThis is the step whose reply the fork replaces, so it has to match.")
        return Miss(
            f"{words}\nThe fork is at step {self._course.at}, but the run differs sooner. "
            f"If that is meant, fork at step {first}."
        )

    def _read(self, entry: Entry, sent: Sent, drafted: Answer) -> Answer:
        if self._course.recorded_reads and (
            exchange := self._matched or self._matcher.take_again(sent, self._freshness.allows)
        ):
            return found(self._matcher, exchange)
        if answer := users_answer(entry, self._answers, self._journal):
            return answer
        if self._course.new_reads:
            return drafted
        return self._off(
            entry,
            "which the cassette does not hold, or holds only from when other effects had been applied. "
            "Answer it with `answers`, or list the tool under `live`.",
        )

    def _effect(self, entry: Entry, sent: Sent, change: Change, drafted: Answer) -> Answer:
        if exchange := self._matched or self._matcher.take_again(sent, lambda _: True):
            return found(self._matcher, exchange)
        done = self._done_already(sent, change)
        if twin := next((one for one, same in done if same.arguments == change.arguments), None):
            return found(self._matcher, twin)
        if isinstance(drafted, Found):
            return drafted
        if answer := users_answer(entry, self._answers, self._journal):
            return answer
        if done:
            return self._off(
                entry,
                f"which is the effect of exchange {done[0][0].index} with other arguments. A recorded effect "
                "is never done twice. Answer it with `answers`.",
            )
        if self._allow_effects:
            return Live()
        if change.role == "escalation":
            return handed_over(entry)
        return self._off(
            entry,
            "a new effect, which was not run. Answer it with `answers`, list it under `reads` if it changes "
            "nothing, or let it really run with `live` or `allow_effects` (--allow-effects).",
        )

    def _done_already(self, sent: Sent, change: Change) -> list[tuple[Exchange, Change]]:
        """The recorded effects with this identity, those made inside a declared function included."""
        matcher, done = self._matcher, []
        for one in (*matcher.exchanges, *(child for some in matcher.children.values() for child in some)):
            if one.kind == sent.kind and took_effect(one.reply, one.ending):
                request = matcher.exchange_today(replace(one, reply=None)).request
                old = self._toolbox.change(one.kind, request)
                is_there = getattr(request, "url", None) == getattr(sent.request, "url", None)
                if old and is_there and (old.tool, old.identity) == (change.tool, change.identity):
                    done.append((one, old))
        return done

    def _off(self, entry: Entry, why: str) -> Off:
        return Off(
            f"At step {entry.index} the agent called {describe_call(entry.kind, entry.request)}, {why}"
        )
