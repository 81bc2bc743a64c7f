"""Reads a model request as a series of words, so that it can be compared however it is formatted.

One agent passes a tool's result as a native message, another as a Python repr in a user message, and a third
inside a summary. The words are the same in all three.
"""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

from harness.core.conversation import Called, Conversation, Entry, Said
from harness.core.exchange import FunctionReply, HttpReply, Json, Reply
from harness.core.lazy import lazy_regex
from harness.core.plain import plain
from harness.dialects.values import mapping, parse

# An escaped line break separates words, as a real one does.
_WORD = lazy_regex(r"\\+[nrt]|(\w+)")
_SYSTEM_ROLES = ("system", "developer")
_SYSTEM_SETTINGS = ("system", "instructions", "systemInstruction", "system_instruction")


class Words:
    """The words of some JSON value, in lower case and in order. Field names count as words."""

    def __init__(self, value: Json) -> None:
        self.items = [word for text in texts_in(value) for word in _WORD.findall(text.lower()) if word]

    @cached_property
    def counts(self) -> Counter[str]:
        """How often each word occurs."""
        return Counter(self.items)

    @cached_property
    def pairs(self) -> set[tuple[str, str]]:
        """The pairs of neighbouring words."""
        return set(pairwise(self.items))

    @cached_property
    def _joined(self) -> str:
        return f" {'  '.join(self.items)} "

    def count(self, phrase: "Words") -> int:
        """Return how often a phrase occurs."""
        return self._joined.count(phrase._joined) if phrase.items else 0

    def beyond(self, other: "Words") -> str:
        """Return the words that occur more often here than in `other`, as one text."""
        return " ".join(self.counts - other.counts)

    def similarity(self, other: "Words") -> float:
        """Return the share of all their words that the two have in common, from 0 to 1."""
        union = (self.counts | other.counts).total()
        return (self.counts & other.counts).total() / union if union else 1.0

    def share_in(self, other: "Words") -> float:
        """Return the share of these words that `other` also has, from 0 to 1."""
        return (self.counts & other.counts).total() / len(self.items) if self.items else 1.0


class Prompt:
    """Everything that a model reads in one request."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation

    @cached_property
    def dialogue_values(self) -> list[Json]:
        """The content of the messages, tool calls and results, without the system prompt."""
        return [_content(entry) for entry in self.conversation.entries if not _is_system(entry)]

    @cached_property
    def system_values(self) -> list[Json]:
        """The system prompt, whether the dialect sends it as a message or as a setting."""
        settings = mapping(self.conversation.settings)
        messages = [_content(entry) for entry in self.conversation.entries if _is_system(entry)]
        return [*(settings[name] for name in _SYSTEM_SETTINGS if settings.get(name)), *messages]

    @property
    def values(self) -> list[Json]:
        """The system prompt and the dialogue."""
        return [*self.system_values, *self.dialogue_values]

    @cached_property
    def dialogue(self) -> Words:
        """The words of `dialogue_values`."""
        return Words(self.dialogue_values)

    @cached_property
    def system(self) -> Words:
        """The words of `system_values`."""
        return Words(self.system_values)

    @cached_property
    def words(self) -> Words:
        """All the words. Some agents keep their notes on the work so far in the system prompt."""
        return Words([*self.system.items, *self.dialogue.items])

    def similarity(self, other: "Prompt") -> float:
        """Return how alike two requests are, from 0 to 1. A long system prompt does not outweigh the rest."""
        has_same_tools = self.conversation.tools.keys() == other.conversation.tools.keys()
        dialogue, system = self.dialogue.similarity(other.dialogue), self.system.similarity(other.system)
        return (2 * dialogue + system + has_same_tools) / 4


def texts_in(value: Json) -> Iterator[str]:
    """Yield the field names, strings, numbers and booleans of a JSON value as text, in order."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield str(name)
            yield from texts_in(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from texts_in(item)
    elif value is not None:
        yield str(value)


def result_of(reply: Reply | None) -> Json:
    """Return the data in a tool's reply."""
    if isinstance(reply, HttpReply):
        return parse(reply.body, otherwise=reply.body.decode(errors="replace"))
    if isinstance(reply, FunctionReply):
        return plain(reply.value if reply.items is None else list(reply.items))
    return None


def _is_system(entry: Entry) -> bool:
    return isinstance(entry, Said) and entry.role in _SYSTEM_ROLES


def _content(entry: Entry) -> Json:
    return [entry.name, entry.arguments] if isinstance(entry, Called) else entry.content
