"""Writes a request as what it adds to an earlier one, so that a resent history is stored once.

In the place of a value, and relative to the value at the same place in the earlier request:

    {"$same": true}          that value
    {"$text": [120, "..."]}  its first 120 characters, then this text
    {"$items": [0, 4]}       inside a list: its items 0 to 3
    {"$literal": {...}}      this object as it stands, though it looks like one of these
"""

import json
from collections.abc import Hashable
from operator import is_
from os.path import commonprefix

from harness.core.exchange import Json

_MARKS = frozenset({"$same", "$text", "$items", "$literal"})
_SAME = {"$same": True}
_WORTH_A_MARK = 200
_CONVERSATIONS = 32
_NOTHING = object()
_text_of = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Deltas:
    """Chooses the earlier request that each new one is written against."""

    def __init__(self) -> None:
        self._recent: dict[Hashable, list[tuple[int, Json]]] = {}

    def shrink(self, group: Hashable, index: int, value: Json) -> tuple[int | None, Json]:
        recent = self._recent.setdefault(group, [])
        base = max(reversed(recent), key=lambda known: _likeness(known[1], value), default=None)
        if base is not None and _is_continued(base[1], value):
            recent[:] = [known for known in recent if known is not base]
        recent.append((index, value))
        del recent[:-_CONVERSATIONS]
        return (None, shrink(value)) if base is None else (base[0], shrink(value, base[1]))


def shrink(value: Json, base: Json = _NOTHING) -> Json:
    if isinstance(value, str):
        return _shrink_text(value, base) if isinstance(base, str) and len(value) >= _WORTH_A_MARK else value
    if isinstance(value, dict):
        if len(value) == 1 and not _MARKS.isdisjoint(value):
            return {"$literal": value}
        earlier = base if isinstance(base, dict) else {}
        if len(value) > 2 and value is base:
            return _SAME
        return {name: shrink(field, earlier.get(name, _NOTHING)) for name, field in value.items()}
    if isinstance(value, list):
        return _shrink_list(value, base) if isinstance(base, list) else [shrink(item) for item in value]
    return value


def expand(stored: Json, base: Json = _NOTHING) -> Json:
    """The value, sharing its unchanged parts with `base`. Raises ValueError for a mark that does not fit."""
    if isinstance(stored, list):
        return _expand_list(stored, base if isinstance(base, list) else [])
    if not isinstance(stored, dict):
        return stored
    if len(stored) != 1 or _MARKS.isdisjoint(stored):
        earlier = base if isinstance(base, dict) else {}
        return {name: expand(field, earlier.get(name, _NOTHING)) for name, field in stored.items()}
    match stored:
        case {"$literal": value}:
            return value
        case {"$same": True} if base is not _NOTHING:
            return base
        case {"$text": [int(kept), str(added)]} if isinstance(base, str) and 0 <= kept <= len(base):
            return base[:kept] + added
    raise ValueError(f"{next(iter(stored))} refers to something that the earlier request does not hold")


def _shrink_text(text: str, base: str) -> Json:
    if text == base:
        return _SAME
    kept = len(base) if text.startswith(base) else len(commonprefix([text, base]))
    return {"$text": [kept, text[kept:]]} if kept >= _WORTH_A_MARK else text


def _shrink_list(items: list[Json], base: list[Json]) -> list[Json]:
    shared = len(base) if len(base) <= len(items) and all(map(is_, base, items)) else 0
    runs: list[Json] = [range(shared)] if shared else []
    by_id = {id(item): place for place, item in enumerate(base)} if not shared else {}
    by_text: dict[str, int] | None = None
    for position in range(shared, len(items)):
        item, place = items[position], None
        if not shared and isinstance(item, dict):
            place = by_id.get(id(item))
            if place is None:
                # By text, since == takes 1, 1.0 and true for one value.
                by_text = by_text or {_text_of(old): at for at, old in enumerate(base)}
                place = by_text.get(_text_of(item))
        if place is None:
            runs.append(shrink(item, base[position] if position < len(base) else _NOTHING))
        elif runs and isinstance(runs[-1], range) and runs[-1].stop == place:
            runs[-1] = range(runs[-1].start, place + 1)
        else:
            runs.append(range(place, place + 1))
    return [{"$items": [run.start, run.stop]} if isinstance(run, range) else run for run in runs]


def _expand_list(stored: list[Json], base: list[Json]) -> list[Json]:
    items: list[Json] = []
    for entry in stored:
        match entry:
            case {"$items": [int(start), int(stop)]} if len(entry) == 1 and 0 <= start <= stop <= len(base):
                items += base[start:stop]
            case _:
                items.append(expand(entry, base[len(items)] if len(items) < len(base) else _NOTHING))
    return items


def _histories(earlier: Json, value: Json) -> list[tuple[list[Json], list[Json]]]:
    old, new = earlier.get("body"), value.get("body")
    if not isinstance(old, dict) or not isinstance(new, dict):
        return []
    return [
        (old[name], new[name])
        for name in new
        if isinstance(old.get(name), list) and isinstance(new[name], list)
    ]


def _likeness(earlier: Json, value: Json) -> int:
    """How many items the two histories begin with in common, found without comparing them all."""
    common = 0
    for old, new in _histories(earlier, value):
        low, high = 0, min(len(old), len(new))
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if old[middle - 1] == new[middle - 1] else (low, middle - 1)
        common += low
    return common


def _is_continued(earlier: Json, value: Json) -> bool:
    return _likeness(earlier, value) == sum(len(old) for old, _ in _histories(earlier, value))
