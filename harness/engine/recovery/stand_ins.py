"""A scripted stand-in for the model, which answers after a fault when no branch has been recorded.

`places` finds the earlier turn that a request continues, whatever form the agent gives its history and
whichever model it asks. The journal then says what became of the calls which that turn asked for:

- If they succeeded, and the request passes on their results, the stand-in gives the next recorded reply.
- If the request shows nothing of that turn, the agent has started over and gets the same reply again.
- If one failed, the policy decides. "retry" asks once more for the calls that failed, and gives up if they
  fail again or the failure is permanent. "carry_on" gives the next recorded reply.

The stand-in never orders an effect again whose success the agent has shown it. It leaves a request unanswered
if the faults do not explain it, so that a real change in the agent is not hidden.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias

from harness.core.effects import is_permanent, unresolved_failures
from harness.core.exchange import Exchange, HttpRequest, Json, Request
from harness.core.journal import Entry, Journal, took_effect
from harness.core.lazy import lazy_regex
from harness.core.usage import Finish, Reading
from harness.dialects.histories import forces_tool_call
from harness.engine.matching.matcher import Matcher, SentRequest
from harness.engine.model_calls import calls_in, dialect_of, reading_of
from harness.engine.recovery.apologies import Speech, apology_for, apology_in, in_form_of
from harness.engine.recovery.places import Places, Turn, are_related
from harness.engine.recovery.progress import Progress, is_told_of, passes_on_results, tool_name
from harness.engine.recovery.script import Script
from harness.engine.recovery.summaries import asks_for_summary, has_new_summary, summary_for
from harness.engine.recovery.words import Prompt
from harness.engine.sources import Found, recorded_answer

StandInPolicy: TypeAlias = Literal["retry", "carry_on"]

BUDGET = lazy_regex(r"(?i)\b(?:budget|quota|limit|tokens|exceed|exhaust|spen[dt]|too (?:expensive|costly))")
"""Matches the words in which an agent says that it has used too much."""

_MAX_APOLOGIES = 30
"""An agent that turns down this many may be waiting for a form of answer that the recording does not show."""
_WORD_OF_A_NOTE = lazy_regex(r"\b[^\W\d_]+\b")  # Not an id or a number.
_TRY_AGAIN = lazy_regex(r"\b(?:retry|again|attempt|restart|fail|error)")


class StandIn:
    """Plays the model in one run, according to a policy. `clean_output` shows where a final answer goes."""

    def __init__(
        self,
        policy: StandInPolicy,
        matcher: Matcher,
        journal: Journal,
        fresh_id: Callable[[], str],
        clean_output: Json,
    ) -> None:
        self._policy = policy
        self._matcher = matcher
        self._journal = journal
        self._fresh_id = fresh_id
        self._clean_output = clean_output
        self._script = Script(matcher.exchanges)
        self._places = Places(journal, self._script)

    def note_trunk_answer(self, index: int, answer: Found) -> None:
        """Note that the trunk itself has answered the model call at step `index`."""
        if took_effect(answer.exchange.reply, answer.exchange.ending):
            self._places.turns.append(Turn(self._journal.entries[index], answer, answer.exchange))

    def read_as(self, entry: Entry, request: Request) -> None:
        """Take a call to have made this request, which has the ids that a summary dropped put back."""
        self._places.read_as(entry, request)

    def answer(self, index: int, sent: SentRequest) -> Found | None:
        """Return the scripted answer to the call at step `index`, or None if the stand-in cannot give one."""
        dialect = dialect_of(sent.kind, sent.request)
        if dialect is None or not dialect.writable:
            return None
        entry = self._journal.entries[index]
        previous = self._places.previous(entry)
        latest = previous or next(reversed(self._places.turns), None)
        if previous and previous.entry.call.digest == entry.call.digest:
            turn: Turn | None = replace(previous, entry=entry)
        elif opening := self._new_conversation(entry, previous):
            turn = self._open(entry, opening)
        elif latest and asks_for_summary(self._places.prompt(entry), self._places.prompt(latest.entry)):
            return self._summarise(entry, latest)
        else:
            turn = previous and self._continue_from(previous, entry)
        if turn is None and latest and self._is_told_of_budget(entry, latest):
            turn = self._give_up(entry, latest.recorded, latest.recorded, (), previous)
        if turn is None:
            return None
        self._places.turns.append(turn)
        return turn.answer

    def _is_told_of_budget(self, entry: Entry, latest: Turn) -> bool:
        """Return whether a request has a new note about a budget, which the `usage` fault explains."""
        if not any(call.struck and call.struck.name == "usage" for call in self._journal.entries):
            return False
        note = self._places.prompt(entry).words.beyond(self._places.prompt(latest.entry).words)
        return BUDGET.search(note) is not None

    def _new_conversation(self, entry: Entry, previous: Turn | None) -> Exchange | None:
        """Return the recorded turn that this request stands for, if it begins a new stage of the task."""
        if previous and self._places.is_appended(entry, previous):
            return None
        prompt = self._places.prompt(entry)
        reached = {turn.recorded.index for turn in self._places.turns}
        scores = {
            turn.index: (self._script.prompt(turn).similarity(prompt), turn)
            for turn in self._script.openings
            if turn.index not in reached and are_related(self._script.prompt(turn), prompt)
        }
        score, best = max(scores.values(), key=lambda pair: pair[0], default=(0.0, None))
        return (
            best
            if previous is None or score > self._places.prompt(previous.entry).similarity(prompt)
            else None
        )

    def _open(self, entry: Entry, opening: Exchange) -> Turn | None:
        """Answer a request that the agent's own code has built from the results so far."""
        prompt, recorded_prompt = self._places.prompt(entry), self._script.prompt(opening)
        failures = [call for call in unresolved_failures(self._journal.entries) if call.kind != "model"]
        apologies = [apology_in(turn.entry.reading) for turn in self._places.turns if turn.answer.gave_up]
        if not failures and not apologies:
            calls = self._script.calls_before(opening)
            is_explained = passes_on_results(prompt, recorded_prompt, calls, self._matcher, self._journal)
            return self._follow_trunk(entry, opening) if is_explained else None
        if self._policy == "carry_on":
            return self._follow_trunk(entry, opening)
        if apologies or is_told_of(failures, prompt.words, recorded_prompt.words):
            return self._give_up(entry, opening, opening, failures)
        # The recorded reply may rest on a result that the model was not given, so nothing may act on it.
        lacks_a_read = any(failure.call.change is None for failure in failures)
        is_last = self._script.calls_after(opening) == []
        return self._follow_trunk(entry, opening) if is_last or not lacks_a_read else None

    def _summarise(self, entry: Entry, latest: Turn) -> Found:
        prompts = [self._places.prompt(turn.entry) for turn in (latest, self._places.turns[-1])]
        calls = self._places.calls_between(self._places.turns[-1].entry, entry)
        text = summary_for(self._places.prompt(entry), prompts, calls)
        exchange = replace(_scripted_exchange(entry, latest.recorded, Speech(text)), index=-1)
        return Found(exchange, "stand-in", instead_of=latest.recorded)

    def _continue_from(self, previous: Turn, entry: Entry) -> Turn | None:
        """Choose the turn that follows `previous`."""
        prompt, before = self._places.prompt(entry), self._places.prompt(previous.entry)
        new_words = prompt.words.beyond(before.words)
        if not new_words and not self._places.shows(entry, previous):
            return self._repeat(entry, previous)
        next_turn = self._next_trunk_turn(previous.recorded)
        progress = Progress(
            previous, entry, next_turn, self._script, self._places, self._matcher, self._journal
        )
        if previous.answer.gave_up:
            if previous.apologies >= _MAX_APOLOGIES:
                return None
            return self._give_up(entry, previous.recorded, previous.recorded, progress.failures, previous)
        if next_turn and progress.is_as_recorded:
            return self._go_on(entry, previous, next_turn)
        if not progress.has_failed and not self._places.shows(entry, previous):
            return (
                None if self._may_know_of_effects(entry, previous.recorded) else self._repeat(entry, previous)
            )
        if not progress.has_failed and progress.reports_other_failure and self._policy == "retry":
            return self._give_up(entry, previous.recorded, next_turn or previous.recorded, progress.failures)
        if not progress.has_failed:
            return self._go_on(entry, previous, next_turn) if next_turn and progress.is_passed_on else None
        if next_turn and (self._policy == "carry_on" or progress.is_disguised):
            return self._go_on(entry, previous, next_turn)
        tool_failures = [failure for failure in progress.failures if failure.kind != "model"]
        is_hopeless = previous.answer.asks_again or any(map(is_permanent, tool_failures))
        if progress.can_be_retried and not is_hopeless and self._can_give(entry, previous.recorded):
            return self._ask_again(entry, previous, progress.succeeded)
        turn = self._give_up(
            entry, previous.recorded, next_turn or previous.recorded, progress.failures, previous
        )
        if turn is None and not tool_failures and self._can_give(entry, previous.recorded):
            # The model itself keeps failing, and must reply with a tool call. The agent decides when to stop.
            return self._ask_again(entry, previous, progress.succeeded)
        return turn

    def _repeat(self, entry: Entry, previous: Turn) -> Turn | None:
        """Answer a request that tells the model nothing new, as a fallback or a restart does."""
        if previous.answer.gave_up:
            return self._give_up(entry, previous.recorded, previous.recorded, (), previous)
        if not self._can_give(entry, previous.recorded):
            return self._give_up(entry, previous.recorded, previous.recorded, (), previous)
        if previous.answer.asks_again:
            return self._ask_again(entry, previous, previous.succeeded)
        return self._follow_trunk(entry, self._script.original(previous.recorded))

    def _go_on(self, entry: Entry, previous: Turn, next_turn: Exchange) -> Turn | None:
        if not self._can_give(entry, next_turn):
            return self._give_up(entry, next_turn, next_turn, (), previous)
        return None if self._may_know_of_effects(entry, next_turn) else self._follow_trunk(entry, next_turn)

    def _may_know_of_effects(self, entry: Entry, recorded: Exchange) -> bool:
        """Return whether this turn has led to an effect before, and a note in the request may say so.

        The stand-in cannot read the agent's own words, so to order the effect again could frame the agent.
        """
        prompt = self._places.prompt(entry)
        for turn in self._places.turns:
            calls = self._places.calls_after(turn, entry) if turn.recorded.index == recorded.index else []
            effects = [call for call in calls if call.call.change and call.acknowledged]
            if effects:
                names = [tool_name(effect, calls_in(recorded)) for effect in effects]
                return _may_tell_of(names, prompt, self._places.prompt(turn.entry))
        return False

    def _can_give(self, entry: Entry, turn: Exchange) -> bool:
        """Return False if the request has withdrawn a tool that the recorded reply calls."""
        offered = self._places.prompt(entry).conversation.tools
        withdrawn = self._script.prompt(turn).conversation.tools.keys() - offered.keys()
        return withdrawn.isdisjoint(call.name for call in calls_in(turn))

    def _follow_trunk(self, entry: Entry, exchange: Exchange) -> Turn:
        self._matcher.serve(exchange)
        answer = replace(recorded_answer(self._matcher, exchange), evidence="stand-in", instead_of=exchange)
        recorded, reading = answer.exchange, reading_of(answer.exchange) or Reading()
        if _wire_format(recorded) != _wire_format(entry):
            calls = [replace(call, id=call.id or self._fresh_id()) for call in reading.tool_calls]
            answer = replace(
                answer, exchange=_scripted_exchange(entry, recorded, Speech(reading.text, calls))
            )
        return Turn(entry, answer, recorded)

    def _ask_again(self, entry: Entry, previous: Turn, succeeded: frozenset[int]) -> Turn:
        """Repeat the turn under new ids, without the tool calls that have succeeded."""
        reading = reading_of(previous.recorded) or Reading()
        calls = [
            replace(call, id=self._fresh_id())
            for position, call in enumerate(reading.tool_calls)
            if position not in succeeded
        ]
        exchange = _scripted_exchange(entry, previous.recorded, Speech(reading.text, calls))
        answer = Found(exchange, "stand-in", instead_of=previous.recorded, asks_again=True)
        return Turn(entry, answer, previous.recorded, succeeded)

    def _give_up(
        self,
        entry: Entry,
        recorded: Exchange,
        instead_of: Exchange,
        failures: Sequence[Entry],
        previous: Turn | None = None,
    ) -> Turn | None:
        """Say that a call failed. Return None if the request allows no reply that could say so."""
        names = [tool_name(call, calls_in(recorded)) for call in failures if call.kind != "model"]
        apology = (previous and apology_in(previous.entry.reading)) or apology_for(names)
        speech = self._apology_in_final_form(entry, recorded, apology) or Speech(apology)
        if not speech.calls and forces_tool_call(self._places.prompt(entry).conversation.settings):
            return None
        exchange = replace(_scripted_exchange(entry, instead_of, speech), index=-1)
        answer = Found(exchange, "stand-in", instead_of=instead_of, gave_up=True)
        return Turn(entry, answer, recorded, apologies=previous.apologies + 1 if previous else 1)

    def _apology_in_final_form(self, entry: Entry, recorded: Exchange, apology: str) -> Speech | None:
        final = self._script.rest_of_conversation(recorded)[-1]
        reading = reading_of(final) or Reading()
        # A last turn whose tool calls do real work is not a way to give an answer.
        if (reading.tool_calls and self._script.calls_after(final)) or not self._can_give(entry, final):
            return None
        speech = in_form_of(reading, apology, self._matcher.json_today(self._clean_output))
        if speech is None and self._script.only_ends_a_loop(final):
            return Speech(reading.text)  # The next stage writes the answer, and gets the apology.
        return speech and speech._replace(calls=[replace(call, id=self._fresh_id()) for call in speech.calls])

    def _next_trunk_turn(self, turn: Exchange) -> Exchange | None:
        """Return the trunk's next turn in the same conversation, preferably one that is not yet served."""
        first = None
        for later in self._script.continuations(turn):
            if later.index not in self._matcher.served:
                return later
            first = first or later
        return first


