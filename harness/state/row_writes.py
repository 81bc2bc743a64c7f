"""Decides, column by column, whether the run's committed writes account for a change to a row."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from harness.core.exchange import Json
from harness.state.databases import DatabaseSource, decode_value
from harness.state.source import Evidence, Item, Items
from harness.taps.inside.write_hooks.rows import value_hash

_Hashes = Mapping[str, str] | None
"""The hash of each column of a row, or None if the row is absent."""


class RowWrites:
    """The rows that the run committed to one database between two scans."""

    def __init__(
        self, source: DatabaseSource, previous: Items, current: Items, entries: Iterable[Json]
    ) -> None:
        self._previous, self._current = previous, current
        self._entries: defaultdict[tuple[str | None, ...], list[Json]] = defaultdict(list)
        for entry in entries:
            row = entry.get("old") or entry.get("new")
            if row and entry["database"] == source.file:
                self._entries[self._key(entry["table"], row)].append(entry)

    def evidence(self, name: str, before: Item | None, after: Item | None) -> Evidence | None:
        """Return who changed a row, or None if the run committed no change to it."""
        item = after or before
        if not self._entries or item is None or item["kind"] != "row":
            return None
        expected, actual = _hashes(before), _hashes(after)
        entries = self._entries.get(self._key(item["table"], actual or expected or {}))
        if not entries:
            return None
        own: set[str] = set()
        theirs: set[str] = set()
        for entry in entries:
            theirs |= _differing(expected, entry["old"])
            own |= _differing(entry["old"], entry["new"])
            expected = entry["new"]
        theirs |= _differing(expected, actual)
        step, intent = entries[-1]["step"], entries[-1]["intent"]
        if not theirs:
            return Evidence("run", step, intent)
        own_part = None
        if before and after and before["row"].keys() == after["row"].keys():
            row = {
                **before["row"],
                **{column: after["row"][column] for column in (own - theirs) & after["row"].keys()},
            }
            own_part = {**before, "row": row}
        if own_part is not None and own_part == after:  # The other writer left its columns as they were.
            return Evidence("run", step, intent)
        return Evidence("unknown", step, intent, own_part=None if own_part == before else own_part)

    def _key(self, table: str, row: Mapping[str, str]) -> tuple[str | None, ...]:
        shape = self._current.get(f"table {table}") or self._previous.get(f"table {table}") or {"key": ()}
        return (table, *map(row.get, shape["key"]))


def _hashes(item: Item | None) -> _Hashes:
    return item and {column: value_hash(decode_value(value)) for column, value in item["row"].items()}


def _differing(first: _Hashes, second: _Hashes) -> set[str]:
    """Return the columns that both sides have, and that differ. If the row is absent on one, they all do."""
    if first is None or second is None:
        return set(first or second or ())
    return {column for column in first.keys() & second.keys() if first[column] != second[column]}
