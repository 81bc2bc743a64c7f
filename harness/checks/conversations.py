"""Works out which model calls of a run belong to one conversation.

A request continues the latest turn that one of these ties it to:

- It holds that turn's reply as a message, and is for a similar agent: similar instructions or the same tools.
- It holds a summary of that turn, and is for a similar agent.
- It is for the very same agent, and shows that its history has been trimmed or rewritten: it has a part of
  that turn, a result of its calls or another model's account of it, or refers back to it in words.

A sub-agent, a judge and a request for a title have instructions and tools of their own, so they begin other
conversations. A request for a summary only passes on what it has read.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from harness.core.conversation import Called, Returned, Said
from harness.core.exchange import Json
from harness.core.journal import Entry
from harness.core.lazy import lazy_regex
from harness.dialects.histories import forces_tool_call
from harness.engine.model_calls import whole_conversation
from harness.engine.recovery.script import shows_outcome
from harness.engine.recovery.summaries import carries, mentions_summary, summarises_dialogue
from harness.engine.recovery.words import Prompt, Words, result_of

_SAME_INSTRUCTIONS = 0.9
_SIMILAR_INSTRUCTIONS = 0.6
_SAME_TEMPLATE = 0.5
_OPENING_WORDS = 8
_RECENT_TURNS = 40
"""How far back a request that lacks a turn's reply may still continue it. The comparison is slow."""
_LOOKS_BACK = lazy_regex(r"\b(?:summary|recap|so far|earlier|previous(?:ly)?|continue|compacted|omitted)\b")
_FOLLOW_UP = lazy_regex(
    r"^(?:it|and|also|now|then|yes|no|ok|okay|thanks)\b|\b(?:it|that|them|again|now)(?: please)?$"
)
"""Matches a message that means nothing by itself, such as "Please refund it"."""
_NAMED = lazy_regex(r"\b([a-z]+) (?:(?:id|number|is) )*(?:[a-z]+ ?)?\d")
_MAX_FOLLOW_UP_WORDS = 20
_MIN_OVERLAP_WORDS = 3
_ENDS_THE_TASK = lazy_regex(r"(?i)final|submit|finish|done|complete|answer|result|respon[ds]|transfer_to")


@dataclass(eq=False)
class ModelTurn:
    """A model call, and the turns whose knowledge it is meant to have."""

    entry: Entry
    prompt: Prompt
    user_turn: int
    """The number of the turn of `replay.conversation` in which it was made."""
    results: list[Json] = field(default_factory=list)
    """What the tools returned between this turn and the next."""
    follows: list["ModelTurn"] = field(default_factory=list)
    is_summary: bool = False

    @cached_property
    def text(self) -> str:
        """The text of the reply that the agent received."""
        reading = self.entry.received_reading
        return reading.text.strip() if reading else ""

    @cached_property
    def calls(self) -> dict[str, str]:
        """The name of each tool that the reply asks for, by the id of its call."""
        reading = self.entry.received_reading
        return {call.id: call.name for call in reading.tool_calls} if reading else {}

    @cached_property
    def call_ids(self) -> set[str]:
        """The ids of the tool calls and results in the request."""
        entries = self.prompt.conversation.entries
        return {entry.id for entry in entries if isinstance(entry, Called | Returned) and entry.id}

    @cached_property
    def replies(self) -> set[str]:
        """The model's earlier replies, as the request has them."""
        said = (entry for entry in self.prompt.conversation.entries if isinstance(entry, Said))
        return {str(entry.content).strip() for entry in said if entry.role in ("assistant", "model")}

    @cached_property
    def looks_back(self) -> int:
        """How often the request speaks of what came before."""
        return len(_LOOKS_BACK.findall(" ".join(self.prompt.words.items)))

    @cached_property
    def instructions(self) -> Words:
        """The words of the system prompt, without numbers, which may be a date or a counter."""
        return Words([word for word in self.prompt.system.items if word.isalpha()])


def model_turns(entries: Sequence[Entry], user_turns: Sequence[int], output: str) -> list[ModelTurn]:
    """Return the model calls among a run's entries, each linked to the turns that it continues.

    `user_turns` gives the turn of each entry. `output` is the run's output as text.
    """
    turns: list[ModelTurn] = []
    for entry in entries:
        if entry.kind != "model":
            if turns:
                turns[-1].results.append(result_of(entry.received))
        elif (prompt := Prompt(whole_conversation(entry, entries))).dialogue_values:
            turns.append(ModelTurn(entry, prompt, user_turns[entry.index]))
    linker = _Linker(turns, output)
    for turn in turns:
        linker.link(turn)
    return turns


