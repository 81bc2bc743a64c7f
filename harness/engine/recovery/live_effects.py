"""Lines up the effects that really ran in a replay with those of the recording.

A live call is never matched, so nothing else replaces the new ids, times and temporary paths in it.
"""

from dataclasses import replace

from harness.core.events import Baseline
from harness.core.journal import Journal
from harness.engine.outputs import OutputAligner


def with_live_values(baseline: Baseline, journal: Journal, aligner: OutputAligner) -> Baseline:
    """Return the baseline with the values that differ by themselves taken from this run's live effects."""
    matched = {entry.recorded for entry in journal.entries}
    live = (
        entry.call.change
        for entry in journal.effects
        if entry.recorded is None and entry.answer and entry.answer.evidence == "live"
    )
    effects = []
    for effect in baseline.effects:
        if effect.recorded not in matched and (change := next(live, None)) is not None:
            stored = effect.change
            tool, identity, arguments = aligner.stored_today(
                [stored.tool, stored.identity, stored.arguments],
                [change.tool, change.identity, change.arguments],
            )
            effect = replace(
                effect, change=replace(stored, tool=tool, identity=identity, arguments=arguments)
            )
        effects.append(effect)
    return replace(baseline, effects=tuple(effects))
