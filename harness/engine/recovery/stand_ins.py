"""A scripted stand-in for the model, which answers after a fault when no branch has been recorded.

The stand-in tracks which turn of the trunk each model call in the run corresponds to. It answers a new
request only if that continues one of those calls and adds what the trunk adds at that point, or if a fault
disrupted that very turn. Any other request is left unanswered, so that a real change in the agent is not
hidden. After a disrupted turn, the policy decides:

- "retry" asks once more for the tool calls that failed. It gives up if they fail again, or if the failure
  is permanent.
- "carry_on" ignores the failure and gives the trunk's next reply.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from harness.core.conversation import Conversation
from harness.core.conversation import Entry as ConversationEntry
from harness.core.effects import is_permanent, unresolved_failures
from harness.core.exchange import Exchange, HttpRequest, Json
from harness.core.journal import Entry, Journal, took_effect
from harness.core.usage import Finish, ToolCall
from harness.dialects.histories import forces_tool_call
from harness.dialects.values import mapping, parse
from harness.engine import turns
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.model_calls import calls_in, dialect_of, reading_of, whole_conversation
from harness.engine.sources import Found, recorded_answer

StandInPolicy: TypeAlias = Literal["retry", "carry_on"]


@dataclass
class _Turn:
    """A model call of the current run, and the answer that it got."""

    entry: Entry
    answer: Found
    recorded: Exchange
    """The trunk's turn that it corresponds to, with the current run's values in its reply."""
    succeeded: frozenset[int] = frozenset()
    """The positions of that turn's tool calls which had already succeeded."""


