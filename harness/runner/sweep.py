"""Plans a sweep: which scenarios a cassette and the options call for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.checks.scenario import covers
from harness.core.cassette import Cassette
from harness.core.errors import UsageError
from harness.core.fault import CLEAN, Fault
from harness.core.text import clip, listed
from harness.engine.meter import Meter
from harness.engine.recovery.summaries import recorded_summaries
from harness.faults.kind import FaultKind
from harness.faults.plan import Scenario, Site, plan
from harness.runner.acceptance import without_call_numbers
from harness.runner.options import Options
from harness.runner.scenarios.branches import estimate_branches
from harness.runner.scenarios.targets import Targets, fault_kinds, unknown_kind
from harness.runner.tools import declare
from harness.runner.vcrpy_tools import with_tool_results
from harness.store import accepted, cassettes
from harness.store.accepted import Entry


@dataclass(frozen=True)
class Sweep:
    """The plan of one sweep."""

    cassette: Cassette
    options: Options
    targets: Targets
    scenarios: Sequence[Scenario]
    """The faults of each scenario. `clean`, which has none, comes first."""
    is_whole: bool
    """False for a sample or a selection, which cannot show that a waiver is unnecessary."""
    accepted_path: Path
    accepted: frozenset[Entry]
    expected: Sequence[Entry] = ()
    """The accepted entries whose scenarios are all in this plan, so that some scenario must need each."""

    def waivers(self, *run_options: Options) -> list[list[str]]:
        """Return the check and the scenario pattern of each waiver that some scenario must need."""
        if not self.is_whole:
            return []
        tables = [options.waive for options in (self.options, *run_options)]
        pairs = {(check, pattern) for table in tables for check in table for pattern in table[check]}
        return [list(pair) for pair in sorted(pairs)]

    def estimate(self, scenarios: Iterable[Scenario]) -> str:
        """Return a sentence on what recording the branches of these scenarios would cost."""
        meter = Meter(self.options.prices, self.cassette.header.prices)
        return estimate_branches(self.cassette, scenarios, self.targets, meter, self.options.max_spend)


def plan_sweep(
    path: Path, options: Options, *, functions: bool, only: Sequence[str] = (), name: str | None = None
) -> Sweep:
    """Plan a sweep of this cassette.

    `only` holds the ids of scenarios to run instead of the planned ones. `name` goes in the name of the file
    of accepted findings, since several sweeps may share a cassette.
    """
    accepted_path = accepted.path_for(path, name)
    entries = accepted.load(accepted_path)
    cassette = cassettes.load_shared(path, redact=options.redact)
    declared = declare(options, functions=functions)
    cassette = with_tool_results(cassette, declared, options)
    declared.add_stored_tools([cassette])
    targets = Targets(cassette.trunk, declared.tool_registry())
    if only:
        scenarios = [() if text == CLEAN else tuple(map(targets.parse, text.split(" & "))) for text in only]
        return Sweep(cassette, options, targets, scenarios, False, accepted_path, entries)

    patterns = [fault if isinstance(fault, str) else str(targets.parse(fault)) for fault in options.faults]
    used_patterns: set[str] = set()
    left_out: set[str] = set()

    def is_wanted(fault: Fault) -> bool:
        matching = [pattern for pattern in patterns if _matches(fault, pattern, targets)]
        used_patterns.update(matching)
        if patterns and not matching:
            left_out.update((str(fault), without_call_numbers(str(fault))))
            return False
        return True

    kinds = _kinds_to_try(options, patterns)
    planned = plan(
        _sites(targets, cassette),
        kinds,
        is_wanted,
        second_fault=options.second_fault,
        budget=options.budget,
        seed=options.seed,
    )
    # Delivering a finished task again is the same scenario at every call, so only the first is kept.
    repeats = [faults for faults in planned if _is_late_redelivery(faults)][1:]
    planned = [faults for faults in planned if faults not in repeats]
    # A bare name has been checked for spelling, and a project's list may suit only some of its cassettes.
    unused = [
        clip(pattern)
        for pattern in patterns
        if pattern not in used_patterns and not (used_patterns and pattern.isidentifier())
    ]
    if unused:
        raise UsageError(
            f"`faults` picks no scenario with {listed(unused)}. Check the spelling, or "
            f"run a fault that sweeps leave out in a test of its own.\n{targets.describe()}"
        )
    untried_kinds = fault_kinds(options.fault_kinds).keys() - {kind.name for kind in kinds}

    def is_expected(entry: Entry) -> bool:
        faults = entry.faults.split(" & ")
        if options.budget is not None or (len(faults) > 1 and not options.second_fault):
            return False
        return not any(fault in left_out or _kind_name(fault) in untried_kinds for fault in faults)

    is_whole = options.budget is None and not patterns
    expected = sorted(filter(is_expected, entries))
    return Sweep(cassette, options, targets, [(), *planned], is_whole, accepted_path, entries, expected)


def _sites(targets: Targets, cassette: Cassette) -> list[Site]:
    """Return the calls at which faults can be injected, with the summaries among them marked."""
    summaries, model_calls = recorded_summaries(cassette.trunk), targets.selected("model")
    return [
        replace(site, scene=replace(site.scene, _is_summary=True))
        if site.target == "model" and model_calls[site.nth - 1] in summaries
        else site
        for site in targets.sites()
    ]


def _kind_name(fault: str) -> str:
    return fault.partition("@")[0].partition(":")[0]


def _is_late_redelivery(faults: Scenario) -> bool:
    return [(fault.name, fault.argument) for fault in faults] == [("redeliver", None)]


def _kinds_to_try(options: Options, patterns: Sequence[str]) -> list[FaultKind]:
    kinds = fault_kinds(options.fault_kinds)
    names = [_kind_name(pattern) for pattern in patterns]
    for name in names:
        if not any(covers(name, kind) for kind in kinds):
            raise UsageError(unknown_kind(name, kinds))
    if options.crash or (options.crash is None and options.resume is not None):
        names.append("crash")
    return [kind for kind in kinds.values() if not kind.only_when_asked or kind.name in names]


def _matches(fault: Fault, pattern: str, targets: Targets) -> bool:
    """Match a fault against `timeout`, `status:429`, `timeout@tool`, `*@refund`, or a whole id."""
    kind, _, place = pattern.partition("@")
    if not (covers(kind, fault.name) or covers(kind, f"{fault.name}:{fault.argument}")):
        return False
    if not place or covers(place, fault.target) or covers(place, str(fault).partition("@")[2]):
        return True
    # The pattern may use a different name for the same exchange than the scenario's id does.
    target, _, nth = place.removesuffix("+").partition("#")
    exchanges = targets.selected(targets.resolve(target))
    if nth:
        exchanges = exchanges[int(nth) - 1 : int(nth)] if nth.isdecimal() else []
    repeats_alike = fault.onward == place.endswith("+") or target == place
    return repeats_alike and targets.selected(fault.target)[fault.nth - 1] in targets.with_calls_inside(
        exchanges
    )
