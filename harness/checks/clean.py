"""`clean`: the check that a run without faults does what its recording did."""

from harness.checks.effects import missing_effects, out_of_order
from harness.checks.output_comparison import describe_diff, has_clean_output, incomparable_output
from harness.checks.state import missing_changes
from harness.checks.verdict import PASS, Verdict, fail
from harness.core.journal import Journal
from harness.core.text import clip, listed

_UPDATE_OUTCOME = (
    "If the change is intended, refresh the stored outcome: "
    "pytest --harness-update, or harness replay --update"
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
    if baseline.status is not None and not has_clean_output(journal):
        return fail(f"The output differs from the stored one {describe_diff(journal)}\n{_UPDATE_OUTCOME}")
    if swapped := out_of_order(journal):
        return fail(f"{swapped} If the new order is intended, record again.")
    if changes := missing_changes(journal):
        return fail(f"The run did not apply {listed(changes, 3)}.\n{_UPDATE_OUTCOME}")
    if tools := [clip(effect.change.tool) for effect in missing_effects(journal)]:
        return fail(f"The run did not apply {listed(tools, 3)}. If that is intended, record again.")
    if baseline.status is None:
        return PASS
    return incomparable_output(journal) or PASS
