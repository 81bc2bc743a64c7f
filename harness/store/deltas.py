"""Stores a request as its difference from an earlier one, so that a resent history is stored only once.

The earlier request is called the base. In a delta, these markers can replace a value. Each refers to the
value at the same position in the base:

    {"$same": true}          that value
    {"$text": [120, "..."]}  its first 120 characters, then this text
    {"$items": [0, 4]}       inside a list: its items 0 to 3
    {"$literal": {...}}      exactly this object, although it looks like a marker

`shrink` makes a delta and `expand` reverses it. `Deltas` chooses the base for each request, and
`DeltaBudget` keeps a small file from expanding to more than fits in memory.
"""

from bisect import bisect_left
from collections.abc import Hashable
from operator import is_

from harness.core import limits
from harness.core.exchange import Json
from harness.core.fast_json import dumps
from harness.core.lazy import lazy_regex

_MARKERS = frozenset({"$same", "$text", "$items", "$literal"})
_SAME = {"$same": True}
_MIN_SHARED_TEXT = 200  # A shorter text is written out instead of being replaced by a marker.
_MIN_SHARED_ITEM = 40  # The same, for a list item or an unchanged container.
_MIN_SHARED_PHRASE = 16  # The same, for an unchanged text of several words.
_MAX_BASES = 32  # How many concurrent conversations are tracked in each group.
_MAX_NEW_ITEMS = 16  # How far from the end of a history to search for the end of the previous one.
_LIST_SLOT_BYTES = 8  # The memory that one item takes in a list.
_VALUE_OVERHEAD_BYTES = 16  # What a repeated value is charged on top of its text.
_SURROGATE_PAIR = lazy_regex("[\ud800-\udbff][\udc00-\udfff]")
_NO_BASE = object()


class DeltaBudget:
    """Keeps the deltas of one file within their limits.

    The writer and the reader both use this class, so they cannot disagree. It looks only at the markers, so
    a request can be refused before it is expanded.
    """

    def __init__(self) -> None:
        self.is_exhausted = False
        """Whether a request has been refused because of the limit on the whole file."""
        self._expanded = 0
        self._chains: dict[int, tuple[int, int]] = {}
        """For each request, the length of its chain of bases and the bytes repeated along that chain."""

    def charge(self, index: int, base_index: int, stored: Json, base: Json) -> str | None:
        """Count a delta against the limits. Return None if it fits, or else the reason why it does not."""
        _, repeated_before = self._chains.get(base_index, (0, 0))
        cost = _ExpansionCost(limits.REPEATS - repeated_before)
        cost.add(stored, base)
        if cost.repeated > cost.max_repeated:
            return f"it repeats parts of earlier requests by more than {limits.in_mib(limits.REPEATS)}"
        return self._add(index, base_index, cost.copied, cost.repeated)

    def charge_appended(self, index: int, base_index: int, items: int) -> str | None:
        """Do the same as `charge` for a delta that only reuses this many list items, each once."""
        return self._add(index, base_index, _LIST_SLOT_BYTES * items, 0)

    def _add(self, index: int, base_index: int, copied: int, repeated: int) -> str | None:
        length, repeated_before = self._chains.get(base_index, (0, 0))
        if length >= limits.CHAIN:
            return f"its chain of earlier requests is longer than {limits.CHAIN:,}"
        expanded = self._expanded + copied + repeated
        if expanded > limits.EXPANDED:
            self.is_exhausted = True
            return f"the requests up to here expand to more than {limits.in_mib(limits.EXPANDED)}"
        self._expanded = expanded
        self._chains[index] = (length + 1, repeated_before + repeated)
        return None


