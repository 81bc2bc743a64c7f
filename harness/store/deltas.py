"""Writes a request as what it adds to an earlier one, so that a resent history is stored once.

In the place of a value, and relative to the value at the same place in the earlier request:

    {"$same": true}          that value
    {"$text": [120, "..."]}  its first 120 characters, then this text
    {"$items": [0, 4]}       inside a list: its items 0 to 3
    {"$literal": {...}}      this object as it stands, though it looks like one of these
"""

import json
import re
from bisect import bisect_left
from collections.abc import Hashable
from operator import is_

from harness.core.exchange import Json
from harness.core.fast_json import dumps
from harness.store.chains import Chains, run_in

_MARKS = frozenset({"$same", "$text", "$items", "$literal"})
_SAME = {"$same": True}
_WORTH_A_MARK = 200
_WORTH_AN_ITEM = 40
_CONVERSATIONS = 32
_NEW_ITEMS = 16
_SPLIT_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")
_NOTHING = object()
_text_of = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


class Deltas:
    """Chooses the earlier request that each new one is written against."""

    def __init__(self, chains: Chains | None = None) -> None:
        self._chains = chains or Chains()
        self._recent: dict[Hashable, list[tuple[int, Json]]] = {}

    def shrink(self, group: Hashable, index: int, value: Json) -> tuple[int | None, Json]:
        recent = self._recent.setdefault(group, [])
        if recent and (grown := _shrink_grown(value, recent[-1][1])):
            earlier = recent[-1][0]
            if self._chains.grow(index, earlier, grown[1]) is None:
                recent[-1] = index, value
                return earlier, grown[0]
        base = recent[0] if recent else None
        if len(recent) > 1:
            base = max(reversed(recent), key=lambda known: _likeness(known[1], value))
        if base is not None and _is_continued(base[1], value):
            recent[:] = [known for known in recent if known is not base]
        recent.append((index, value))
        del recent[:-_CONVERSATIONS]
        if base is not None:
            stored = shrink(value, base[1])
            if self._chains.link(index, base[0], stored, base[1]) is None:
                return base[0], stored
        return None, shrink(value)


def shrink(value: Json, base: Json = _NOTHING) -> Json:
    if isinstance(value, str):
        return _shrink_text(value, base) if isinstance(base, str) and len(value) >= _WORTH_A_MARK else value
    if isinstance(value, dict):
        if not isinstance(base, dict) or (len(value) == 1 and not _MARKS.isdisjoint(value)):
            return _escaped(value)
        if len(value) > 2 and value is base:
            return _SAME
        return {name: shrink(field, base.get(name, _NOTHING)) for name, field in value.items()}
    if isinstance(value, list):
        return _shrink_list(value, base) if isinstance(base, list) else _escaped(value)
    return value


def _escaped(value: Json) -> Json:
    """A value that takes nothing from an earlier one."""
    if not _may_hold_marks(value):
        return value
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    if len(value) == 1 and not _MARKS.isdisjoint(value):
        return {"$literal": value}
    return {name: _escaped(field) for name, field in value.items()}


def _may_hold_marks(value: Json) -> bool:
    """Writing a value out is quicker than walking it."""
    return isinstance(value, (dict, list)) and dumps(value).find(b'{"$') >= 0


def expand(stored: Json, base: Json = _NOTHING) -> Json:
    """The value, sharing its unchanged parts with `base`. Raises ValueError for a mark that does not fit."""
    if base is _NOTHING and not _may_hold_marks(stored):
        return stored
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


def _shrink_grown(value: Json, base: Json) -> tuple[Json, int] | None:
    """The usual request, which only adds to the lists of the last, and how many items it takes over."""
    if type(value) is not dict or type(base) is not dict or len(value) < 2 or value.keys() != base.keys():
        return None
    stored, taken = {}, 0
    for name, field in value.items():
        old = base[name]
        if type(field) is list and type(old) is list and 0 < len(old) <= len(field):
            if field is not old and not all(map(is_, old, field)):
                return None
            stored[name] = [
                {"$items": [0, len(old)]},
                *(_escaped(field[len(old) :]) if field is not old else ()),
            ]
            taken += len(old)
        elif field is not old:
            return None
        else:
            stored[name] = _unchanged(field)
    return stored, taken


