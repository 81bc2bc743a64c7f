"""Finds the ranges in which two sequences differ, in close to linear time.

difflib takes quadratic time on a large file with many edits. This is a patience diff: it lines up the pieces
that occur once on each side, and then looks between those.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple


class Difference(NamedTuple):
    """A range of the old sequence, and the range of the new one that replaces it."""

    old: range
    new: range


def differences(old: Sequence[str], new: Sequence[str]) -> Iterator[Difference]:
    """Yield the differences in order."""
    return _between(old, new, range(len(old)), range(len(new)), depth=3)


def _between(
    old: Sequence[str], new: Sequence[str], left: range, right: range, depth: int
) -> Iterator[Difference]:
    while left and right and old[left[0]] == new[right[0]]:
        left, right = left[1:], right[1:]
    while left and right and old[left[-1]] == new[right[-1]]:
        left, right = left[:-1], right[:-1]
    if depth and left and right and (anchors := _anchors(old, new, left, right)):
        old_start, new_start = left.start, right.start
        for old_stop, new_stop in [*anchors, (left.stop, right.stop)]:
            if (old_start, new_start) != (old_stop, new_stop):
                yield from _between(
                    old, new, range(old_start, old_stop), range(new_start, new_stop), depth - 1
                )
            old_start, new_start = old_stop + 1, new_stop + 1
    elif len(left) == len(right):
        for is_same, run in groupby(range(len(left)), lambda at: old[left[at]] == new[right[at]]):
            if not is_same:
                offsets = list(run)
                yield Difference(left[offsets[0] : offsets[-1] + 1], right[offsets[0] : offsets[-1] + 1])
    else:
        yield Difference(left, right)


def _anchors(old: Sequence[str], new: Sequence[str], left: range, right: range) -> list[tuple[int, int]]:
    """Return the most pairs of positions, in order on both sides, of pieces that each side has once."""
    in_old, in_new = Counter(old[left.start : left.stop]), Counter(new[right.start : right.stop])
    position = {new[at]: at for at in right if in_new[new[at]] == 1 == in_old[new[at]]}
    pairs = [(at, position[old[at]]) for at in left if old[at] in position]
    tails: list[int] = []  # For each length, the pair that ends the best chain of that length.
    previous = []
    for number, (_, at) in enumerate(pairs):
        length = bisect_left(tails, at, key=lambda tail: pairs[tail][1])
        previous.append(tails[length - 1] if length else -1)
        tails[length : length + 1] = [number]
    chain, number = [], tails[-1] if tails else -1
    while number >= 0:
        chain.append(pairs[number])
        number = previous[number]
    return chain[::-1]
