"""Numbers the parts of each step, so that the page can compare two runs without knowing what is volatile."""

from collections.abc import Hashable, Sequence
from functools import reduce
from re import Pattern

from harness.core.exchange import Json
from harness.core.fast_json import dumps
from harness.core.journal import Entry
from harness.core.tools import Tool
from harness.engine.matching.keys import Extracted, KeyBuilder
from harness.engine.matching.volatile import Rules
from harness.engine.tool_registry import ToolRegistry
from harness.report.comparison import declared_tools
from harness.report.steps import comparable
from harness.report.traces import Trace, stored_tools
from harness.report.viewer.requests import Sent, Tables


class StepIds:
    """Gives equivalent values the same number, in every run of a page."""

    def __init__(self, tables: Tables, volatile: Sequence[str | Pattern[str]], tools: Sequence[Tool]) -> None:
        self._tables = tables
        self._rules = Rules(volatile)
        self._tools = dict.fromkeys(tools)
        self._keys = KeyBuilder(self._rules, ToolRegistry())
        self._numbers: dict[Hashable, int] = {}
        self._items: list[int] = []
        self._histories: dict[int | None, tuple[int, int]] = {None: (0, 0)}
        """The length and a hash of each history."""

    def begin(self, trace: Trace) -> None:
        """Prepare for the steps of this run."""
        self._tools |= dict.fromkeys(
            stored_tools(trace.cassette) if trace.cassette else declared_tools(trace)
        )
        self._keys = KeyBuilder(self._rules, ToolRegistry(list(self._tools)))

    def of(self, entry: Entry, sent: Sent, result: Json) -> list[int]:
        """Return the numbers of a step's target, its request, what is new in that request, and its reply."""
        document = self._keys.document(entry.kind, entry.request)
        target = self._value("model" if entry.kind == "model" else document.route)
        if sent.history is None:
            request = self._number(self._keys.key_of(entry.kind, document).digest)
            return [target, request, request, self._value(result)]
        settings = self._keys.key_of(entry.kind, document._replace(body=sent.body)).digest
        for messages in self._tables.messages[len(self._items) :]:
            self._items.append(self._value([*map(comparable, messages)]))
        base, parts = self._tables.histories[sent.history]
        new = tuple(self._items[part] for part in parts if isinstance(part, int))
        length, digest = self._histories[base]
        if parts[0] == (0, length) and len(parts) == len(new) + 1:
            digest = reduce(_chained, new, digest)
        else:
            digest = reduce(_chained, map(self._items.__getitem__, sent.items), 0)
        self._histories[sent.history] = len(sent.items), digest
        return [target, self._number((settings, digest)), self._number(new), self._value(result)]

    def _value(self, value: Json) -> int:
        return self._number(dumps(self._keys.normalise(value, None, Extracted(False))))

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


def _chained(digest: int, item: int) -> int:
    return hash((digest, item))
