"""The result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result of one check on one run. Every result but a pass has a message for the user."""

    result: Literal["pass", "fail", "inconclusive", "not_applicable"]
    message: str = ""


PASS = Verdict("pass")


def fail(message: str) -> Verdict:
    """Return the verdict for a run that breaks the check."""
    return Verdict("fail", message)


def not_applicable(message: str) -> Verdict:
    """Return the verdict for a run that never exercised the check.

    A sweep counts this as a pass. `run.expect` counts it as a failure, since the test proved nothing.
    """
    return Verdict("not_applicable", message)


def inconclusive(message: str) -> Verdict:
    """Return the verdict for a run whose journal holds too little evidence to decide."""
    return Verdict("inconclusive", message)