class _ExpansionCost:
    """Adds up the bytes that expanding a delta would copy from its base, and those it would use twice."""

    def __init__(self, max_repeated: int) -> None:
        self.max_repeated = max_repeated
        self.copied = self.repeated = 0

    def add(self, stored: Json, base: Json) -> bool:
        """Add the cost of `stored`, and return whether it uses anything from `base`."""
        if isinstance(stored, list):
            return isinstance(base, list) and self._add_list(stored, base)
        if not isinstance(stored, dict):
            return False
        if len(stored) == 1:
            match stored:
                case {"$same": True}:
                    return True
                case {"$text": [int(kept), _]}:
                    if isinstance(base, str):
                        self.copied += min(max(kept, 0), len(base))
                    return True
        uses_base = False
        if isinstance(base, dict):
            for name, field in stored.items():
                if type(field) in (dict, list) and name in base:
                    uses_base |= self.add(field, base[name])
        return uses_base

    def _add_list(self, stored: list[Json], base: list[Json]) -> bool:
        used_ranges, position = [], 0
        for entry in stored:
            if type(entry) is dict and "$items" in entry and (item_range := _item_range(entry, base)):
                used_ranges.append(item_range)
                length = item_range[1] - item_range[0]
                self.copied += _LIST_SLOT_BYTES * length
                position += length
            else:
                if position < len(base) and self.add(entry, base[position]):
                    used_ranges.append((position, position + 1))
                position += 1
        if len(used_ranges) < 2:
            return bool(used_ranges)
        reached = 0
        for start, stop in sorted(used_ranges):
            if start < reached and self.repeated <= self.max_repeated:
                self._add_repeated(base[start : min(stop, reached)])
            reached = max(reached, stop)
        return True

    def _add_repeated(self, values: list[Json]) -> None:
        while values and self.repeated <= self.max_repeated:
            value = values.pop()
            self.repeated += _VALUE_OVERHEAD_BYTES
            if isinstance(value, str):
                self.repeated += len(value)
            elif isinstance(value, dict):
                values += [*value, *value.values()]
            elif isinstance(value, list | tuple):
                values += value


class Deltas:
    """Chooses a base for each new request, and makes the delta."""

    def __init__(self, budget: DeltaBudget | None = None) -> None:
        self._budget = budget or DeltaBudget()
        self._recent: dict[Hashable, list[tuple[int, Json]]] = {}
        """For each group, the index and the value of each request that may serve as a base."""

    def shrink(self, group: Hashable, index: int, value: Json) -> tuple[int | None, Json]:
        """Return the index of the base chosen from `group`, or None if there is none, and the delta."""
        recent = self._recent.setdefault(group, [])
        if recent and (appended := _shrink_appended(value, recent[-1][1])):
            stored, reused_items = appended
            base_index = recent[-1][0]
            if self._budget.charge_appended(index, base_index, reused_items) is None:
                recent[-1] = index, value
                return base_index, stored
        base = recent[0] if recent else None
        if len(recent) > 1:
            base = max(reversed(recent), key=lambda candidate: _similarity(candidate[1], value))
        if base is not None and _is_continued(base[1], value):
            recent[:] = [candidate for candidate in recent if candidate is not base]
        recent.append((index, value))
        del recent[:-_MAX_BASES]
        if base is not None:
            base_index, base_value = base
            stored = shrink(value, base_value)
            if self._budget.charge(index, base_index, stored, base_value) is None:
                return base_index, stored
        return None, shrink(value)


def shrink(value: Json, base: Json = _NO_BASE) -> Json:
    """Return `value` as a delta from `base`. With no base, only escape what looks like a marker."""
    if isinstance(value, str):
        if isinstance(base, str) and len(value) >= _MIN_SHARED_TEXT:
            return _shrink_text(value, base)
        return _SAME if value == base and _gets_marker(value) else value
    if isinstance(value, dict):
        if not isinstance(base, dict) or (len(value) == 1 and not _MARKERS.isdisjoint(value)):
            return _escape(value)
        if len(value) > 2 and value is base:
            return _SAME
        return {name: shrink(field, base.get(name, _NO_BASE)) for name, field in value.items()}
    if isinstance(value, list):
        return _shrink_list(value, base) if isinstance(base, list) else _escape(value)
    return value


def _escape(value: Json) -> Json:
    """Return a value with each object that looks like a marker wrapped in $literal."""
    if not _may_contain_markers(value):
        return value
    if isinstance(value, list):
        return [_escape(item) for item in value]
    if len(value) == 1 and not _MARKERS.isdisjoint(value):
        return {"$literal": value}
    return {name: _escape(field) for name, field in value.items()}


def _may_contain_markers(value: Json) -> bool:
    """Search the serialised value for markers, which is faster than walking it."""
    return isinstance(value, (dict, list)) and dumps(value).find(b'{"$') >= 0