class _Linker:
    def __init__(self, turns: Sequence[ModelTurn], output: str) -> None:
        self._turns = turns
        self._output = output
        self._answered_calls = {call_id for turn in turns for call_id in turn.call_ids}
        self._last_holder = {text: turn.entry.index for turn in turns for text in turn.replies if text}
        """The last step whose request holds each reply."""
        self._earlier: list[ModelTurn] = []

    def link(self, turn: ModelTurn) -> None:
        turn.is_summary = self._is_summary(turn)
        turn.follows = self._predecessors(turn)
        if turn.entry.applied:
            self._earlier.append(turn)

    def _is_summary(self, turn: ModelTurn) -> bool:
        """Return whether a request asks for a summary for the agent's own use, and not for the user's."""
        if turn.calls or not mentions_summary(turn.prompt):
            return False
        if not turn.entry.acknowledged:
            return summarises_dialogue(turn.prompt, [earlier.prompt for earlier in self._earlier[-3:]])
        later = (other for other in self._turns if other.entry.index > turn.entry.index)
        return any(
            carries(other.prompt, turn.text) and not (turn.text in other.replies and _keeps_task(other, turn))
            for other in later
        )

    def _predecessors(self, turn: ModelTurn) -> list[ModelTurn]:
        summaries: list[ModelTurn] = []
        for earlier in reversed(self._earlier):
            if not earlier.is_summary:
                if not turn.is_summary and self._continues(turn, earlier, summaries):
                    return [earlier, *summaries]
            elif carries(turn.prompt, earlier.text):
                summaries.append(earlier)
        # The history that was summarised may be older than the run.
        return [
            summary
            for summary in summaries
            if turn.is_summary or (summarises_dialogue(summary.prompt, ()) and not self._has_owner(summary))
        ]

    def _has_owner(self, summary: ModelTurn) -> bool:
        turns = (turn for turn in self._earlier if turn.entry.index < summary.entry.index)
        return any(not turn.is_summary and _quotes(summary, turn) for turn in turns)

    def _continues(self, turn: ModelTurn, earlier: ModelTurn, summaries: Sequence[ModelTurn]) -> bool:
        if turn.entry.call.digest == earlier.entry.call.digest and not earlier.entry.acknowledged:
            return False  # This is a retry, which continues whatever its first try did.
        has_text = bool(earlier.text) and earlier.text in turn.replies and earlier.text not in earlier.replies
        if has_text or not turn.call_ids.isdisjoint(earlier.calls):
            return _is_similar_agent(turn, earlier)
        if earlier not in self._earlier[-_RECENT_TURNS:] or not _is_similar_agent(turn, earlier):
            return False
        if summaries:
            return _is_same_agent(turn, earlier) or any(_quotes(summary, earlier) for summary in summaries)
        is_same_job = (turn.entry.parent, turn.entry.attempt) == (earlier.entry.parent, earlier.entry.attempt)
        return is_same_job and _is_same_agent(turn, earlier) and self._is_rewritten(turn, earlier)

    def _is_rewritten(self, turn: ModelTurn, earlier: ModelTurn) -> bool:
        """Return whether a request to the same agent goes on from a turn, although it lacks that reply."""
        if turn.entry.started < (earlier.entry.ended or 0):
            return False
        is_text_answered = self._last_holder.get(earlier.text, -1) > earlier.entry.index
        if is_text_answered or not self._answered_calls.isdisjoint(earlier.calls):
            # Another request goes on from there, unless the model has given the same reply twice.
            return earlier.text in earlier.replies and earlier.text in turn.replies
        has_role = bool(earlier.instructions.items or earlier.prompt.conversation.tools)
        looks_back = turn.looks_back > _opening(earlier).looks_back
        is_unfinished = any(not _ENDS_THE_TASK.search(name) for name in earlier.calls.values())
        is_unfinished &= not forces_tool_call(earlier.prompt.conversation.settings)
        if is_unfinished and (
            looks_back or (earlier.follows and not _is_another_task(turn, _opening(earlier)))
        ):
            return True
        if is_unfinished and self._shows_work_of(turn, earlier):
            return True
        if earlier.prompt.dialogue_values[-1] in turn.prompt.dialogue_values[:-1]:
            return True
        if _begins_with_end_of(turn, earlier) or _is_follow_up(turn, earlier):
            return True
        if turn.user_turn > earlier.user_turn and (earlier.calls or earlier.text in self._output):
            return not turn.text or turn.text in self._output or bool(turn.calls)
        shows_reply = shows_outcome(turn.prompt, earlier.prompt, earlier.entry.received_reading, ())
        if shows_reply and (earlier.calls or len(Words(earlier.text).items) > 1):
            return has_role or _keeps_task(turn, earlier)
        return looks_back and (has_role or bool(earlier.follows))

    def _shows_work_of(self, turn: ModelTurn, earlier: ModelTurn) -> bool:
        """Return whether a request has a result of a turn's calls, or another model call's account of it."""
        if _is_another_task(turn, _opening(earlier)):
            return False
        between = self._earlier[self._earlier.index(earlier) + 1 :]
        return shows_outcome(turn.prompt, earlier.prompt, None, earlier.results) or any(
            _quotes(other, earlier) and carries(turn.prompt, other.text) for other in between
        )


