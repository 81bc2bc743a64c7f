"""What has happened to each thing since a snapshot: what the run saw, and what a look now adds."""

from dataclasses import dataclass, field

from harness.core.watch import By
from harness.state.write_log import Sightings
from harness.state.snapshots import ChangeRecord, RevertRecord, Snapshot
from harness.state.source import Source, Thing, Things, differences


@dataclass
class History:
    watch: int
    name: str
    source: Source
    first: Thing | None
    now: Thing | None = None
    changes: list[ChangeRecord] = field(default_factory=list)
    is_fresh: bool = False
    """Whether the last change was found just now, and not by the run."""
    revert: str | None = None
    """How far an earlier revert got with it: `reverting` or `reverted`."""

    @property
    def title(self) -> str:
        return self.source.title(self.name)

    @property
    def is_back(self) -> bool:
        return self.now == self.first

    @property
    def is_somebody_elses(self) -> bool:
        return all(change.by == "later" for change in self.changes)


def histories(snapshot: Snapshot) -> list[History]:
    """Of every thing that has changed at some time."""
    snapshot.copies.prepare()
    return [one for watch in range(len(snapshot.sources)) for one in _of_source(snapshot, watch)]


def _of_source(snapshot: Snapshot, watch: int) -> list[History]:
    source, first = snapshot.sources[watch], snapshot.things[watch]
    found: dict[str, History] = {}
    last: Things = dict(first)

    def history(name: str) -> History:
        return found.setdefault(name, History(watch, name, source, first.get(name)))

    for record in snapshot.records:
        if isinstance(record, ChangeRecord) and record.watch == watch:
            history(record.name).changes.append(record)
            last.pop(record.name, None)
            last.update({record.name: record.after} if record.after else {})
        elif isinstance(record, RevertRecord) and record.watch == watch:
            history(record.name).revert = record.type
    now = source.read()
    # A run that was killed took no last look, so its sightings are all there is to go by.
    seen = Sightings(snapshot.sightings, source).take(last)
    ended = snapshot.has_ended
    for name, before, after in differences(last, now):
        by: By = "later" if ended else "likely" if name in seen else "unknown"
        history(name).is_fresh = True
        history(name).changes.append(ChangeRecord(watch=watch, name=name, before=before, after=after, by=by))
    for name, one in found.items():
        one.now = now.get(name)
    return sorted((one for one in found.values() if one.changes), key=lambda one: one.name)
