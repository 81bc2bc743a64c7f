"""Follows the watched state through one run, and says of each change who made it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from harness.core.exchange import Json
from harness.core.watch import By
from harness.state.databases import DatabaseSource
from harness.state.folders import FolderSource
from harness.state.sightings import Sighting, Sightings
from harness.state.snapshots import ChangeRecord, EndedRecord, Snapshot
from harness.state.source import Unreadable, differences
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

    def look(self, moment: Callable[[Sighting | None], Moment], *, last: bool = False) -> list[ChangeRecord]:
        """A source that cannot be read is tried again at the next look. At the last, that is an error."""
        changes = []
        for watch, source in enumerate(self.snapshot.sources):
            try:
                new = source.read(patient=last)
            except Unreadable:
                if last:
                    raise
                if not moment(None).acting:
                    self._idle_unseen.add(watch)
                continue
            old, self._things[watch] = self._things[watch], new
            seen = self._sightings[watch].take(old)
            for name, before, after in differences(old, new):
                when = moment(seen.get(name))
                by = _by(seen.get(name), when.acting and watch not in self._idle_unseen)
                about = {"step": when.step, "during": when.during, "intent": when.intent}
                change = {"watch": watch, "name": name, "before": before, "after": after, "by": by}
                changes.append(
                    ChangeRecord.model_validate({**change, **about, "intent_from": when.intent_from})
                )
                self.snapshot.add(changes[-1])
            self._idle_unseen.discard(watch)
        if last:
            self.snapshot.add(EndedRecord())
            self.snapshot.sightings.unlink(missing_ok=True)
        self.snapshot.close()
        return changes


def _by(sighting: Sighting | None, acting: bool) -> By:
    if sighting is not None:
        return "unknown" if sighting.shared else "run"
    return "likely" if acting else "unknown"
