"""A stretch of a conversation, as calls with their results and the words around them."""

from collections.abc import Sequence
from typing import NamedTuple

from harness.core.conversation import Called, Conversation, Entry, Returned, Said
from harness.core.exchange import Json


class Step(NamedTuple):
    call: Called
    result: Returned | None

    def asked(self) -> Json:
        return [self.call.name, self.call.arguments]

    def meaning(self) -> Json:
        """All but the id."""
        return [self.asked(), self.result and [self.result.content, self.result.is_error]]


def steps(entries: Sequence[Entry]) -> list[Step]:
    """Results pair up with calls one for one, so that empty and repeated ids do too."""
    found: list[Step] = []
    waiting: dict[str, list[int]] = {}
    for entry in entries:
        if isinstance(entry, Called):
            waiting.setdefault(entry.id, []).append(len(found))
            found.append(Step(entry, None))
        elif isinstance(entry, Returned) and waiting.get(entry.id):
            place = waiting[entry.id].pop(0)
            found[place] = found[place]._replace(result=entry)
    return found


def words(entries: Sequence[Entry], *, models_too: bool) -> list[Json]:
    said = (entry for entry in entries if isinstance(entry, Said))
    return [[one.role, one.content] for one in said if models_too or one.role not in ("assistant", "model")]


def meaning(entries: Sequence[Entry]) -> Json:
    results = sum(isinstance(entry, Returned) for entry in entries)
    return [words(entries, models_too=True), [step.meaning() for step in steps(entries)], results]


def added(before: Conversation, after: Conversation) -> tuple[Entry, ...] | None:
    """What `after` adds, or None if it does not go on from `before`."""
    size = len(before.entries)
    return after.entries[size:] if size and after.entries[:size] == before.entries else None


def is_empty(content: Json) -> bool:
    if isinstance(content, str):
        return content.strip() in ("", "null", "None", "[]", "{}", '""')
    return content in (None, [], {})
