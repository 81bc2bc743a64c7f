"""Scans watched state during a run, works out who made each change, and records it in the snapshot."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.watch import By
from harness.state.databases import DatabaseSource
from harness.state.folders import FolderSource
from harness.state.snapshots import ChangeRecord, EndedRecord, Snapshot
from harness.state.source import Evidence, Items, differences
from harness.state.write_log import WriteLog
from harness.store.lines import writing


@dataclass(frozen=True)
class Activity:
    """What the run has been doing since the last scan."""

    acting: bool = False
    """Whether a live tool call or an `intent` block was open."""
    step: int | None = None
    during: bool = False
    """Whether the change was made during `step`, as opposed to after it."""
    intent: str | None = None
    intent_from: Literal["agent", "model"] | None = None


ActivityLookup: TypeAlias = Callable[[Evidence | None], Activity]
"""Returns the activity behind a change, given what the write log says about it."""


_Writes: TypeAlias = Mapping[tuple[int, str], Evidence]


class ChangeTracker:
    """Follows the sources of one snapshot from scan to scan."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._items = list(snapshot.initial_items)
        self.writes: dict[tuple[int, str], Evidence] = {}
        """What the write log said about the changes that the last scan found, by watch and name."""
        self._write_logs = [WriteLog(snapshot.write_log_path, source) for source in snapshot.sources]
        self._missed_idle_scan: set[int] = set()
        """The sources that could not be read after a period in which the run was not acting.

        Their next changes may date from that period, so those cannot be attributed as `likely`.
        """
        with writing(snapshot.write_log_path):
            snapshot.write_log_path.touch()

    @property
    def items(self) -> list[Items]:
        """The items of each source at the last scan. A later scan does not change them."""
        return list(self._items)

    def settings(self) -> dict[str, Json]:
        """Return the settings for the write hooks inside the agent: where to log, and what is watched."""
        sources = self.snapshot.sources
        return {
            "write_log": str(self.snapshot.write_log_path),
            "folders": [source.path for source in sources if isinstance(source, FolderSource)],
            "databases": [
                source.file for source in sources if isinstance(source, DatabaseSource) and source.file
            ],
        }

    def scan(
        self, activity_for: ActivityLookup, *, last: bool = False, made: _Writes | None = None
    ) -> tuple[list[ChangeRecord], FileError | None]:
        """Record the changes since the previous scan, and return them together with any error.

        A source that cannot be read is tried again at the next scan. It is an error only at the last. `made`
        accounts for the items that the harness itself has just written for the run.
        """
        self.writes = {}
        changes: list[ChangeRecord] = []
        failure: FileError | None = None
        for watch in range(len(self._items)):
            try:
                changes += self._scan_source(watch, activity_for, made or {}, can_wait=last)
            except FileError as error:
                if last:
                    failure = error
                if not activity_for(None).acting:
                    self._missed_idle_scan.add(watch)
        try:
            for change in changes:
                self.snapshot.add(change)
            if last and failure is None:
                self.snapshot.add(EndedRecord())
                self.snapshot.write_log_path.unlink(missing_ok=True)
        except FileError as error:
            failure = error
        self.snapshot.close()
        return changes, failure

    def _scan_source(
        self, watch: int, activity_for: ActivityLookup, made: _Writes, *, can_wait: bool
    ) -> list[ChangeRecord]:
        old, log = self._items[watch], self._write_logs[watch]
        new = log.scan(old, can_wait=can_wait)
        changes = []
        for name, before, after in differences(old, new):
            evidence = log.evidence(name, before, after)
            if (watch, name) in made:
                evidence = made[watch, name]
            elif evidence is not None:
                self.writes[watch, name] = evidence
            activity = activity_for(evidence)
            by: By = "likely" if activity.acting and watch not in self._missed_idle_scan else "unknown"
            change = ChangeRecord(
                watch=watch,
                name=name,
                before=before,
                after=after,
                by=evidence.by if evidence else by,
                step=activity.step,
                during=activity.during,
                intent=activity.intent,
                intent_from=activity.intent_from,
                has_other_writer=evidence is not None and evidence.by == "unknown",
                moved_from=evidence.moved_from if evidence else None,
            )
            if evidence is not None and evidence.own_part is not None:
                own = {"after": evidence.own_part, "by": "run", "has_other_writer": False}
                changes.append(change.model_copy(update=own))
                change = change.model_copy(update={"before": evidence.own_part})
            changes.append(change)
        self._items[watch] = new
        self._missed_idle_scan.discard(watch)
        return changes