def expand(stored: Json, base: Json = _NO_BASE) -> Json:
    """Return the value that a delta stands for. It shares its unchanged parts with `base`.

    Raise ValueError if a marker refers to something that `base` does not have.
    """
    if base is _NO_BASE and not _may_contain_markers(stored):
        return stored
    if isinstance(stored, list):
        return _expand_list(stored, base if isinstance(base, list) else [])
    if not isinstance(stored, dict):
        return stored
    if len(stored) != 1 or _MARKERS.isdisjoint(stored):
        earlier = base if isinstance(base, dict) else {}
        return {name: expand(field, earlier.get(name, _NO_BASE)) for name, field in stored.items()}
    match stored:
        case {"$literal": value}:
            return value
        case {"$same": True} if base is not _NO_BASE:
            return base
        case {"$text": [int(kept), str(added)]} if isinstance(base, str) and 0 <= kept <= len(base):
            return base[:kept] + added
    raise ValueError(f"{next(iter(stored))} refers to something that the earlier request does not have")


def _shrink_appended(value: Json, base: Json) -> tuple[Json, int] | None:
    """Handle the usual request, which only appends to the lists of the previous one.

    Return the delta and the number of items that it reuses, or None if anything else has changed.
    """
    if type(value) is not dict or type(base) is not dict or len(value) < 2 or value.keys() != base.keys():
        return None
    stored: dict[str, Json] = {}
    reused = 0
    for name, field in value.items():
        old = base[name]
        if type(field) is list and type(old) is list and 0 < len(old) <= len(field):
            if field is not old and not all(map(is_, old, field)):
                return None
            stored[name] = [{"$items": [0, len(old)]}]
            if field is not old:
                stored[name] += _escape(field[len(old) :])
            reused += len(old)
        elif field is not old:
            return None
        else:
            stored[name] = _shrink_unchanged(field)
    return stored, reused


def _shrink_unchanged(value: Json) -> Json:
    if type(value) in (dict, list):
        return _SAME if len(dumps(value)) >= _MIN_SHARED_ITEM else _escape(value)
    return _SAME if type(value) is str and _gets_marker(value) else value


def _gets_marker(text: str) -> bool:
    """Return whether an unchanged text gets a marker. A short prompt does, so an edit changes one line."""
    return len(text) >= _MIN_SHARED_TEXT or (len(text) >= _MIN_SHARED_PHRASE and " " in text)


def expand_appended(stored: Json, base: Json) -> tuple[Json, int] | None:
    """Expand a delta that only appends to its base's lists, without walking it.

    Return the value and the number of items that it reuses, or None if the delta has any other marker.
    """
    if type(stored) is not dict or type(base) is not dict:
        return None
    value, reused, markers = dict(stored), 0, 0
    for name, field in stored.items():
        old = base.get(name, _NO_BASE)
        if type(field) is list and type(old) is list and field and field[0] == {"$items": [0, len(old)]}:
            value[name] = old + field[1:] if len(field) > 1 else old
            reused += len(old)
            markers += 1
        elif field == _SAME and old is not _NO_BASE:
            value[name] = old
            markers += 1
    return (value, reused) if dumps(stored).count(b'{"$') == markers else None


def _shrink_text(text: str, base: str) -> Json:
    if text == base:
        return _SAME
    kept = _shared_characters(base, text)
    # JSON reads the halves of a surrogate pair back as one character, which would shift the count.
    if kept < _MIN_SHARED_TEXT or (not base.isascii() and _SURROGATE_PAIR.search(base, 0, kept + 1)):
        return text
    return {"$text": [kept, text[kept:]]}


