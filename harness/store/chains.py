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
        length, repeated = self._chains.get(base, (0, 0))
        if length >= limits.CHAIN:
            return f"its chain of earlier requests is longer than {limits.CHAIN:,}"
        cost = _Cost(limits.REPEATS - repeated)
        cost.add(stored, earlier)
        if cost.repeated > cost.room:
            return f"it repeats parts of earlier requests by more than {limits.in_mib(limits.REPEATS)}"
        expanded = self._expanded + cost.copied + cost.repeated
        if expanded > limits.EXPANDED:
            self.is_full = True
            return f"the requests up to here expand to more than {limits.in_mib(limits.EXPANDED)}"
        self._expanded, self._chains[index] = expanded, (length + 1, repeated + cost.repeated)
        return None


def run_in(entry: Json, base: list[Json]) -> tuple[int, int] | None:
    """The stretch of `base` that an entry of a stored list stands for, if it is an $items mark that fits."""
    run = entry.get("$items") if isinstance(entry, dict) and len(entry) == 1 else None
    if not isinstance(run, list) or len(run) != 2:
        return None
    start, stop = run
    fits = isinstance(start, int) and isinstance(stop, int) and 0 <= start <= stop <= len(base)
    return (start, stop) if fits else None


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
                if type(field) is not str and name in base:
                    takes |= self.add(field, base[name])
        return takes

    def _add_list(self, stored: list[Json], base: list[Json]) -> bool:
        taken, at = [], 0
        for entry in stored:
            if run := run_in(entry, base):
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
