"""Stores the texts and the message histories of a page, so that its size grows only with what is new.

There are three tables, whose rows refer to one another by number. `assets/data.js` reads them.

    texts      a string, or [an earlier text, how many of its characters to keep, what follows them]
    items      the messages in one item of a request's history, each as [role, text, name, id, is an error]
    histories  [an earlier history or null, parts]. A part is a new item, or a [start, stop] of that history.
"""

import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pydantic_core import to_json

from harness.core.exchange import HttpRequest, Json
from harness.core.journal import Entry
from harness.dialects import Dialect
from harness.engine.model_calls import dialect_of
from harness.report.steps import Message, to_message
from harness.store.deltas import shrink

Part = int | tuple[int, int]

_HISTORY_FIELDS = ("messages", "contents", "input")
_PLAIN_ROLES = ("system", "user", "assistant")
_MAX_THREADS = 32


def as_text(value: Json) -> str:
    """Return a recorded value as text, so that the browser cannot round large numbers in it."""
    if isinstance(value, str):
        return value
    try:
        return to_json(value, indent=2).decode()
    except ValueError:  # It has a lone surrogate, or is deeply nested.
        return json.dumps(value, indent=2, ensure_ascii=False)


class Tables:
    """The three tables. Equal rows get the same number, in every run of the page."""

    def __init__(self) -> None:
        self.texts: list[Json] = []
        self.items: list[tuple[tuple[Json, ...], ...]] = []
        self.histories: list[tuple[int | None, tuple[Part, ...]]] = []
        self.messages: list[list[Message]] = []
        """The messages of each item, as they were before they became text."""
        self._whole_texts: list[str] = []
        self._text_numbers: dict[str, int] = {}
        self._item_numbers: dict[Hashable, int] = {}
        self._history_numbers: dict[Hashable, int] = {}

    def text(self, value: Json, like: int | None = None) -> int:
        """Add a value as text. `like` is an earlier text, which it may continue."""
        text = value if type(value) is str else as_text(value)
        number = self._text_numbers.setdefault(text, len(self.texts))
        if number == len(self.texts):
            stored = text if like is None else shrink(text, self._whole_texts[like])
            self.texts.append(stored if isinstance(stored, str) else [like, *stored["$text"]])
            self._whole_texts.append(text)
        return number

    def item(self, messages: list[Message], like: int | None) -> int:
        """Add an item. `like` is the item whose place it takes."""
        like_text = self.items[like][0][1] if like is not None and self.items[like] else None
        row = tuple(
            (
                message["role"],
                self.text(message["content"], like_text),
                message.get("name"),
                message.get("id"),
                message.get("error"),
            )
            for message in messages
        )
        number = self._item_numbers.setdefault(row, len(self.items))
        if number == len(self.items):
            self.items.append(row)
            self.messages.append(messages)
        return number

    def history(self, base: int | None, parts: tuple[Part, ...]) -> int:
        """Add a history."""
        number = self._history_numbers.setdefault((base, parts), len(self.histories))
        if number == len(self.histories):
            self.histories.append((base, parts))
        return number


class Sent(NamedTuple):
    """What one step sent."""

    body: Json
    """The arguments, or for a model call the request without its messages."""
    history: int | None = None
    items: Sequence[int] = ()
    """Every item of the history. It is valid only until the next step is read."""


@dataclass
class _Thread:
    """The latest request of one conversation. Several may go on side by side in a run."""

    sent: Sequence[Json] = ()
    items: list[int] = field(default_factory=list)
    history: int | None = None


