"""What sets a scenario apart from a plain run: its armed faults, and the verdict that it raises."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from harness.checks.scenario import judge
from harness.checks.timeline import timeline
from harness.core.errors import CheckFailed, Inconclusive
from harness.core.journal import Journal
from harness.core.text import clip, count
from harness.runner.host import Host
from harness.runner.options import Options
from harness.runner.plan import Plan
from harness.runner.scenarios.targets import Targets, kinds_with
from harness.runner.sweep import refuse_unseen_tools


def trunk_mode(options: Options, host: Host) -> Literal["none", "missing", "all"]:
    """Only a run with no faults records a trunk."""
    is_plain = host.scenario is None and not options.faults
    return options.record if is_plain and options.record != "branches" else "none"


def as_scenario(plan: Plan, host: Host) -> Plan:
    cassette, options, declared = plan.cassette, plan.options, plan.declared
    assert cassette is not None
    if cassette.outcome is None or host.update:
        cassette = replace(cassette, outcome=host.outcomes.get(plan.path, cassette.outcome))
    in_sweep = host.scenario is not None
    if in_sweep:
        refuse_unseen_tools(plan.cassette or cassette, declared, "sweep")
    targets, kinds = Targets(cassette.trunk, declared.toolbox()), kinds_with(options.fault_kinds)
    faults = map(targets.fault, options.faults) if host.scenario is None else host.scenario
    armed = tuple(targets.arm(fault, kinds, declared.live) for fault in faults)
    return replace(
        plan,
        cassette=cassette,
        armed=armed,
        is_scenario=True,
        then=options.then or ("retry" if in_sweep else None),
        purse=host.purse if options.record == "branches" and armed else None,
    )


def unfired(plan: Plan, journal: Journal) -> str | None:
    fault = next((one.fault for one in plan.armed if not one.fired), None)
    if fault is None or journal.off_recording:
        return None
    return (
        f"The fault {clip(str(fault))} never fired: the run ended after "
        f"{count(len(journal.entries), 'call')} without reaching it, so it proves nothing about that "
        "fault. Aim it at a call that this run makes."
    )


def verdict_error(
    journal: Journal, plan: Plan, host: Host, again: Callable[[str], str]
) -> CheckFailed | None:
    """A test that was written for its faults makes its own checks, unless the evidence ran out first."""
    judged, options = journal.judged, plan.options
    is_judged = judged is not None and (host.judges or host.scenario is not None)
    if options.checks and not (is_judged or journal.off_recording or plan.departure):
        limits = options.max_tries, options.allow_rework
        judged, is_judged = judge(journal, options.checks, options.waive, *limits, only_opted=True), True
    if judged is None:
        return None
    if judged.verdict == "fail" and is_judged:
        lines = [f"{name}: {message}" for name, message in judged.failed.items()]
        rerun = [f"Run it again: {host.rerun(judged.scenario)}"] if host.rerun else []
        return CheckFailed("\n".join([*lines, *timeline(journal), f"(evidence: {journal.evidence})", *rerun]))
    if judged.verdict != "inconclusive" or not (is_judged or journal.off_recording):
        return None
    lines = [f"{clip(judged.scenario, 200)} is inconclusive. {judged.reason}"]
    if journal.off_recording and journal.started.mode == "replay":
        lines.append(f"Record what follows the fault: {again('branches')}")
        if host.scenario is None and journal.entries[journal.off_recording.index].kind == "model":
            lines.append('Or let a stand-in answer for the model, with `then`: "retry" or "carry_on".')
    return Inconclusive("\n".join(lines))
