"""Pairs the steps of two runs, so that one more step in either is one change."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from harness.report.steps import Step

Pair = tuple[Step | None, Step | None]

# What is left over by one is paired by the next.
_LIKENESSES: tuple[Callable[[Step], Hashable], ...] = (
    lambda step: (step.target, step.news, step.reply),
    lambda step: (step.target, step.news),
    lambda step: step.target,
)


def aligned(a: Sequence[Step], b: Sequence[Step]) -> list[Pair]:
    """In order. A step that only moved is paired too, at its place in `a`."""
    pairs = list(_paired(a, b, 0))
    alone: dict[Hashable, list[Step]] = defaultdict(list)
    for old, new in pairs:
        if old is None and new:
            alone[new.request, new.reply].append(new)
    moved: set[int] = set()
    for place, (old, new) in enumerate(pairs):
        if old and new is None and (twins := alone[old.request, old.reply]):
            moved.add(id(twins[0]))
            pairs[place] = old, twins.pop(0)
    return [(old, new) for old, new in pairs if old or id(new) not in moved]


def out_of_order(pairs: Sequence[Pair]) -> Iterator[tuple[Step, Step]]:
    """The pairs that `b` has before an earlier one. Calls that overlapped in either run have no order."""
    earlier: list[tuple[Step, Step]] = []
    for old, new in pairs:
        if old is None or new is None:
            continue
        passed = [pair for pair in earlier if pair[1].entry.index > new.entry.index]
        passed = [pair for pair in passed if not _overlap(pair[0], old) and not _overlap(new, pair[1])]
        if passed:
            yield old, new
            # Or a step that went to the end would be blamed on every one that it passed.
            earlier = [pair for pair in earlier if not any(pair is other for other in passed)]
        earlier.append((old, new))


def edits(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[bool, range, range]]:
    """Stretches of both, and whether they are equal. The common ends cost no search."""
    size = min(len(old), len(new))
    start = next((at for at in range(size) if old[at] != new[at]), size)
    end = next((at for at in range(size - start) if old[-1 - at] != new[-1 - at]), size - start)
    yield True, range(start), range(start)
    middle = SequenceMatcher(None, old[start : len(old) - end], new[start : len(new) - end], autojunk=False)
    for tag, *edges in middle.get_opcodes():
        first, last, other_first, other_last = (start + edge for edge in edges)
        yield tag == "equal", range(first, last), range(other_first, other_last)
    yield True, range(len(old) - end, len(old)), range(len(new) - end, len(new))


def _paired(a: Sequence[Step], b: Sequence[Step], level: int) -> Iterator[Pair]:
    if level == len(_LIKENESSES) or not a or not b:
        yield from ((step, None) for step in a)
        yield from ((None, step) for step in b)
        return
    likeness = _LIKENESSES[level]
    for is_equal, old, new in edits([*map(likeness, a)], [*map(likeness, b)]):
        left, right = a[old.start : old.stop], b[new.start : new.stop]
        yield from zip(left, right, strict=True) if is_equal else _paired(left, right, level + 1)


def _overlap(first: Step, second: Step) -> bool:
    answer = first.entry.answer
    return answer is not None and second.entry.index <= first.entry.index + answer.overlaps
