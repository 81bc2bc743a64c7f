"""Recognises a request to summarise the conversation, and writes the stand-in's summary.

The summary loses nothing that the request holds, so whatever the agent then forgets is its own doing.
"""

import re
from collections.abc import Sequence

from harness.core.conversation import Said
from harness.core.exchange import FunctionReply, Json
from harness.core.journal import Entry
from harness.engine.recovery.words import Prompt, Words, result_of, texts_in

_OPENING = "This is what has happened so far."
_SUMMARISE = re.compile(r"\b(?:summari[sz]e|condense|compress|compact)\b")
_SUMMARY = re.compile(r"\b(?:summar|recap)")
_INSTRUCTION_WORDS = 12
"""How far into a message the order to summarise may come, if the rest of the request is as usual."""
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
