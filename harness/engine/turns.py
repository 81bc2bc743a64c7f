"""Pairs the tool calls in a conversation with their results, and compares parts of conversations."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import Json

_MODEL_ROLES = ("assistant", "model")


class Step(NamedTuple):
    """A tool call in a conversation, with its result if it has one."""

    call: Called
    result: Returned | None

    def name_and_arguments(self) -> Json:
        """Return the call without its id."""
        return [self.call.name, self.call.arguments]

    def content(self) -> Json:
        """Return the call and its result without the id, for comparison with another step."""
        return [self.name_and_arguments(), self.result and [self.result.content, self.result.is_error]]


def steps(entries: Sequence[Entry]) -> list[Step]:
    """Return each tool call with its result.

    A result goes to the first unanswered call with its id, so that empty and repeated ids pair up too.
    """
    paired: list[Step] = []
    unanswered: dict[str, list[int]] = {}
    for entry in entries:
        if isinstance(entry, Called):
            unanswered.setdefault(entry.id, []).append(len(paired))
            paired.append(Step(entry, None))
        elif isinstance(entry, Returned) and unanswered.get(entry.id):
            position = unanswered[entry.id].pop(0)
            paired[position] = paired[position]._replace(result=entry)
    return paired


def messages(entries: Sequence[Entry], *, include_model: bool) -> list[Json]:
    """Return the role and the content of each message, leaving out tool calls and their results."""
    return [
        [entry.role, entry.content]
        for entry in entries
        if isinstance(entry, Said) and (include_model or entry.role not in _MODEL_ROLES)
    ]


def content(entries: Sequence[Entry]) -> Json:
    """Return the messages, tool calls and results without their ids, for comparison."""
    result_count = sum(isinstance(entry, Returned) for entry in entries)
    return [messages(entries, include_model=True), [step.content() for step in steps(entries)], result_count]


def added(before: Conversation, after: Conversation) -> tuple[Entry, ...] | None:
    """Return the entries that `after` adds to `before`, or None if it does not continue `before`."""
    size = len(before.entries)
    if size and after.entries[:size] == before.entries:
        return after.entries[size:]
    return None


def is_empty(content: Json) -> bool:
    """Return whether a tool result or an output is empty, either as a value or as text."""
    if isinstance(content, str):
        return content.strip() in ("", "null", "None", "[]", "{}", '""')
    return content in (None, [], {})
