"""The recording as a script: its model turns, which one follows which, and the calls that each led to."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from harness.core.conversation import Called
from harness.core.effects import leaves
from harness.core.exchange import Exchange, FunctionRequest, Request
from harness.core.journal import took_effect
from harness.core.mcp import is_protocol
from harness.core.plain import plain
from harness.core.usage import Reading, ToolCall
from harness.dialects.values import parse
from harness.engine import turns
from harness.engine.model_calls import reading_of, whole_conversation
from harness.engine.recovery.words import Prompt, Words, result_of

_MIN_SIMILARITY = 0.6
"""How alike two requests must be to belong to one conversation, if neither is the start of the other."""
_TRACE_WORDS = 6
"""How much of a text must appear in a request. An agent may shorten a long result."""
_MIN_TRACE_LENGTH = 4
"""A shorter value, such as "ok" or 1, could appear in a request by chance."""


class Script:
    """Answers questions about the successful model turns of a trunk."""

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        self._model_calls = [exchange for exchange in exchanges if exchange.kind == "model"]
        self._turns = [turn for turn in self._model_calls if took_effect(turn.reply, turn.ending)]
        self._tool_calls = [
            exchange
            for exchange in exchanges
            if exchange.kind != "model" and not is_protocol(exchange.request)
        ]
        self._prompts: dict[int, Prompt] = {}
        self._next: dict[int, Exchange | None] = {}

    def prompt(self, turn: Exchange) -> Prompt:
        """Return what the model read in a recorded turn."""
        if turn.index not in self._prompts:
            self._prompts[turn.index] = Prompt(whole_conversation(turn, self._model_calls))
        return self._prompts[turn.index]

    def original(self, turn: Exchange) -> Exchange:
        """Return a turn as it is in the trunk, without the current run's ids and values."""
        return next(original for original in self._turns if original.index == turn.index)

    def continuations(self, turn: Exchange) -> Iterator[Exchange]:
        """Yield the turns that directly follow this one in its conversation. Most turns have at most one."""
        prompt, reading = self.prompt(turn), reading_of(turn) or Reading()
        requested = [call.name for call in reading.tool_calls]
        later_turns = [later for later in self._turns if later.index > turn.index]
        is_found = False
        for later in later_turns:
            added = turns.added(prompt.conversation, self.prompt(later).conversation)
            if added and [entry.name for entry in added if isinstance(entry, Called)] == requested:
                is_found = True
                yield later
            elif not is_found and self._continues_in_own_form(turn, later, is_appended=bool(added)):
                yield later
                return

    def rest_of_conversation(self, turn: Exchange) -> list[Exchange]:
        """Return this turn, and those that follow it to the end of its conversation."""
        rest = [turn]
        while following := self._following(rest[-1]):
            rest.append(following)
        return rest

    @cached_property
    def openings(self) -> list[Exchange]:
        """The turns that begin a conversation, as each stage of a pipeline and each sub-agent does."""
        continued = {later.index for later in map(self._following, self._turns) if later}
        return [turn for turn in self._turns if turn.index not in continued]

    def only_ends_a_loop(self, turn: Exchange) -> bool:
        """Return whether this turn ends a text protocol's loop, and leaves the answer to a later stage."""
        has_native_calls = any(isinstance(entry, Called) for entry in self.prompt(turn).conversation.entries)
        later = next((later for later in self._turns if later.index > turn.index), None)
        return later in self.openings and turn not in self.openings and not has_native_calls

    def calls_after(self, turn: Exchange, until: Exchange | None = None) -> list[Exchange]:
        """Return the tool calls that were made between a turn and `until`, or else the next model turn."""
        until = until or next((later for later in self._turns if later.index > turn.index), None)
        return [
            call
            for call in self._tool_calls
            if turn.index < call.index and (until is None or call.index < until.index)
        ]

    def calls_before(self, turn: Exchange) -> list[Exchange]:
        """Return the tool calls that were made before a turn."""
        return [call for call in self._tool_calls if call.index < turn.index]

    def _following(self, turn: Exchange) -> Exchange | None:
        if turn.index not in self._next:
            self._next[turn.index] = next(self.continuations(turn), None)
        return self._next[turn.index]

    def _continues_in_own_form(self, turn: Exchange, later: Exchange, *, is_appended: bool) -> bool:
        prompt, later_prompt = self.prompt(turn), self.prompt(later)
        if not is_appended and prompt.similarity(later_prompt) < _MIN_SIMILARITY:
            return False
        results = [result_of(call.reply) for call in self.calls_after(turn, later)]
        return shows_outcome(later_prompt, prompt, reading_of(turn), results)


def shows_outcome(prompt: Prompt, before: Prompt, reading: Reading | None, results: Sequence[object]) -> bool:
    """Return whether a request has any trace of the model's reply to `before`, or of the results it got."""
    calls = reading.tool_calls if reading else ()
    ids = {entry.id for entry in prompt.conversation.entries if isinstance(entry, Called)}
    ids -= {entry.id for entry in before.conversation.entries if isinstance(entry, Called)}
    if any(call.id in ids for call in calls):
        return True
    texts = [reading.text if reading else "", *leaves(list(results))]
    texts += [text for call in calls for text in (call.id, call.name)]
    for text in texts:
        trace = Words(Words(text).items[:_TRACE_WORDS])
        if len(text) >= _MIN_TRACE_LENGTH and prompt.words.count(trace) > before.words.count(trace):
            return True
    return False


def requester_of(request: Request, calls: Sequence[ToolCall]) -> int | None:
    """Return the position of the model's tool call that most plausibly led to a request, or None."""
    name, words = name_of(request), words_of(request)

    def resemblance(call: ToolCall) -> tuple[bool, int]:
        values = [*leaves(parse(call.arguments)), *call.name.split("_")]
        return call.name.lower() == name, sum(bool(words.count(Words(value))) for value in values)

    if len(calls) == 1:
        return 0
    scores = [resemblance(call) for call in calls]
    return scores.index(max(scores)) if scores and max(scores) > (False, 0) else None


def asks_for(reading: Reading | None, request: Request) -> bool:
    """Return whether a model's reply asks for this call, as a native tool call, in text or in code."""
    if reading is None:
        return False
    name, words = name_of(request), words_of(request)
    if any(call.name.lower() == name for call in reading.tool_calls) or name in Words(reading.text).counts:
        return True
    # The call may be made inside a tool with another name, so look for the model's values in it.
    values = [value for call in reading.tool_calls for value in leaves(parse(call.arguments))]
    return not isinstance(request, FunctionRequest) and any(words.count(Words(value)) for value in values)


def name_of(request: Request) -> str:
    """Return the bare name of a function or an MCP tool in lower case, or "" for an HTTP call."""
    return Words(request.name).items[-1] if isinstance(request, FunctionRequest) else ""


def words_of(request: Request) -> Words:
    """Return the words of a tool call's name or URL, and of its arguments."""
    if isinstance(request, FunctionRequest):
        return Words([request.name, plain(request.arguments)])
    return Words([request.url, request.body])
