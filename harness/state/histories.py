"""Collects the changes to each item since a snapshot: those the run recorded, and those a new scan finds."""

from dataclasses import dataclass, field

from harness.state.snapshots import ChangeRecord, RevertRecord, Snapshot
from harness.state.source import Item, Items, Source, differences
from harness.state.write_log import WriteLog


@dataclass
class History:
    """Everything that has happened to one item. `initial` and `current` are None where it is absent."""

    watch: int
    name: str
    source: Source
    initial: Item | None
    current: Item | None = None
    changes: list[ChangeRecord] = field(default_factory=list)
    has_new_change: bool = False
    """Whether the last change was found by the scan just now, and not recorded by the run."""
    revert: str | None = None
    """How far an earlier revert got with this item: `reverting` or `reverted`."""

    @property
    def title(self) -> str:
        """The item's name as it is shown to the user."""
        return self.source.title(self.name)

    @property
    def matches_snapshot(self) -> bool:
        """Whether the item is now as it was at the snapshot."""
        return self.current == self.initial

    @property
    def changed_only_after_run(self) -> bool:
        """Whether all that differs from the snapshot was changed after the run had ended."""
        changes = self.changes
        if self.initial and self.current and self.is_one_row:
            columns = changed_columns(self.initial, self.current)
            changes = [change for change in changes if columns & changed_columns(change.before, change.after)]
        return all(change.by == "later" for change in changes)

    @property
    def is_one_row(self) -> bool:
        """Whether the item is a row that has been there, with the same columns, all along."""
        states = [self.initial, *(change.after for change in self.changes)]
        shapes = {tuple(state["row"]) if state and state["kind"] == "row" else None for state in states}
        return len(shapes) == 1 and None not in shapes


def changed_columns(before: Item | None, after: Item | None) -> set[str]:
    """Return the columns that differ between two states of a row."""
    old, new = (before or {}).get("row", {}), (after or {}).get("row", {})
    return {column for column in old if old[column] != new.get(column)}


def histories(snapshot: Snapshot) -> list[History]:
    """Scan the sources, and return the history of every item that has changed since the snapshot."""
    snapshot.copies.prepare()
    return [
        history for watch in range(len(snapshot.sources)) for history in _source_histories(snapshot, watch)
    ]


def _source_histories(snapshot: Snapshot, watch: int) -> list[History]:
    source, initial = snapshot.sources[watch], snapshot.initial_items[watch]
    by_name: dict[str, History] = {}
    last_recorded: Items = dict(initial)

    def history_for(name: str) -> History:
        return by_name.setdefault(name, History(watch, name, source, initial.get(name)))

    for record in snapshot.records:
        if isinstance(record, ChangeRecord) and record.watch == watch:
            history_for(record.name).changes.append(record)
            if record.after:
                last_recorded[record.name] = record.after
            else:
                last_recorded.pop(record.name, None)
        elif isinstance(record, RevertRecord) and record.watch == watch:
            history_for(record.name).revert = record.type

    log = WriteLog(snapshot.write_log_path, source)
    current = log.scan(last_recorded)
    has_ended = snapshot.has_ended
    for name, before, after in differences(last_recorded, current):
        change = ChangeRecord(watch=watch, name=name, before=before, after=after, by="later")
        if not has_ended:
            # A run that was killed made no final scan, so the log only shows which items it has ever written.
            evidence = log.evidence(name, before, after)
            change.by = "likely" if evidence else "unknown"
            change.moved_from = evidence.moved_from if evidence else None
        history = history_for(name)
        history.has_new_change = True
        history.changes.append(change)

    for name, history in by_name.items():
        history.current = current.get(name)
    return [by_name[name] for name in sorted(by_name) if by_name[name].changes]
