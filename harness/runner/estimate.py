"""Says what recording some cassettes may cost, and whether it will run effects, before anything has run."""

from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

from harness.core.errors import FileError
from harness.core.text import count, dollars
from harness.engine.answer_events import cost_of
from harness.engine.meter import Meter
from harness.runner.options import Options
from harness.store import cassettes
from harness.store.drafts import replaces_cassette


def estimate_recording(planned: Mapping[Path, Options], allow_flag: str) -> list[str]:
    """Return the estimate. Only a run shows which requests have changed, so it assumes that all have."""
    costs: list[Decimal | None] = []
    refreshed, from_scratch, new = 0, 0, 0
    for path, options in planned.items():
        try:
            cassette = cassettes.load(path)
            is_replaced = options.record == "all" or replaces_cassette(path)
        except FileError:
            new += 1
            continue
        if is_replaced:
            from_scratch += 1
        else:
            refreshed += 1
        for recording in (cassette, *(judge.recording for judge in cassette.judges)):
            meter = Meter(options.prices, recording.header.prices)
            costs += [cost_of(exchange, meter) for exchange in recording.trunk if exchange.kind == "model"]
    lines = []
    if refreshed or from_scratch:
        cost = dollars(sum(filter(None, costs), Decimal(0)))
        if unknown := costs.count(None):
            cost = "unknown" if unknown == len(costs) else f"{cost}, plus {unknown} of unknown cost"
        held = f"{count(len(costs), 'model call')} in {count(refreshed + from_scratch, 'cassette')}"
        condition = ", if all have changed. A call that still matches is free" if refreshed else ""
        lines.append(f"Estimate: {cost} for the {held}{condition}.")
    if refreshed and any(options.allow_effects for options in planned.values()):
        lines.append(f"No recorded effect is repeated, but new ones really run, as {allow_flag} permits.")
    elif refreshed:
        lines.append("A refresh repeats no effect, and refuses new ones.")
    if from_scratch:
        lines.append(f"Recording {count(from_scratch, 'cassette')} from scratch, where effects really run.")
    if new:
        lines.append(
            f"Recording {count(new, 'cassette')} for the first time, at a cost that is not known yet. "
            "Effects really run there."
        )
    return lines