class StandIn:
    """Plays the model in one run, according to a policy."""

    def __init__(
        self, policy: StandInPolicy, matcher: Matcher, journal: Journal, fresh_id: Callable[[], str]
    ) -> None:
        self._policy = policy
        self._matcher = matcher
        self._journal = journal
        self._fresh_id = fresh_id
        self._trunk = [exchange for exchange in matcher.exchanges if exchange.kind == "model"]
        self._recorded_conversations: dict[int, Conversation] = {}
        self._sent_conversations: dict[int, Conversation] = {}
        self._turns: list[_Turn] = []

    def note_trunk_answer(self, index: int, answer: Found) -> None:
        """Note that the trunk itself has answered the model call at step `index`."""
        if took_effect(answer.exchange.reply, answer.exchange.ending):
            self._turns.append(_Turn(self._journal.entries[index], answer, answer.exchange))

    def answer(self, index: int, sent: SentRequest) -> Found | None:
        """Return the scripted answer to the call at step `index`, or None if the stand-in cannot give one."""
        dialect = dialect_of(sent.kind, sent.request)
        if dialect is None or not dialect.writable:
            return None
        entry = self._journal.entries[index]
        conversation = self._sent_conversation(entry)
        for previous in reversed(self._turns):
            added = turns.added(self._sent_conversation(previous.entry), conversation)
            if added is None:
                continue
            turn = self._continue_from(previous, entry, conversation, added)
            if turn is None:
                return None
            self._turns.append(turn)
            return turn.answer
        return None

    def _continue_from(
        self, previous: _Turn, entry: Entry, conversation: Conversation, added: Sequence[ConversationEntry]
    ) -> _Turn | None:
        """Choose the turn that follows `previous`, given the entries that the new request has added."""
        if entry.call.digest == previous.entry.call.digest:  # The agent is repeating the same request.
            return replace(previous, entry=entry) if previous.answer.evidence == "stand-in" else None
        if previous.answer.gave_up or not added:
            return None

        next_turn, expected = self._next_trunk_turn(previous.recorded)
        fits_next = next_turn is not None and self._has_same_settings(next_turn, entry, conversation)
        if next_turn and fits_next and self._matches(turns.content(expected), turns.content(added)):
            return self._follow_trunk(entry, next_turn)
        if not fits_next and not self._has_same_settings(previous.recorded, entry, conversation):
            return None

        failures = unresolved_failures(self._journal.entries[previous.entry.index : entry.index])
        requested = calls_in(previous.recorded)
        succeeded = previous.succeeded | self._newly_succeeded(previous, requested, expected, added, failures)
        missing = [call for position, call in enumerate(requested) if position not in succeeded]
        same_messages = self._matches(
            turns.messages(expected, include_model=False), turns.messages(added, include_model=False)
        )
        if not failures:
            has_recovered = previous.answer.asks_again and not missing and same_messages
            if next_turn and fits_next and has_recovered:
                return self._follow_trunk(entry, next_turn)
            return None
        if next_turn and (self._policy == "carry_on" or (not missing and same_messages)):
            return self._follow_trunk(entry, next_turn) if fits_next else None
        if previous.answer.asks_again or any(map(is_permanent, failures)):
            # A real provider could not reply with text to a request that forces a tool call.
            if forces_tool_call(conversation.settings):
                return None
            return self._give_up(entry, previous, next_turn or previous.recorded, missing)
        if missing or not requested:
            return self._ask_again(entry, previous, missing, succeeded)
        return None

    def _newly_succeeded(
        self,
        previous: _Turn,
        requested: Sequence[ToolCall],
        expected: Sequence[ConversationEntry],
        added: Sequence[ConversationEntry],
        failures: Sequence[Entry],
    ) -> set[int]:
        """Return the positions in `requested` of the calls that now have the same result as in the trunk."""
        actual_steps, expected_steps = turns.steps(added), turns.steps(expected)
        succeeded = set()
        for position, call in enumerate(requested):
            if position in previous.succeeded:
                continue
            for step in actual_steps:
                if len(expected_steps) == len(requested):
                    is_success = self._matches(expected_steps[position].content(), step.content())
                else:  # The trunk ends with this turn, so it has no results to compare with.
                    has_failed = any(failure.target.endswith(call.name) for failure in failures)
                    is_same_call = step.name_and_arguments() == [call.name, parse(call.arguments)]
                    is_success = is_same_call and not has_failed and len(requested) > 1
                if is_success:
                    succeeded.add(position)
                    actual_steps.remove(step)
                    break
        return succeeded

    def _follow_trunk(self, entry: Entry, exchange: Exchange) -> _Turn:
        self._matcher.serve(exchange)
        answer = replace(recorded_answer(self._matcher, exchange), evidence="stand-in", instead_of=exchange)
        return _Turn(entry, answer, answer.exchange)

    def _ask_again(
        self, entry: Entry, previous: _Turn, missing: Sequence[ToolCall], succeeded: frozenset[int]
    ) -> _Turn:
        """Repeat the tool calls that failed, under new ids. If the turn had none, repeat its text."""
        calls = [replace(call, id=self._fresh_id()) for call in missing]
        if calls:
            exchange = _scripted_exchange(entry, previous.recorded, "", calls, "tool_calls")
        else:
            reading = reading_of(previous.recorded)
            text = reading.text if reading else ""
            exchange = _scripted_exchange(entry, previous.recorded, text, calls, "stop")
        answer = Found(exchange, "stand-in", instead_of=previous.recorded, asks_again=True)
        return _Turn(entry, answer, previous.recorded, succeeded)

    def _give_up(
        self, entry: Entry, previous: _Turn, instead_of: Exchange, missing: Sequence[ToolCall]
    ) -> _Turn:
        name = " and ".join(dict.fromkeys(call.name for call in missing)) or "the model"
        text = f"The call to {name} failed, so I could not finish the task."
        exchange = replace(_scripted_exchange(entry, instead_of, text, (), "stop"), index=-1)
        answer = Found(exchange, "stand-in", instead_of=instead_of, gave_up=True)
        return _Turn(entry, answer, previous.recorded)

    def _next_trunk_turn(self, turn: Exchange) -> tuple[Exchange | None, Sequence[ConversationEntry]]:
        """Return the trunk's next turn in the same conversation, and the entries that its request adds.

        A turn that has not been served yet is preferred.
        """
        fallback: tuple[Exchange | None, Sequence[ConversationEntry]] = None, ()
        for later in self._trunk:
            if later.index > turn.index and took_effect(later.reply, later.ending):
                added = turns.added(self._recorded_conversation(turn), self._recorded_conversation(later))
                if added and _tool_names(added) == [call.name for call in calls_in(turn)]:
                    if later.index not in self._matcher.served:
                        return later, added
                    if fallback[0] is None:
                        fallback = later, added
        return fallback

    def _recorded_conversation(self, exchange: Exchange) -> Conversation:
        if exchange.index not in self._recorded_conversations:
            self._recorded_conversations[exchange.index] = whole_conversation(exchange, self._trunk)
        return self._recorded_conversations[exchange.index]

    def _sent_conversation(self, entry: Entry) -> Conversation:
        if entry.index not in self._sent_conversations:
            self._sent_conversations[entry.index] = whole_conversation(entry, self._journal.entries)
        return self._sent_conversations[entry.index]

    def _has_same_settings(self, exchange: Exchange, entry: Entry, conversation: Conversation) -> bool:
        """Return whether a call has the same URL, model, tools and parameters as a recorded exchange."""
        assert isinstance(exchange.request, HttpRequest) and isinstance(entry.request, HttpRequest)
        recorded = {**mapping(self._recorded_conversation(exchange).settings), " url": exchange.request.url}
        return self._matches(recorded, {**mapping(conversation.settings), " url": entry.request.url})

    def _matches(self, recorded: Json, sent: Json) -> bool:
        return self._matcher.match_parts(recorded, sent, self._journal.entries[-1].started)


def _tool_names(entries: Sequence[ConversationEntry]) -> list[str]:
    return [step.call.name for step in turns.steps(entries)]


def _scripted_exchange(
    entry: Entry, template: Exchange, text: str, calls: Sequence[ToolCall], finish: Finish
) -> Exchange:
    """Return `template` with a new reply in the request's dialect, which reports the template's usage."""
    dialect, reading = dialect_of(entry.kind, entry.request), reading_of(template)
    assert dialect and reading and isinstance(entry.request, HttpRequest)
    reply = dialect.write(entry.request, text=text, tool_calls=calls, finish=finish, usage=reading.usage)
    return replace(template, reply=reply, ending="complete", detail=None)
