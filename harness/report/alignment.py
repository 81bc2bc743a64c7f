"""Pair up the steps of two runs, so that an extra step in either run counts as a single change."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from harness.report.steps import Step

Pair = tuple[Step | None, Step | None]

# Ways to match steps, from strict to loose. Steps that one key leaves unpaired are tried with the next.
_MATCH_KEYS: tuple[Callable[[Step], Hashable], ...] = (
    lambda step: (step.target_id, step.new_content_id, step.reply_id),
    lambda step: (step.target_id, step.new_content_id),
    lambda step: step.target_id,
)


def align(a: Sequence[Step], b: Sequence[Step]) -> list[Pair]:
    """Return the steps of both runs as ordered pairs, with None where a run lacks the step.

    A step that only moved is paired too, at its position in `a`.
    """
    pairs = list(_pair_steps(a, b, 0))
    only_in_b: dict[Hashable, list[Step]] = defaultdict(list)
    for old, new in pairs:
        if old is None and new:
            only_in_b[new.request_id, new.reply_id].append(new)
    moved: set[int] = set()
    for position, (old, new) in enumerate(pairs):
        if old and new is None and (matches := only_in_b[old.request_id, old.reply_id]):
            moved.add(id(matches[0]))
            pairs[position] = old, matches.pop(0)
    return [(old, new) for old, new in pairs if old or id(new) not in moved]


def out_of_order(pairs: Sequence[Pair]) -> Iterator[tuple[Step, Step]]:
    """Yield the pairs that come before an earlier pair in the second run.

    Calls that overlapped in either run have no order, so they are never reported.
    """
    earlier: list[tuple[Step, Step]] = []
    for old, new in pairs:
        if old is None or new is None:
            continue
        overtaken = [pair for pair in earlier if pair[1].entry.index > new.entry.index]
        overtaken = [pair for pair in overtaken if not _overlap(pair[0], old) and not _overlap(new, pair[1])]
        if overtaken:
            yield old, new
            # Forget them. Otherwise a step that moved to the end would be reported for each step it passed.
            earlier = [pair for pair in earlier if not any(pair is other for other in overtaken)]
        earlier.append((old, new))


def diff_ranges(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[bool, range, range]]:
    """Split two sequences into corresponding ranges, and yield (is_equal, old_range, new_range).

    The common prefix and suffix are removed first, so that the slow search covers only the middle.
    """
    size = min(len(old), len(new))
    prefix = next((i for i in range(size) if old[i] != new[i]), size)
    suffix = next((i for i in range(size - prefix) if old[-1 - i] != new[-1 - i]), size - prefix)
    old_end, new_end = len(old) - suffix, len(new) - suffix
    yield True, range(prefix), range(prefix)
    matcher = SequenceMatcher(None, old[prefix:old_end], new[prefix:new_end], autojunk=False)
    for tag, *bounds in matcher.get_opcodes():
        old_start, old_stop, new_start, new_stop = (prefix + bound for bound in bounds)
        yield tag == "equal", range(old_start, old_stop), range(new_start, new_stop)
    yield True, range(old_end, len(old)), range(new_end, len(new))


def _pair_steps(a: Sequence[Step], b: Sequence[Step], level: int) -> Iterator[Pair]:
    if level == len(_MATCH_KEYS) or not a or not b:
        yield from ((step, None) for step in a)
        yield from ((None, step) for step in b)
        return
    key = _MATCH_KEYS[level]
    for is_equal, old, new in diff_ranges([*map(key, a)], [*map(key, b)]):
        left, right = a[old.start : old.stop], b[new.start : new.stop]
        if is_equal:
            yield from zip(left, right, strict=True)
        else:
            yield from _pair_steps(left, right, level + 1)


def _overlap(first: Step, second: Step) -> bool:
    """Return whether `second` started before `first` was answered."""
    answer = first.entry.answer
    return answer is not None and second.entry.index <= first.entry.index + answer.overlaps
