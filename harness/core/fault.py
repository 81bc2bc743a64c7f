"""A fault, as data, and its text: NAME[:ARG]@TARGET[#N][+]."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from harness.core.errors import UsageError
from harness.core.text import clip

CLEAN = "clean"
_SPEC = re.compile(r"([a-z][a-z0-9_]*)(?::([^@\s]+))?@([^#]*[^#+\s])(?:#([1-9][0-9]{0,8}))?(\+)?")


@dataclass(frozen=True, slots=True)
class Fault:
    name: str
    target: str
    argument: str | None = None
    nth: int = 1
    """Which of the target's exchanges in the cassette, from 1."""
    onward: bool = False
    """Whether it also strikes that call's retries and the target's later calls."""

    def __str__(self) -> str:
        argument = f":{self.argument}" if self.argument else ""
        return f"{self.name}{argument}@{self.target}#{self.nth}{'+' * self.onward}"


def parse_fault(spec: object) -> Fault:
    if isinstance(spec, Fault):
        return spec
    found = _SPEC.fullmatch(spec.strip()) if isinstance(spec, str) else None
    if found is None:
        raise UsageError(
            f"Cannot read the fault {clip(repr(spec))}. Write NAME[:ARG]@TARGET[#N][+], with N from 1, "
            "as in timeout@get_order#3 or status:429@model#2+."
        )
    name, argument, target, nth, onward = found.groups()
    return Fault(name, target, argument, int(nth or 1), bool(onward))


def scenario_id(faults: Sequence[Fault]) -> str:
    return " & ".join(map(str, faults)) or CLEAN
