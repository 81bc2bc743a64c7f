"""What a check says."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Verdict:
    result: Literal["pass", "fail", "inconclusive"]
    message: str = ""


PASS = Verdict("pass")


def fail(message: str) -> Verdict:
    return Verdict("fail", message)


def inconclusive(message: str) -> Verdict:
    return Verdict("inconclusive", message)
