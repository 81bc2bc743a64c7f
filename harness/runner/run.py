"""A finished run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from harness.checks.output import hits
from harness.core.cassette import Status
from harness.core.errors import UsageError
from harness.core.events import Evidence
from harness.core.journal import Journal
from harness.core.rework import rework
from harness.core.watch import Watching, lasting
from harness.engine.secrets.scrubber import Scrubber
from harness.runner.expect import Expect
from harness.runner.options import Options
from harness.runner.unheard import Heard
from harness.runner.views import Exchange, StateChange, change_of, exchange_of


class Sought(NamedTuple):
    """What one `expect.found` looked for, which a baseline's output is searched for too."""

    targets: Sequence[str]
    of: Callable[[Any], object] | None
    found: Sequence[str]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """What `Replay.run` returns."""

    output: Any
    """What the callable returned, or the command's standard output."""
    error: BaseException | None
    scratch: Path
    journal_path: Path
    _journal: Journal = field(kw_only=True)
    _scrubber: Scrubber = field(kw_only=True)
    _sought: list[Sought] = field(default_factory=list, kw_only=True)
    _in_sweep: bool = field(default=False, kw_only=True)
    _options: Options = field(kw_only=True)
    _functions: Sequence[FunctionType] = field(kw_only=True)
    _heard: set[Heard] = field(default_factory=set, kw_only=True)
    _views: dict[int, list[Exchange]] = field(default_factory=dict, kw_only=True)

    @property
    def status(self) -> Status:
        assert self._journal.ended is not None
        self._heard.add("status")
        return self._journal.ended.status

    @property
    def exchanges(self) -> list[Exchange]:
        return list(self._exchanges())

    @property
    def effects(self) -> list[Exchange]:
        """Every effect that was attempted. Each says whether it was `applied` and `acknowledged`."""
        return [exchange_of(entry) for entry in self._journal.effects]

    @property
    def changes(self) -> list[StateChange]:
        """What changed in watched state, in order. Things that ended as they began are left out."""
        if self._journal.since(Watching) is None:
            raise UsageError("This run watched no state. Name its folders and databases in `watch`.")
        return [change_of(event) for event in lasting(self._journal.events)]

    @property
    def spend(self) -> Decimal | None:
        """What this run would cost, in USD. None if some usage or price is unknown."""
        return self._journal.spend

    @property
    def rework(self) -> Decimal | None:
        """The part of `spend` that went on model calls which an earlier attempt had paid for."""
        return rework(self._journal)

    @property
    def attempts(self) -> int:
        """How many times the agent was started."""
        return len(self._journal.attempts)

    @property
    def billed(self) -> Decimal | None:
        """What it did cost."""
        return self._journal.billed

    @property
    def evidence(self) -> Evidence:
        return self._journal.evidence

    @property
    def expect(self) -> Expect:
        return Expect(self, self._journal, self._scrubber)

    def _exchanges(self) -> list[Exchange]:
        """Made anew only if the journal has grown, as it does when a thread outlives the run."""
        if (size := len(self._journal.events)) not in self._views:
            self._views.clear()
            self._views[size] = [exchange_of(entry) for entry in self._journal.entries]
        return self._views[size]

    def _note_sought(self, targets: Sequence[str], of: Callable[[Any], object] | None, value: Any) -> None:
        self._sought.append(Sought(targets, of, hits(value, targets)))

    def __repr__(self) -> str:
        status = self._journal.ended and self._journal.ended.status
        return f"<Run {status}, {len(self._journal.entries)} exchanges, evidence {self.evidence}>"