def _may_tell_of(tools: Sequence[str], prompt: Prompt, before: Prompt) -> bool:
    """Return whether a request has a note that does more than ask for another try, or names these tools."""
    note = prompt.words.beyond(before.words)
    if has_new_summary(prompt, before) or not _WORD_OF_A_NOTE.search(note):
        return False
    new_pairs = prompt.words.pairs - before.words.pairs
    names_a_tool = any(word.startswith(tuple(tools)) for pair in new_pairs for word in pair)
    return names_a_tool or not _TRY_AGAIN.search(note)


def _wire_format(call: Entry | Exchange) -> tuple[object, bool]:
    dialect = dialect_of(call.kind, call.request)
    assert dialect and isinstance(call.request, HttpRequest)
    return dialect.name, dialect.wants_stream(call.request)


def _scripted_exchange(entry: Entry, template: Exchange, speech: Speech) -> Exchange:
    """Return `template` with a new reply in the request's dialect, which reports the template's usage."""
    dialect, reading = dialect_of(entry.kind, entry.request), reading_of(template)
    assert dialect and reading and isinstance(entry.request, HttpRequest)
    finish: Finish = "tool_calls" if speech.calls else "stop"
    reply = dialect.write(
        entry.request, text=speech.text, tool_calls=speech.calls, finish=finish, usage=reading.usage
    )
    return replace(template, request=entry.request, reply=reply, ending="complete", detail=None)