class RequestReader:
    """Reads the requests of one run in order, and parses only what each adds to an earlier one."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._threads: list[_Thread] = []
        self._parsed: dict[int, int] = {}
        """The number of each item that has been parsed, by its `id`."""
        self._alive: list[object] = []
        """Those items, so that no `id` is reused."""
        self._settings: tuple[Json, Json] = None, None
        """The latest body without its history, and the settings that it was parsed to."""

    def read(self, entry: Entry) -> Sent:
        """Add a step's messages to the tables."""
        request, body = entry.request, entry.arguments
        if entry.kind != "model" or not isinstance(request, HttpRequest):
            return Sent(body)
        dialect, name = dialect_of(entry.kind, request), _history_field(body)
        if name is not None:
            sent, rest = body[name], {**body, name: []}
            if rest != self._settings[0]:
                settings = dialect.conversation(replace(request, body=rest)).settings if dialect else rest
                self._settings = rest, settings
            settings = self._settings[1]
        elif dialect and (conversation := dialect.conversation(request)).entries:
            sent, settings = conversation.entries, conversation.settings
        else:
            return Sent(body)

        thread, shared = self._thread_for(sent)
        old = thread.items[shared:]
        new: list[Json] = list(map(self._parsed.get, map(id, sent[shared:])))
        for position in _positions_of_none(new):
            item = sent[shared + position]
            messages = [to_message(item)] if name is None else _messages_in(item, name, dialect, request)
            like = old[position] if position < len(old) else None
            new[position] = self._parsed[id(item)] = self._tables.item(messages, like)
            self._alive.append(item)
        thread.history = self._tables.history(thread.history, _parts(shared, old, new))
        thread.sent, thread.items[shared:] = sent, new
        return Sent(settings, thread.history, thread.items)

    def _thread_for(self, sent: Sequence[object]) -> tuple[_Thread, int]:
        """Return the thread that a request is to be stored against, and how many items they begin with."""
        best, most = _Thread(), -1
        for thread in reversed(self._threads):
            shared = _shared_length(thread.sent, sent)
            if shared > most:
                best, most = thread, shared
            if shared >= max(1, len(thread.sent) - 1) and shared >= len(sent) // 2:
                return thread, shared  # It goes on from there. Its last item may have lost a cache marker.
        # The earlier request may still be continued by a later one, so this one starts a thread of its own.
        self._threads.append(replace(best, items=best.items.copy()))
        del self._threads[:-_MAX_THREADS]
        return self._threads[-1], max(most, 0)


def _history_field(body: Json) -> str | None:
    for name in _HISTORY_FIELDS if isinstance(body, dict) else ():
        if isinstance(items := body.get(name), list) and items and isinstance(items[0], dict):
            return name
    return None


def _messages_in(item: Json, name: str, dialect: Dialect | None, request: HttpRequest) -> list[Message]:
    """Parse one item of a history. What the dialect cannot read is shown as it was sent."""
    is_plain = type(item) is dict and len(item) == 2 and item.get("role") in _PLAIN_ROLES
    if is_plain and type(item.get("content")) is str:
        return [item]  # Every dialect would read it as that.
    if dialect is not None:
        alone = HttpRequest(request.method, request.url, request.headers, request.form, {name: [item]})
        if turns := dialect.conversation(alone).entries:
            return [*map(to_message, turns)]
    return [{"role": "item", "content": item}]


def _positions_of_none(values: list[int | None]) -> list[int]:
    positions = [-1]
    for _ in range(values.count(None)):
        positions.append(values.index(None, positions[-1] + 1))
    return positions[1:]


def _shared_length(old: Sequence[object], new: Sequence[object]) -> int:
    """Return the length of the common prefix. Comparing slices is fast, since equal items are one object."""
    if not (old and new and old[0] == new[0]):
        return 0
    low, high = 1, min(len(old), len(new))
    if (old if len(old) == high else old[:high]) == new[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if old[low:middle] == new[low:middle]:
            low = middle
        else:
            high = middle
    return low


def _parts(shared: int, old: list[int], new: list[int]) -> tuple[Part, ...]:
    """Describe a history that begins like an earlier one, and then has `new` where that had `old`."""
    parts: list[Part] = [(0, shared)] if shared else []
    used = position = 0
    while position < len(new) and used < len(old):
        try:
            start = old.index(new[position], used)
        except ValueError:
            parts.append(new[position])
            position += 1
            continue
        length = _shared_length(old[start:], new[position:])
        used, position = start + length, position + length
        if parts and isinstance(last := parts[-1], tuple) and last[1] == shared + start:
            parts[-1] = last[0], shared + used
        else:
            parts.append((shared + start, shared + used))
    return (*parts, *new[position:])
