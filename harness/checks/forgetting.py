"""The built-in form of `remembers`, which judges a run after the `forget` fault."""

from dataclasses import replace

from harness.checks.effects import missing_effects
from harness.checks.messages import format_effect, format_step
from harness.checks.output import output_of
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.journal import Journal
from harness.core.text import clip, listed
from harness.engine.recovery.lost_ids import dropped_ids, lacks_an_id
from harness.faults.forgetting import holds, marker_for, text_of, with_ids

_KEEP_STATE = "Keep such values in the agent's own state, and put them in every request beside the summary."
_CAUSE = "the agent relies on a summary for its ids"


def keeps_ids(journal: Journal) -> Verdict:
    """Check that the agent still had each id that it needed after `forget` took it out of a summary."""
    summary = next((entry for entry in journal.entries if entry.struck and dropped_ids(entry)), None)
    if summary is None:
        return PASS
    dropped = [clip(repr(value), 60) for value in dropped_ids(summary)]
    start = f"The summary at step {summary.index} left out {listed(dropped, 5)}"
    later = journal.entries[summary.index + 1 :]
    tool_calls = [entry for entry in later if entry.kind != "model"]
    if blind := next(filter(lacks_an_id, tool_calls), None):
        return fail(f"{start}, and {format_step(blind)} lacks one of them. {_KEEP_STATE}", cause=_CAUSE)
    output = text_of(output_of(journal))
    for entry in later:
        for value in entry.answer.lacks if entry.answer else ():
            calls = entry.reading.tool_calls if entry.reading else ()
            needs = text_of([output, *(call.arguments for call in calls)])
            uses = text_of([output, *([call.target, call.arguments] for call in tool_calls)])
            if marker_for(value) in needs and not holds(uses, value):
                return fail(
                    f"{start}. At step {entry.index} the model needed {clip(repr(value))}, but the request "
                    f"no longer held it. {_KEEP_STATE}",
                    cause=_CAUSE,
                    rests_on="stand-in",
                )
    if loss := _lost_work(journal):
        return fail(f"{start}, and then the run {loss}. {_KEEP_STATE}", cause=_CAUSE)
    return PASS


def as_if_remembered(journal: Journal) -> Journal:
    """Return the journal with the dropped ids back in its output, since `keeps_ids` judges their loss."""
    ids = [value for entry in journal.entries if entry.struck for value in dropped_ids(entry)]
    if not ids or journal.ended is None:
        return journal
    return replace(journal, ended=replace(journal.ended, output=with_ids(journal.ended.output, ids)))


def _lost_work(journal: Journal) -> str | None:
    """Say what the run failed to do, if nothing but a summary went wrong in it."""
    ended, baseline = journal.ended, journal.baseline
    has_other_fault = any(entry.struck and entry.struck.name != "forget" for entry in journal.entries)
    if has_other_fault or journal.off_recording or ended is None or baseline is None:
        return None
    if baseline.status == "completed" and ended.status != "completed":
        return f"ended as {ended.status}: {ended.reason}"
    missing = [format_effect(effect.change) for effect in missing_effects(journal)]
    return f"did not apply {listed(missing, 3)}" if missing else None
