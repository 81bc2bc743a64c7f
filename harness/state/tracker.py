"""Follows the watched state through one run, and says of each change who made it."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

from harness.core.errors import FileError
from harness.core.exchange import Json
from harness.core.watch import By
from harness.state.databases import DatabaseSource
from harness.state.folders import FolderSource
from harness.state.write_log import Sighting, Sightings
from harness.state.snapshots import ChangeRecord, EndedRecord, Snapshot
from harness.state.source import differences
from harness.store.lines import writing


@dataclass(frozen=True)
class Moment:
    """What the run has been doing since the last look."""

    acting: bool = False
    """Whether a live tool call or an `intent` block was open."""
    step: int | None = None
    during: bool = False
    intent: str | None = None
    intent_from: Literal["agent", "model"] | None = None


class Watcher:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._things = list(snapshot.things)
        self._sightings = [Sightings(snapshot.sightings, source) for source in snapshot.sources]
        self._idle_unseen: set[int] = set()
        """The sources that missed a look that closed a time in which the run was not acting."""
        with writing(snapshot.sightings):
            snapshot.sightings.touch()

    def settings(self) -> dict[str, Json]:
        """What the hooks inside the agent need to know."""
        sources = self.snapshot.sources
        return {
            "sightings": str(self.snapshot.sightings),
            "folders": [one.path for one in sources if isinstance(one, FolderSource)],
            "databases": [one.file for one in sources if isinstance(one, DatabaseSource) and one.file],
        }

    def look(
        self, moment: Callable[[Sighting | None], Moment], *, last: bool = False
    ) -> tuple[list[ChangeRecord], FileError | None]:
        """A source that cannot be read is tried again at the next look, and is an error at the last."""
        changes: list[ChangeRecord] = []
        failure: FileError | None = None
        for watch in range(len(self._things)):
            try:
                changes += self._look_at(watch, moment, patient=last)
            except FileError as error:
                failure = error if last else None
                self._idle_unseen |= set() if moment(None).acting else {watch}
        try:
            for change in changes:
                self.snapshot.add(change)
            if last and failure is None:
                self.snapshot.add(EndedRecord())
                self.snapshot.sightings.unlink(missing_ok=True)
        except FileError as error:
            failure = error
        self.snapshot.close()
        return changes, failure

    def _look_at(
        self, watch: int, moment: Callable[[Sighting | None], Moment], *, patient: bool
    ) -> list[ChangeRecord]:
        old, new = self._things[watch], self.snapshot.sources[watch].read(patient=patient)
        seen, changes = self._sightings[watch].take(old), []
        for name, before, after in differences(old, new):
            about = asdict(moment(seen.get(name)))
            by = _by(seen.get(name), about.pop("acting") and watch not in self._idle_unseen)
            changes.append(ChangeRecord(watch=watch, name=name, before=before, after=after, by=by, **about))
        self._things[watch] = new
        self._idle_unseen.discard(watch)
        return changes


def _by(sighting: Sighting | None, acting: bool) -> By:
    if sighting is not None:
        return "unknown" if sighting.shared else "run"
    return "likely" if acting else "unknown"
