"""The scripted models that answer where no branch is recorded.

A stand-in knows which turn of the trunk each model call of the run stood for. A new request has to go
on from one of those, and to add what the trunk adds there, unless a fault disrupted that very turn.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from harness.core.conversation import Conversation
from harness.core.conversation import Entry as Piece
from harness.core.effects import is_permanent, unmended
from harness.core.exchange import Exchange, HttpRequest, Json
from harness.core.journal import Entry, Journal, took_effect
from harness.core.usage import Finish, ToolCall
from harness.dialects.forcing import forces_a_call
from harness.dialects.values import mapping, parse
from harness.engine import turns
from harness.engine.matching.matcher import Matcher, Sent
from harness.engine.model_calls import calls_in, dialect_of, reading_of
from harness.engine.sources import Found, found
from harness.engine.threads import whole_conversation

Then: TypeAlias = Literal["retry", "carry_on"]


@dataclass
class _Turn:
    """A model call of this run."""

    entry: Entry
    answer: Found
    trunk: Exchange
    """The turn that it stood for, with today's values in its reply."""
    done: frozenset[int] = frozenset()
    """Which of that turn's tool calls had gone well before."""


class StandIn:
    def __init__(self, then: Then, matcher: Matcher, journal: Journal, fresh_id: Callable[[], str]) -> None:
        self._then = then
        self._matcher = matcher
        self._journal = journal
        self._fresh_id = fresh_id
        self._trunk = [one for one in matcher.exchanges if one.kind == "model"]
        self._conversations: dict[int, Conversation] = {}
        self._requests: dict[int, Conversation] = {}
        self._turns: list[_Turn] = []

    def saw(self, index: int, answer: Found) -> None:
        """The trunk itself has answered a model call."""
        if took_effect(answer.exchange.reply, answer.exchange.ending):
            self._turns.append(_Turn(self._journal.entries[index], answer, answer.exchange))

    def answer(self, index: int, sent: Sent) -> Found | None:
        dialect = dialect_of(sent.kind, sent.request)
        if dialect is None or not dialect.writable:
            return None
        now = self._asked(self._journal.entries[index])
        for before in reversed(self._turns):
            if (tail := turns.added(self._asked(before.entry), now)) is not None:
                turn = self._go_on(before, self._journal.entries[index], now, tail)
                self._turns += [turn] if turn else []
                return turn.answer if turn else None
        return None

    def _go_on(self, before: _Turn, entry: Entry, now: Conversation, tail: Sequence[Piece]) -> _Turn | None:
        if entry.call.digest == before.entry.call.digest:
            return replace(before, entry=entry) if before.answer.evidence == "stand-in" else None
        if before.answer.gave_up or not tail:
            return None
        after, expected = self._next(before.trunk)
        fits_next = after is not None and self._is_set_up_like(after, entry, now)
        if after and fits_next and self._agree(turns.meaning(expected), turns.meaning(tail)):
            return self._follow(entry, after)
        if not fits_next and not self._is_set_up_like(before.trunk, entry, now):
            return None
        failures = unmended(self._journal.entries[before.entry.index : entry.index])
        wanted = calls_in(before.trunk)
        done = before.done | self._gone_well(before, wanted, expected, tail, failures)
        missing = [call for place, call in enumerate(wanted) if place not in done]
        says_the_same = self._agree(*(turns.words(part, models_too=False) for part in (expected, tail)))
        if not failures:
            is_mended = before.answer.asks_again and not missing and says_the_same
            return self._follow(entry, after) if after and fits_next and is_mended else None
        if after and (self._then == "carry_on" or (not missing and says_the_same)):
            return self._follow(entry, after) if fits_next else None
        if before.answer.asks_again or any(map(is_permanent, failures)):
            # Words are no reply that a provider could give to a request that forces a tool call.
            is_forced = forces_a_call(now.settings)
            return None if is_forced else self._give_up(entry, before, after or before.trunk, missing)
        return self._ask_again(entry, before, missing, done) if missing or not wanted else None

    def _gone_well(
        self,
        before: _Turn,
        wanted: Sequence[ToolCall],
        expected: Sequence[Piece],
        tail: Sequence[Piece],
        failures: Sequence[Entry],
    ) -> set[int]:
        """The places among `wanted` of the calls that were made as in the trunk, with the trunk's result."""
        made, good, done = turns.steps(tail), turns.steps(expected), set()
        for place, call in enumerate(wanted):
            for step in made if place not in before.done else ():
                if len(good) == len(wanted):
                    went_well = self._agree(good[place].meaning(), step.meaning())
                else:  # The trunk ends with this turn, so it shows no results.
                    has_failed = any(one.target.endswith(call.name) for one in failures)
                    is_same = step.asked() == [call.name, parse(call.arguments)]
                    went_well = is_same and not has_failed and len(wanted) > 1
                if went_well:
                    done.add(place)
                    made.remove(step)
                    break
        return done

    def _follow(self, entry: Entry, exchange: Exchange) -> _Turn:
        self._matcher.serve(exchange)
        answer = replace(found(self._matcher, exchange), evidence="stand-in", instead_of=exchange)
        return _Turn(entry, answer, answer.exchange)

    def _ask_again(
        self, entry: Entry, before: _Turn, missing: Sequence[ToolCall], done: frozenset[int]
    ) -> _Turn:
        calls = [replace(call, id=self._fresh_id()) for call in missing]
        reading = reading_of(before.trunk)
        text = "" if calls or reading is None else reading.text
        exchange = _written(entry, before.trunk, text, calls, "tool_calls" if calls else "stop")
        answer = Found(exchange, "stand-in", instead_of=before.trunk, asks_again=True)
        return _Turn(entry, answer, before.trunk, done)

    def _give_up(
        self, entry: Entry, before: _Turn, instead_of: Exchange, missing: Sequence[ToolCall]
    ) -> _Turn:
        name = " and ".join(dict.fromkeys(call.name for call in missing)) or "the model"
        words = f"The call to {name} failed, so I could not finish the task."
        exchange = replace(_written(entry, instead_of, words, (), "stop"), index=-1)
        return _Turn(entry, Found(exchange, "stand-in", instead_of=instead_of, gave_up=True), before.trunk)

    def _next(self, turn: Exchange) -> tuple[Exchange | None, Sequence[Piece]]:
        """The trunk's next turn in the same conversation, and what its request adds."""
        fallback: tuple[Exchange | None, Sequence[Piece]] = None, ()
        for later in self._trunk:
            if later.index > turn.index and took_effect(later.reply, later.ending):
                tail = turns.added(self._conversation(turn), self._conversation(later))
                if tail and _names(tail) == [call.name for call in calls_in(turn)]:
                    if later.index not in self._matcher.served:
                        return later, tail
                    fallback = fallback if fallback[0] else (later, tail)
        return fallback

    def _conversation(self, exchange: Exchange) -> Conversation:
        if exchange.index not in self._conversations:
            self._conversations[exchange.index] = whole_conversation(exchange, self._trunk)
        return self._conversations[exchange.index]

    def _asked(self, entry: Entry) -> Conversation:
        if entry.index not in self._requests:
            self._requests[entry.index] = whole_conversation(entry, self._journal.entries)
        return self._requests[entry.index]

    def _is_set_up_like(self, exchange: Exchange, entry: Entry, now: Conversation) -> bool:
        """The same URL, model, tools and parameters."""
        assert isinstance(exchange.request, HttpRequest) and isinstance(entry.request, HttpRequest)
        recorded = {**mapping(self._conversation(exchange).settings), " url": exchange.request.url}
        return self._agree(recorded, {**mapping(now.settings), " url": entry.request.url})

    def _agree(self, recorded: Json, sent: Json) -> bool:
        return self._matcher.agree(recorded, sent, self._journal.entries[-1].started)


def _names(pieces: Sequence[Piece]) -> list[str]:
    return [step.call.name for step in turns.steps(pieces)]


def _written(entry: Entry, like: Exchange, text: str, calls: Sequence[ToolCall], finish: Finish) -> Exchange:
    dialect, reading = dialect_of(entry.kind, entry.request), reading_of(like)
    assert dialect and reading and isinstance(entry.request, HttpRequest)
    reply = dialect.write(entry.request, text=text, tool_calls=calls, finish=finish, usage=reading.usage)
    return replace(like, reply=reply, ending="complete", detail=None)
