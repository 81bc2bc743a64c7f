"""What a check says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Verdict:
    result: Literal["pass", "fail", "inconclusive", "moot"]
    """`moot`: the run never put the check to the test. A sweep passes that, and `run.expect` does not."""
    message: str = ""


PASS = Verdict("pass")


def fail(message: str) -> Verdict:
    return Verdict("fail", message)


def moot(message: str) -> Verdict:
    return Verdict("moot", message)


def inconclusive(message: str) -> Verdict:
    return Verdict("inconclusive", message)
