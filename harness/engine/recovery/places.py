"""Works out where a run stands in the recording: which of its earlier turns a model request continues.

A request that appends to an earlier one continues it. Otherwise the most similar request is taken. In both
cases the agent may since have trimmed or summarised later turns of that conversation, so the latest turn
whose reply or results the request still shows is the one that counts. A request that shows none of them has
started over.
"""

from collections.abc import Sequence
from dataclasses import replace

from harness.core.exchange import Exchange, Request
from harness.core.journal import Entry, Journal
from harness.core.lazy import dataclass
from harness.core.mcp import is_protocol
from harness.engine import turns
from harness.engine.model_calls import whole_conversation
from harness.engine.recovery.script import Script, shows_outcome
from harness.engine.recovery.words import Prompt, result_of
from harness.engine.sources import Found

_MIN_SHARE = 0.5
"""How much of one request's dialogue another must have, to be about the same task."""
_MIN_NEWS = 0.9
"""How much of a request's additions a later one must keep. The rest may be a counter or a time."""


@dataclass(eq=False)
class Turn:
    """A model call of the current run, and the answer that it got."""

    entry: Entry
    answer: Found
    recorded: Exchange
    """The trunk's turn that it corresponds to, with the current run's values in its reply."""
    succeeded: frozenset[int] = frozenset()
    """The positions of that turn's tool calls which had already succeeded."""
    apologies: int = 0
    """How many times in a row the stand-in has given up, including this turn."""


class Places:
    """The model turns of one run."""

    def __init__(self, journal: Journal, script: Script) -> None:
        self.turns: list[Turn] = []
        self._journal = journal
        self._script = script
        self._prompts: dict[int, Prompt] = {}
        self._previous: dict[int, Turn | None] = {}

    def prompt(self, entry: Entry) -> Prompt:
        """Return what the model reads in a call of this run."""
        if entry.index not in self._prompts:
            self._prompts[entry.index] = Prompt(whole_conversation(entry, self._journal.entries))
        return self._prompts[entry.index]

    def read_as(self, entry: Entry, request: Request) -> None:
        """Take a call of this run to have made this request instead of its own."""
        edited = replace(entry, call=replace(entry.call, request=request))
        self._prompts[entry.index] = Prompt(whole_conversation(edited, self._journal.entries))

    def previous(self, entry: Entry) -> Turn | None:
        """Return the turn that a model call continues or repeats, or None if it is about something else."""
        if entry.index not in self._previous:
            earlier = [turn for turn in self.turns if turn.entry.index < entry.index]
            anchor = self._appended_to(entry, earlier) or self._most_similar(entry, earlier)
            later = self._descendants(anchor, earlier) if anchor else []
            shown = (
                turn
                for turn in reversed(later)
                if self.shows(entry, turn) or self._holds_news_of(entry, turn, anchor)
            )
            self._previous[entry.index] = next(shown, anchor)
        return self._previous[entry.index]

    def shows(self, entry: Entry, turn: Turn) -> bool:
        """Return whether a request has any trace of an earlier turn's reply, or of the results it led to."""
        results = [result_of(call.reply) for call in self.calls_after(turn, entry)]
        return shows_outcome(
            self.prompt(entry), self.prompt(turn.entry), turn.entry.received_reading, results
        )

    def calls_after(self, turn: Turn, entry: Entry) -> list[Entry]:
        """Return the tool calls between a turn and the next one, which is `entry` at the latest."""
        until = next((later.entry for later in self.turns if later.entry.index > turn.entry.index), entry)
        return self.calls_between(turn.entry, until)

    def calls_between(self, first: Entry, last: Entry) -> list[Entry]:
        """Return the tool calls that began between two calls."""
        between = self._journal.entries[first.index + 1 : last.index]
        return [call for call in between if call.kind != "model" and not is_protocol(call.request)]

    def is_appended(self, entry: Entry, turn: Turn) -> bool:
        """Return whether a request begins with all the messages of an earlier turn's request."""
        return turns.added(self.prompt(turn.entry).conversation, self.prompt(entry).conversation) is not None

    def _holds_news_of(self, entry: Entry, turn: Turn, anchor: Turn | None) -> bool:
        """Return whether a request has what a turn's request added to those before it."""
        for earlier in filter(None, (anchor, self.previous(turn.entry))):
            before = self.prompt(earlier.entry).words.counts
            news = self.prompt(turn.entry).words.counts - before
            if (news & (self.prompt(entry).words.counts - before)).total() < _MIN_NEWS * news.total():
                return False
        return True

    def _appended_to(self, entry: Entry, earlier: Sequence[Turn]) -> Turn | None:
        return next((turn for turn in reversed(earlier) if self.is_appended(entry, turn)), None)

    def _most_similar(self, entry: Entry, earlier: Sequence[Turn]) -> Turn | None:
        prompt = self.prompt(entry)
        related = [turn for turn in reversed(earlier) if are_related(self.prompt(turn.entry), prompt)]
        return max(related, key=lambda turn: self.prompt(turn.entry).similarity(prompt), default=None)

    def _descendants(self, anchor: Turn, earlier: Sequence[Turn]) -> list[Turn]:
        """Return the turns that have continued the conversation since `anchor`, in order."""
        family = [anchor]
        later = [turn for turn in earlier if turn.entry.index > anchor.entry.index]
        # A sub-agent's requests may resemble its parent's, but the recording tells them apart.
        own = {turn.index for turn in self._script.rest_of_conversation(anchor.recorded)} if later else ()
        for turn in later:
            if turn.recorded.index in own and self.previous(turn.entry) in family:
                family.append(turn)
        return family[1:]


def are_related(first: Prompt, second: Prompt) -> bool:
    """Return whether two requests may be about the same task, as when one holds most of the other."""
    share = max(first.dialogue.share_in(second.dialogue), second.dialogue.share_in(first.dialogue))
    has_same_role = bool(first.system.items or first.conversation.tools) and (
        (first.system.items, first.conversation.tools) == (second.system.items, second.conversation.tools)
    )
    return has_same_role or share >= _MIN_SHARE
