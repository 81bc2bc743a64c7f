"""Works out what became of the calls that one model turn asked for, and what the agent says about them."""

import math
from collections.abc import Sequence
from functools import cached_property

from harness.core.effects import unresolved_failures
from harness.core.exchange import Exchange, FunctionReply
from harness.core.journal import Entry, Journal
from harness.core.lazy import lazy_regex
from harness.core.usage import Reading, ToolCall
from harness.dialects.values import parse
from harness.engine import turns
from harness.engine.matching.matcher import Matcher
from harness.engine.model_calls import reading_of
from harness.engine.recovery.apologies import APOLOGY_ENDING
from harness.engine.recovery.places import Places, Turn
from harness.engine.recovery.script import Script, asks_for, name_of, requester_of
from harness.engine.recovery.words import Prompt, Words, result_of

_FAILURE = lazy_regex(
    r"error|exception|fail|unavailable|unable|timeout|timed|denied|refused|invalid|unknown"
    r"|\b(?:not?|cannot|t|false|down|again|sorry)\b"
)
_SUCCESS = lazy_regex(r"\b(?:ok|success\w*|succeeded|done|completed|submitted|processed|accepted)\b")


class Progress:
    """What has happened between a turn and the request that continues it.

    A turn with no native tool calls counts as a single call, since its text or code may ask for anything.
    """

    def __init__(
        self,
        previous: Turn,
        entry: Entry,
        next_turn: Exchange | None,
        script: Script,
        places: Places,
        matcher: Matcher,
        journal: Journal,
    ) -> None:
        self._previous, self._matcher, self._journal = previous, matcher, journal
        self._reading = reading_of(previous.recorded) or Reading()
        self._prompt, self._before = places.prompt(entry), places.prompt(previous.entry)
        self._expected = script.prompt(next_turn) if next_turn else None
        self._next_index = next_turn.index if next_turn else math.inf
        self._made = places.calls_between(previous.entry, entry)
        self._recorded_calls = script.calls_after(previous.recorded, next_turn)
        self._added = turns.added(self._before.conversation, self._prompt.conversation) or ()
        recorded = script.prompt(previous.recorded).conversation
        self._expected_added = (self._expected and turns.added(recorded, self._expected.conversation)) or ()
        self.failures = unresolved_failures(journal.entries[previous.entry.index : entry.index])
        """The calls that failed since the turn began, which may include the turn itself."""

    @property
    def is_as_recorded(self) -> bool:
        """Whether the request adds exactly the messages that the recording adds at this point."""
        expected, added = turns.content(self._expected_added), turns.content(self._added)
        return bool(self._added) and self._matches(expected, added)

    @cached_property
    def succeeded(self) -> frozenset[int]:
        """The positions of the turn's calls that have succeeded, in this try or in an earlier one."""
        done = set(self._previous.succeeded)
        steps, expected_steps = turns.steps(self._added), turns.steps(self._expected_added)
        for position in sorted(self._positions - done):
            expected = expected_steps[position : position + 1]
            same = (
                step for step in steps if expected and self._matches(expected[0].content(), step.content())
            )
            if step := next(same, None):
                steps.remove(step)
                done.add(position)
            elif self._has_succeeded(position):
                done.add(position)
        return frozenset(done)

    @property
    def has_failed(self) -> bool:
        """Whether a fault has kept any of the turn's calls from succeeding."""
        return bool(self.failures) and self.succeeded != self._positions

    @property
    def is_passed_on(self) -> bool:
        """Whether the turn's calls have all succeeded, and the request gives their results as recorded."""
        if self._expected is None or self.succeeded != self._positions:
            return False
        # When one of several calls fails, some agents report only that failure.
        is_disturbed = self.failures or self._previous.succeeded
        return bool(is_disturbed) or passes_on_results(
            self._prompt, self._expected, self._recorded_calls, self._matcher, self._journal
        )

    @property
    def reports_other_failure(self) -> bool:
        """Whether the agent tells the model that a call failed which its own code made."""
        failures = [call for call in self.failures if call.kind != "model"]
        earlier = filter(None, (self._before, self._expected))
        return bool(failures) and all(
            is_told_of(failures, self._prompt.words, prompt.words) for prompt in earlier
        )

    @property
    def can_be_retried(self) -> bool:
        """Whether asking again would lead to the failed calls, and would repeat no effect that succeeded."""
        if self._reading.tool_calls:
            return True
        asked = [call for call in self._recorded_calls if asks_for(self._reading, call.request)]
        has_applied = any(call.call.change and call.acknowledged for call in self._made)
        return not has_applied and (bool(asked) or self._previous.entry.disrupted)

    @property
    def is_disguised(self) -> bool:
        """Whether the agent presents a failed effect as a success, which any model would believe."""
        effects = [call for call in self.failures if call.call.change and not call.applied]
        if not effects or is_told_of(self.failures, self._prompt.words, self._before.words):
            return False
        return bool(_SUCCESS.search(self._prompt.words.beyond(self._before.words)))

    @property
    def _positions(self) -> set[int]:
        return set(range(max(len(self._reading.tool_calls), 1)))

    def _has_succeeded(self, position: int) -> bool:
        """Decide from the journal whether one of the turn's calls did all that it did in the recording."""
        recorded = {call.index for call in self._recorded_calls if self._belongs_to(call, position)}
        failed = [call for call in self.failures if call.kind != "model" and self._belongs_to(call, position)]
        made = [call for call in self._made if call.recorded in recorded and not call.disrupted]
        names = [call.name.lower() for call in self._reading.tool_calls[position : position + 1]]
        returned = [call for call in made if name_of(call.request) in names]
        if self._has_failed_sub_agent and not any(
            call.call.change and call.evidence != "live" for call in returned
        ):
            return False
        if returned and all(call.parent is None and name_of(call.request) not in names for call in failed):
            return True  # The tool has returned, and what failed was outside it.
        # A call that was recorded at another point belongs to a parallel conversation.
        if any(call.recorded is None or call.recorded in recorded or not recorded for call in failed):
            return False
        return bool(made) if recorded else self._was_delivered(position)

    @cached_property
    def _has_failed_sub_agent(self) -> bool:
        """Whether a model call inside one of the turn's tools has failed, or the stand-in gave up there."""
        start = self._previous.recorded.index
        return self._has_new_apology or any(
            call.kind == "model" and call.recorded is not None and start < call.recorded < self._next_index
            for call in self.failures
        )

    @property
    def _has_new_apology(self) -> bool:
        ending = Words(APOLOGY_ENDING)
        return self._prompt.words.count(ending) > self._before.words.count(ending)

    def _was_delivered(self, position: int) -> bool:
        """Return whether the agent received this part of the turn intact."""
        entry = self._previous.entry
        if not entry.disrupted:
            return True
        received = entry.received_reading.tool_calls if entry.received_reading else ()
        calls = self._reading.tool_calls
        return len(calls) > 1 and any(_is_same_call(call, calls[position]) for call in received)

    def _belongs_to(self, call: Entry | Exchange, position: int) -> bool:
        calls = self._reading.tool_calls
        return not calls or requester_of(call.request, calls) in (None, position)

    def _matches(self, recorded: object, sent: object) -> bool:
        return self._matcher.match_parts(recorded, sent, self._journal.entries[-1].started)


