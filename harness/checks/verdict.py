"""The result of a check."""

from typing import Literal

from harness.core.lazy import dataclass


@dataclass(frozen=True, slots=True)
class Verdict:
    """The result of one check on one run. Every result but a pass has a message for the user."""

    result: Literal["pass", "fail", "inconclusive", "not_applicable"]
    message: str = ""
    cause: str = ""
    """What is wrong, in a short phrase such as "refund is applied again with no idempotency key".

    A sweep makes one finding of the failures that share a check and a cause, and the phrase is its title and
    its entry among the accepted findings. So it is the same for one bug under every fault, and differs
    between bugs: it names each tool at fault, and holds no step number, count, time, id or argument value.
    Without one, the message stands in for it, with its numbers and ids left out.
    """
    rests_on: Literal["agent", "stand-in"] = "agent"
    """`stand-in` if the failure needs a choice that the stand-in made and a real model might not."""
    assumed_effect: str | None = None
    """A tool that the failure depends on, and that counts as an effect only because nobody has listed it."""


PASS = Verdict("pass")


def fail(
    message: str,
    *,
    cause: str = "",
    rests_on: Literal["agent", "stand-in"] = "agent",
    assumed_effect: str | None = None,
) -> Verdict:
    """Return the verdict for a run that breaks the check. `Verdict` describes the keywords."""
    return Verdict("fail", message, cause, rests_on, assumed_effect)


def not_applicable(message: str) -> Verdict:
    """Return the verdict for a run that never exercised the check.

    A sweep counts this as a pass. `run.expect` counts it as a failure, since the test proved nothing.
    """
    return Verdict("not_applicable", message)


def inconclusive(message: str) -> Verdict:
    """Return the verdict for a run whose journal holds too little evidence to decide."""
    return Verdict("inconclusive", message)
