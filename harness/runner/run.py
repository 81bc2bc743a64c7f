"""`Run` and `Fork`: a finished run, as users see it."""

from decimal import Decimal
from pathlib import Path
from typing import Any, Self, cast

from harness.checks.hosted import hosted_effects
from harness.core.cassette import Status
from harness.core.errors import UsageError
from harness.core.events import Evidence
from harness.core.journal import rework
from harness.core.watch import Watching, lasting_changes
from harness.runner.expect import Expect
from harness.runner.forks import saved_by
from harness.runner.spec import FinishedRun
from harness.runner.views import Exchange, StateChange, exchange_view, state_change_view


class _WatchedStatus(str):
    """The status of a run that the harness may have had to end.

    A test that finds it equal to its own text means that to happen. One that only prints it does not.
    """

    _seen: set[str]

    @classmethod
    def of(cls, status: str, seen: set[str]) -> Self:
        watched = cls(status)
        watched._seen = seen
        return watched

    def __eq__(self, other: object) -> bool:
        is_equal = str(self) == other
        if is_equal:
            self._seen.update(("ends", "within_budget"))
        return is_equal

    __hash__ = str.__hash__


class Run:
    """A finished run, as `Replay.run` returns it."""

    def __init__(self, finished: FinishedRun) -> None:
        self._finished = finished
        self._journal = finished.result.journal
        self._exchanges: list[Exchange] = []
        self._events_in_exchanges = 0

    @property
    def output(self) -> Any:
        """What the callable returned, or the command's standard output. An iterator is read into a list."""
        return self._finished.output

    @property
    def error(self) -> BaseException | None:
        """The agent's exception under a fault. With no fault, `Replay.run` raises it instead."""
        return self._finished.agent_error

    @property
    def status(self) -> Status:
        """How the run ended: completed, degraded, escalated, failed, stopped, hung or died."""
        assert self._journal.ended is not None
        result, status = self._finished.result, self._journal.ended.status
        if result.error is not None and status in ("hung", "stopped", "failed"):
            return cast(Status, _WatchedStatus.of(status, result.seen))
        return status

    @property
    def exchanges(self) -> list[Exchange]:
        """Every call of the run, in order."""
        # The journal can still grow, if a thread has outlived the run.
        if self._events_in_exchanges != len(self._journal.events):
            self._events_in_exchanges = len(self._journal.events)
            self._exchanges = [exchange_view(entry) for entry in self._journal.entries]
        return list(self._exchanges)

    @property
    def effects(self) -> list[Exchange]:
        """Every effect that was attempted. Each says whether it was `applied` and `acknowledged`.

        A tool that the provider ran by itself appears as the model call during which it ran.
        """
        entries = [*self._journal.effects, *(effect.entry for effect in hosted_effects(self._journal))]
        return [exchange_view(entry) for entry in sorted(entries, key=lambda entry: entry.index)]

    @property
    def changes(self) -> list[StateChange]:
        """What changed in watched state, in order. Things that ended as they began are left out."""
        if self._journal.since(Watching) is None:
            raise UsageError("This run watched no state. Name its folders and databases in `watch`.")
        return [state_change_view(event) for event in lasting_changes(self._journal.events)]

    @property
    def spend(self) -> Decimal | None:
        """What the run would cost with every call live, in USD. None if a usage or a price is unknown."""
        return self._journal.spend

    @property
    def billed(self) -> Decimal | None:
        """What the run really cost, in USD. None if that is unknown."""
        return self._journal.billed

    @property
    def rework(self) -> Decimal | None:
        """The part of `spend` that went on model calls which an earlier attempt had already paid for."""
        return rework(self._journal)

    @property
    def attempts(self) -> int:
        """How many times the agent was started."""
        return len(self._journal.attempts)

    @property
    def evidence(self) -> Evidence:
        """The weakest evidence that any answer rests on: stale, stand-in, trace, recorded or live."""
        return self._journal.evidence

    @property
    def uncompared(self) -> tuple[str, ...]:
        """The fields that were not compared, because the trace that was replayed does not hold them."""
        return self._journal.uncompared

    @property
    def scratch(self) -> Path:
        """The run's scratch folder."""
        return self._finished.spec.scratch

    @property
    def journal_path(self) -> Path:
        """The file that holds the run's journal."""
        return self._finished.journal_path

    @property
    def expect(self) -> Expect:
        """The checks on this run, as assertions that can be chained."""
        return Expect(self._finished, self)

    def __repr__(self) -> str:
        status = self._journal.ended and self._journal.ended.status
        return f"<Run {status}, {len(self._journal.entries)} exchanges, evidence {self.evidence}>"


class Fork(Run):
    """A finished fork, as `Replay.fork` returns it. It can be used wherever its cassette's path can."""

    @property
    def cassette(self) -> Path:
        """The path of the new cassette."""
        return self._finished.spec.mode.path

    @property
    def saved(self) -> Decimal | None:
        """What the steps that were not live would have cost, in USD."""
        return saved_by(self._journal)

    def __fspath__(self) -> str:
        return str(self.cassette)