def passes_on_results(
    prompt: Prompt, recorded: Prompt, calls: Sequence[Exchange], matcher: Matcher, journal: Journal
) -> bool:
    """Return whether a request gives the model all that a recorded one gave it of these calls' results."""
    made_up = {entry.recorded for entry in journal.entries if entry.evidence == "stand-in"}
    for call in calls:
        then, now = Words(result_of(call.reply)), Words(result_of(matcher.reply_today(call.reply)))
        if call.index in made_up or then.items != now.items:
            continue  # The result is known to have changed.
        if (then.pairs & recorded.words.pairs) - prompt.words.pairs:
            return False
        if (then.counts.keys() & recorded.words.counts.keys()) - prompt.words.counts.keys():
            return False
    return True


def is_told_of(failures: Sequence[Entry], words: Words, before: Words) -> bool:
    """Return whether a request has new words that quote one of these failures, or that speak of a failure."""
    for failure in failures:
        reply = failure.received
        quote = Words(reply.error.message if isinstance(reply, FunctionReply) and reply.error else None)
        if words.count(quote) > before.count(quote):
            return True
    return bool(_FAILURE.search(words.beyond(before)))


def tool_name(failure: Entry, requested: Sequence[ToolCall]) -> str:
    """Return the name of the tool that failed. An HTTP call takes that of the tool which made it."""
    position = requester_of(failure.request, requested)
    name = name_of(failure.request)
    return name or ("a tool" if position is None else requested[position].name)


def _is_same_call(first: ToolCall, second: ToolCall) -> bool:
    return (first.name, parse(first.arguments)) == (second.name, parse(second.arguments))
