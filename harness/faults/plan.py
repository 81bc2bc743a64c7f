"""Plans a sweep: lists the fault scenarios to try, based on the calls of a clean run."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, zip_longest
from typing import TypeAlias

from harness.core.fault import Fault
from harness.core.lazy import dataclass
from harness.faults.kind import FaultKind, Scene

Scenario: TypeAlias = tuple[Fault, ...]

# The faults that may be injected a second time, while the agent is recovering from the first.
_SECOND_FAULTS = {
    ("timeout", None),
    ("status", "500"),
    ("tool_error", None),
    ("lost_reply", None),
    ("stop", None),
}
# The agent does not retry after these faults, so they are never the first of a pair.
_NO_RECOVERY = ("delay", "loop", "usage", "forget", "stop", "crash", "redeliver")


@dataclass(frozen=True)
class Site:
    """A recorded exchange at which faults can be injected, and the target and number that select it."""

    target: str
    nth: int
    scene: Scene


def plan(
    sites: Sequence[Site],
    kinds: Sequence[FaultKind],
    is_wanted: Callable[[Fault], bool],
    *,
    second_fault: bool,
    budget: int | None,
    seed: int,
) -> list[Scenario]:
    """Return the scenarios of a sweep, with the earliest calls first.

    `second_fault` adds pairs of faults. If there is a `budget`, that many scenarios are sampled using `seed`.
    """
    by_site = [list(filter(is_wanted, _faults_at(site, kinds))) for site in sites]
    scenarios: list[Scenario] = [(fault,) for faults in by_site for fault in faults]
    if second_fault:
        scenarios += _pairs(by_site)
    return scenarios if budget is None else _sample(scenarios, budget, seed)


def simpler(scenario: Scenario) -> Iterator[Scenario]:
    """Yield simpler versions of a scenario: with fewer faults, then with earlier or non-repeating ones."""
    for size in range(1, len(scenario)):
        yield from combinations(scenario, size)
    for position, fault in enumerate(scenario):
        variants = [
            replace(fault, nth=nth)
            for nth in sorted({1, fault.nth // 2, fault.nth - 1})
            if 0 < nth < fault.nth
        ]
        if fault.onward:
            variants.append(replace(fault, onward=False))
        for variant in variants:
            yield (*scenario[:position], variant, *scenario[position + 1 :])


def _faults_at(site: Site, kinds: Sequence[FaultKind]) -> Iterator[Fault]:
    for kind in kinds:
        for argument in kind.swept(site.scene):
            if kind.strike(argument, site.scene) is not None:
                yield Fault(kind.name, site.target, argument, site.nth)
                if kind.repeats:
                    yield Fault(kind.name, site.target, argument, site.nth, onward=True)


def _pairs(by_site: list[list[Fault]]) -> Iterator[Scenario]:
    """Yield pairs of a fault that needs recovery, and a second fault on the retry or on the next call."""
    for position, faults in enumerate(by_site):
        nearby = [fault for site_faults in by_site[position : position + 2] for fault in site_faults]
        seconds = [
            fault for fault in nearby if (fault.name, fault.argument) in _SECOND_FAULTS and not fault.onward
        ]
        for first in faults:
            if not first.onward and first.name not in _NO_RECOVERY:
                yield from ((first, second) for second in seconds)


def _sample(scenarios: list[Scenario], budget: int, seed: int) -> list[Scenario]:
    """Choose `budget` scenarios at random, taking one of each kind of fault before a second of any."""
    rng = random.Random(seed)
    groups: dict[object, list[Scenario]] = defaultdict(list)
    for scenario in scenarios:
        groups[len(scenario), scenario[0].name].append(scenario)
    shuffled = [rng.sample(group, len(group)) for group in rng.sample(list(groups.values()), len(groups))]
    interleaved = [scenario for row in zip_longest(*shuffled) for scenario in row if scenario]
    chosen = set(interleaved[:budget])
    return [scenario for scenario in scenarios if scenario in chosen]