def _unchanged(value: Json) -> Json:
    if type(value) in (dict, list):
        return _SAME if len(dumps(value)) >= _WORTH_AN_ITEM else _escaped(value)
    return _SAME if type(value) is str and len(value) >= _WORTH_A_MARK else value


def expand_grown(stored: Json, base: Json) -> tuple[Json, int] | None:
    """What `_shrink_grown` writes, without a walk. None if it holds any other mark."""
    if type(stored) is not dict or type(base) is not dict:
        return None
    value, taken, marks = dict(stored), 0, 0
    for name, field in stored.items():
        old = base.get(name, _NOTHING)
        if type(field) is list and type(old) is list and field and field[0] == {"$items": [0, len(old)]}:
            value[name] = old + field[1:] if len(field) > 1 else old
            taken, marks = taken + len(old), marks + 1
        elif field == _SAME and old is not _NOTHING:
            value[name], marks = old, marks + 1
    return (value, taken) if dumps(stored).count(b'{"$') == marks else None


def _shrink_text(text: str, base: str) -> Json:
    if text == base:
        return _SAME
    kept = _shared_characters(base, text)
    # JSON reads the halves of a surrogate pair back as one character, which would shift the count.
    if kept < _WORTH_A_MARK or (not base.isascii() and _SPLIT_PAIR.search(base, 0, kept + 1)):
        return text
    return {"$text": [kept, text[kept:]]}


def _shrink_list(items: list[Json], base: list[Json]) -> list[Json]:
    shared = len(base) if len(base) <= len(items) and all(map(is_, base, items)) else 0
    if shared:
        return [{"$items": [0, shared]}, *_escaped(items[shared:])]
    runs: list[Json] = []
    by_id = {id(item): place for place, item in enumerate(base)}
    by_text: dict[str, int] | None = None
    for position, item in enumerate(items):
        place = None
        if _is_worth_finding(item):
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


def _is_worth_finding(item: Json) -> bool:
    return isinstance(item, dict | list) or (isinstance(item, str) and len(item) >= _WORTH_AN_ITEM)


def _expand_list(stored: list[Json], base: list[Json]) -> list[Json]:
    items: list[Json] = []
    for entry in stored:
        if type(entry) is dict and "$items" in entry and (run := run_in(entry, base)):
            items += base[run[0] : run[1]]
        else:
            items.append(expand(entry, base[len(items)] if len(items) < len(base) else _NOTHING))
    return items


def _likeness(old: Json, new: Json) -> float:
    """Roughly how many list items and long texts they share. It only chooses the base, so it may err."""
    if isinstance(old, dict) and isinstance(new, dict):
        return sum(_likeness(old[name], field) for name, field in new.items() if name in old)
    if isinstance(old, str) and isinstance(new, str) and len(new) >= _WORTH_A_MARK:
        return _shared_characters(old, new) / len(new)
    if not isinstance(old, list) or not isinstance(new, list):
        return 0
    shared = _shared_items(old, new)
    if shared == min(len(old), len(new)):
        return shared
    # An item that is partly shared counts for less than a whole one.
    partly = _likeness(old[shared], new[shared])
    return max(shared + partly / (partly + 1), _slid(old, new))


def _slid(old: list[Json], new: list[Json]) -> int:
    """How many items a sliding window has kept, going by where the old one's end now stands."""
    ends = range(len(new), max(1, len(new) - _NEW_ITEMS), -1)
    return next((min(end, len(old)) for end in ends if new[end - 2 : end] == old[-2:]), 0)


def _is_continued(old: Json, new: Json) -> bool:
    """Whether `new` holds all that is worth sharing in `old`, and so can take its place as a base."""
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
    if isinstance(old, str) and len(old) >= _WORTH_A_MARK:
        return isinstance(new, str) and new.startswith(old)
    return not isinstance(old, (dict, list))


def _has_grown(old: Json, new: Json) -> bool:
    return _likeness(old, new) > 0 and _is_continued(old, new)


def _shared_items(old: list[Json], new: list[Json]) -> int:
    """How many items two histories begin with in common, found without comparing them all."""
    if 0 < len(old) <= len(new) and old[-1] is new[len(old) - 1]:
        return len(old)
    return bisect_left(range(min(len(old), len(new))), True, key=lambda at: old[at] != new[at])


def _shared_characters(old: str, new: str) -> int:
    if new.startswith(old):
        return len(old)
    return bisect_left(range(len(old)), True, key=lambda at: not new.startswith(old[: at + 1]))
