"""A run with faults is returned even if the harness had to end it, so that checks can say why.

A test that then never learns of it must not pass.
"""

import warnings
from typing import Literal, TypeAlias

from harness.core.journal import Journal

Heard: TypeAlias = Literal["status", "failure"]
"""What a test has seen of a run: its status, or a check that did not pass."""

_ENDED_BY_THE_HARNESS = ("ends", "within_budget")


def unheard(journal: Journal, heard: set[Heard]) -> str | None:
    judged, off = journal.judged, journal.off_recording
    if judged is None or "failure" in heard or (off is None and "status" in heard):
        return None
    lines = [f"{name}: {why}" for name, why in judged.failed.items() if off or name in _ENDED_BY_THE_HARNESS]
    if off is not None:
        return "\n".join([*lines, f"The rest is inconclusive. {off.message}"])
    remedy = "If the test means this to happen, assert `run.status`, or waive that check."
    return "\n".join([*lines, remedy]) if lines else None


def warn_if_unheard(journal: Journal, heard: set[Heard]) -> None:
    """Outside pytest no moment says that the checks are over, until the run is dropped."""
    if words := unheard(journal, heard):
        warnings.warn(f"A run failed, and no check told of it.\n{words}", RuntimeWarning, stacklevel=1)
