"""Lets a request match although it names the machine, the user or a folder, and that is now another one.

A *fact* is one such value, such as the kernel's release. A cassette stores the facts that occur in it. If a
fact has another value today, the recorded value and today's count as equal, and nothing else does. Both
sides are read with the same rule, so a text that is the same in both still matches.
"""

import re
from collections.abc import Iterable, Iterator, Mapping

from harness.core.cassette import Cassette
from harness.core.exchange import FunctionRequest, HttpReply, Json
from harness.core.long_histories import NewItems
from harness.core.workspace import to_json

KIND = "machine"
"""The start of the kind of every slot that holds a fact."""
NAMES = ("user", "host")
"""The facts that may also be ordinary words."""

_NO_ARTICLE = "".join(
    rf"(?<!\b[{word[0]}{word[0].upper()}]{word[1:]} )"
    for word in ("a", "an", "the", "this", "that", "each", "every")
)
_START = r"(?:(?<![\w.])|(?<=\\[nrt]))"  # The second form follows an escape in JSON or in a repr.


class MachineChanges:
    """The facts that differ between some recordings and today. It is false if none does."""

    def __init__(self, recorded: Iterable[Mapping[str, str]], today: Mapping[str, str]) -> None:
        self.kinds: dict[str, str] = {}
        """The kind of slot for each value, recorded or today's. Values of one kind count as equal."""
        self.moved: dict[str, str] = {}
        """Today's path for each recorded folder that a reply must never send the agent back to."""
        self.renamed: set[tuple[str, str]] = set()
        """The recorded name and today's, of the user and of the host."""
        self._patterns: dict[str, str] = {}
        for facts in recorded:
            for name, new in today.items():
                if (old := facts.get(name)) and old != new:
                    self._add(name, old, new)

    def __bool__(self) -> bool:
        return bool(self.kinds)

    def pattern(self) -> re.Pattern[str]:
        """Return a regex that finds any of the values, and prefers the longest."""
        values = sorted(self._patterns, key=len, reverse=True)
        return re.compile("|".join(map(self._patterns.__getitem__, values)))

    def aligned(self, text: str, other: str) -> str:
        """Return a text with the facts of another text, if both name the same kinds of fact in one order."""
        pattern = self.pattern()
        ours, theirs = pattern.findall(text), pattern.findall(other)
        if list(map(self.kinds.get, ours)) != list(map(self.kinds.get, theirs)):
            return text
        values = iter(theirs)
        return pattern.sub(lambda _: next(values), text)

    def _add(self, name: str, old: str, new: str) -> None:
        if name in NAMES:
            self.renamed.add((old, new))
        merged = {self.kinds.get(old), self.kinds.get(new)}
        for value in (old, new, *(value for value, kind in self.kinds.items() if kind in merged)):
            self.kinds[value] = f"{KIND} {name}"
        for value in (old, new):
            self._patterns.setdefault(value, _pattern(name, value))
        # A short path such as /app may well be a constant, which a reply has to keep.
        is_specific = name.startswith("watch") or (name != "home" and old.count("/") > 1)
        if is_specific and is_path(old) and is_path(new) and "short" not in name:
            self.moved.setdefault(old, new)


def is_path(value: str) -> bool:
    """Return whether a fact is the absolute path of a folder. Only those are ever replaced in replies."""
    return value.startswith("/")


def facts_in(cassette: Cassette) -> dict[str, str]:
    """Return those of the header's facts that occur in the cassette, so that it stores no others."""
    text = "\0".join(_texts(cassette))
    return {
        name: value
        for name, value in cassette.header.machine.items()
        if value in text and re.search(_pattern(name, value), text)
    }


def _pattern(name: str, value: str) -> str:
    if name in NAMES:
        return rf"{_START}(?<![/-]){_NO_ARTICLE}{re.escape(value)}(?![\w/-]|\.\w)"
    if is_path(value):
        return rf"{_START}{re.escape(value)}(?![\w-]|\.\w)"
    return rf"{_START}{re.escape(value)}(?!\w|\.\d)"


def _texts(cassette: Cassette) -> Iterator[str]:
    pending: list[Json] = [cassette.outcome and cassette.outcome.output]
    new_items = NewItems()
    for exchange in cassette.trunk:
        request, reply = exchange.request, exchange.reply
        pending.append(to_json(tuple(folder.changes for folder in exchange.files)))
        if isinstance(request, FunctionRequest):
            pending.append(request.arguments)
        else:
            pending += [request.url, new_items.of(request.body)]
        pending.append(getattr(request, "params", None))
        if isinstance(reply, HttpReply):
            yield reply.body.decode(errors="replace")
        elif reply is not None:
            pending += [reply.value, reply.items, reply.error and reply.error.message]
    seen: dict[int, Json] = {}  # Requests share their histories. Keeping each object reserves its id.
    while pending:
        value = pending.pop()
        if isinstance(value, str):
            yield value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen[id(value)] = value
            pending += [*value, *value.values()] if isinstance(value, dict) else value
