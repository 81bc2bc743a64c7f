"""The sweep's plan: every scenario that a clean run suggests."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, zip_longest
from typing import TypeAlias

from harness.core.fault import Fault
from harness.faults.kind import FaultKind, Scene

Scenario: TypeAlias = tuple[Fault, ...]

# What may go wrong again while the agent is recovering.
_SECOND = {("timeout", None), ("status", "500"), ("tool_error", None), ("lost_reply", None), ("stop", None)}
_NO_RECOVERY = ("delay", "loop", "stop", "crash", "redeliver")


@dataclass(frozen=True)
class Site:
    """An exchange of the trunk that faults can reach, and how a fault names it."""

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
    """The fault scenarios, earliest first."""
    by_site = [list(filter(is_wanted, _faults_at(site, kinds))) for site in sites]
    scenarios: list[Scenario] = [(fault,) for faults in by_site for fault in faults]
    if second_fault:
        scenarios += _pairs(by_site)
    return scenarios if budget is None else _sample(scenarios, budget, seed)


def simpler(scenario: Scenario) -> Iterator[Scenario]:
    """Fewer faults first, then earlier ones, then those that strike only once."""
    for size in range(1, len(scenario)):
        yield from combinations(scenario, size)
    for position, fault in enumerate(scenario):
        earlier = [
            replace(fault, nth=nth)
            for nth in sorted({1, fault.nth // 2, fault.nth - 1})
            if 0 < nth < fault.nth
        ]
        for other in [*earlier, *[replace(fault, onward=False)] * fault.onward]:
            yield (*scenario[:position], other, *scenario[position + 1 :])


def _faults_at(site: Site, kinds: Sequence[FaultKind]) -> Iterator[Fault]:
    for kind in kinds:
        for argument in kind.swept(site.scene):
            if kind.strike(argument, site.scene) is not None:
                yield Fault(kind.name, site.target, argument, site.nth)
                if kind.repeats:
                    yield Fault(kind.name, site.target, argument, site.nth, onward=True)


def _pairs(by_site: list[list[Fault]]) -> Iterator[Scenario]:
    """Each fault that calls for recovery, then another on the retry or on the call after it."""
    for position, faults in enumerate(by_site):
        nearby = [fault for some in by_site[position : position + 2] for fault in some]
        seconds = [one for one in nearby if (one.name, one.argument) in _SECOND and not one.onward]
        for first in faults:
            if not first.onward and first.name not in _NO_RECOVERY:
                yield from ((first, second) for second in seconds)


def _sample(scenarios: list[Scenario], budget: int, seed: int) -> list[Scenario]:
    """Each kind of fault gets its turn before any gets a second."""
    chance = random.Random(seed)
    groups: dict[object, list[Scenario]] = defaultdict(list)
    for scenario in scenarios:
        groups[len(scenario), scenario[0].name].append(scenario)
    shuffled = [
        chance.sample(group, len(group)) for group in chance.sample(list(groups.values()), len(groups))
    ]
    in_turn = [scenario for turn in zip_longest(*shuffled) for scenario in turn if scenario]
    chosen = set(in_turn[:budget])
    return [scenario for scenario in scenarios if scenario in chosen]
