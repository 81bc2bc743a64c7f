"""What changed between a recording and a run, in a form that is the same in every eval that it breaks."""

from dataclasses import field
from typing import Literal, TypeAlias

from harness.core.exchange import Json
from harness.core.lazy import dataclass

Remedy: TypeAlias = Literal["accept", "volatile", "record", "check", "update"]
"""The next step for a change.

accept    the model does not read what changed, so the request can be accepted with no key
volatile  a time or an id changes from run to run
record    the model would read something else, so it has to be asked again
check     a tool got another request, which may be a bug
update    only the agent's output changed
"""


@dataclass(frozen=True, slots=True)
class ChangeCause:
    """One change, such as an edit of the system prompt."""

    key: str
    """Equal for the same change in another step, eval or process."""
    subject: str
    """What changed: "the model request", "the call of refund" or "the output"."""
    diff: str
    """Where and how, as `at PLACE: [-recorded-]{+sent+}`, with a line for each place."""
    remedy: Remedy
    rule: str | None = None
    """The `volatile` rule that covers the change, if there is one."""


@dataclass(frozen=True, slots=True)
class Accepted:
    """The changes to a cassette, other than its outcome, that an update stores. All of it is plain JSON."""

    requests: list[dict[str, Json]] = field(default_factory=list)
    """Each has the exchange's `index`, the new `fields` of its request, and why it is now `stale`, if so.

    An effect also has a description under `effect`.
    """
    names: dict[str, str] = field(default_factory=dict)
    """The new name of each renamed function and class, by its stored name."""