def _is_same_agent(turn: ModelTurn, earlier: ModelTurn) -> bool:
    has_same_tools = turn.prompt.conversation.tools.keys() == earlier.prompt.conversation.tools.keys()
    return has_same_tools and _shared_instructions(turn, earlier) >= _SAME_INSTRUCTIONS


def _is_similar_agent(turn: ModelTurn, earlier: ModelTurn) -> bool:
    tools = turn.prompt.conversation.tools.keys()
    if tools and tools == earlier.prompt.conversation.tools.keys():
        return True
    return _shared_instructions(turn, earlier) >= _SIMILAR_INSTRUCTIONS


def _shared_instructions(turn: ModelTurn, earlier: ModelTurn) -> float:
    """Return how much of one system prompt the other has. Either may also hold notes on the work so far."""
    now, before = turn.instructions, earlier.instructions
    if now.items and before.items:
        return max(now.share_in(before), before.share_in(now))
    only = " ".join(now.items or before.items)
    return 1.0 if not only or _LOOKS_BACK.search(only) else 0.0


def _opening(turn: ModelTurn) -> ModelTurn:
    while turn.follows:
        turn = turn.follows[0]
    return turn


def _keeps_task(turn: ModelTurn, earlier: ModelTurn) -> bool:
    """Return whether two requests begin in the same words."""
    first = Words(earlier.prompt.dialogue_values[:1]).items[:_OPENING_WORDS]
    return turn.prompt.dialogue.items[: len(first)] == first


def _begins_with_end_of(turn: ModelTurn, earlier: ModelTurn) -> bool:
    """Return whether a request is a transcript whose start has been cut off, perhaps inside a word."""
    now, before = (" ".join(each.prompt.dialogue.items) for each in (turn, earlier))
    opening = " ".join(turn.prompt.dialogue.items[:_MIN_OVERLAP_WORDS])
    # A request that begins with the whole reply may be the next stage of a pipeline.
    for text in (before, " ".join(Words(earlier.text).items)):
        start = text.rfind(opening)
        if start > 0 and now.startswith(f"{text[start:]} "):
            return True
    return False


def _is_follow_up(turn: ModelTurn, earlier: ModelTurn) -> bool:
    """Return whether a request is one short message that needs a turn, as "Where is my order?" does.

    A message with an id or a number brings its own subject, and a template with other values is a new task.
    """
    words = turn.prompt.dialogue.items
    text = " ".join(words)
    if len(words) > _MAX_FOLLOW_UP_WORDS or any(character.isdigit() for character in text):
        return False
    # The noun in "my order" must be one that the earlier turn gave an id or a number, as in "order is A3".
    named = _NAMED.findall(" ".join(earlier.prompt.dialogue.items))
    is_about_named = any(
        article in ("my", "the", "that") and noun in named for article, noun in pairwise(words)
    )
    return is_about_named or (bool(_FOLLOW_UP.search(text)) and not _is_another_task(turn, _opening(earlier)))


def _is_another_task(turn: ModelTurn, opening: ModelTurn) -> bool:
    """Return whether a request is the opening of a conversation over again, with other values in it."""
    now, before = turn.prompt, opening.prompt
    has_same_form = len(now.dialogue_values) == len(before.dialogue_values)
    return has_same_form and _SAME_TEMPLATE <= now.dialogue.share_in(before.dialogue) < 1


def _quotes(summary: ModelTurn, turn: ModelTurn) -> bool:
    """Return whether a request for a summary holds any message of a turn."""
    return any(carries(summary.prompt, value) for value in [*turn.prompt.dialogue_values, turn.text])
