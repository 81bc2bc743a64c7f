"""Compares a run's output with the clean run's."""

from harness.checks.output import changes_between, opaque_values, output_of
from harness.checks.verdict import Verdict, inconclusive
from harness.core.exchange import Json
from harness.core.journal import Journal
from harness.core.plain import PAST_LIMIT, NotData, plain
from harness.core.text import brief, clip


def has_clean_output(journal: Journal) -> bool:
    """Return whether the run's output is the clean run's, apart from values that differ by themselves."""
    assert journal.baseline is not None
    return bool(output_of(journal) == plain(journal.baseline.output))


def incomparable_output(journal: Journal) -> Verdict | None:
    """Return an inconclusive verdict if too little of the output was stored to compare it.

    An output that has real data next to an opaque object, such as a client, can still be compared.
    """
    output = output_of(journal)
    opaque = list(opaque_values(output))
    if f"<{PAST_LIMIT}>" in opaque:
        return inconclusive(
            "The output is too deep or too large to store whole, so it cannot be compared with the stored "
            "one. Return the part that matters, as text or data."
        )
    if opaque and not _contains_data(output):
        return inconclusive(
            f"Nothing in the output can be compared with the stored one: {clip(opaque[0])} is not data. "
            "Make the task return data, such as list(...) of a generator."
        )
    return None


def _contains_data(value: Json) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_data, value.values()))
    if isinstance(value, list):
        return any(map(_contains_data, value))
    return value is not None and not isinstance(value, NotData)


def describe_diff(journal: Journal) -> str:
    """Show how the run's output differs from the clean run's."""
    assert journal.baseline is not None
    clean_output, output = plain(journal.baseline.output), output_of(journal)
    # Short outputs are easier to read whole than as a word-by-word diff.
    if max(len(brief(clean_output, 1000)), len(brief(output, 1000))) <= 100:
        lines = [f"[-{brief(clean_output)}-]", f"{{+{brief(output)}+}}"]
    else:
        lines = changes_between(clean_output, output)
    return "([-clean-]{+now+}):" + "".join(f"\n  {line}" for line in lines[:4])
