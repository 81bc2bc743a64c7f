"""The `Fault` type and its text form, NAME[:ARG]@TARGET[#N][+]."""

from collections.abc import Sequence

from harness.core.errors import UsageError
from harness.core.lazy import dataclass, lazy_regex
from harness.core.text import clip

CLEAN = "clean"
"""The id of the scenario that has no faults."""
_SPEC = lazy_regex(r"([a-z][a-z0-9_]*)(?::([^@\s]+))?@([^#]*[^#+\s])(?:#([1-9][0-9]{0,8}))?(\+)?")


@dataclass(frozen=True, slots=True)
class Fault:
    """A fault to inject, and the call to inject it into."""

    name: str
    target: str
    argument: str | None = None
    nth: int = 1
    """Which of the target's exchanges in the cassette gets the fault, counted from 1."""
    onward: bool = False
    """Whether the fault also applies to retries of that call and to the target's later calls."""

    def __str__(self) -> str:
        argument = f":{self.argument}" if self.argument else ""
        onward = "+" if self.onward else ""
        return f"{self.name}{argument}@{self.target}#{self.nth}{onward}"


def parse_fault(spec: object) -> Fault:
    """Parse text such as "status:429@model#2+". A `Fault` is returned unchanged."""
    if isinstance(spec, Fault):
        return spec
    match = _SPEC.fullmatch(spec.strip()) if isinstance(spec, str) else None
    if match is None:
        hint = ""
        if isinstance(spec, str) and spec.isidentifier():
            hint = f' A name alone selects scenarios only in a sweep. Add a target: "{clip(spec)}@model".'
        raise UsageError(
            f"Cannot read the fault {clip(repr(spec))}. Write NAME[:ARG]@TARGET[#N][+], with N from 1, "
            f"as in timeout@get_order#3 or status:429@model#2+.{hint}"
        )
    name, argument, target, nth, onward = match.groups()
    return Fault(name, target, argument, int(nth or 1), bool(onward))


def scenario_id(faults: Sequence[Fault]) -> str:
    """Return the id of the scenario that injects these faults."""
    return " & ".join(map(str, faults)) or CLEAN
