"""Keeps a file's deltas within their limits. Writer and reader both count here, so they cannot disagree.

It reads only the marks, so a request is refused before it is expanded.
"""

from harness.core import limits
from harness.core.exchange import Json

_SLOT = 8  # Bytes of memory, for an item of a list.
_VALUE = 16  # What a repeated value counts for, on top of its text.


class Chains:
    def __init__(self) -> None:
        self.is_full = False
        """Whether a request has been turned down for the sake of the whole file."""
        self._expanded = 0
        self._chains: dict[int, tuple[int, int]] = {}
        """The length of the chain that ends at each request, and what it has repeated."""

    def link(self, index: int, base: int, stored: Json, earlier: Json) -> str | None:
        """Count a request that builds on `earlier`, or else say which limit it would pass."""
        cost = _Cost(limits.REPEATS - self._chains.get(base, (0, 0))[1])
        cost.add(stored, earlier)
        if cost.repeated > cost.room:
            return f"it repeats parts of earlier requests by more than {limits.in_mib(limits.REPEATS)}"
        return self._count(index, base, cost.copied, cost.repeated)

    def grow(self, index: int, base: int, items: int) -> str | None:
        """`link`, for a request that takes over that many items, each once, and copies nothing else."""
        return self._count(index, base, _SLOT * items, 0)

    def _count(self, index: int, base: int, copied: int, repeated: int) -> str | None:
        length, repeated_before = self._chains.get(base, (0, 0))
        if length >= limits.CHAIN:
            return f"its chain of earlier requests is longer than {limits.CHAIN:,}"
        expanded = self._expanded + copied + repeated
        if expanded > limits.EXPANDED:
            self.is_full = True
            return f"the requests up to here expand to more than {limits.in_mib(limits.EXPANDED)}"
        self._expanded, self._chains[index] = expanded, (length + 1, repeated_before + repeated)
        return None


def run_in(entry: dict[str, Json], base: list[Json]) -> tuple[int, int] | None:
    """The stretch of `base` that an $items mark stands for, if it fits."""
    run = entry["$items"]
    if len(entry) != 1 or type(run) is not list or len(run) != 2:
        return None
    start, stop = run
    return (start, stop) if type(start) is type(stop) is int and 0 <= start <= stop <= len(base) else None


class _Cost:
    def __init__(self, room: int) -> None:
        self.room = room
        self.copied = self.repeated = 0

    def add(self, stored: Json, base: Json) -> bool:
        """Says whether `stored` takes anything from `base`."""
        if isinstance(stored, list):
            return isinstance(base, list) and self._add_list(stored, base)
        if not isinstance(stored, dict):
            return False
        if len(stored) == 1:
            match stored:
                case {"$same": True}:
                    return True
                case {"$text": [int(kept), _]}:
                    self.copied += min(max(kept, 0), len(base)) if isinstance(base, str) else 0
                    return True
        takes = False
        if isinstance(base, dict):
            for name, field in stored.items():
                if type(field) in (dict, list) and name in base:
                    takes |= self.add(field, base[name])
        return takes

    def _add_list(self, stored: list[Json], base: list[Json]) -> bool:
        taken, at = [], 0
        for entry in stored:
            if type(entry) is dict and "$items" in entry and (run := run_in(entry, base)):
                taken.append(run)
                self.copied += _SLOT * (run[1] - run[0])
                at += run[1] - run[0]
            else:
                if at < len(base) and self.add(entry, base[at]):
                    taken.append((at, at + 1))
                at += 1
        if len(taken) < 2:
            return bool(taken)
        reached = 0
        for start, stop in sorted(taken):
            if start < reached and self.repeated <= self.room:
                self._repeat(base[start : min(stop, reached)])
            reached = max(reached, stop)
        return True

    def _repeat(self, values: list[Json]) -> None:
        while values and self.repeated <= self.room:
            value = values.pop()
            self.repeated += _VALUE + (len(value) if isinstance(value, str) else 0)
            if isinstance(value, dict):
                values += [*value, *value.values()]
            elif isinstance(value, list | tuple):
                values += value
