"""`clean`: the check that a run without faults does what its recording did."""

from harness.checks.effects import clean_effects, ended_before, missing_effects
from harness.checks.messages import format_step
from harness.checks.output_comparison import describe_diff, has_clean_output, incomparable_output
from harness.checks.state import missing_changes
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.events import Attempted, Delivered, Returned
from harness.core.journal import Entry, Journal
from harness.core.mcp import is_protocol
from harness.core.text import clip, listed
from harness.engine.matching.causes import shows_only_ids

_UPDATE_OUTCOME = (
    "If the change is intended, refresh the stored outcome: "
    "pytest --harness-update, harness replay --update, or Replay(..., update=True)"
)
_MAKE_VOLATILE = "If that value changes from run to run, list it under `volatile`."
_UPDATE_ORDER = (
    "If the new order is intended, store it, which costs nothing: pytest --harness-record=missing "
    "--harness-update, harness replay --record=missing --update, "
    'or Replay(..., record="missing", update=True)'
)


def clean(journal: Journal) -> Verdict:
    """Check that a run without faults has the stored outcome, and the recorded effects in their order."""
    ended, baseline = journal.ended, journal.baseline
    assert ended is not None and baseline is not None
    if baseline.status is not None and ended.status != baseline.status:
        return fail(
            f"The run ended as {ended.status} ({ended.reason}), but was {baseline.status} when recorded.\n"
            f"{_UPDATE_OUTCOME}"
        )
    if unawaited := _unawaited_effect(journal):
        return fail(
            f"The agent ended without waiting for {format_step(unawaited)}, so outside a replay that call "
            "may never be sent. Await it, or join its thread, before returning."
        )
    if swapped := _out_of_order(journal):
        return fail(
            f"{format_step(swapped[0])} came before {format_step(swapped[1])}, but after it in the recording."
            f"\n{_UPDATE_ORDER}"
        )
    if baseline.status is not None and not has_clean_output(journal):
        diff = describe_diff(journal)
        advice = [_UPDATE_OUTCOME, _MAKE_VOLATILE]
        if shows_only_ids(diff.partition("\n")[2]):
            advice.reverse()
        return fail("\n".join([f"The output differs from the stored one {diff}", *advice]))
    if changes := missing_changes(journal):
        return fail(f"The run did not apply {listed(changes, 3)}.\n{_UPDATE_OUTCOME}")
    if tools := [clip(effect.change.tool) for effect in missing_effects(journal)]:
        return fail(
            f"The run did not apply {listed(tools, 3)} as recorded. If that is intended, record again. "
            "If a live call has a value that changes from run to run, list it under `volatile`."
        )
    if baseline.status is None:
        return PASS
    return incomparable_output(journal) or PASS


def is_reordered(journal: Journal) -> bool:
    """Return whether an effect has changed places with another call."""
    return _out_of_order(journal) is not None


def _unawaited_effect(journal: Journal) -> Entry | None:
    """Return an effect that finished in the recording, but that this agent did not wait for.

    A replay answers at once, so such a call can get through here although it would be cancelled in real use.
    """
    after_return = journal.since(Returned) or ()
    late = {event.index for event in after_return if isinstance(event, Attempted | Delivered)}
    for entry in journal.effects:
        was_cancelled = entry.delivery is not None and entry.delivery.ending == "stalled"
        is_replayed = entry.recorded is not None and entry.ending == "complete" and entry.struck is None
        if is_replayed and (was_cancelled or entry.index in late):
            return entry
    return None


def _out_of_order(journal: Journal) -> tuple[Entry, Entry] | None:
    """Return two calls that ran in the opposite order in the recording, at least one of them an effect.

    Calls that overlapped in time, in either run, have no order. Nor do those of two threads that race.
    """
    effects = clean_effects(journal)
    trunk_length = journal.baseline.exchanges if journal.baseline else 0
    threads = dict(journal.baseline.racing if journal.baseline else ())
    seen: list[tuple[int, Entry]] = []
    seen_effects: list[tuple[int, Entry]] = []
    highest_seen = -1
    for entry in journal.entries if effects else ():
        recorded = entry.recorded
        if recorded is None or recorded >= trunk_length or entry.answer is None or is_protocol(entry.request):
            continue
        effect = effects.get(recorded) if entry.call.change else None
        last_overlapping = recorded + (effect or entry.answer).overlaps
        if highest_seen > last_overlapping:  # This skips the search while everything is in order.
            for earlier_recorded, earlier in seen if effect else seen_effects:
                pair = {threads.get(earlier.index), threads.get(entry.index)}
                is_race = len(pair) == 2 and None not in pair
                if earlier_recorded > last_overlapping and ended_before(earlier, entry) and not is_race:
                    return earlier, entry
        highest_seen = max(highest_seen, recorded)
        seen.append((recorded, entry))
        if effect:
            seen_effects.append((recorded, entry))
    return None
