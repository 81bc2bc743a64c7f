"""Recognises a request to summarise the conversation, and writes the stand-in's summary.

The summary loses nothing that the request holds, so whatever the agent then forgets is its own doing.
Only the `forget` fault takes anything out.
"""

from collections.abc import Sequence
from functools import cache

from harness.core.conversation import Called, Returned, Said
from harness.core.exchange import Exchange, FunctionReply, Json
from harness.core.journal import Entry
from harness.core.lazy import lazy_regex
from harness.engine.model_calls import reading_of, whole_conversation
from harness.engine.recovery.words import Prompt, Words, result_of, texts_in
from harness.engine.turns import added

_OPENING = "This is what has happened so far."
_SUMMARISE = lazy_regex(r"\b(?:summari[sz]e|condense|compress|compact)\b")
_SUMMARY = lazy_regex(r"\b(?:summar|recap)")
_DIALOGUE = lazy_regex(
    r"\b(?:conversation|history|transcript|dialog(?:ue)?|chat|messages|session|so far|role user)\b"
)
_INSTRUCTION_WORDS = 12
"""How far into a message the order to summarise may come, if the rest of the request is as usual."""
_NEARBY_CALLS = 8
_MIN_SHARE = 0.8
_MAX_COMPARED_WORDS = 20
"""The agent may have shortened a long text, so only its beginning has to be in the request."""


def asks_for_summary(prompt: Prompt, before: Prompt) -> bool:
    """Return whether a request asks the model to summarise, where the one before it did not."""
    if has_new_summary(prompt, before):
        return False
    new_words = prompt.words.beyond(before.words)
    has_same_tools = prompt.conversation.tools.keys() == before.conversation.tools.keys()
    if not has_same_tools or prompt.system.items != before.system.items:
        return bool(_SUMMARISE.search(new_words) or _SUMMARY.search(new_words))
    return any(
        _SUMMARISE.search(new_words)
        and _SUMMARISE.search(" ".join(Words(last.content).items[:_INSTRUCTION_WORDS]))
        for last in prompt.conversation.entries[-1:]
        if isinstance(last, Said)
    )


def mentions_summary(prompt: Prompt) -> bool:
    """Return whether a request may be for a summary, going by its own instructions."""
    instructions = _instructions(prompt)
    return bool(_SUMMARISE.search(instructions) or _SUMMARY.search(instructions))


def summarises_dialogue(prompt: Prompt, earlier: Sequence[Prompt]) -> bool:
    """Return whether what a request wants summarised is a conversation, and not a document."""
    entries = prompt.conversation.entries
    if any(isinstance(entry, Called | Returned) or entry.role in ("assistant", "model") for entry in entries):
        return True
    tasks = (value for before in earlier for value in before.dialogue_values[:1])
    return bool(_DIALOGUE.search(_instructions(prompt))) or any(carries(prompt, task) for task in tasks)


def carries(prompt: Prompt, value: Json) -> bool:
    """Return whether a request holds the beginning or the end of a text, or the most of it."""
    words = Words(value).items
    ends = (words[:_MAX_COMPARED_WORDS], words[-_MAX_COMPARED_WORDS:])
    if any(prompt.words.count(Words(end)) for end in ends):
        return True
    pairs = Words(words).pairs if len(words) > _INSTRUCTION_WORDS else set()
    return bool(pairs) and len(pairs & prompt.words.pairs) >= len(pairs) / 2


def recorded_summaries(trunk: Sequence[Exchange]) -> set[int]:
    """Return the indexes of the model calls that summarise a conversation for a later request."""
    turns = [exchange for exchange in trunk if exchange.kind == "model"]

    @cache
    def prompt(position: int) -> Prompt:
        return Prompt(whole_conversation(turns[position], turns))

    def is_summary(position: int) -> bool:
        reading = reading_of(turns[position])
        if (
            reading is None
            or reading.tool_calls
            or not reading.text
            or not mentions_summary(prompt(position))
        ):
            return False
        request, earlier = prompt(position), [prompt(before) for before in range(position)[-_NEARBY_CALLS:]]
        later = map(prompt, range(position + 1, len(turns))[:_NEARBY_CALLS])
        heirs = [
            after
            for after in later
            if carries(after, reading.text) and added(request.conversation, after.conversation) is None
        ]
        return bool(heirs) and (summarises_dialogue(request, earlier) or any(map(_begins_work, heirs)))

    return {turns[position].index for position in range(len(turns) - 1) if is_summary(position)}


def has_new_summary(prompt: Prompt, before: Prompt) -> bool:
    """Return whether a request carries on from a summary that the stand-in has written since `before`."""
    opening = Words(_OPENING)
    return prompt.words.count(opening) > before.words.count(opening)


def summary_for(request: Prompt, earlier: Sequence[Prompt], calls: Sequence[Entry]) -> str:
    """Return a summary of the parts of earlier requests, and of the calls since, that the request shows."""
    values = [value for prompt in earlier for value in prompt.dialogue_values]
    values += [part for call in calls for part in (call.arguments, _outcome(call))]
    lines = [
        " ".join(texts_in(value))
        for value in values
        if Words(Words(value).items[:_MAX_COMPARED_WORDS]).share_in(request.words) >= _MIN_SHARE
    ]
    text = "\n".join([_OPENING, *dict.fromkeys(filter(None, lines))])
    wants_tags = any("<summary>" in part for part in texts_in(request.dialogue_values))
    return f"<summary>\n{text}\n</summary>" if wants_tags else text


def _outcome(call: Entry) -> Json:
    reply = call.received
    return reply.error.message if isinstance(reply, FunctionReply) and reply.error else result_of(reply)


def _instructions(prompt: Prompt) -> str:
    """Return the words of the last message, if the agent wrote that, and of the system prompt.

    The system prompt of a request with tools is the agent's usual one, and is left out.
    """
    last = [entry.content for entry in prompt.conversation.entries[-1:] if isinstance(entry, Said)]
    system = [] if prompt.conversation.tools else prompt.system.items
    return " ".join([*system, *Words(last).items])


def _begins_work(prompt: Prompt) -> bool:
    """Return whether a request offers tools and has no result yet, so that it acts on a summary."""
    conversation = prompt.conversation
    return bool(conversation.tools) and not any(isinstance(entry, Returned) for entry in conversation.entries)
