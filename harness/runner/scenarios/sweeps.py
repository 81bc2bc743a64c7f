"""Plans a sweep: its scenarios, from a cassette and the options."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.checks.scenario import covers
from harness.core.cassette import Cassette
from harness.core.errors import UsageError
from harness.core.fault import CLEAN, Fault
from harness.core.text import clip, listed
from harness.core.tools import short_name
from harness.engine.meter import Meter
from harness.engine.unseen import unseen_tools
from harness.faults.kind import FaultKind
from harness.faults.plan import Scenario, plan
from harness.runner.declarations import Declarations, declare
from harness.runner.options import Options
from harness.runner.scenarios.aiming import Targets, kinds_with, unknown_kind
from harness.runner.scenarios.branches import estimate
from harness.runner.tool_results import with_tool_results
from harness.store import cassettes


@dataclass(frozen=True)
class Sweep:
    cassette: Cassette
    options: Options
    targets: Targets
    scenarios: Sequence[Scenario]
    """`clean` comes first."""
    is_whole: bool
    """False for a sample or a selection, which cannot show that a waiver is needless."""

    def waivers(self, *of_runs: Options) -> list[list[str]]:
        """The check and the scenario pattern of each that some scenario has to need."""
        tables = [options.waive for options in (self.options, *of_runs) if self.is_whole]
        pairs = {(check, pattern) for table in tables for check in table for pattern in table[check]}
        return [list(pair) for pair in sorted(pairs)]

    def estimate(self, scenarios: Iterable[Scenario]) -> str:
        meter = Meter(self.options.prices, self.cassette.header.prices)
        return estimate(self.cassette, scenarios, self.targets, meter, self.options.max_spend)


def plan_sweep(path: Path, options: Options, *, functions: bool, only: Sequence[str] = ()) -> Sweep:
    """`only` holds the ids of scenarios to run in the place of the plan's."""
    cassette = cassettes.load_shared(path, redact=options.redact)
    declared = declare(options, functions=functions)
    cassette = with_tool_results(cassette, declared, options)
    targets = Targets(cassette.trunk, declared.toolbox())
    if only:
        scenarios = [() if one == CLEAN else tuple(map(targets.fault, one.split(" & "))) for one in only]
        return Sweep(cassette, options, targets, scenarios, False)
    kinds = kinds_with(options.fault_kinds)
    wanted = [one if isinstance(one, str) else str(targets.fault(one)) for one in options.faults]
    planned = plan(
        targets.sites(),
        _chosen(kinds, wanted, sweeps_crashes(options)),
        lambda fault: not wanted or any(_is_wanted(fault, pattern) for pattern in wanted),
        second_fault=options.second_fault,
        budget=options.budget,
        seed=options.seed,
    )
    # A task that is delivered again after it has finished is the same scenario at every call.
    again = [
        one for one in planned if [(fault.name, fault.argument) for fault in one] == [("redeliver", None)]
    ]
    planned = [one for one in planned if one not in again[1:]]
    if wanted and not planned:
        raise UsageError(
            f"`faults` picks no scenario: {listed([clip(one) for one in wanted])}.\n{targets.holdings()}"
        )
    return Sweep(cassette, options, targets, [(), *planned], options.budget is None and not wanted)


def unseen_names(cassette: Cassette, declared: Declarations) -> list[str]:
    known = {short_name(tool.target).rpartition(".")[2] for tool in declared.tools}
    if "unseen" not in cassette.derived:
        cassette.derived["unseen"] = unseen_tools(cassette.trunk)
    return [name for name in cassette.derived["unseen"] if name not in {*known, *declared.live_hosts}]


def refuse_unseen_tools(cassette: Cassette, declared: Declarations, what: str) -> None:
    if unseen := unseen_names(cassette, declared):
        names = listed([clip(name) for name in unseen])
        raise UsageError(
            f"The {what} cannot start: the model gets results from {names}, but no exchange lies behind "
            "them, so that code would really run every time, unseen. Declare it in `reads` or "
            "`effects` and record again; or, if it is harmless, list it under `live`: "
            f'live=["{clip(unseen[0])}"].'
        )


def sweeps_crashes(options: Options) -> bool:
    return options.resume is not None if options.crash is None else options.crash


def _chosen(kinds: dict[str, FaultKind], wanted: Sequence[str], crashes: bool) -> list[FaultKind]:
    names = [pattern.partition("@")[0].partition(":")[0] for pattern in wanted]
    for name in names:
        if not any(covers(name, kind) for kind in kinds):
            raise UsageError(unknown_kind(name, kinds))
    names += ["crash"] * crashes
    return [kind for kind in kinds.values() if not kind.only_when_asked or kind.name in names]


def _is_wanted(fault: Fault, pattern: str) -> bool:
    """`timeout`, `status:429`, `timeout@get_order`, `*@refund`, or a whole id."""
    kind, _, place = pattern.partition("@")
    has_kind = covers(kind, fault.name) or covers(kind, f"{fault.name}:{fault.argument}")
    return has_kind and (
        not place or covers(place, fault.target) or covers(place, str(fault).partition("@")[2])
    )
