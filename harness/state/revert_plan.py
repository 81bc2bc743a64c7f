"""Decides which changes revert may undo. When in doubt, it skips an item and gives the reason."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from harness.state.histories import History, changed_columns
from harness.state.snapshots import ChangeRecord
from harness.state.source import Item

CHANGED_DURING_REVERT = "it changed while revert was running"
_CHANGED_AGAIN = "the run changed it, but it has changed again since"
_TWO_WRITERS = (
    "the run wrote to it, but so did somebody else or code that the harness cannot see, and the two changes "
    "cannot be separated (--also NAME reverts both)"
)
_NOT_IN_SCOPE = {
    "later": "it changed after the run had ended",
    "likely": "it changed while the run was acting, but the writer was not seen (--likely reverts it)",
    "unknown": "nothing shows that the run changed it (--also NAME reverts it)",
}


class CannotRevert(Exception):
    """An item has to be skipped. The message is the reason that is shown to the user."""


@dataclass(frozen=True)
class RevertScope:
    """The changes that the user wants undone in addition to those that the run was seen to make."""

    likely: bool = False
    """Whether to undo changes that are attributed as `likely`."""
    also: Sequence[str] = ()
    """Names or globs of items whose changes during the run are undone, whoever made them."""

    def covers(self, change: ChangeRecord, title: str) -> bool:
        """Return whether this change to the item called `title` may be undone."""
        if change.by == "later":
            return False
        is_named = any(glob == title or fnmatchcase(title, glob) for glob in self.also)
        return change.by == "run" or is_named or (self.likely and change.by == "likely")


@dataclass
class Undo:
    """What revert will do with one item, and whether it has done so."""

    history: History
    target: Item | None = None
    """The state to restore, or None if the item is to be removed."""
    skip_reason: str | None = None
    """Why the item is left as it is, or None if it is to be reverted."""
    done: bool = False
    move_back_to: str | None = None
    """The unwatched path from which the run moved the item here."""
    columns_left: Sequence[str] = ()
    """The changed columns of a row that stay as they are, because the run was not their only writer."""

    @property
    def current(self) -> Item | None:
        """The item's state when the plan was made, or None if it was absent."""
        return self.history.current


def plan_undo(history: History, scope: RevertScope) -> Undo | None:
    """Decide what to do with one item. Return None if it already matches the snapshot."""
    if history.matches_snapshot:
        return None
    if history.is_one_row and history.revert != "reverted" and (undo := _undo_columns(history, scope)):
        return undo
    changes = list(history.changes)
    if history.revert and history.has_new_change:
        changes = _without_earlier_revert(history, changes, scope)
    undoable = _undoable_changes(changes, history, scope)
    if not undoable:
        if any(scope.covers(change, history.title) for change in changes):
            return Undo(history, skip_reason=_CHANGED_AGAIN)
        last = changes[-1]
        return Undo(history, skip_reason=_TWO_WRITERS if last.has_other_writer else _NOT_IN_SCOPE[last.by])
    target = undoable[0].before
    if history.current == target:
        reason = "the run's change is already undone, but something else had changed it before the run did"
        return Undo(history, skip_reason=reason)
    if history.revert == "reverted" and not (history.has_new_change and undoable[-1].by == "unknown"):
        return Undo(history, skip_reason="it has changed again since it was reverted")
    return Undo(history, target, move_back_to=_moved_from(undoable))


def _undo_columns(history: History, scope: RevertScope) -> Undo | None:
    """Plan to restore each column of a row by itself. Return None if no column can be restored."""
    initial, current = history.initial, history.current
    assert initial is not None and current is not None
    row = dict(current["row"])
    for column in changed_columns(initial, current):
        changes = [
            change for change in history.changes if column in changed_columns(change.before, change.after)
        ]
        if undoable := _undoable_changes(changes, history, scope):
            assert undoable[0].before is not None
            row[column] = undoable[0].before["row"][column]
    target = {**current, "row": row}
    left = sorted(changed_columns(initial, target))
    return None if target == current else Undo(history, target, columns_left=left)


def _moved_from(changes: Sequence[ChangeRecord]) -> str | None:
    """Return where the item that these changes end with came from, if the run moved it here."""
    origin = None
    for change in changes:
        origin = change.after and (change.moved_from or origin)
    return origin or None


def _undoable_changes(
    changes: Sequence[ChangeRecord], history: History, scope: RevertScope
) -> list[ChangeRecord]:
    """Return the unbroken series of changes at the end that are all in scope.

    If someone else changed the item before that series, their version is the one to restore.
    """
    start = len(changes)
    while start and scope.covers(changes[start - 1], history.title):
        start -= 1
    return list(changes[start:])


def _without_earlier_revert(
    history: History, changes: list[ChangeRecord], scope: RevertScope
) -> list[ChangeRecord]:
    """Drop the last change if it was made by an earlier revert, whether or not that revert finished."""
    undoable = _undoable_changes(changes[:-1], history, scope)
    if undoable:
        target = undoable[0].before
        if history.current == target or _is_partly_reverted(history, target, undoable[-1].after):
            return changes[:-1]
    return changes


def _is_partly_reverted(history: History, target: Item | None, left_by_run: Item | None) -> bool:
    """Return whether the item is in a state that an interrupted revert can leave behind.

    There are two such states, because a folder gets its final mode last, and because a folder and a file
    cannot replace each other in one rename.
    """
    if history.revert != "reverting" or target is None:
        return False
    current = history.current
    if current is not None:
        return is_folder(current) and is_folder(target) and current["mode"] == target["mode"] | 0o700
    return left_by_run is not None and is_folder(left_by_run) != is_folder(target)


def is_folder(item: Item | None) -> bool:
    """Return whether an item exists and is a folder."""
    return item is not None and item["kind"] == "folder"
