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
from harness.runner.options import Options
from harness.runner.scenarios.branches import estimate
from harness.runner.scenarios.targets import Targets, kinds_with, unknown_kind
from harness.runner.tools import Declarations, declare
from harness.runner.vcrpy_tools import with_tool_results
from harness.store import cassettes

_DECLARE = (
    "Declare it in `reads` or `effects` and record again; or, if it is harmless, list it under `live`: "
    'live=["{0}"].'
)
_OUT_OF_REACH = (
    'If it is harmless, list it under `live`: --live {0}, or live=["{0}"]. If not, run the agent as a '
    "callable and declare it, since a command's functions are out of reach."
)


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
    picked: set[str] = set()

    def is_wanted(fault: Fault) -> bool:
        picked.update(picking := [pattern for pattern in wanted if _is_wanted(fault, pattern, targets)])
        return bool(picking) or not wanted

    planned = plan(
        targets.sites(),
        _chosen(kinds, wanted, sweeps_crashes(options)),
        is_wanted,
        second_fault=options.second_fault,
        budget=options.budget,
        seed=options.seed,
    )
    # A task that is delivered again after it has finished is the same scenario at every call.
    again = [
        one for one in planned if [(fault.name, fault.argument) for fault in one] == [("redeliver", None)]
    ]
    planned = [one for one in planned if one not in again[1:]]
    # A bare name cannot be misspelt, and a project's list may name kinds that suit only some cassettes.
    if idle := [one for one in wanted if one not in picked and not (picked and one.isidentifier())]:
        raise UsageError(
            f"`faults` picks no scenario with {listed([clip(one) for one in idle])}. Check the spelling, or "
            f"run a fault that sweeps leave out in a test of its own.\n{targets.holdings()}"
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
        remedy = (_DECLARE if declared.reaches_functions else _OUT_OF_REACH).format(clip(unseen[0]))
        raise UsageError(
            f"The {what} cannot start: the model gets results from {names}, but no exchange lies behind "
            f"them, so that code would really run every time, unseen. {remedy}"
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


def _is_wanted(fault: Fault, pattern: str, targets: Targets) -> bool:
    """`timeout`, `status:429`, `timeout@tool`, `*@refund`, or a whole id."""
    kind, _, place = pattern.partition("@")
    if not (covers(kind, fault.name) or covers(kind, f"{fault.name}:{fault.argument}")):
        return False
    if not place or covers(place, fault.target) or covers(place, str(fault).partition("@")[2]):
        return True
    # The same exchange may go by another name than the one in the scenario's id.
    target, _, nth = place.removesuffix("+").partition("#")
    exchanges = targets.selected(targets.resolved(target))
    if nth:
        exchanges = exchanges[int(nth) - 1 : int(nth)] if nth.isdecimal() else []
    is_as_often = fault.onward == place.endswith("+") or target == place
    return is_as_often and targets.selected(fault.target)[fault.nth - 1] in exchanges
