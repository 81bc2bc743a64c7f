"""What differs between the three ways of starting a run: pytest, the command line and plain Python."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Protocol

from harness.core.cassette import Outcome
from harness.core.fault import Fault
from harness.core.journal import Journal
from harness.core.text import dollars

if TYPE_CHECKING:
    from harness.runner.experiments.departures import Departure


class Ledger(Protocol):
    def get(self, cassette: Path, /) -> Path | None: ...

    def __setitem__(self, cassette: Path, held: Path, /) -> None: ...


def _in_python(record: str) -> str:
    return f'run it with record="{record}"'


@dataclass
class Purse:
    """What recording branches has cost, over all the runs of one command."""

    paid: Decimal | None = Decimal(0)

    def add(self, cost: Decimal | None) -> None:
        self.paid = None if cost is None or self.paid is None else self.paid + cost

    def refuses(self, ceiling: Decimal | None) -> str | None:
        if ceiling is None or (self.paid is not None and self.paid < ceiling):
            return None
        if self.paid is None:
            return (
                f"The ceiling of {dollars(ceiling)} cannot be held, as a call's cost is unknown. "
                f"Give `prices`."
            )
        return (
            f"Branches have cost {dollars(self.paid)}, which reaches the ceiling. Raise `max_spend` to go on."
        )


@dataclass(frozen=True)
class Host:
    root: Path
    """The project's folder."""
    base: Path
    """Where a relative path to a cassette starts from."""
    name: Literal["pytest", "cli", "python"] = "python"
    task: str | None = None
    again: Callable[[str], str] = _in_python
    """How to run the same again under another `record` mode."""
    recorded: Ledger = field(default_factory=dict[Path, Path])
    """For each cassette that has had its one recording, the file that holds it: itself or a draft."""
    on_run: Callable[[Journal], None] = lambda journal: None
    streams: Literal["capture", "pass"] = "capture"
    update: bool = False
    """Whether a replay refreshes the stored outcome."""
    on_update: Callable[[Path, Outcome], None] | None = None
    """Gets such an outcome, for a host that stores it only once its own checks have passed."""
    holds_back: bool = False
    """Whether a recording that would replace a cassette stays a draft, for the host to promote."""
    cannot_record: str | None = None
    """Why no run may record here."""
    scenario: tuple[Fault, ...] | None = None
    """Set in a sweep, where it takes the place of the `faults` option."""
    judges: bool = False
    """Whether a run with faults raises what the built-in checks find. A sweep's always does."""
    rerun: Callable[[str], str] | None = None
    """The command that runs a scenario by its id."""
    on_shrunk: Callable[[Journal], None] = lambda journal: None
    patches: Callable[[], list[tuple[object, str]]] = list
    """The attributes of modules and classes that the test has replaced, for an agent in another process."""
    departure: "Departure | None" = None
    """Set for a fork or a trial. A run with faults is neither."""
    purse: Purse = field(default_factory=Purse)
    unrecorded: set[Path] = field(default_factory=set)
    """The cassettes whose clean run has failed for a scenario. The next one must not pay for it again."""
    outcomes: dict[Path, Outcome] = field(default_factory=dict)
    """What a clean run gave, for the cassettes that store no outcome or are being updated."""