def _shrink_list(items: list[Json], base: list[Json]) -> list[Json]:
    shared = len(base) if len(base) <= len(items) and all(map(is_, base, items)) else 0
    if shared:
        return [{"$items": [0, shared]}, *_escape(items[shared:])]
    entries: list[Json] = []
    by_id = {id(item): index for index, item in enumerate(base)}
    by_text: dict[bytes, int] | None = None
    for position, item in enumerate(items):
        found_at = None
        if _is_worth_sharing(item):
            found_at = by_id.get(id(item))
            if found_at is None:
                # Compare the JSON text, because == treats 1, 1.0 and true as equal.
                by_text = by_text or {dumps(old): index for index, old in enumerate(base)}
                found_at = by_text.get(dumps(item))
        if found_at is None:
            entries.append(shrink(item, base[position] if position < len(base) else _NO_BASE))
        elif entries and isinstance(entries[-1], range) and entries[-1].stop == found_at:
            entries[-1] = range(entries[-1].start, found_at + 1)
        else:
            entries.append(range(found_at, found_at + 1))
    return [{"$items": [entry.start, entry.stop]} if isinstance(entry, range) else entry for entry in entries]


def _is_worth_sharing(item: Json) -> bool:
    return isinstance(item, dict | list) or (isinstance(item, str) and len(item) >= _MIN_SHARED_ITEM)


def _expand_list(stored: list[Json], base: list[Json]) -> list[Json]:
    items: list[Json] = []
    for entry in stored:
        if type(entry) is dict and "$items" in entry and (item_range := _item_range(entry, base)):
            items += base[item_range[0] : item_range[1]]
        else:
            items.append(expand(entry, base[len(items)] if len(items) < len(base) else _NO_BASE))
    return items


def _item_range(marker: dict[str, Json], base: list[Json]) -> tuple[int, int] | None:
    """Return the start and stop of an $items marker, or None if it is malformed or does not fit `base`."""
    bounds = marker["$items"]
    if len(marker) != 1 or type(bounds) is not list or len(bounds) != 2:
        return None
    start, stop = bounds
    if type(start) is type(stop) is int and 0 <= start <= stop <= len(base):
        return start, stop
    return None


def _similarity(old: Json, new: Json) -> float:
    """Estimate how many list items and long texts two values share. A bad estimate only wastes space."""
    if isinstance(old, dict) and isinstance(new, dict):
        total = 0.0
        for name, field in new.items():
            if name in old and (type(field) is not str or len(field) >= _MIN_SHARED_TEXT):
                total += _similarity(old[name], field)
        return total
    if isinstance(old, str) and isinstance(new, str) and len(new) >= _MIN_SHARED_TEXT:
        return _shared_characters(old, new) / len(new)
    if not isinstance(old, list) or not isinstance(new, list):
        return 0
    shared = _shared_items(old, new)
    if shared == min(len(old), len(new)):
        return shared
    # An item that is partly shared counts for less than a whole one.
    partial = _similarity(old[shared], new[shared])
    return max(shared + partial / (partial + 1), _window_overlap(old, new))


def _window_overlap(old: list[Json], new: list[Json]) -> int:
    """Return how many items a sliding window has kept, by finding the end of `old` in `new`."""
    ends = range(len(new), max(1, len(new) - _MAX_NEW_ITEMS), -1)
    return next((min(end, len(old)) for end in ends if new[end - 2 : end] == old[-2:]), 0)


def _is_continued(old: Json, new: Json) -> bool:
    """Return whether `new` has everything worth sharing in `old`, and so can replace it as a base."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name, field in old.items():
            if field is not new.get(name) and not _is_continued(field, new.get(name)):
                return False
        return True
    if isinstance(old, list) and isinstance(new, list):
        shared = _shared_items(old, new)
        return shared == len(old) or (
            shared == len(old) - 1 < len(new) and _has_grown(old[shared], new[shared])
        )
    if isinstance(old, str) and len(old) >= _MIN_SHARED_TEXT:
        return isinstance(new, str) and new.startswith(old)
    return not isinstance(old, (dict, list))


def _has_grown(old: Json, new: Json) -> bool:
    return _similarity(old, new) > 0 and _is_continued(old, new)


def _shared_items(old: list[Json], new: list[Json]) -> int:
    """Return the length of two histories' common prefix, found by bisection to avoid comparing every item."""
    if 0 < len(old) <= len(new) and old[-1] is new[len(old) - 1]:
        return len(old)
    return bisect_left(range(min(len(old), len(new))), True, key=lambda index: old[index] != new[index])


def _shared_characters(old: str, new: str) -> int:
    if new.startswith(old):
        return len(old)
    return bisect_left(range(len(old)), True, key=lambda index: not new.startswith(old[: index + 1]))
